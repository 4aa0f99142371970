import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.support import cached, fresh_tokens, wait_until
from tests.text.vocabulary import EOS
from tests.tiny import Oracle

ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "n": 64}


def token_of(server, char):
    (token,) = server.post("/tokenize", prompt=char, add_special_tokens=False)["tokens"]
    return token


def letters_only(server, letters):
    return {str(token_of(server, letter)): 100 for letter in letters}


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this whole route
def test_scores_match_transformers_cold_and_on_a_hit(server, client, chat_model):
    prompt, oracle = fresh_tokens(40), Oracle(chat_model)
    for expected_hits in ({0}, {39, 40}):
        extra = {"ignore_eos": True, "return_token_ids": True}
        reply = client.completions.create(
            model="any", prompt=prompt, max_tokens=6, logprobs=2, extra_body=extra
        )
        (choice,) = reply.choices
        assert choice.logprobs.token_logprobs == pytest.approx(
            oracle.scores(prompt, choice.token_ids), abs=1e-3
        )
        assert (choice.finish_reason, reply.model, reply.usage.total_tokens) == ("length", "tiny", 46)
        assert reply.usage.prompt_tokens_details.cached_tokens in expected_hits


def test_echo_scores_the_prompt_even_when_it_is_cached(server, chat_model):
    prompt = server.post("/tokenize", prompt="né là")["tokens"]
    expected = Oracle(chat_model).scores(prompt[:1], prompt[1:])
    for _ in range(2):
        (choice,) = server.complete("né là", echo=True, logprobs=1, max_tokens=0)["choices"]
        logprobs = choice["logprobs"]
        assert choice["text"] == "né là"
        assert logprobs["tokens"][:4] == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9"]
        assert logprobs["text_offset"] == [0, 0, 1, 1, 2, 3, 4, 4]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)


def test_a_prefix_is_reused_to_the_token_and_metrics_agree(server):
    def counters():
        names = ("prompt_tokens_total", "prefill_tokens_total", "time_to_first_token_seconds_count")
        return [*map(server.metric, names), server.metric("cached_tokens_total", source="device")]

    prefix, before = fresh_tokens(180), counters()
    assert cached(server.complete([*prefix, 4, 4])) == 0
    reply = server.complete([*prefix, 5, 5])
    assert cached(reply) == 180
    assert reply["cache"].pop("miss")["at_token"] == 180
    assert reply["cache"] == {
        "truncated_messages": 0,
        "device": 180,
        "in_flight": 0,
        "host": 0,
        "disk": 0,
        "shared": 0,
        "pinned_tokens": 0,
    }
    assert [now - then for now, then in zip(counters(), before, strict=True)] == [364, 184, 2, 180]


def test_simultaneous_requests_compute_their_document_once(server):
    document, before = fresh_tokens(1000), server.metric("prefill_tokens_total")
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda question: server.complete([*document, question]), range(10, 16)))
    assert sum(map(cached, replies)) == 5000
    assert server.metric("prefill_tokens_total") - before == 1006


def test_a_salt_or_cache_prompt_false_keeps_requests_apart(server):
    prompt = fresh_tokens(30)
    server.complete(prompt, cache_prompt=False)
    assert cached(server.complete(prompt)) == 0
    assert cached(server.complete([*prompt, 4], cache_prompt=False)) == 0
    assert cached(server.complete([*prompt, 4], cache_salt="other")) == 0
    assert cached(server.complete([*prompt, 4])) == 30
    server.post("/flush_cache")
    assert cached(server.complete(prompt)) == 0


def test_a_stream_says_what_the_whole_reply_says(server):
    body = {"prompt": ["one", "other"], "n": 2, "seed": -3, "max_tokens": 40, "logprobs": 1, "echo": True}
    whole = server.post("/v1/completions", **body, cache_prompt=False)
    chunks = server.stream("/v1/completions", **body, cache_prompt=False)
    assert whole["usage"]["prompt_tokens"] == 4 + 6
    assert len({choice["text"] for choice in whole["choices"]}) == 4
    for index, choice in enumerate(whole["choices"]):
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [
            choice["finish_reason"]
        ]
        offsets = [offset for part in parts for offset in part["logprobs"]["text_offset"]]
        assert offsets == choice["logprobs"]["text_offset"]
    assert [(chunk["usage"], chunk["cache"]) for chunk in chunks if "usage" in chunk] == [
        (whole["usage"], whole["cache"])
    ]
    assert "usage" in chunks[-1]


def test_a_stop_string_is_never_shown_and_ends_the_count(server):
    body = {
        "prompt": "x",
        "seed": 1,
        "temperature": 9,
        "max_tokens": 60,
        "logit_bias": letters_only(server, "abc"),
    }
    text = server.post("/v1/completions", **body)["choices"][0]["text"]
    stop = text[20:25]
    chunks = server.stream("/v1/completions", **body, stop=["zz", stop])
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert chunks[-1]["usage"]["completion_tokens"] == text.index(stop) + 5


def test_the_end_token_stops_a_reply_unless_it_is_ignored(server):
    body = {"max_tokens": 3, "logit_bias": {str(EOS): 100}}
    reply = server.complete("x", **body)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", "stop")
    assert reply["usage"]["completion_tokens"] == 1
    reply = server.complete("x", **body, ignore_eos=True, skip_special_tokens=False)
    assert reply["choices"][0]["text"] == "</s>" * 3


def test_a_penalty_changes_the_choice(server):
    body = {"max_tokens": 40, "logit_bias": letters_only(server, "abcdefgh")}
    plain = server.complete("x", **body)["choices"][0]["text"]
    varied = server.complete("x", **body, frequency_penalty=2)["choices"][0]["text"]
    assert max(map(varied.count, varied)) < max(map(plain.count, plain))


def test_progress_is_streamed_on_request(server):
    prompt = fresh_tokens(1500)
    server.complete(prompt[:100])
    chunks = server.stream("/v1/completions", prompt=prompt, max_tokens=1, return_progress=True)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert {(step["total"], step["cache"]) for step in progress} == {(1500, cached(chunks[-1]))}
    assert cached(chunks[-1]) >= 100
    assert [step["processed"] for step in progress] == sorted(step["processed"] for step in progress)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_ends_the_request(server, stream):
    before = server.metric("generation_tokens_total")
    body = json.dumps({**ENDLESS, "stream": stream})
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: server.metric("generation_tokens_total") > before)
        assert server.complete("others are served while this one is not read")["choices"]
    wait_until(lambda: server.metric("requests_running") == server.metric("cache_locked_tokens") == 0)
    assert server.metric("generation_tokens_total") - before < ENDLESS["n"] * ENDLESS["max_tokens"] / 2
