from contextlib import ExitStack, contextmanager

import pytest

from tests.server.support import Server, cached, fresh_tokens, read_events, wait_until

RULES = "Answer in one line.\nNever guess."
IMPATIENT = """
from trunkline.server import operations
from trunkline.server.replies import sending
sending.KEEP_ALIVE_SECONDS = 0.05
operations.STALL_SECONDS = 2.0
"""


@pytest.fixture(scope="module")
def keyed(chat_model, tmp_path_factory):
    rules = tmp_path_factory.mktemp("pins") / "rules.txt"
    rules.write_bytes(b"\xef\xbb\xbf" + RULES.replace("\n", "\r\n").encode() + b"\r\n")
    env = {"TRUNKLINE_API_KEY": "team:ann team:amy bob", "TRUNKLINE_MAX_QUEUE": "2"}
    with Server(chat_model, "--cache-tokens", 1024, "--pin", rules, env=env, setup=IMPATIENT) as server:
        yield server


@contextmanager
def stalled(server):
    server.engine.suspend()
    try:
        yield
    finally:
        server.engine.resume()


def test_every_route_needs_a_key_but_the_public_ones(keyed):
    public = {"/health", "/ready", "/metrics", "/v1/models", "/v1/models/{model}", "/server_info"}
    wait_until(lambda: keyed.http.get("/health").status_code == 200)
    for path, methods in keyed.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            for headers in ({}, {"authorization": "Bearer team"}, {"x-api-key": "é".encode()}):
                status = keyed.http.request(method, path, headers=headers).status_code
                assert status == (200 if path in public else 401), path
    assert keyed.http.get("/v1/prefixes", headers={"authorization": "bearer ann"}).status_code == 200


def test_a_team_shares_a_cache_that_others_can_neither_hit_nor_flush(keyed):
    prompt = [7, *fresh_tokens(49)]
    keyed.complete(prompt, key="ann")
    assert cached(keyed.complete([*prompt, 4], key="bob")) == 0
    keyed.post("/flush_cache", key="bob")
    assert cached(keyed.complete([*prompt, 4], key="amy")) == 50


@pytest.mark.parametrize("key", ["ann", "bob"])
def test_a_pin_file_is_ready_for_each_tenant(keyed, key):
    (pin,) = keyed.http.get("/v1/prefixes", headers={"x-api-key": key}).json()["data"]
    reply = keyed.chat([{"role": "system", "content": RULES}, {"role": "user", "content": "hi"}], key=key)
    assert pin["name"] == "rules"
    assert cached(reply) == reply["cache"]["pinned_tokens"] == pin["tokens"] > len(RULES)


def test_a_stalled_engine_fails_health_keeps_streams_alive_and_fills_one_tenants_queue(keyed):
    body = {"prompt": [9], "max_tokens": 1, "stream": True}
    with ExitStack() as streams:
        with stalled(keyed):
            responses = [
                streams.enter_context(
                    keyed.http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": key})
                )
                for key in ("ann", "amy", "ann", "bob")
            ]
            assert [response.status_code for response in responses] == [200, 200, 429, 200]
            assert responses[2].headers["retry-after"] == "1"
            lines = responses[0].iter_lines()
            assert next(lines) == ": keep-alive"
            wait_until(lambda: keyed.http.get("/health").status_code == 503)
        assert read_events(lines)[-1]["usage"]["completion_tokens"] == 1
    wait_until(lambda: keyed.http.get("/health").status_code == 200)
    assert keyed.complete([9], key="ann")["choices"]
