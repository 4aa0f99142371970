"""How much is computed for a model that cannot rewind. The world checks every answer."""

from array import array
from random import Random

import pytest

from tests.simulation.world import World
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.eviction.interface import Lru
from trunkline.plan import DraftNeeds, StateNeeds
from trunkline.records import Namespace, PinRequest

SIZE, INTERVAL = 10, 64
DOCUMENT = Random(0).choices(range(3, 90), k=300)


def make_world(**options):
    return World(**{"device": 2000, "states": StateNeeds(16, SIZE, INTERVAL)} | options)


def checkpoints(world):
    nodes = [node for root in world.cache.tree.roots.values() for node in root.subtree()]
    return sorted(node.start for node in nodes if node.is_checkpoint)


def test_one_document_is_computed_once_even_if_its_first_request_hangs_up():
    world = make_world()
    calls = [world.submit([*DOCUMENT, 100 + n, 0]) for n in range(8)]
    world.step(3)
    world.hang_up(calls[0])
    world.run_until_idle()
    assert world.runner.tokens_run == 300 + 7 * 2


def test_a_retry_goes_on_from_where_its_prompt_was_given_up():
    world = make_world()
    call = world.submit(DOCUMENT)
    world.step(3)
    world.hang_up(call)
    world.run_until_idle()
    assert world.ask(DOCUMENT).cache.device == 96


def test_the_checkpoint_of_a_request_that_hangs_up_waits_for_its_slots_to_be_copied_out():
    """Its slots are let go of when the running step ends, and those that it gets next are another's."""
    world = make_world(device=160, host=1000, lookahead=1)
    earlier = [[100 + n, *DOCUMENT[:70]] for n in range(3)]
    for prompt in earlier:
        world.ask(prompt)
    call = world.submit([200, *DOCUMENT[:20]], 25)
    while not (len(call.outputs[0]) > 2 and world.engine.scheduler._launched):
        world.step()
    world.hang_up(call)
    while world.engine.scheduler._launched:
        world.step()
    world.copier.speed = 0
    world.submit([201, *DOCUMENT[:30]])
    world.step(5)
    assert world.copier.busy_slots()
    world.copier.speed = 1
    world.run_until_idle()
    assert all(world.ask([*prompt, 0]).cache.cached_tokens == len(prompt) for prompt in earlier)


@pytest.mark.parametrize("steps", [7, 20], ids=["in its prefill", "in its decode"])
def test_latecomers_pay_the_gap_after_a_checkpoint_once(steps):
    world = make_world()
    world.submit(DOCUMENT, 50)
    world.step(steps)
    late = [world.submit([*DOCUMENT[:150], 100 + n]) for n in range(3)]
    world.run_until_idle()
    assert [call.cache.cached_tokens for call in late] == [128, 150, 150]
    assert world.stats.prefill_tokens == 300 + (150 - 128) + 3


def test_the_first_to_branch_at_a_pins_end_reuses_all_even_after_a_flood():
    world = make_world(device=500, pin_tokens=250)
    world.ask(DOCUMENT)
    world.ask(DOCUMENT, pins=(PinRequest(100),))  # cached already, but with no checkpoint there
    for seed in range(5):
        world.ask(Random(seed + 1).choices(range(3, 90), k=300))
    assert world.stats.pinned_tokens == 100 + SIZE
    assert world.ask([*DOCUMENT[:100], 0]).cache.device == 100


def test_a_pin_whose_checkpoint_does_not_fit_is_refused():
    world = make_world(pin_tokens=100 + SIZE - 1)
    assert world.ask(DOCUMENT[:100], 0, pins=(PinRequest(100, name="a"),)).failure == "pin_budget"
    assert world.ask(DOCUMENT[:99], 0, pins=(PinRequest(99, name="a"),)).failure is None
    assert [len(pin.tokens) for pin in world.cache.pins.named().values()] == [99]


def chat(world, turns, seed=0):
    """Each turn is a question of 8 tokens, a header of 2 and a reply of 5."""
    tokens, boundaries, random = [], [], Random(seed)
    for _ in range(turns):
        known = max(0, len(tokens) - 1)
        boundaries += [len(tokens), len(tokens) + 8]
        tokens += [*random.choices(range(3, 90), k=8), 91, 92]
        call = world.ask(tokens, 5, boundaries=tuple(boundaries))
        assert call.cache.cached_tokens == known
        tokens += call.outputs[0]
    return tokens[:-5], tuple(boundaries)


@pytest.mark.parametrize("drafts", [None, DraftNeeds(3, 3)])
def test_a_chat_is_recomputed_only_from_the_message_that_changed(drafts):
    world = make_world(drafts=drafts)
    tokens, boundaries = chat(world, 20)
    assert world.ask(tokens, 5, boundaries=boundaries).cache.device == len(tokens) - 2
    for turn in (19, 4):
        edited = [*tokens[: 15 * turn + 3], 0, 0, 91, 92]
        assert world.ask(edited, 5).cache.device == 15 * turn


def test_a_long_reply_leaves_checkpoints_at_intervals_and_at_its_end():
    world = make_world(drafts=DraftNeeds(4, 7))
    world.ask(DOCUMENT[:10], 200)
    assert checkpoints(world) == [9, 64, 128, 192, 209]


@pytest.mark.parametrize("policy", [Lru, Adaptive])
def test_overtaken_checkpoints_give_way_before_other_chats_do(policy):
    """With all their checkpoints, the two chats would take 1,500 slots."""
    world = make_world(device=900, policy=policy)
    first, _ = chat(world, 20, seed=1)
    chat(world, 20, seed=2)
    assert world.ask(first).cache.device == len(first) - 2


def test_a_branch_that_only_storage_knows_leaves_a_checkpoint_too():
    earlier = make_world(storage=True)
    earlier.ask(DOCUMENT)
    world = make_world(storage=earlier.storage)
    assert world.ask([*DOCUMENT[:150], 0, 0]).cache.disk == 128
    assert world.ask([*DOCUMENT[:150], 1, 1]).cache.device == 150


def test_choices_share_their_prompt():
    world = make_world()
    world.ask(DOCUMENT, 4, choices=5, use_cache=False)
    assert (world.stats.prefill_tokens, checkpoints(world)) == (300, [])


def test_requests_wait_for_a_working_state():
    world = make_world(states=StateNeeds(2, SIZE, INTERVAL))
    for token in range(5):
        world.submit([token], 9)
    world.step(2)
    assert (world.stats.running, world.stats.waiting) == (
        1,
        4,
    )  # one of two places is kept for another tenant
    world.run_until_idle()


def test_a_request_that_fills_the_cache_with_its_pins_checkpoint_still_decodes():
    world = make_world(device=100 + SIZE, pin_tokens=50)
    world.ask(DOCUMENT[:20], 0, pins=(PinRequest(20),))
    assert len(world.ask(DOCUMENT[:100], 5, pins=(PinRequest(20),)).outputs[0]) == 5


def test_a_pins_checkpoint_comes_first_when_not_all_fit():
    world = make_world(device=30 + SIZE + 5, pin_tokens=20)
    assert world.ask(DOCUMENT[:30], 1, pins=(PinRequest(5),), boundaries=(10, 20)).cache.pinned_tokens == 5


def test_pins_that_an_agent_has_left_behind_expire():
    world = make_world(pin_tokens=1000)
    for length in range(10, 200, 10):
        world.now += 4
        world.ask(DOCUMENT[: length + 1], pins=(PinRequest(length, ttl=5),))
    assert world.stats.pinned_tokens == 190 + 3 * SIZE


def test_the_hit_rate_of_many_chats_in_a_small_cache_is_the_same_with_drafts():
    rates = []
    for drafts in (None, DraftNeeds(2, 2)):
        world, random = World(device=3000, host=1000, page_size=16, drafts=drafts), Random(0)
        chats, calls = [[] for _ in range(12)], []
        for _ in range(8):
            for tokens in random.sample(chats, len(chats)):
                tokens += random.choices(range(3, 90), k=50)
                calls.append(world.ask(tokens, 4))
                tokens += calls[-1].outputs[0]
        rates.append(sum(c.cache.cached_tokens for c in calls) / sum(len(c.submit.prompt) for c in calls))
    assert 0.3 < rates[0] < 0.75
    assert rates[1] == pytest.approx(rates[0], abs=0.005)


def test_progress_counts_what_has_to_be_replayed():
    world = make_world()
    world.ask(DOCUMENT)
    call = world.ask([*DOCUMENT[:190], 0])
    assert [(progress.cached, progress.processed) for progress in call.progress] == [
        (128, 128),
        (128, 160),
        (128, 191),
    ]


def test_a_prompt_that_is_exactly_its_pin_hits_after_a_flood():
    world, prompt = World(device=200, pin_tokens=100, states=StateNeeds(3, 4, 64)), [1, 2] * 15
    world.ask(prompt, pins=(PinRequest(30),))
    for first in range(3, 9):
        world.ask([first] * 60)
    again = world.ask(prompt, pins=(PinRequest(30),)).cache
    assert (again.cached_tokens, again.pinned_tokens) == (29, 30)


@pytest.mark.parametrize(("prefix_tokens", "superseded"), [(0, True), (40, False)])
def test_later_turns_do_not_supersede_the_checkpoint_at_a_named_pins_end(prefix_tokens, superseded):
    world = make_world()
    for turn in range(1, 5):
        ends = tuple(range(40, 40 + 10 * turn, 5))
        world.ask(DOCUMENT[: 40 + 10 * turn], boundaries=ends, prefix_tokens=prefix_tokens)
    checkpoint = world.cache.tree.match(Namespace(), array("i", DOCUMENT[:40])).nodes[-1].checkpoint
    assert bool(checkpoint.tokens_saved) == superseded
