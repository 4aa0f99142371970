"""Work is counted in calls, never in time."""

import gc
import sys
from array import array

import pytest

from tests.cache.workloads import open_cache
from tests.simulation.world import World
from trunkline.cache import erased
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.eviction.interface import Lru
from trunkline.cache.tree import Node, ReuseRecord
from trunkline.messages import Abort, Done
from trunkline.records import Namespace, PinRequest
from trunkline.scheduler.sequence import ScheduledRequest, Sequence


def calls_of(work):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(events)


def test_an_arrival_and_a_cancel_do_not_sort_the_queue_again():
    def calls_with(waiting):
        world = World(device=100)
        world.submit([0] * 20, 60)
        world.step(3)
        for index in range(waiting):
            world.submit([index + 1] * 90)
        world.step()
        return calls_of(lambda: (world.engine.handle(Abort(1)), world.submit([1] * 90), world.engine.step()))

    assert calls_with(500) < 1.3 * calls_with(50)


def test_one_pins_expiry_does_not_visit_the_others():
    def calls_with(pins):
        cache = open_cache(Lru(), pins, pin_tokens=pins)
        for index in range(pins):
            path = cache.acquire(Namespace(), array("i", [index]), ReuseRecord())
            path.advance(1)
            cache.pins.add(path.tip, PinRequest(1, ttl=index))
            cache.release(path)
        calls = calls_of(cache.pins.expire)
        assert cache.pins.charged[""] == pins - 1
        return calls

    assert calls_with(500) < 1.3 * calls_with(50)


def test_a_request_that_keeps_nothing_does_not_visit_every_salt():
    def calls_with(salts):
        cache = open_cache(Adaptive(), salts)
        for salt in range(salts):
            path = cache.acquire(Namespace("", str(salt)), array("i", [1]), ReuseRecord())
            path.advance(1)
            cache.release(path)
        return calls_of(lambda: cache.forget("", "7"))

    assert calls_with(500) < 1.3 * calls_with(50)


@pytest.mark.parametrize("salted", [False, True])
def test_a_flush_does_not_visit_the_siblings_of_a_pin(monkeypatch, salted):
    def lines_with(siblings):
        cache = open_cache(Lru(), siblings, pin_tokens=1)
        for index in range(siblings):
            path = cache.acquire(Namespace("", str(index) * salted), array("i", [index]), ReuseRecord())
            path.advance(1)
            cache.pins.add(path.tip, PinRequest(1))
            cache.release(path)
        lines = []

        def trace(*_):
            lines.append(None)
            return trace

        sys.settrace(trace)
        try:
            cache.forget("")
        finally:
            sys.settrace(None)
        assert len(cache.tree.roots) == 1
        return len(lines)

    monkeypatch.setattr(erased, "SLICE_NODES", 4)
    assert lines_with(500) < 1.3 * lines_with(50)


def test_a_flush_takes_effect_at_once_and_frees_a_large_tree_in_slices(monkeypatch):
    monkeypatch.setattr(erased, "SLICE_NODES", 4)
    world = World(device=100, host=40)
    for index in range(100, 230):
        world.ask([index // 10, index])
    world.flush()
    assert not world.cache.tree.roots
    assert world.stats.device_tokens + world.stats.host_tokens > 120
    world.step()
    assert not world.replies
    assert world.ask([22, 229, *[5] * 58]).cache.cached_tokens == 0  # needs slots that are not swept yet
    assert (world.stats.device_tokens, world.stats.host_tokens) == (60, 0)
    assert [type(reply) for reply in world.replies] == [Done]


def test_the_bookkeeping_leaves_no_cycles_for_the_collector_which_may_have_frozen_them():
    world = World(device=80, host=40, pin_tokens=30, policy=Adaptive)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for index in range(12):
            world.submit([0] * index + [1, 2] * 5, 12, choices=2, pins=(PinRequest(4),), use_cache=index != 5)
        world.run_until_idle()
        world.flush()
        world.run_until_idle()
        gc.collect()
        assert not [item for item in gc.garbage if isinstance(item, Node | ScheduledRequest | Sequence)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
