"""/openapi.json is true: bodies made from it get only the statuses and the shapes that it promises."""

import random

import pytest

from tests.text.families import TOOLS
from trunkline.frontend.request import OPTION_NAMES

USER = [{"role": "user", "content": "hi"}]
CHAT = {"messages": USER, "max_tokens": 20}
VALID = {
    "/v1/completions": {"prompt": "hi", "max_tokens": 2, "logprobs": 1, "echo": True},
    "/v1/chat/completions": {**CHAT, "tools": TOOLS, "logprobs": True, "top_logprobs": 1},
    "/v1/responses": {
        "input": "hi",
        "max_output_tokens": 20,
        "tools": [{"type": "function", "name": "note"}],
    },
    "/v1/messages": {
        **CHAT,
        "tools": [{"name": "note", "input_schema": {}}],
        "thinking": {"type": "enabled"},
    },
    "/v1/messages/count_tokens": CHAT,
    "/v1/responses/input_tokens": {"input": "hi"},
    "/generate": {"text": "hi", "sampling_params": {"max_new_tokens": 2}},
    "/v1/prefixes": {"name": "example", "prompt": "hi"},
    "/v1/cache/explain": CHAT,
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [5]},
}
RETRIEVAL = {"/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank"}  # in test_retrieval.py
LENGTHS = {*OPTION_NAMES["max_tokens"], *OPTION_NAMES["n"], "sampling_params", "options"}  # stay short
TYPES = {
    **{"null": [type(None)], "boolean": [bool], "integer": [int], "number": [int, float]},
    **{"string": [str], "array": [list], "object": [dict]},
}


def fits(value, schema):
    """Stricter than JSON Schema: a reply may have no key that the spec leaves out."""
    if "anyOf" in schema:
        return any(fits(value, each) for each in schema["anyOf"])
    if "enum" in schema:
        return value in schema["enum"]
    if type(value) not in TYPES[schema["type"]]:
        return False
    if "properties" in schema:
        known = schema["properties"]
        return {*schema["required"]} <= {*value} <= {*known} and all(fits(value[k], known[k]) for k in value)
    return "items" not in schema or all(fits(item, schema["items"]) for item in value)


def example_of(schema, rng):
    if "anyOf" in schema:
        return example_of(rng.choice(schema["anyOf"]), rng)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if "type" not in schema:
        return rng.choice(["note", 7, {"a": [None]}])
    match schema["type"]:
        case "object":
            fields, required = schema.get("properties", {}), schema.get("required", ())
            return {
                key: example_of(kind, rng)
                for key, kind in fields.items()
                if key in required or rng.random() < 0.3
            }
        case "array":
            return [
                example_of(schema["items"], rng) for _ in range(schema.get("minItems", 0) + rng.randrange(2))
            ]
        case "integer" | "number":
            return rng.choice([schema["minimum"], 1, schema.get("maximum", 7)])
        case "string":
            return rng.choice(["5m", "note", "é\0"])
    return rng.choice([True, False]) if schema["type"] == "boolean" else None


@pytest.fixture(scope="module")
def paths(shared_actor):
    return shared_actor.http.get("/openapi.json").json()["paths"]


def assert_promised(response, operation):
    assert response.status_code < 500, response.text
    kind = response.headers["content-type"].partition(";")[0]
    schema = operation["responses"][str(response.status_code)]["content"][kind]["schema"]
    if kind == "text/event-stream":
        blocks = [block.splitlines() for block in response.text.strip().split("\n\n")]
        values = [dict(line.split(": ", 1) for line in lines) for lines in blocks if lines[0][0] != ":"]
    else:
        values = [response.json() if kind == "application/json" else response.text]
    assert all(fits(value, schema) for value in values), response.text


def test_every_route_with_a_body_has_a_sample(paths):
    with_body = {path for path in paths if "requestBody" in paths[path].get("post", ())}
    assert with_body - RETRIEVAL == VALID.keys()


@pytest.mark.parametrize("path", VALID)
def test_bodies_made_from_the_spec_get_the_replies_that_it_describes(actor, paths, path):
    operation, rng = paths[path]["post"], random.Random(path)
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    fields = schema.get("anyOf", [schema])[0]["properties"]
    names, statuses = sorted(fields.keys() - LENGTHS), []
    examples = [{key: example_of(fields[key], rng) for key in rng.choices(names, k=2)} for _ in range(25)]
    for changes in [{}, {"stream": True}, *examples]:
        response = actor.http.post(path, json=VALID[path] | changes)
        assert_promised(response, operation)
        statuses.append(response.status_code)
    assert statuses[:2] == [200, 200]
    assert statuses.count(200) > 5
    assert_promised(actor.http.post(path, content="[]"), operation)


def test_routes_without_a_body_get_the_replies_that_the_spec_describes(actor, paths):
    for path, operations in paths.items():
        for method, operation in operations.items():
            if "requestBody" not in operation:
                actor.post("/v1/prefixes", name="{name}", prompt="hi", ttl=60)
                assert_promised(actor.http.request(method, path), operation)
    assert_promised(actor.http.delete("/v1/prefixes/none"), paths["/v1/prefixes/{name}"]["delete"])


def test_a_wrong_method_is_told_all_of_the_right_ones(actor, paths):
    for path, operations in paths.items():
        allowed = actor.http.put(path).headers["allow"].lower().split(", ")
        assert set(allowed) - {"head"} == operations.keys()
