from tests.server.support import read_events, wait_until

ASK = {"role": "user", "content": "What is the weather in Oslo?"}


def test_a_chat_that_streams_through_a_flush_is_not_read_ahead(actor):
    def cached_for_next_turn(salt):
        turn = [ASK, {"role": "assistant", "content": "One moment."}, ASK]
        return actor.post("/v1/cache/explain", messages=turn, cache_salt=salt)["cached_tokens"]

    body = {"messages": [ASK], "temperature": 0, "separate_reasoning": True, "cache_salt": "flushed"}
    endless = body | {"stream": True, "ignore_eos": True, "max_tokens": 400}
    with actor.http.stream("POST", "/v1/chat/completions", json=endless) as response:
        actor.post("/flush_cache")
        assert read_events(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"
    later = actor.post("/v1/chat/completions", **body | {"cache_salt": "later", "max_tokens": 7})
    wait_until(lambda: cached_for_next_turn("later") > later["usage"]["prompt_tokens"])
    assert cached_for_next_turn("flushed") == 0


def test_a_chat_that_streams_through_a_flush_is_not_quoted_to_explain_a_miss(server):
    def explanation(text):
        return str(server.chat([{"role": "user", "content": text}])["cache"]["miss"])

    body = {"messages": [{"role": "user", "content": "secret"}], "stream": True, "ignore_eos": True, "n": 8}
    with server.http.stream("POST", "/v1/chat/completions", json=body | {"max_tokens": 200}) as response:
        lines = response.iter_lines()
        next(lines)
        assert "secret" in explanation("before")
        server.post("/flush_cache")
        assert "secret" not in explanation("after")
        assert "after" in explanation("later")
