"""Reading ahead uses only what is spare. Time is counted by the fake model's steps and rows."""

from array import array
from dataclasses import replace

import pytest

from tests.scheduler.test_checkpoints import checkpoints
from tests.scheduler.test_order import prompt
from tests.simulation.fakes import POISON
from tests.simulation.world import World
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.messages import MAX_READ_AHEADS, Explain
from trunkline.plan import MAX_RUNNING, DraftNeeds, StateNeeds
from trunkline.records import CacheUsage, PinRequest

CHAT = prompt(10, 0)
TURN = CHAT + prompt(200, 1)
NEXT = TURN + prompt(5, 2)
STATEFUL = {"states": StateNeeds(4, 2, 1024)}
KINDS = {
    "plain": {},
    "planned ahead": {"lookahead": 1},
    "storage": {"storage": True},
    "drafts": {"drafts": DraftNeeds(2, 2)},
    "sequence state": STATEFUL,
}
every_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


def after_a_chat(**options):
    world = World(**{"budget": (128, 32)} | options)
    return world, world.ask(CHAT, 3, boundaries=(len(CHAT),))


def read_all(world):
    for _ in range(5000):
        if not world.stats.read_aheads:
            return
        world.step()
    raise AssertionError("the read-aheads never ended")


def rows(steps):
    return [sum(end - start for start, end in spans) for spans in steps]


@every_kind
def test_an_idle_engine_reads_in_short_steps_and_the_next_turn_hits(options):
    world, chat = after_a_chat(**options)
    began = len(world.runner.steps)
    world.read_ahead(chat, TURN, known=10)
    world.run_until_idle()
    assert rows(world.runner.steps[began:]) == [32] * 6 + [8]
    assert world.ask(NEXT).cache.device == len(TURN)


@every_kind
def test_a_reading_ends_beside_a_stream_and_is_no_request(options):
    world, chat = after_a_chat(**options)
    stream = world.submit(prompt(4, 9), 700)
    world.read_ahead(chat, TURN)
    world.step(20)
    assert (world.stats.running, world.stats.waiting, world.stats.read_aheads) == (1, 0, 1)
    assert world.stats.locked_tokens < 50 < 200 < world.cache.placement.held_tokens
    read_all(world)
    assert not stream.done
    assert world.ask(NEXT).cache.device == len(TURN)


@pytest.mark.parametrize("row_seconds", [0, 0.02, 0.2, 2])
def test_a_stream_loses_no_more_than_a_tenth_whatever_a_row_costs(row_seconds):
    world, chat = after_a_chat(row_seconds=row_seconds, device=4000)
    stream, began = world.submit(prompt(1, 9), 3000), world.busy_seconds()
    world.read_ahead(chat, TURN)
    read_all(world)
    world.step(30)  # the last rows are paid for afterwards
    assert not stream.done
    assert world.busy_seconds() - began <= 1.1 * len(stream.outputs[0]) * (1 + row_seconds)
    assert world.ask(NEXT).cache.device == len(TURN)


def test_one_stall_does_not_stop_reading_for_long():
    world, chat = after_a_chat(row_seconds=0)
    world.submit(prompt(1, 9), 900)
    world.read_ahead(chat, TURN)
    world.step()
    world.engine.scheduler.read_ahead._throttle.record_mixed_step(10**6)
    before = world.stats.prefill_tokens
    world.step(130)
    assert world.stats.prefill_tokens > before


def test_it_goes_on_when_every_step_has_a_prompt_but_never_takes_from_the_budget():
    world, chat = after_a_chat()
    world.read_ahead(chat, CHAT + prompt(20, 1))
    began = len(world.runner.steps)
    for mark in range(2, 22):
        world.submit(prompt(32, mark))
        world.step()
    assert rows(world.runner.steps[began:]) == [32] * 20
    for mark in range(22, 70):
        call = world.submit(prompt(8, mark))
        world.step()
        assert call.done
    assert not world.stats.read_aheads
    assert world.ask(CHAT + prompt(21, 1)).cache.device == 30


def first_token_delays(options, sizes, *, reads):
    world, chat = after_a_chat(**options)
    if reads:
        world.read_ahead(chat, TURN)
        while world.stats.prefill_tokens == len(CHAT):
            world.step()
    began = len(world.runner.steps)
    calls = [world.submit(prompt(size, 3 + n), 20, tenant="ab"[n % 2]) for n, size in enumerate(sizes)]
    while not all(call.done for call in calls):
        world.step()
    assert not world.stats.preemptions
    world.run_until_idle()
    assert not reads or world.ask(NEXT).cache.device == len(TURN), "it goes on afterwards"
    return [call.first_token_step - began for call in calls]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"device": 250}, [200]),
        ({"device": 250}, [20]),
        ({"device": 250, **STATEFUL}, [200]),
        (STATEFUL, [4] * 4),
        ({"device": 9000, "budget": (256, 32)}, [1] * MAX_RUNNING),
    ],
    ids=["memory", "memory to grow in", "memory, sequence state", "working states", "places"],
)
def test_it_gives_way_to_requests_of_any_tenant_without_a_step_lost(options, sizes):
    assert first_token_delays(options, sizes, reads=True) == first_token_delays(options, sizes, reads=False)


@pytest.mark.parametrize("seed", range(8))
def test_it_gives_way_in_the_next_step_even_if_that_is_planned_ahead(seed):
    world, chat = after_a_chat(seed=seed, device=250, lookahead=1, budget=(256, 8))
    world.read_ahead(chat, TURN)
    world.step(4)
    began, call = len(world.runner.steps), world.submit(prompt(200, 3))
    world.run_until_idle()
    assert world.runner.steps[began] == [(0, 200)]
    assert call.done


@pytest.mark.parametrize("options", [{}, STATEFUL], ids=["plain", "sequence state"])
def test_a_turn_that_comes_meanwhile_takes_the_work_over_and_counts_only_what_was_done(options):
    world, chat = after_a_chat(**options)
    world.read_ahead(chat, TURN)
    world.step(2)
    began, call = len(world.runner.steps), world.ask(NEXT)
    assert rows(world.runner.steps[began:])[:2] == [128, len(NEXT) - 74 - 128]
    assert (call.cache.device, call.cache.in_flight, call.miss) == (74, 0, None)
    assert world.stats.prefill_tokens == len(NEXT)


@pytest.mark.parametrize("options", [{}, STATEFUL], ids=["plain", "sequence state"])
def test_nothing_is_read_once_the_next_turn_has_come(options):
    world, chat = after_a_chat(**options)
    world.submit(NEXT, boundaries=(len(TURN),))
    world.read_ahead(chat, TURN)
    world.run_until_idle()
    assert world.stats.prefill_tokens == len(NEXT)


def test_an_explanation_counts_only_what_has_been_read_so_far():
    world, chat = after_a_chat()
    world.read_ahead(chat, TURN)
    world.step(2)
    world.engine.handle(Explain(replace(chat.submit, request_id=99, prompt=array("i", NEXT))))
    (answer,) = world.engine.report().events
    call = world.ask(NEXT)
    assert (answer.cache, answer.miss) == (call.cache, call.miss) == (CacheUsage(device=74), None)


def test_it_goes_on_if_the_turn_that_took_it_over_hangs_up():
    world, chat = after_a_chat()
    world.read_ahead(chat, TURN)
    world.step()
    call = world.submit(NEXT)
    world.step()
    world.hang_up(call)
    world.run_until_idle()
    assert world.ask(NEXT).cache.device == len(TURN)


def test_it_leaves_one_checkpoint_at_its_end_and_none_where_it_parts():
    world, chat = after_a_chat(**STATEFUL)
    before = checkpoints(world)
    world.read_ahead(chat, [*CHAT, chat.outputs[0][0], *prompt(50, 1)])
    world.run_until_idle()
    assert checkpoints(world) == [*before, 61]


def test_a_chat_that_has_been_evicted_is_not_computed_again():
    world, chat = after_a_chat(device=250)
    world.ask(prompt(249, 5))
    world.read_ahead(chat, TURN, known=10)
    world.run_until_idle()
    assert world.stats.prefill_tokens == 10 + 249


def test_no_pin_yields_to_it():
    world, chat = after_a_chat(device=250, pin_tokens=100)
    world.ask(prompt(100, 5), pins=(PinRequest(100, None, "kept"),))
    world.read_ahead(chat, TURN)
    world.run_until_idle()
    assert world.ask(prompt(101, 5)).cache.device == 100


def test_the_backlog_is_bounded_and_a_flood_costs_other_tenants_nothing():
    world, chat = after_a_chat(device=4000)
    other = world.ask(CHAT, tenant="b")
    for mark in range(MAX_READ_AHEADS + 50):
        world.read_ahead(chat, CHAT + prompt(2, mark + 1))
    world.read_ahead(other, CHAT + prompt(2, 1))
    assert world.stats.read_aheads == MAX_READ_AHEADS + 1
    world.step(2)
    assert world.ask(TURN, tenant="b").cache.device == 12
    assert [world.ask(CHAT + prompt(3, mark)).cache.device for mark in (50, 51)] == [10, 12]


@every_kind
@pytest.mark.parametrize("steps", [None, 0, 3], ids=["on its way", "waiting", "begun"])
def test_a_flush_wins(options, steps):
    world, chat = after_a_chat(**options)
    if steps is not None:
        world.read_ahead(chat, TURN)
        world.step(steps)
    world.flush()
    if steps is None:
        world.read_ahead(chat, TURN)
    world.run_until_idle()
    assert world.stats.device_tokens == 0
    assert world.ask(NEXT).cache.cached_tokens == 0


def test_state_that_is_not_finite_is_dropped_and_the_chat_is_kept():
    world, chat = after_a_chat(storage=True)
    before = world.stats.device_tokens
    world.read_ahead(chat, [*CHAT, 101, POISON, 101])
    world.run_until_idle()
    assert (world.stats.prefill_tokens, world.stats.device_tokens) == (13, before)


def test_it_is_saved_like_a_request_and_claims_nothing_that_peers_would_wait_for():
    world = World(storage=True)
    world.storage.has_peers = True
    chat = world.ask(CHAT)
    claims = len(world.storage.claims)
    world.read_ahead(chat, TURN)
    world.run_until_idle()
    assert len(world.storage.claims) == claims
    assert World(storage=world.storage).ask(NEXT).cache.disk == len(TURN)


def test_what_was_read_and_evicted_is_explained_as_evicted():
    world, chat = after_a_chat(device=250)
    world.read_ahead(chat, TURN)
    world.run_until_idle()
    world.ask(prompt(249, 5))
    miss = world.ask(NEXT).miss
    assert (miss.reason, miss.known_tokens, list(miss.instead)) == ("evicted", len(TURN), [])


def test_eviction_does_not_take_it_for_a_reuse():
    world, chat = after_a_chat(policy=Adaptive)
    requests = world.cache._policy.lifetimes.now
    world.read_ahead(chat, TURN)
    world.run_until_idle()
    assert world.cache._policy.lifetimes.now == requests
    assert world.ask(NEXT).cache.device == len(TURN)
