"""What eviction remembers, what it learns from, and how much work it does."""

import gc
import sys
from array import array

import pytest

from tests.cache.workloads import Writer, chats, open_cache, play
from tests.simulation.world import World
from trunkline.cache import recent
from trunkline.cache.eviction.adaptive import Adaptive
from trunkline.cache.eviction.interface import Lru
from trunkline.cache.tree import Node
from trunkline.records import Namespace, Sampling


def nodes_of(tree):
    return [node for root in tree.roots.values() for node in root.subtree()[1:]]


def reachable_nodes(start):
    """Every node that `start` keeps alive, by any route."""
    seen, queue = {id(start)}, [start]
    for item in queue:
        for other in gc.get_referents(item):
            if id(other) not in seen and not callable(other):
                seen.add(id(other))
                queue.append(other)
    return [item for item in queue if isinstance(item, Node)]


@pytest.mark.parametrize("policy", [Adaptive, Lru])
def test_a_flush_leaves_none_of_the_tenants_tokens_anywhere(policy):
    cache = open_cache(policy(), 3000, host_tokens=2000)
    for seed, tenant in enumerate("abab"):
        play(cache, chats(seed, 30), tenant=tenant)
    assert {node.namespace.tenant for node in reachable_nodes(cache)} == {"a", "b"}
    cache.forget("b")
    assert {node.namespace.tenant for node in reachable_nodes(cache)} == {"a"}


def test_a_request_that_keeps_nothing_leaves_no_history():
    policy = Adaptive()
    world = World(policy=lambda: policy)
    world.ask([1, 2, 3], 4, use_cache=False)
    assert (policy.history.recent.tokens, policy.history.recent.tree.roots) == (0, {})


def test_a_flush_during_a_request_leaves_no_history():
    policy = Adaptive()
    world = World(policy=lambda: policy)
    world.submit([1, 2, 3], 9)
    world.step(3)
    assert policy.history.recent.tokens
    world.flush()
    world.run_until_idle()
    assert (policy.history.recent.tokens, policy.history.recent.tree.roots) == (0, {})


@pytest.mark.parametrize("length", [2, 200])
def test_the_history_is_bounded_in_tokens_and_in_nodes(monkeypatch, length):
    monkeypatch.setattr(recent, "MAX_NODES", 100)
    policy, writer = Adaptive(), Writer(0)
    play(open_cache(policy, 500), [writer.text(length) for _ in range(600)])
    nodes = nodes_of(policy.history.recent.tree)
    assert len(nodes) == min(100, 16 * 500 // length)
    assert len(policy.lifetimes._watches) <= 128


def test_forks_and_resumed_sequences_are_not_taken_for_reuse():
    policy = Adaptive()
    world = World(device=60, policy=lambda: policy)
    for first in range(3):
        world.submit([first] * 10, sampling=Sampling(25, temperature=1, seed=first), choices=3)
    world.run_until_idle()
    assert world.stats.preemptions
    assert policy.lifetimes.now == 3
    assert {node.group.uses for node in nodes_of(policy.history.recent.tree)} == {1}


def test_a_conversation_is_recognised_after_it_was_evicted():
    policy, writer = Adaptive(), Writer(0)
    cache, first = open_cache(policy, 100), writer.text(40)
    play(cache, [first, writer.text(100)])
    assert play(cache, [first + writer.text(40)]) == [(0, 80)]
    assert [node.group.uses for node in cache.tree.match(Namespace(), first).nodes] == [2]


def test_the_work_of_a_request_does_not_grow_with_the_tree():
    def calls_with(leaves):
        cache = open_cache(Adaptive(), 4 * leaves)
        prompts = [array("i", [index] * 4) for index in range(leaves + 100)]
        play(cache, prompts[:leaves])
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            play(cache, prompts[leaves:])
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_with(3000) < 1.2 * calls_with(300)
