import pytest

from tests.server.support import Server, cached, fresh_tokens
from tests.text.vocabulary import save_byte_tokenizer
from tests.tiny import save_tiny

RULES = "Answer in one line, and never guess. " * 3


def chat_at(clock):
    return [
        {"role": "system", "content": RULES},
        {"role": "user", "content": f"The time is {clock}. What is next on my list?"},
    ]


def tool(name):
    return {"type": "function", "function": {"name": name, "description": "Does what it says."}}


def foretold_chat(server, messages, **body):
    """Chats, and checks that asking first gives the same account."""
    answer = server.post("/v1/cache/explain", messages=messages, **body)
    reply = server.chat(messages, **body)
    usage = {"prompt_tokens": reply["usage"]["prompt_tokens"], "cached_tokens": cached(reply)}
    assert answer == {**usage, "cache": reply["cache"]}
    return reply


def test_a_changed_clock_is_found_in_its_message(server):
    assert foretold_chat(server, chat_at("10:40"), cache_salt="clock")["cache"]["miss"]["reason"] == "new"
    reply = foretold_chat(server, chat_at("10:41"), cache_salt="clock")
    before = server.post("/tokenize", messages=chat_at("10:41"))["tokens"][: cached(reply)]
    assert server.post("/detokenize", tokens=before)["prompt"].endswith("The time is 10:4")
    miss = {"reason": "diverged", "at_token": cached(reply), "detail": "messages[1]: '10:41' was '10:40'"}
    assert reply["cache"]["miss"] == miss
    turn = [{"role": "assistant", "content": "Lunch."}, {"role": "user", "content": "And then?"}]
    assert foretold_chat(server, chat_at("10:41") + turn, cache_salt="clock")["cache"]["miss"] is None


def test_reordered_tools_are_found_in_the_first_that_moved(server):
    server.chat(chat_at("noon"), tools=[tool("read"), tool("write"), tool("search")])
    reply = foretold_chat(server, chat_at("noon"), tools=[tool("read"), tool("search"), tool("write")])
    miss = {"reason": "diverged", "at_token": cached(reply), "detail": "tools[1]: 'search' was 'write'"}
    assert reply["cache"]["miss"] == miss


def test_an_eviction_is_found_in_the_message_that_it_reached(chat_model):
    with Server(chat_model, "--cache-tokens", 400) as server:
        length = server.chat(chat_at("noon"))["usage"]["prompt_tokens"]
        server.complete(fresh_tokens(400 - length + 30), max_tokens=0)
        miss = foretold_chat(server, chat_at("noon"))["cache"]["miss"]
    assert (miss["reason"], miss["at_token"]) == ("evicted", length - 30)
    assert miss["detail"].startswith("messages[1]: 30 tokens from ' next on my list?")


def test_a_missing_checkpoint_is_named_with_the_change_beyond_it(tmp_path):
    save_byte_tokenizer(save_tiny("lfm2", tmp_path))
    with Server(tmp_path, "--cache-tokens", 4096) as server:
        server.chat(chat_at("10:40"))
        reply = foretold_chat(server, chat_at("10:41"))
        miss = reply["cache"]["miss"]
        assert (miss["reason"], miss["at_token"]) == ("no_checkpoint", cached(reply))
        assert miss["detail"].endswith("messages[1]: '10:41' was '10:40'")
        # That request left a checkpoint at the fork.
        again = foretold_chat(server, chat_at("10:42"))
        assert again["cache"]["miss"]["reason"] == "diverged"
        assert again["cache"]["miss"]["at_token"] == cached(again) > cached(reply)
        blocks = server.post("/dashboard/tree")["blocks"]
        assert any(cached(again) in block["checkpoints"] for block in blocks)


def test_the_disk_is_no_miss_and_tells_another_tenant_nothing(chat_model, tmp_path):
    flags = ["--cache-tokens", 1024, "--disk-cache", tmp_path, "--api-key", "ann", "--api-key", "bob"]
    with Server(chat_model, *flags) as server:
        server.chat(chat_at("10:40"), key="ann")
    with Server(chat_model, *flags) as server:
        theirs, ours = (foretold_chat(server, chat_at("10:40"), key=key) for key in ("bob", "ann"))
    assert (cached(theirs), theirs["cache"]["miss"]["reason"]) == (0, "new")
    assert (ours["cache"]["disk"], ours["cache"]["miss"]) == (ours["usage"]["prompt_tokens"] - 1, None)


def test_explaining_computes_and_counts_nothing(server):
    prompt, names = fresh_tokens(50), ("prompt_tokens_total", "prefill_tokens_total")
    before = [*map(server.metric, names)]
    for _ in range(2):
        answer = server.post("/v1/cache/explain", prompt=prompt, prefix_length=20, cache_salt="dry")
        assert (answer["cached_tokens"], answer["cache"]["miss"]["reason"]) == (0, "new")
    assert [*map(server.metric, names)] == before
    assert server.complete(prompt, cache_salt="dry")["cache"]["pinned_tokens"] == 0


@pytest.mark.parametrize("body", [{}, {"prompt": ["a", "b"]}, {"prompt": [10**6]}, {"messages": []}])
def test_a_body_that_could_not_run_is_refused(server, body):
    assert server.post("/v1/cache/explain", status=400, **body)["error"]["param"] in ("prompt", "messages")


USER = {"role": "user", "content": "hi"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "note", "input": {}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "done"}]}


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/v1/chat/completions", {"messages": [USER], "tools": [tool("note")], "think": False}, {}),
        ("/v1/completions", {"prompt": RULES}, {}),
        ("/v1/messages", {"system": RULES, "messages": [USER]}, {}),
        ("/v1/messages", {"messages": [USER], "tools": [{"name": "note", "input_schema": {}}]}, {}),
        ("/v1/messages", {"messages": [USER, USE, RESULT]}, {}),
        ("/v1/messages", {"messages": [USER]}, {"anthropic-version": "2023-06-01"}),
        ("/v1/responses", {"instructions": RULES, "input": "hi"}, {}),
        ("/generate", {"text": RULES, "sampling_params": {"cache_salt": "other"}}, {}),
        ("/generate", {"input_ids": [5, 6, 7]}, {}),
    ],
)
def test_each_protocols_body_is_explained_and_tokenized_as_its_route_reads_it(actor, path, body, headers):
    def send(route):
        return (
            actor.http.post(route, json={**body, "max_tokens": 1}, headers=headers).raise_for_status().json()
        )

    assert send("/v1/cache/explain")["cached_tokens"] == 0
    send(path)
    answer, tokens = send("/v1/cache/explain"), send("/tokenize")["tokens"]
    assert answer["cache"] == send(path)["cache"]
    assert answer["cached_tokens"] + 1 == answer["prompt_tokens"] == len(tokens)
    salt = body.get("sampling_params", {})
    assert actor.post("/v1/cache/explain", prompt=tokens, **salt)["cached_tokens"] == len(tokens) - 1
