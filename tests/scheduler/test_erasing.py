"""What a flush or a NaN takes from the cache, and what it must not leave or take."""

from unittest.mock import Mock

import pytest

from tests.scheduler.test_order import prompt
from tests.simulation.fakes import POISON, InjectedError
from tests.simulation.world import World
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.plan import DraftNeeds
from trunkline.records import PinRequest


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["waiting", "in its prompt", "decoding"])
def test_a_request_that_is_open_at_a_flush_leaves_nothing(steps):
    world = World(storage=True)
    world.submit(prompt(100, 0), 9)
    world.step(steps)
    world.flush()
    world.run_until_idle()
    assert (world.stats.device_tokens, world.storage.rows) == (0, {})


@pytest.mark.parametrize("late", [False, True], ids=["still waiting", "stamped before a relayed flush"])
def test_a_request_that_is_admitted_after_its_flush_leaves_nothing(late):
    world = World(storage=True, policy=Adaptive, pin_tokens=500, drafts=DraftNeeds(1, 1, recalled_tokens=99))
    if late:
        world.flush()
    call = world.submit(prompt(100, 0), 9, pins=(PinRequest(80),), late=late)
    if not late:
        world.flush()
    world.run_until_idle()
    scheduler = world.engine.scheduler
    assert (len(call.outputs[0]), world.stats.device_tokens, world.storage.rows) == (9, 0, {})
    assert [history.tokens for history in (scheduler.misses.history, *world.cache.histories)] == [0, 0]
    assert not scheduler._drafts._outputs


def test_a_failed_step_fails_only_its_own_requests():
    world = World(budget=(32, 32))
    failing, waiting = (world.submit([*prompt(100, 0), mark]) for mark in (1, 2))
    world.step()
    world.runner.fault_rate = 1
    world.step()
    world.runner.fault_rate = 0
    world.run_until_idle()
    assert (failing.failure, waiting.failure, len(waiting.outputs[0])) == ("internal", None, 1)


def test_a_command_that_cannot_be_handled_fails_alone(monkeypatch):
    world = World()
    running = world.submit(prompt(20, 0), 9)
    with monkeypatch.context() as patch:
        patch.setattr(world.cache, "resumable_length", Mock(side_effect=InjectedError))
        broken = world.submit(prompt(20, 1))
    world.run_until_idle()
    assert (broken.failure, len(running.outputs[0])) == ("internal", 9)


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
