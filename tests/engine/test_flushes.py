"""A flush takes effect at once, is freed in slices, and waits for no step and no other tenant."""

import pytest

from tests.simulation.world import World
from trunkline.cache import erased
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.messages import Done
from trunkline.records import Namespace


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(erased, "SLICE_NODES", 4)
    world = World(device=40, policy=Adaptive)
    for index in range(100, 200):
        world.ask([index // 10 + 100, index], tenant="large")
    for index in range(100, 108):
        world.ask([index], tenant="small")
    return world


def test_the_histories_are_forgotten_at_once_and_freed_in_slices(world):
    histories = [world.engine.scheduler.misses.history, *world.cache.histories]
    before = [history.tokens for history in histories]
    world.flush("large")
    assert [set(history.tree.roots) for history in histories] == [{Namespace("small")}] * 2
    while not world.replies:
        after = [history.tokens for history in histories]
        assert all(0 <= old - new <= 2 * 4 for old, new in zip(before, after, strict=True))
        before = after
        world.step()
    assert [history.tokens for history in histories] == [8, 8]


def test_a_small_flush_is_answered_before_another_tenants_large_one(world):
    world.flush("small")
    world.flush("large")
    world.step(3)
    assert world.replies == [Done(108)]
    assert world.engine.busy
    world.run_until_idle()
    assert (world.replies, world.stats.device_tokens) == ([Done(108), Done(109)], 0)


def test_a_flush_does_not_wait_for_a_running_step_but_its_answer_does(monkeypatch):
    world = World(lookahead=1)
    call = world.submit([1] * 20, 50)
    world.step(10)
    with monkeypatch.context() as patch:
        patch.setattr(world.runner, "work", lambda: None)  # the device is stuck
        world.step(3)
        world.hang_up(call)
        world.flush()
        world.step(3)
        assert not world.replies
    while not world.replies:
        world.step()
    assert world.stats.device_tokens == 0
