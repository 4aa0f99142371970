"""Pins that are kept on disk: their room, their protection, and what a change to one costs."""

import sqlite3
import sys
from array import array
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.tiers.disk_rig import HOME, SEGMENT, SEGMENT_BYTES, Rig, pinning, text, true_state
from trunkline.records import NamedPin, Namespace
from trunkline.tier_jobs import ChangePin, CheckRoom, Save
from trunkline.tiers.disk.index import LOG_BYTES

ROOM = 10 * SEGMENT_BYTES + LOG_BYTES + 20_000  # for ten segments and their pins' records


def saving(rig, tokens, namespace=HOME):
    slots = np.arange(len(tokens), dtype=np.int32)
    for pool, rows in zip(rig.rows.device, true_state(namespace, tokens), strict=True):
        pool[slots] = rows
    return Save(namespace, array("i", tokens), slots, slots[:0])


def keeping(rig, name, tokens, namespace=HOME):
    pin = NamedPin(namespace, name, array("i", tokens), None, "disk", name.encode())
    return replace(pinning(pin), state=saving(rig, tokens, namespace))


def keep(rig, *arguments):
    rig.tier.submit(job := keeping(rig, *arguments))
    return rig.wait(job)


@pytest.fixture
def small(tmp_path):
    rig = Rig(tmp_path, ROOM)
    yield rig
    rig.tier.close()


def test_pins_fill_the_tier_and_the_next_is_refused_until_one_goes(small):
    documents = [text(number, 2 * SEGMENT - 9) for number in range(6)]
    small.save(text(9, 8 * SEGMENT))
    results = [keep(small, str(number), tokens) for number, tokens in enumerate(documents)]
    assert [result.is_full for result in results] == [False] * 5 + [True]
    small.tier.submit(check := CheckRoom(results[-1].job.pin))
    assert small.wait(check).refusal == results[-1].refusal
    for number in range(20, 30):
        small.save(documents[number % 5] + text(number, 3 * SEGMENT))
    small.restart()
    assert [small.load(tokens) for tokens in documents] == [2 * SEGMENT - 9] * 5 + [0]
    assert small.named_pins() == [result.job.pin for result in results[:5]]
    assert small.stored_bytes() <= ROOM
    small.change(ChangePin("", "0"))
    assert keep(small, "5", documents[5]).refusal is None
    assert [small.load(tokens) for tokens in documents] == [0] + [2 * SEGMENT - 9] * 5


def test_shared_segments_count_once_and_a_replacement_may_use_its_own_room(small):
    first, second = text(0, 9 * SEGMENT), text(1, 9 * SEGMENT)
    assert keep(small, "a", first).refusal is None
    assert keep(small, "b", first[:-1]).refusal is None
    assert keep(small, "a", second).is_full
    small.change(ChangePin("", "b"))
    assert keep(small, "a", second).refusal is None
    assert small.load(second) == len(second)


def test_each_tenant_has_its_share(small):
    small.restart(tenants=2)
    results = [
        keep(small, name, text(n, 4 * SEGMENT), Namespace(name[0]))
        for n, name in enumerate(["a1", "a2", "b"])
    ]
    assert [result.is_full for result in results] == [False, True, False]


def test_a_pin_whose_state_cannot_be_written_is_not_made_and_takes_no_room(small, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    old = keep(small, "a", text(0, 2 * SEGMENT)).job.pin
    with monkeypatch.context() as patch:
        patch.setattr(small.tier._store._folder, "write", refuse)
        assert "No space" in keep(small, "a", text(1, 9 * SEGMENT)).refusal
    assert keep(small, "b", text(2, 8 * SEGMENT)).refusal is None
    assert (small.named_pins()[0], small.load(old.tokens)) == (old, 2 * SEGMENT)


def test_a_start_with_less_room_takes_it_from_the_devices_pins_first(small):
    kept, other = text(0, 4 * SEGMENT), text(1, 4 * SEGMENT)
    keep(small, "kept", kept)
    small.save(other)
    small.change(pinning(NamedPin(HOME, "other", array("i", other), None)))
    small.restart(max_bytes=ROOM - 4 * SEGMENT_BYTES)
    assert (small.load(kept), small.load(other)) == (len(kept), 2 * SEGMENT)


def test_a_change_and_an_eviction_do_as_much_work_beside_many_pins_as_beside_one(rig):
    def calls_made(number):
        store, calls = rig.tier._store, []
        jobs = keeping(rig, "new", text(number, 5)), ChangePin("", "new")
        store.catalog.shrink(0)
        sys.setprofile(lambda *_: calls.append(1))
        try:
            for job in jobs:
                store.change_pin(job)
            store.catalog.shrink(0)
        finally:
            sys.setprofile(None)
        return len(calls)

    keep(rig, "0", text(0, 5))
    beside_one = calls_made(1000)
    for number in range(1, 300):
        keep(rig, str(number), text(number, 5))
    assert calls_made(1001) < 1.3 * beside_one


def test_an_index_without_the_pins_details_opens_whole(rig):
    def as_first_released():
        with closing(sqlite3.connect(rig.index())) as index:
            index.executescript("DROP TABLE pin_details; DROP TABLE stamps;")

    rig.save(tokens := text(0, SEGMENT + 5))
    pins = rig.pin(tokens, tokens[:9])
    rig.restart(as_first_released)
    assert (rig.named_pins(), rig.load(tokens)) == (pins, len(tokens))
    assert not list(rig.folder.rglob("index.damaged"))


def test_a_prefill_in_progress_is_saved_only_as_far_as_it_is_finite(rig):
    class Finite:
        def kv(self, state):
            return bool(state[0].isfinite().all())

    rig.restart(finite=Finite())
    job = replace(saving(rig, tokens := text(0, 3 * SEGMENT)), in_progress=True)
    rig.rows.device[0][SEGMENT + 1] = torch.nan
    rig.tier.submit(job)
    rig.wait(job)
    assert rig.load(tokens) == SEGMENT
