"""A short request does not wait for a long one to end. Waits are counted in steps of the fake model."""

import pytest

from tests.scheduler.test_order import prompt
from tests.simulation.world import World
from trunkline.plan import MAX_RUNNING, DraftNeeds, StateNeeds
from trunkline.records import Sampling


def steps_until_done(world, call):
    began = len(world.runner.steps)
    while not call.done:
        world.step()
    return len(world.runner.steps) - began


@pytest.mark.parametrize(
    "options",
    [{}, {"lookahead": 1}, {"storage": True}, {"drafts": DraftNeeds(2, 2)}, {"states": StateNeeds(4, 2, 16)}],
    ids=["plain", "planned ahead", "storage", "drafts", "sequence state"],
)
def test_preempted_choices_do_not_keep_a_short_request_out_of_memory(options):
    world = World(device=200, page_size=4, **options)
    long = world.submit(prompt(4, 0), sampling=Sampling(190, seed=0), choices=8)
    for mark in range(1, 12):
        world.step(7)
        assert steps_until_done(world, world.submit(prompt(8, mark), 4)) <= 12
    assert world.stats.preemptions
    assert not long.done
    world.run_until_idle()


def test_a_reply_of_unknown_length_goes_ahead_of_many_choices_and_stays_ahead():
    world = World(device=400)
    world.submit(prompt(4, 0), sampling=Sampling(150, seed=0), choices=16)
    world.step(5)
    assert steps_until_done(world, world.submit(prompt(8, 1), 150)) <= 155


def test_a_reply_whose_limit_is_the_whole_context_does_not_wait_for_a_list_in_every_place():
    world = World(device=12_000, budget=(2048, 2048))
    listed = [world.submit(prompt(1, mark), 30, batch_size=MAX_RUNNING) for mark in range(MAX_RUNNING)]
    world.step(3)
    chat = world.submit([9, 9, 9], sampling=Sampling(11_000, temperature=0, stop_tokens=frozenset(range(99))))
    assert steps_until_done(world, chat) <= 3
    assert not any(call.done for call in listed)


@pytest.mark.parametrize("choices", [1, 64], ids=["one", "many"])
def test_long_requests_in_every_place_make_room(choices):
    world = World(device=40_000, budget=(2048, 2048))
    longs = [world.submit(prompt(2, n), 400, tenant="ab"[n % 2]) for n in range(MAX_RUNNING)]
    world.step(3)
    assert world.stats.running == MAX_RUNNING
    assert steps_until_done(world, world.submit(prompt(8, 999), 1, choices=choices, tenant="a")) <= 3
    assert not any(call.done for call in longs)


def test_a_tenant_that_is_out_of_places_displaces_only_its_own():
    world = World(states=StateNeeds(4, 2, 16))
    own = [world.submit(prompt(2, n), 100, tenant="a") for n in range(3)]
    other = world.submit(prompt(2, 0), 100, tenant="b")
    world.step(3)
    assert steps_until_done(world, world.submit(prompt(8, 9), 5, tenant="a")) <= 7
    assert len(own[-1].outputs[0]) < len(other.outputs[0]) == len(own[0].outputs[0])


def test_a_lone_request_goes_ahead_of_a_list_of_prompts():
    world = World(states=StateNeeds(4, 2, 16))
    for mark in range(20):
        world.submit(prompt(2, mark), 30, batch_size=20)
    world.step(3)
    assert steps_until_done(world, world.submit(prompt(8, 99), 30)) <= 33


def test_a_short_request_passes_a_large_one_that_waits_for_memory():
    world = World(device=300, budget=(300, 300))
    world.submit(prompt(20, 0), 250)
    world.step()
    large = world.submit(prompt(290, 1), 9)
    for mark in range(2, 30):
        assert steps_until_done(world, world.submit(prompt(8, mark), 2)) <= 3
    assert (large.done, world.stats.preemptions) == (False, 0)
    world.run_until_idle()


def test_nobody_is_displaced_for_an_equal_or_for_what_is_less_urgent_or_cannot_fit():
    world = World(device=400, states=StateNeeds(3, 2, 16), budget=(400, 400))
    world.submit(prompt(200, 0), 60)
    world.submit(prompt(2, 1), 60)
    world.step(3)
    for call in ({"max_tokens": 60}, {"priority": 1}):
        world.submit(prompt(8, 2), **call)
    world.submit(prompt(250, 3))
    world.step(20)
    assert (world.stats.running, world.stats.preemptions) == (2, 0)


def test_a_flood_of_short_requests_starves_no_long_one():
    world = World(device=150, states=StateNeeds(6, 2, 16))
    longs = [world.submit(prompt(2, mark), 60) for mark in range(5)]
    world.step(2)
    for mark in range(5, 300):
        world.submit(prompt(4, mark), 5)
        world.step()
    assert all(call.done for call in longs)
