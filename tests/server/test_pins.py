from urllib.parse import quote

import pytest

from tests.server.support import Server, cached, fresh_tokens, wait_until


def flood(server):
    for _ in range(8):
        server.complete(fresh_tokens(1024))


def test_prefix_length_keeps_exactly_its_tokens_through_other_traffic(server):
    prompt = fresh_tokens(250)
    assert server.complete(prompt, prefix_length=180, cache_salt="length")["cache"]["pinned_tokens"] == 180
    flood(server)
    server.post("/flush_cache")
    reply = server.complete(prompt, cache_salt="length")
    assert cached(reply) == reply["cache"]["pinned_tokens"] == 180


def test_a_pin_past_the_budget_is_cut_and_one_past_its_time_goes(server):
    before = server.metric("cache_pinned_tokens")
    reply = server.complete(fresh_tokens(1500), prefix_length=2**31 - 1, prefix_ttl=0.5, cache_salt="ttl")
    assert 0 < reply["cache"]["pinned_tokens"] <= 1024
    wait_until(lambda: server.metric("cache_pinned_tokens") <= before)


def test_cache_control_pins_its_message(server):
    system = {"role": "system", "content": "Be brief."}
    length = server.post("/tokenize", messages=[system], add_generation_prompt=False)["count"]
    marked = {**system, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    server.chat([marked, {"role": "user", "content": "one"}], cache_salt="control")
    server.post("/flush_cache")
    reply = server.chat([system, {"role": "user", "content": "two"}], cache_salt="control")
    assert cached(reply) == reply["cache"]["pinned_tokens"] == length


def test_a_named_pin_is_computed_listed_replaced_and_removed(server):
    def listed():
        return [pin for pin in server.http.get("/v1/prefixes").json()["data"] if pin["name"] == "docs/a b"]

    def reuse(system):
        server.post("/flush_cache")
        return cached(server.chat([system, {"role": "user", "content": "?"}], cache_salt="named"))

    old, new = ({"role": "system", "content": letter * 90} for letter in "ab")
    pin = server.post("/v1/prefixes", name="docs/a b", messages=[old], cache_salt="named")
    assert pin == {"name": "docs/a b", "tokens": 101}
    assert reuse(old) == 101
    server.post("/v1/prefixes", name="docs/a b", messages=[new], ttl="1h", cache_salt="named")
    assert listed() == [{**pin, "ttl": 3600, "keep": "device"}]
    assert (reuse(old), reuse(new)) == (9, 101)
    assert [server.http.delete("/v1/prefixes/docs/a b").status_code for _ in range(2)] == [200, 404]
    assert (listed(), reuse(new)) == ([], 0)


def test_a_named_pin_that_the_budget_cannot_hold_is_a_conflict(server):
    error = server.post("/v1/prefixes", name="large", prompt=fresh_tokens(1100), status=409)["error"]
    assert error["code"] == "pin_budget_exceeded"


def test_deleting_every_pin_reaches_those_without_names(server):
    chat = [{"role": "user", "content": "Keep all of this."}]
    marked = server.chat(chat, cache_control={"type": "ephemeral"}, cache_salt="all")
    assert marked["cache"]["pinned_tokens"] > len(chat[0]["content"])
    assert server.http.delete("/v1/prefixes").json()["deleted"]
    server.post("/flush_cache")
    assert cached(server.chat(chat, cache_salt="all")) == 0


def pin_names(server):
    return {pin["name"] for pin in server.http.get("/v1/prefixes").json()["data"]}


@pytest.mark.parametrize("name", ["..", ".", "a/../b", "a/."])
def test_a_name_that_a_url_would_rewrite_is_refused(server, name):
    assert server.post("/v1/prefixes", status=400, name=name, prompt="hi")["error"]["param"] == "name"


@pytest.mark.parametrize(
    "name", ["a\n", "a\nb", "a/", "/a", "a//b", "a?b#c", "%2e%2e", "...", " ", "\0", "é"]
)
def test_any_other_name_removes_its_own_pin_alone(actor, name):
    for each in ("a", name):
        actor.post("/v1/prefixes", name=each, prompt="hi")
    assert actor.http.delete(f"/v1/prefixes/{quote(name)}").json()["name"] == name
    assert pin_names(actor) == {"a"}


def test_a_stored_pin_comes_back_and_can_be_removed_whatever_its_name(chat_model, tmp_path):
    flags = ["--cache-tokens", 256, "--disk-cache", tmp_path]
    any_name = (
        "from trunkline.frontend.pins import names\n"
        "names._DOT_SEGMENTS.clear()"  # as when such names were taken
    )
    with Server(chat_model, *flags, setup=any_name) as server:
        for name in ("..", "kept"):
            server.post("/v1/prefixes", name=name, prompt="hi")
    with Server(chat_model, *flags) as server:
        assert server.http.delete("/v1/prefixes", params={"name": ""}).status_code == 404
        assert server.http.delete("/v1/prefixes", params={"name": ".."}).json()["name"] == ".."
        assert pin_names(server) == {"kept"}
