"""What a flush or a NaN takes from the cache, and what it must not leave or take."""

import pytest

from tests.scheduler.test_order import prompt
from tests.simulation.fakes import POISON
from tests.simulation.world import World
from trunkline.records import PinRequest


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["waiting", "in its prompt", "decoding"])
def test_a_request_that_is_open_at_a_flush_leaves_nothing(steps):
    world = World(storage=True)
    world.submit(prompt(100, 0), 9)
    world.step(steps)
    world.flush()
    world.run_until_idle()
    assert (world.stats.device_tokens, world.storage.rows) == (0, {})


def test_a_flush_is_not_undone_by_a_pin_that_has_yet_to_take_hold():
    world = World(pin_tokens=500)
    world.submit(prompt(100, 0), pins=(PinRequest(80),))
    world.step()
    world.flush()
    world.run_until_idle()
    assert (world.stats.device_tokens, world.stats.pinned_tokens) == (0, 0)


def test_a_request_that_repeats_a_flushed_one_leaves_nothing():
    world = World()
    flushed = world.ask(prompt(20, 0))
    world.flush()
    later = world.ask(prompt(30, 1))
    world.read_ahead(flushed, prompt(25, 0))
    world.read_ahead(later, prompt(35, 1))
    world.run_until_idle()
    assert world.stats.device_tokens == 35


def test_a_nan_after_a_cached_prefix_costs_the_others_nothing():
    world = World()
    chats = [prompt(50, 0) + prompt(10, mark) for mark in (1, 2)]
    for chat in chats:
        world.ask(chat)
    before = world.stats.device_tokens
    assert world.ask([*prompt(40, 0), 1, POISON, 1]).failure == "not_finite"
    assert world.stats.device_tokens == before
    assert [world.ask(chat).cache.cached_tokens for chat in chats] == [59, 59]
