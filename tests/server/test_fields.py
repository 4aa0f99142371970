"""A field that would change the answer is obeyed or refused by name, on every route."""

import json
import re

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as BetaMessageParams
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase as ResponseParams

from tests.server.actor import REASONING
from tests.text.vocabulary import EOS

USER = {"role": "user", "content": "hi"}
CHATS = {
    "/v1/chat/completions": {"messages": [USER]},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": [USER]},
}
ROUTES = {**CHATS, "/v1/completions": {"prompt": "hi"}, "/generate": {"text": "hi"}}
ASKING = {
    "/v1/messages/count_tokens": {"messages": [USER]},
    "/v1/responses/input_tokens": {"input": "hi"},
    "/v1/cache/explain": {"prompt": "hi"},
    "/tokenize": {"prompt": "hi"},
}
# Each with a value that does something, and one that does nothing.
LACKING = {
    "lora": ([{"id": 0, "scale": 0.5}], [{"id": 0, "scale": 0.0}]),
    "top_n_sigma": (1.5, -1.0),
    "n_indent": (5, 0),
    "samplers": (["temperature"], []),
    "t_max_predict_ms": (10, 0),
    "typical_p": (0.5, 1.0),
    "grammar_lazy": (True, False),
    "lora_path": ("adapter", None),
    "structured_outputs": ({"structural_tag": "{}"}, {"disable_any_whitespace": True}),
    "stop_regex": ("a+", []),
    "options": ({"mirostat": 2}, {"num_gpu": 1}),
    "moderation": ({"model": "any"}, None),
    "include": (["message.output_text.logprobs"], ["reasoning.encrypted_content"]),
}
# They label, bill or route a request, or tune its speed or a feature that is refused.
ANSWER_NEUTRAL = {
    *("user", "metadata", "safety_identifier", "service_tier", "store", "prediction", "stream_options"),
    *(
        "access_programs",
        "background_options",
        "image",
        "max_tool_calls",
        "storage_routing",
        "betas",
        "speed",
    ),
    *("billing_policy", "diagnostics", "fallback_credit_token", "fallbacks", "inference_geo"),
    *("server_timeout_minutes", "user_profile_id", "workspace_id"),
}


def output_tokens(reply):
    counts = reply.get("usage") or reply["meta_info"]
    return counts.get("completion_tokens", counts.get("output_tokens"))


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0].get("message", {}).get("content", reply["choices"][0].get("text"))
    if "meta_info" in reply:
        return reply["text"]
    return (reply["output"][-1] if "output" in reply else reply)["content"][-1]["text"]


@pytest.mark.parametrize(("path", "body"), (ROUTES | ASKING).items())
def test_what_we_lack_is_refused_by_name_unless_it_does_nothing(server, path, body):
    for name, (active, _) in LACKING.items():
        assert server.post(path, status=400, **body, **{name: active})["error"]["message"].startswith(name)
    server.post(path, **body, max_tokens=1, **{name: neutral for name, (_, neutral) in LACKING.items()})


@pytest.mark.parametrize(
    ("path", "changes", "named"),
    [
        ("/generate", {"sampling_params": {"top_n_sigma": 1}}, "sampling_params.top_n_sigma"),
        ("/v1/chat/completions", {"system": "Be brief."}, "system"),
        ("/v1/responses", {"n_probs": 2}, "n_probs"),
        ("/v1/responses", {"n": 2}, "n"),
        ("/v1/responses", {"response_format": {"type": "json_object"}}, "response_format"),
        ("/v1/completions", {"truncation": "auto"}, "truncation"),
        ("/v1/messages", {"thread": {"type": "continue"}}, "thread"),
        ("/v1/messages", {"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
        ("/v1/prefixes", {"name": "a", "messages": [USER], "system": "Be brief."}, "system"),
        ("/v1/prefixes", {"name": "a", "prompt": "hi", "tools": [{"function": {"name": "f"}}]}, "tools"),
    ],
)
def test_a_field_of_another_route_or_of_a_feature_that_we_lack_is_named(server, path, changes, named):
    assert named in server.post(path, status=400, **ROUTES.get(path, {}) | changes)["error"]["message"]


@pytest.mark.parametrize(("path", "body"), ROUTES.items())
def test_a_budget_for_reasoning_is_taken_only_with_a_chat(server, path, body):
    reply = server.post(
        path, status=200 if path in CHATS else 400, **body, max_tokens=1, thinking_token_budget=5
    )
    assert path in CHATS or reply["error"]["param"] == "thinking_token_budget"


def test_every_field_of_the_sdks_is_accounted_for(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path, params in zip(
        ROUTES, (ChatParams, ResponseParams, BetaMessageParams, CompletionParams), strict=False
    ):
        known = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        assert params.__annotations__.keys() - ANSWER_NEUTRAL <= known.keys()


@pytest.mark.parametrize(("path", "body"), ROUTES.items())
def test_any_servers_name_for_a_length_or_a_stop_is_obeyed(server, path, body):
    forced = {**body, "logit_bias": {"9": 100}}
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"):
        assert output_tokens(server.post(path, **forced, **{name: 3})) == 3
    assert output_tokens(server.post(path, **forced, max_tokens=3, stop_token_ids=[9])) == 1
    for name in ("max_tokens", "n_predict"):  # past every route's default
        reply = server.post(path, **body, logit_bias=[[EOS, 100]], min_tokens=130, **{name: -1})
        assert output_tokens(reply) == 131


@pytest.mark.parametrize(("path", "body"), ROUTES.items())
def test_any_servers_way_to_constrain_an_answer_is_obeyed(server, path, body):
    schema, grammar = {"enum": [[1], [2]]}, 'root ::= "[" [12] "]"'
    values = {"json": schema, "regex": r"\[[12]\]", "choice": ["[1]", "[2]"], "grammar": grammar}
    for fields in [
        *({"structured_outputs": {kind: value}} for kind, value in values.items()),
        *({f"guided_{kind}": value} for kind, value in values.items()),
        *({"json_schema": schema}, {"json_schema": json.dumps(schema)}, {"format": schema}),
        *({"grammar": grammar, "regex": ""}, {"ebnf": grammar}, {"regex": values["regex"], "min_tokens": 9}),
    ]:
        assert text_of(server.post(path, **body, **fields, max_tokens=9)) in ("[1]", "[2]"), fields
    for fields in ({"structured_outputs": {"json_object": True}}, {"format": "json"}, {"json_schema": {}}):
        assert text_of(server.post(path, **body, **fields, max_tokens=1)) == "{"


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/v1/completions", {"guided_regex": "a", "grammar": 'root ::= "a"'}, "grammar and guided_regex"),
        (
            "/v1/chat/completions",
            {"structured_outputs": {"regex": "a", "choice": ["a"]}},
            "structured_outputs.choice and structured_outputs.regex",
        ),
        (
            "/v1/responses",
            {"regex": "a", "text": {"format": {"type": "json_object"}}},
            "regex and text.format",
        ),
        ("/generate", {"sampling_params": {"ebnf": "root ::= a"}}, "sampling_params.ebnf is not valid GBNF"),
        (
            "/v1/completions",
            {"structured_outputs": {"choices": ["a"]}},
            "structured_outputs must be keyed by",
        ),
        ("/v1/completions", {"grammar": "root ::= root"}, "grammar cannot be enforced: no text can match it"),
        (
            "/v1/chat/completions",
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema is",
        ),
    ],
)
def test_two_constraints_or_a_bad_one_are_named(server, path, fields, named):
    error = server.post(path, status=400, **ROUTES[path], **fields)["error"]
    assert error["message"].startswith(named)
    assert error["param"] == named.split()[0]


def test_a_schema_is_taken_where_llama_cpp_has_it_in_a_response_format(server):
    path, bare = "/v1/chat/completions", {"type": "json_schema", "schema": {"const": [1]}}
    assert text_of(server.post(path, **CHATS[path], response_format=bare, max_tokens=9)) == "[1]"


def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(server):
    for min_tokens, text, tokens in [(0, "a", 3), (2, "a", 3), (3, "axya", 6), (9, "axy" * 3, 10)]:
        reply = server.complete("hi", regex="(axy){3}", stop="xy", min_new_tokens=min_tokens, max_tokens=16)
        assert (text_of(reply), output_tokens(reply)) == (text, tokens)


def test_a_model_reasons_freely_before_its_choice(actor):
    reply = actor.chat([USER], guided_choice=["yes", "no"], n=3, temperature=0, max_tokens=20)
    for choice in reply["choices"]:
        assert choice["message"]["reasoning_content"] == REASONING
        assert re.fullmatch("yes|no", choice["message"]["content"])


def test_other_names_for_sampling_give_the_same_reply_as_ours(server):
    def ask(**fields):
        choices = server.complete(list(range(3, 300)), max_tokens=30, ignore_eos=True, **fields)["choices"]
        return [(choice["text"], choice["logprobs"]) for choice in choices]

    windowed = ask(temperature=0, repetition_penalty=5, repeat_last_n=64)
    assert ask(temperature=0, repeat_penalty=5) == windowed != ask(temperature=0, repetition_penalty=5)
    assert ask(temperature=0, options={"repeat_penalty": 5}) == windowed
    assert ask(temperature=0, repeat_penalty=5, repeat_last_n=-1) == ask(temperature=0, repetition_penalty=5)
    assert ask(temperature=0, repeat_penalty=5, repeat_last_n=0) == ask(temperature=0)
    assert ask(sampling_seed=3, n_cmpl=2, n_probs=2) == ask(seed=3, n=2, logprobs=2)
    assert ask(seed=3, logit_bias=[[9, 4], [8, False]]) == ask(seed=3, logit_bias={"9": 4, "8": -100})


@pytest.mark.parametrize(("path", "body"), CHATS.items())
def test_any_servers_switch_for_reasoning_reaches_the_template(actor, path, body):
    def length(**fields):
        usage = actor.post(path, **body, max_tokens=1, cache_prompt=False, **fields)["usage"]
        return usage.get("prompt_tokens", usage.get("input_tokens"))

    on, off = (length(chat_template_kwargs={"enable_thinking": thinks}) for thinks in (True, False))
    assert on != off
    for name, values in {
        "enable_thinking": (True, False),
        "think": ("low", False),
        "thinking": ({"type": "enabled"}, {"type": "disabled"}),
        "reasoning": ({"effort": "low"}, {"effort": "none"}),
        "reasoning_effort": ("low", "none"),
    }.items():
        assert [length(**{name: value}) for value in values] == [on, off], name


@pytest.mark.parametrize(("style", "apart"), [(None, REASONING), ("deepseek", REASONING), ("none", None)])
def test_reasoning_format_says_whether_reasoning_is_set_apart(actor, style, apart):
    message = actor.chat([USER], max_tokens=6, reasoning_format=style)["choices"][0]["message"]
    assert message.get("reasoning_content") == apart


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            "/v1/responses",
            {
                **{"store": False, "include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}},
                **{"reasoning": {"effort": "medium", "summary": "auto"}, "truncation": "auto", "tools": []},
            },
        ),
        (
            "/v1/messages",
            {
                "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                **{"thinking": {"type": "enabled", "budget_tokens": 1024}, "metadata": {"user_id": "u"}},
                "output_config": {"effort": "high"},
            },
        ),
        (
            "/v1/chat/completions",
            {
                **{"stream_reasoning": True, "no_stop_trim": False, "return_hidden_states": False, "n": 1},
                **{"repeat_last_n": 64, "mirostat_tau": 5.0, "timings_per_token": True, "keep_alive": "5m"},
            },
        ),
    ],
)
def test_what_agents_and_routers_send_unasked_is_taken(server, path, fields):
    server.post(path, **ROUTES[path], max_tokens=1, **fields)
