"""Whatever becomes of the store, requests get transformers' answer."""

import threading
import traceback
from random import Random

import pytest
import redis

from tests.engine.rig import random_tokens
from tests.server.support import Server, save_tiny_chat_model, wait_until
from tests.tiers.shared_rig import PASSWORD
from trunkline.errors import StartupError
from trunkline.settings import Settings
from trunkline.tiers.shared import connection

DOCUMENT = random_tokens(600, 0)


def assert_shares_again(one, other):
    wait_until(lambda: one.connection.up and other.connection.up)
    for seed in range(100, 200):
        one.ask(prompt := random_tokens(200, seed))
        if other.ask(prompt).cache.shared == 199:
            return
    raise AssertionError("nothing was shared")


def test_a_frozen_store_is_left_behind(replica, store, oracle, monkeypatch):
    monkeypatch.setattr(connection, "_SOCKET_SECONDS", 3600)  # so no socket's timeout ends the wait
    one, other = replica(), replica()
    one.ask(DOCUMENT)
    store.freeze()
    for reply in (other.ask(DOCUMENT), replica().ask(DOCUMENT)):
        assert reply.cache.shared == 0
        reply.assert_matches(oracle)
    store.thaw()
    assert_shares_again(one, other)


def test_a_killed_store_is_used_again_when_it_restarts(replica, store, oracle):
    one, other = replica(), replica()
    one.ask(DOCUMENT)
    store.kill()
    other.ask(DOCUMENT).assert_matches(oracle)
    store.start()
    assert_shares_again(one, other)


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-random"])
def test_a_full_store_costs_only_hits(replica, store, oracle, policy):
    one, other = replica(), replica()
    store.client.config_set("maxmemory-policy", policy)
    store.client.config_set("maxmemory", store.client.info("memory")["used_memory"] + 400_000)
    for seed in range(5):
        for asked in (one, other):
            asked.ask(random_tokens(700, seed)).assert_matches(oracle)
    assert len(store.payloads()) < 5 * 6
    one.flush()
    assert not store.payloads()


def flip(client, key, _):
    client.setbit(key, bit := 8 * client.strlen(key) - 2, not client.getbit(key, bit))


DAMAGE = {
    "flipped": flip,
    "truncated": lambda client, key, _: client.set(key, client.get(key)[:-1]),
    "empty": lambda client, key, _: client.set(key, b""),
    "swapped": lambda client, key, other: client.set(key, other),
    "huge": lambda client, key, _: client.set(key, bytes(2**22)),
    "wrong type": lambda client, key, _: (client.delete(key), client.rpush(key, "x")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_payloads_are_misses_and_are_published_again(replica, store, oracle, damage):
    one = replica()
    one.ask(random_tokens(128, 1), 1)
    [spare] = store.payloads()
    one.ask(DOCUMENT, 1)
    for key in set(store.payloads()) - {spare}:
        DAMAGE[damage](store.client, key, store.client.get(spare))
    replies = [replica().ask(DOCUMENT, 1) for _ in range(2)]
    assert [reply.cache.shared for reply in replies] == [0, 599]
    for reply in replies:
        reply.assert_matches(oracle)


def test_noise_in_every_key_harms_no_answer_and_no_pin(replica, store, oracle):
    one = replica()
    one.flush()
    one.pin("manual", DOCUMENT[:200])
    one.ask(DOCUMENT)
    for key in store.client.keys("*"):
        store.client.set(key, Random(key).randbytes(100))
    other = replica()
    other.ask(DOCUMENT).assert_matches(oracle)
    other.wait_until(lambda: other.pins() == {"manual": 200})
    assert_shares_again(one, other)


def test_every_key_has_a_version_and_expires(replica, store):
    one = replica()
    one.flush()
    one.pin("manual", DOCUMENT)
    assert len(keys := store.client.keys()) > 5
    assert all(key.startswith(b"trunkline:1:") and store.client.ttl(key) != -1 for key in keys)


def test_the_engines_thread_never_uses_the_network(replica, monkeypatch):
    threads, send = set(), redis.Connection.send_packed_command

    def spy(*arguments, **options):
        threads.add(threading.current_thread().name)
        return send(*arguments, **options)

    monkeypatch.setattr(redis.Connection, "send_packed_command", spy)
    one = replica()
    one.pin("manual", DOCUMENT)
    one.unpin("manual")
    one.flush()
    assert threads == {"trunkline-shared"}


@pytest.mark.parametrize(
    "url", ["redis://:{}/x@host", "http://:{}@host", "redis://:[{}@host", "{}", "redis://:1?{}@h"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(StartupError, match="--shared-cache takes") as refusal:
        Settings(model="m", shared_cache=url.format(PASSWORD))
    assert PASSWORD not in str(refusal.value)


@pytest.mark.parametrize("option", ["socket_timeout=soon", "{}=1", "protocol=9"])
def test_a_bad_option_is_refused_without_being_quoted(store, option):
    with pytest.raises(StartupError, match="unknown option") as refusal:
        connection.StoreConnection(f"{store.url}?{option.format(PASSWORD)}")
    assert PASSWORD not in "".join(traceback.format_exception(refusal.value))


def test_a_server_counts_shared_hits_and_never_shows_the_password(replica, store, tmp_path):
    folder, prompt = save_tiny_chat_model(tmp_path / "model"), [4 + token % 200 for token in DOCUMENT]
    replica(folder).ask(prompt)
    with Server(folder, "--cache-tokens", 2048, env={"TRUNKLINE_SHARED_CACHE": store.url}) as server:
        assert server.complete(prompt)["cache"]["shared"] == 599
        assert server.metric("cached_tokens_total", source="shared") == 599
        store.client.config_set("requirepass", "changed")
        store.client.client_kill_filter(_type="normal")
        wait_until(lambda: "AuthenticationError" in server.log())
        assert server.complete(prompt[::-1])["cache"]["shared"] == 0
        shown = [server.http.get(path).text for path in ("/server_info", "/metrics", "/health", "/")]
        shown += [server.http.post("/flush_cache").text, server.ready_line, server.log()]
    assert PASSWORD not in "".join(shown)
