"""OpenAI's `prompt_cache_*` fields, through its SDK."""

import pytest

from tests.server.support import wait_until
from trunkline.server.openai.routes import read_chat

MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
RULES = "Answer in one line."


@pytest.fixture(autouse=True)
def unpinned(server):
    server.http.delete("/v1/prefixes")
    server.post("/flush_cache")
    yield
    server.http.delete("/v1/prefixes")


@pytest.fixture(params=["chat", "responses"])
def ask(request, client):
    """Sends one message of (text, fields) parts. Gives the counts of its prompt, reply, hits and pins."""

    def ask(*parts, **fields):
        kind = "text" if request.param == "chat" else "input_text"
        messages = [
            {"role": "user", "content": [{"type": kind, "text": text, **more} for text, more in parts]}
        ]
        if request.param == "chat":
            reply = client.chat.completions.create(model="", messages=messages, max_tokens=2, **fields)
            prompt, output = reply.usage.prompt_tokens, reply.usage.completion_tokens
        else:
            reply = client.responses.create(model="", input=messages, max_output_tokens=2, **fields)
            prompt, output = reply.usage.input_tokens, reply.usage.output_tokens
        return {
            "prompt": prompt,
            "output": output,
            "hit": reply.cache["device"],
            "pinned": reply.cache["pinned_tokens"],
        }

    return ask


def tokens_through(server, text):
    tokens = server.post("/tokenize", messages=[{"role": "user", "content": text}])["tokens"]
    return next(
        length
        for length in range(len(tokens))
        if server.post("/detokenize", tokens=tokens[:length])["prompt"].endswith(text)
    )


def test_prewarming_generates_nothing_and_keeps_the_prompt(server, ask):
    warm = ask((RULES, {}), prompt_cache_options={"prewarm": True})
    assert (warm["output"], warm["pinned"]) == (0, warm["prompt"])
    server.post("/flush_cache")
    assert ask((RULES, {}))["hit"] == warm["prompt"] - 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_prewarmed_response_is_complete(client, stream):
    reply = client.responses.create(
        model="", input="hi", prompt_cache_options={"prewarm": True}, stream=stream
    )
    response = list(reply)[-1].response if stream else reply
    assert (response.status, response.output) == ("completed", [])
    assert (response.prompt_cache_options.mode, response.prompt_cache_options.ttl) == ("implicit", "30m")


@pytest.mark.parametrize("fields", [{}, {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}])
def test_a_breakpoint_keeps_exactly_its_prefix(server, ask, fields):
    length = tokens_through(server, RULES)
    assert ask((RULES, MARK), ("one", {}), **fields)["pinned"] == length
    server.post("/flush_cache")
    assert ask((RULES, MARK), ("one", {}), **fields)["hit"] == length


def test_explicit_mode_without_a_breakpoint_neither_reads_nor_writes(ask):
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    ask((RULES, {}), **explicit)
    assert ask((RULES, {}))["hit"] == 0
    assert ask((RULES, {}))["hit"] > 0
    assert ask((RULES, {}), **explicit)["hit"] == 0


def test_a_breakpoint_lasts_for_its_own_time_or_else_the_requests(server, ask):
    lasting = {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "12h"}}
    ask((RULES, lasting), ("one", MARK), prompt_cache_options={"mode": "explicit", "ttl": 0.01})
    length = tokens_through(server, RULES)
    wait_until(lambda: server.metric("cache_pinned_tokens") == length)


@pytest.mark.parametrize(("mode", "written"), [("implicit", 3), ("explicit", 4)])
def test_only_the_latest_breakpoints_are_written(mode, written):
    parts = [{"type": "text", "text": "x", **MARK}] * 6
    body = {"messages": [{"role": "user", "content": parts}], "prompt_cache_options": {"mode": mode}}
    _, (request,) = read_chat(body, "")
    assert [(mark.position.offset, mark.ttl) for mark in request.prompt.marks] == [
        (end, 1800) for end in range(7 - written, 7)
    ]
