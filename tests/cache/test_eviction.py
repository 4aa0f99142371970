"""Adaptive eviction's hit rates, against LRU's on the same traffic and against what is possible."""

from functools import partial

import pytest

from tests.cache import workloads
from tests.cache.workloads import Writer, hit_rate, multiturn, open_cache, play
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.eviction.interface import Lru
from trunkline.records import Namespace

TURN = 64


def both_rates(prompts, device, in_flight=1, **options):
    prompts = list(prompts)
    caches = [open_cache(policy(), device, **options) for policy in (Adaptive, Lru)]
    return [hit_rate(play(cache, prompts, in_flight)) for cache in caches]


@pytest.mark.parametrize(("seed", "turn"), [(0, 64), (1, 64), (2, 2048)])
def test_conversations_that_outgrow_the_device_come_near_the_optimum(seed, turn):
    adaptive, lru = both_rates(multiturn(seed, turn), 600 * turn, in_flight=4, page_size=64)
    assert adaptive >= 0.77
    assert lru < 0.69


@pytest.mark.parametrize("page_size", [1, 64])
def test_conversations_that_fit_both_tiers_lose_nothing(page_size):
    cache = open_cache(Adaptive(), 500 * TURN, host_tokens=600 * TURN, page_size=page_size)
    counts = play(cache, multiturn(0), in_flight=4)
    assert hit_rate(counts) >= 0.815
    assert hit_rate(counts[-80:]) >= 0.89


def test_conversations_that_outgrow_both_tiers_do_as_well_when_run_again():
    cache = open_cache(Adaptive(), 220 * TURN, host_tokens=360 * TURN)
    for seed in range(3):
        assert hit_rate(play(cache, multiturn(seed), in_flight=4)) >= 0.74


@pytest.mark.parametrize(
    ("shape", "device", "gain"),
    [
        (workloads.documents, 6000, 0.05),
        (workloads.scans, 12000, 0),
        (workloads.loop, 12000, 0.2),
        (workloads.agents, 5000, 0.05),
        (workloads.sessions, 5000, 0.01),
        # LRU is at or near the best on these, so they allow for chance alone.
        (workloads.chats, 12000, -0.005),
        (workloads.recency, 8000, -0.005),
        (partial(workloads.documents, shift_every=200), 16000, -0.005),
    ],
)
def test_other_traffic_does_at_least_as_well_as_under_lru(shape, device, gain):
    adaptive, lru = both_rates(shape(0, 900), device)
    assert adaptive >= lru + gain


def test_a_lesson_is_unlearned_when_the_traffic_changes():
    cache = open_cache(Adaptive(), 8000)
    assert hit_rate(play(cache, workloads.loop(1, 900))) > 0.1  # by keeping the oldest
    later = list(workloads.recency(2, 900))
    lru = play(open_cache(Lru(), 8000), later)
    assert hit_rate(play(cache, later)[400:]) >= hit_rate(lru[400:]) - 0.02


def test_without_any_reuse_the_order_is_lru():
    writer = Writer(0)
    prompts = [writer.about(100) for _ in range(400)]
    kept = []
    for policy in (Adaptive, Lru):
        cache = open_cache(policy(), 5000)
        play(cache, prompts)
        kept.append([cache.tree.match(Namespace(), prompt).length for prompt in prompts])
    assert kept[0] == kept[1]


def test_what_lies_past_a_declared_prefix_is_learned_apart():
    """Prompts alike in every other way: those declared to have no shared prefix never come again."""

    def run(prefix_length):
        writer, cache, counts = Writer(0), open_cache(Adaptive(), 3000), []
        wanted = [writer.text(100) for _ in range(300)]
        for index, prompt in enumerate(wanted):
            play(cache, [writer.text(100)], prefix_length=prefix_length)
            play(cache, [prompt])
            counts += play(cache, [wanted[index - 20]]) if index >= 20 else []
        return hit_rate(counts[100:])

    assert run(0) > 0.95
    assert run(None) < 0.9


@pytest.mark.parametrize("earlier", [workloads.documents, workloads.loop, workloads.agents])
def test_new_work_that_fits_is_not_evicted_for_what_was_popular_before(earlier):
    cache = open_cache(Adaptive(), 600 * TURN)
    play(cache, earlier(5, 1200), tenant="before")
    assert hit_rate(play(cache, multiturn(1, rounds=3), in_flight=4)) >= 0.495  # 0.499 with endless room
