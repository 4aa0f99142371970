import json
import re

import pytest

USER = {"role": "user", "content": "hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
VALID = {
    "/v1/completions": {"prompt": "hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [USER], "max_tokens": 1},
    "/generate": {"text": "hi", "sampling_params": {"max_new_tokens": 1}},
    "/v1/prefixes": {"name": "odd", "prompt": "hi", "cache_salt": "odd", "ttl": 0.01},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [5]},
}
COMPLETION_FAULTS = {
    "prompt": [
        None,
        "",
        [],
        [[]],
        [320],
        [-1],
        [True],
        [1.5],
        [2**70],
        ["a", 5],
        {},
        "x" * 2048,
        "x" * 10**6,
    ],
    "max_tokens": [-2, True, "5", 1.5, 10**30],
    "temperature": [float("nan"), float("inf"), -1, 10**400],
    "n": [0, 129],
    "logit_bias": [{"320": 1}, {"-1": 1}, {"x": 1}, [5], [["x", 1]]],
    "stop_token_ids": [[320]],
    "prefix_length": [-1, 1.5, 2**31, "3"],
    "stream": ["yes"],
    "suffix": ["end"],
    "best_of": [2],
    "min_tokens": [-1, 17],
}
BAD_SCHEMAS = [
    {"type": "wizard"},
    {"type": "string", "pattern": "("},
    {"$ref": "#/$defs/missing"},
    {"$ref": "#"},
    {"type": "object", "properties": {f"key {number}": {} for number in range(1000)}},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"enum": [f"choice {number}" for number in range(10**5)]},
]
CHAT_FAULTS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    ({"messages": [{**USER, "cache_control": {"ttl": "soon"}}]}, "messages[0].cache_control.ttl"),
    ({"messages": [{"role": "user", "content": "refuse me"}]}, "messages"),
    ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
    (
        {"tools": [{"function": {"name": "f", "parameters": {"type": "dict"}}}]},
        "tools[0].function.parameters",
    ),
    ({"tools": [{"function": {"name": "f"}}] * 2}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
    ({"messages": [USER, {**USER, "tool_calls": [{"id": "7"}]}]}, "messages[1]"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    *(
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, "response_format")
        for schema in BAD_SCHEMAS
    ),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": dict.fromkeys(range(1025))}, "chat_template_kwargs"),
    ({"top_logprobs": 2}, "top_logprobs"),
]


def send(server, path, changes):
    return server.http.post(path, content=json.dumps(VALID[path] | changes))


def assert_refused(response, field):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"].startswith(field)
    assert field in error["message"]
    assert len(error["message"]) < 400


@pytest.mark.parametrize("field", COMPLETION_FAULTS)
def test_a_bad_completion_field_is_named(server, field):
    for value in COMPLETION_FAULTS[field]:
        assert_refused(
            send(server, "/v1/completions", {field: value, "n": value if field == "n" else 1}), field
        )


@pytest.mark.parametrize(("changes", "field"), CHAT_FAULTS, ids=[field for _, field in CHAT_FAULTS])
def test_a_bad_chat_field_is_named_before_any_stream_starts(server, changes, field):
    assert_refused(send(server, "/v1/chat/completions", changes | {"stream": True}), field)


OPENAI_WORDS = (
    r"This model's maximum context length is 2048 tokens\. However, your {} resulted in (\d+) tokens"
)
TOO_LONG = {
    "/v1/completions": OPENAI_WORDS.format("prompt"),
    "/v1/chat/completions": OPENAI_WORDS.format("messages"),
    "/v1/responses": OPENAI_WORDS.format("input"),
    "/v1/messages": r"prompt is too long: (\d+) tokens > 2048 maximum",
    "/generate": r"The input \((\d+) tokens\) is longer than the model's context length \(2048 tokens\)",
}


@pytest.mark.parametrize("path", TOO_LONG)
@pytest.mark.parametrize("length", [3000, 10**6])
def test_a_prompt_past_the_context_gets_its_protocols_words(server, path, length):
    text = "x" * length  # a token each
    field = {"/v1/completions": "prompt", "/v1/responses": "input", "/generate": "text"}.get(path)
    body = {field: text} if field else {"messages": [{"role": "user", "content": text}]}
    message = server.post(path, status=400, stream=True, **body)["error"]["message"]
    assert 3000 <= int(re.match(TOO_LONG[path], message)[1]) < length + 100
    assert ("stopped" in message) == (length > 3000)


@pytest.mark.parametrize("bad", [None, "", [10**6], "x" * 3000], ids=["type", "empty", "token", "length"])
@pytest.mark.parametrize(("path", "field"), [("/v1/completions", "prompt"), ("/generate", "text")])
def test_a_bad_prompt_in_a_list_is_named(server, path, field, bad):
    assert_refused(send(server, path, {field: ["x"] * 57 + [bad, "y"]}), f"{field}[57]")


@pytest.mark.parametrize("path", VALID)
def test_a_body_that_is_not_a_json_object_is_refused(server, path):
    deep = b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    wide = json.dumps(VALID[path] | {"x": [[]] * 2**20})
    for body in (b"", b"{", b"[]", b"null", b"\xff\xfe", deep, wide, rb'{"prompt": "\ud800"}', b"9" * 9000):
        response = server.http.post(path, content=body)
        assert response.status_code == 400
        assert "body" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", [path for path in VALID if path != "/tokenize"])
def test_no_value_in_any_documented_field_is_a_server_error(server, path):
    operation = server.http.get("/openapi.json").json()["paths"][path]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    fields = schema["properties"]
    assert VALID[path].keys() <= fields.keys()
    for field, kind in fields.items():
        if kind == {"type": "null"} or "Not supported." in str(kind.get("anyOf", [{}])[0].get("description")):
            continue  # these share one check, which compares the value and nothing more
        for value in (True, -1, 0, 1e-300, 2**63, float("nan"), "", "é", [], [None], [[0]], {}, {"a": {}}):
            statuses = (400, 404) if field == "prefix" else (200, 400)
            assert send(server, path, {field: value}).status_code in statuses, (field, value)
    assert server.http.get("/health").status_code == 200


def test_nulls_neutral_values_and_unknown_fields_are_harmless(server):
    nulls = dict.fromkeys(
        ["temperature", "stop", "n", "seed", "tools", "stream", "logit_bias", "prefix_length"]
    )
    neutral = {
        "functions": [],
        "response_format": {"type": "text"},
        "best_of": 1,
        "min_tokens": 0,
        "top_k": -1,
    }
    assert (
        send(server, "/v1/chat/completions", nulls | neutral | {"user": "u", "new": [1]}).status_code == 200
    )


def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_its_size(server):
    pieces = [b" " * 2**20] * 33
    for content in (b"".join(pieces), iter(pieces)):
        response = server.http.post("/v1/completions", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_body_of_too_many_keys_is_refused_but_quoted_ones_do_not_count(server):
    keys = '"k": 1, ' * 2**20
    response = server.http.post("/tokenize", content=f'{{{keys}"prompt": "hi"}}')
    assert response.json()["error"]["message"] == "the body has more than 1048576 keys"
    server.post("/tokenize", prompt="hi", ignored=keys)


def test_an_unknown_route_gets_an_error_in_the_usual_shape(server):
    assert server.post("/v1/nothing", status=404)["error"]["code"] == "not_found"
