"""Flushes and named pins reach every replica, and stay done."""

import threading
import time
from unittest.mock import ANY

import pytest

from tests.engine.rig import random_tokens
from tests.server.support import wait_until
from tests.tiers.disk_rig import named_pins
from trunkline import LLM
from trunkline.messages import Done, Failed, Flush
from trunkline.records import CacheUsage
from trunkline.tier_jobs import ChangePin
from trunkline.tiers.shared import notices as shared_notices
from trunkline.tiers.shared import pins as shared_pins
from trunkline.tiers.shared import sync
from trunkline.tiers.shared import tier as shared
from trunkline.tiers.shared.flush_record import FlushRecord

DOCUMENT = random_tokens(600, 0)
OTHER = random_tokens(300, 1)
pytestmark = pytest.mark.usefixtures("patience")


def in_memory(replica):
    return replica.stats.device_tokens


def test_a_flush_erases_all_but_pins_everywhere(replica, store, oracle, tmp_path):
    one, other = replica(), replica(disk_cache=tmp_path / "disk")
    one.ask(DOCUMENT)
    one.pin("manual", DOCUMENT[:180])
    other.wait_until(other.pins)
    other.ask(DOCUMENT)
    assert store.holds(DOCUMENT[180:188])
    assert one.flush() == Done(ANY)
    assert store.holds(DOCUMENT[172:180])
    assert not any(store.holds(DOCUMENT[at : at + 8]) for at in range(180, 590, 50))
    other.wait_until(lambda: in_memory(other) == 180)
    reply = other.ask(DOCUMENT)
    assert reply.cache == CacheUsage(device=180, pinned_tokens=180)
    reply.assert_matches(oracle)
    assert replica().stats.prefill_tokens == 1  # a later starter loads the pin


def test_a_replica_that_has_not_heard_of_a_flush_cannot_undo_it(replica, store, monkeypatch):
    one, deaf = replica(), replica()
    deaf.ask(DOCUMENT)
    missed = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(deaf.tier.sync, "exchange", missed.set)
        missed.wait()
        one.flush()
        assert deaf.ask(DOCUMENT).cache.device == 599
        assert not store.holds(DOCUMENT[:8])
    deaf.wait_until(lambda: not in_memory(deaf))


def test_a_replica_that_was_away_catches_up_once(replica, tmp_path):
    one, away = replica(), replica(disk_cache=tmp_path)
    away.ask(DOCUMENT)
    away.pin("manual", OTHER)
    away.engine.close()
    one.wait_until(one.pins)
    one.unpin("manual")
    one.flush()
    back = replica(disk_cache=tmp_path)
    assert (back.pins(), back.ask(DOCUMENT).cache) == ({}, CacheUsage())
    back.engine.close()
    assert replica(disk_cache=tmp_path).ask(DOCUMENT).cache.disk == 599


def test_notices_outlive_the_store(replica, store, monkeypatch):
    one, other = replica(), replica()
    other.ask(DOCUMENT)
    one.pin("manual", OTHER)
    store.kill()
    with monkeypatch.context() as patch:
        patch.setattr(shared, "PATIENCE_SECONDS", 0.1)
        assert one.flush() == Failed(ANY, "not_erased", ANY)
    store.start()
    other.wait_until(lambda: other.pins() and in_memory(other) == len(OTHER))
    assert replica().pins() == {"manual": 300}


def test_a_pin_is_replaced_and_removed_everywhere(replica):
    one, other = replica(), replica()
    one.pin("manual", DOCUMENT)
    other.wait_until(lambda: other.pins() == {"manual": 600})
    assert other.ask([*DOCUMENT, 1]).cache == CacheUsage(device=600, pinned_tokens=600)
    other.pin("manual", OTHER)
    one.wait_until(lambda: one.pins() == {"manual": 300})
    assert replica().pins() == {"manual": 300}
    one.unpin("manual")
    other.wait_until(lambda: not other.pins())
    assert (other.stats.pinned_tokens, replica().pins()) == (0, {})


def test_a_server_that_starts_after_a_flush_still_caches(replica, store, llama):
    """It applies that flush before its front end is listening, and the two must agree on the epoch."""
    replica().flush()
    with LLM(llama, shared_cache=store.url, load_format="dummy", cache_tokens=2048, threads=1) as llm:
        assert [llm.generate(OTHER, max_tokens=1).cached_tokens for _ in range(2)] == [0, len(OTHER) - 1]


def test_a_save_asked_for_as_a_flush_is_heard_cannot_undo_it(replica, store, monkeypatch):
    one, other = replica(), replica()
    jobs, resume = other.tier._jobs, threading.Event()
    lacks = jobs.store.lacks
    monkeypatch.setattr(jobs.store, "lacks", lambda *arguments: resume.wait() and lacks(*arguments))
    first = other.submit(OTHER[:50], 1)  # its save holds up the next
    wait_until(lambda: other.step() or first.finish_reasons)
    launch = other.runner.launch

    def flush_meanwhile(spans):
        one.flush()
        wait_until(lambda: other.tier.sync._flush_notices)
        return launch(spans)

    monkeypatch.setattr(other.runner, "launch", flush_meanwhile)
    second = other.submit(DOCUMENT[:100], 1)
    wait_until(lambda: other.step() or second.finish_reasons)
    wait_until(lambda: other.step() or other.tier.sync.flush_stamp(""))
    resume.set()
    other.finish()
    assert not store.payloads()


def test_an_unpin_and_a_flush_pass_a_full_store(replica, store):
    one, other = replica(), replica()
    one.pin("manual", DOCUMENT)
    other.wait_until(lambda: in_memory(other) == 600)
    store.client.config_set("maxmemory", 1)
    one.unpin("manual")
    assert one.flush() == Done(ANY)
    other.wait_until(lambda: not in_memory(other))
    assert not store.holds(DOCUMENT[:8])


@pytest.mark.parametrize("command", ["hset", "scan"])
def test_a_flush_that_the_store_refuses_is_reported_and_done_later(replica, store, command):
    one = replica()
    one.ask(DOCUMENT)
    store.client.execute_command("ACL", "SETUSER", "default", f"-{command}")
    assert one.flush() == Failed(ANY, "not_erased", ANY)
    store.client.execute_command("ACL", "SETUSER", "default", f"+{command}")
    wait_until(lambda: one.tier.sync.flush_stamp("") and not store.payloads())


def test_a_flush_spares_another_models_pin_until_it_is_removed_for_all_models(replica, store):
    old = replica(dtype="bfloat16")
    old.ask(DOCUMENT)
    old.pin("manual", DOCUMENT[:180])
    old.engine.close()
    new = replica()
    assert not new.unpin(None).pins
    assert new.flush() == Done(ANY)
    assert not store.holds(DOCUMENT[180:188])
    back = replica(dtype="bfloat16")
    assert (back.pins(), back.stats.prefill_tokens) == ({"manual": 180}, 1)
    assert [pin.name for pin in new.unpin("manual", all_models=True).pins] == ["manual"]
    back.wait_until(lambda: not back.pins())
    new.flush()
    assert not store.holds(DOCUMENT[:8])


def test_a_flush_spares_a_pin_that_its_replica_has_no_room_for(replica):
    one, cramped = replica(), replica(pin_budget=0.01)
    one.pin("manual", DOCUMENT)
    assert cramped.flush() == Done(ANY)
    assert replica().stats.prefill_tokens == 1


def test_a_flush_erases_what_another_replica_has_just_unpinned(replica, store, monkeypatch):
    monkeypatch.setattr(sync, "_SWEEP_PATIENCE_SECONDS", 60)
    one, other = replica(), replica()
    one.pin("manual", DOCUMENT)
    other.wait_until(lambda: in_memory(other) == 600)
    missed = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(other.tier.sync, "exchange", missed.set)
        missed.wait()
        one.unpin("manual")
        other.engine.handle(Flush(1000, ""))
    other.finish()
    assert Done(1000) in other.answers
    assert (in_memory(other), store.holds(DOCUMENT[:8])) == (0, False)


@pytest.mark.parametrize("fault", ["away", "refusing"])
def test_a_change_that_the_store_does_not_take_is_made_nowhere(replica, store, tmp_path, fault):
    one = replica(disk_cache=tmp_path / "disk")
    one.pin("manual", DOCUMENT)
    if fault == "away":
        store.kill()
    else:
        store.client.execute_command("ACL", "SETUSER", "default", "-hset")
    assert [one.pin(name, OTHER).failure for name in ("manual", "new")] == ["not_stored"] * 2
    assert one.unpin("manual") == Failed(ANY, "not_stored", ANY)
    assert one.pins() == {"manual": 600}
    assert [len(pin.tokens) for pin in named_pins(one.engine._storage._disk)] == [600]
    if fault == "refusing":
        assert replica().pins() == {"manual": 600}


def test_a_pin_that_is_in_use_outlives_its_notice_across_a_restart(replica, tmp_path, monkeypatch):
    one = replica(disk_cache=tmp_path)
    one.pin("manual", DOCUMENT, ttl=3600)
    monkeypatch.setattr(shared_pins, "age_seconds", lambda stamp: 3601)
    one.engine.close()
    assert (replica().pins(), replica(disk_cache=tmp_path).pins()) == ({}, {"manual": 600})


def test_a_record_of_flushes_that_cannot_be_read_now_erases_nothing(replica, tmp_path, monkeypatch):
    one = replica(disk_cache=tmp_path)
    one.flush()
    one.ask(DOCUMENT)
    one.engine.close()
    with monkeypatch.context() as patch:
        patch.setattr(FlushRecord, "read", lambda record: False)
        back = replica(disk_cache=tmp_path)
        assert back.ask(DOCUMENT[:200]).cache.disk == 0  # it may have missed a flush
    back.wait_until(lambda: back.tier.sync.record.is_read)
    assert back.ask(DOCUMENT).cache.disk == 399


def test_a_pin_that_is_made_again_comes_back_where_it_had_lapsed(replica):
    one, other = replica(), replica()
    one.pin("manual", DOCUMENT, ttl=3600)
    other.wait_until(lambda: other.stats.pinned_tokens)
    other.engine.scheduler.cache.pins.clock = lambda: time.monotonic() + 3601
    assert not other.pins()
    one.pin("manual", DOCUMENT, ttl=3600)
    other.wait_until(lambda: other.stats.pinned_tokens == 600)


def test_a_lapsed_pin_leaves_nothing_behind(replica, store):
    one, cramped = replica(), replica(pin_budget=0.01)
    one.pin("manual", DOCUMENT, ttl=2)
    cramped.wait_until(cramped.pins)
    cramped.wait_until(lambda: not cramped.pins())
    one.wait_until(lambda: not one.pins())
    one.flush()
    wait_until(lambda: not store.holds(DOCUMENT[:8]))
    assert not cramped.engine.named_pins.busy


def test_a_pin_on_its_way_does_not_undo_an_unpin(replica):
    one, other = replica(), replica()
    one.pin("manual", DOCUMENT)
    wait_until(lambda: other.step() or other.engine.scheduler.requests)
    assert [pin.name for pin in other.unpin("manual").pins] == ["manual"]
    assert not other.pins()
    one.wait_until(lambda: not one.pins())


@pytest.mark.parametrize("first", ["stale", "current"])
def test_the_later_change_wins_after_the_store_has_been_lost(replica, store, tmp_path, first):
    stale, current = replica(disk_cache=tmp_path / "stale"), replica(disk_cache=tmp_path / "current")
    for name in ("replaced", "removed", "made brief"):
        stale.pin(name, DOCUMENT)
    stale.engine.close()
    current.wait_until(lambda: len(current.pins()) == 3)
    current.pin("replaced", OTHER)
    current.pin("made brief", OTHER[:20], ttl=3600)
    current.unpin("removed")
    current.engine.close()
    store.client.flushall()

    folders = sorted(["stale", "current"], key=lambda name: name != first)
    both = [replica(disk_cache=tmp_path / name) for name in folders]
    for each in both:
        each.wait_until(lambda each=each: each.pins() == {"replaced": 300, "made brief": 20})
    for each in both:
        each.engine.close()
    store.client.flushall()
    assert replica(disk_cache=tmp_path / "stale").pins() == {"replaced": 300, "made brief": 20}


def test_no_number_or_age_of_removals_hides_a_change(replica, store, tmp_path, monkeypatch):
    away, one = replica(disk_cache=tmp_path), replica()
    away.pin("old", DOCUMENT)
    away.engine.close()
    one.wait_until(one.pins)
    one.unpin("old")
    monkeypatch.setattr(shared_pins, "age_seconds", lambda stamp: 1e9)
    notices = shared_notices.Notices(one.connection, one.tier.sync._tenants[""].pins.notices.key)
    names = [str(number) for number in range(4200)]
    shared_pins.PinNotices(notices, "", 0).change(ChangePin("", None, known_names=names))
    for name in "abcdefgh":
        one.pin(name, OTHER[:20])
    back = replica(disk_cache=tmp_path)
    back.wait_until(lambda: back.pins() == dict.fromkeys("abcdefgh", 20))

    unchanged = shared_notices.read_stamps(one.connection, [notices])[notices]
    assert len(unchanged) == 1 + 4200 + 8
    assert shared_notices.read_stamps(one.connection, [notices])[notices] is unchanged  # and not sent again
    one.pin("a", OTHER)
    back.wait_until(lambda: back.pins()["a"] == 300)
