"""What requests and other commands cost when the tree is large and the cache is full."""

from array import array
from statistics import fmean

import psutil

from benchmarks.growth.rig import Rig, seconds
from trunkline.cache.eviction.lifetimes import Role, kind_of
from trunkline.cache.recent import MAX_NODES
from trunkline.cache.tree import Node, TokenGroup
from trunkline.messages import MAX_PIN_NAMES, Explain, Flush, Submit, TakeSnapshot
from trunkline.records import Namespace, PinRequest, Sampling, Tokens

_NODE_TOKENS = 16
_BRANCHES = 1000
_REQUESTS = 1000  # of each sort


def _plant(rig: Rig, nodes: int, *, deep: bool) -> list[Node]:
    """Builds the tree by hand, as a million requests would take minutes. Returns an end of each branch."""
    cache, ends = rig.cache, []
    size = nodes // _BRANCHES
    for branch in range(_BRANCHES):
        slots = array("i", cache.placement.allocate(size * _NODE_TOKENS, ()).tobytes())
        parent = cache.tree.root(Namespace())
        for index in range(size):
            node = cache.tree.add_child(parent, array("i", [index or branch]) * _NODE_TOKENS)
            node.group = TokenGroup(kind_of(Role.NEW, 1, _NODE_TOKENS), 1)
            cache.placement.assign(node, slots[index * _NODE_TOKENS : (index + 1) * _NODE_TOKENS])
            parent = node if deep or not index else parent
            rig.collector.collect()
        ends.append(node)
    return ends


def _serve(rig: Rig, prompts: list[Tokens], steps: list[float]) -> float:
    times = [rig.serve(prompt) for prompt in prompts]
    steps += [step for request in times for step in request]
    return fmean(map(sum, times))


def wide(nodes: int, eviction: str) -> dict[str, float]:
    """A thousand prefixes, each followed by a leaf for each of its questions."""
    rig, steps = Rig((nodes + 2 * _REQUESTS) * _NODE_TOKENS, eviction), list[float]()
    before = psutil.Process().memory_info().rss
    known = [end.prefix() for end in _plant(rig, nodes, deep=False)]
    figures = {"bytes a node": (psutil.Process().memory_info().rss - before) / nodes}
    for name, prompts in (
        ("a request that inserts", [rig.text(2 * _NODE_TOKENS) for _ in range(_REQUESTS)]),
        ("a request that matches", known),
        ("a request that evicts", [rig.text(2 * _NODE_TOKENS) for _ in range(3 * _REQUESTS)]),
    ):
        figures[f"{name}, ms"] = 1000 * _serve(rig, prompts, steps)
    figures["their longest step, ms"] = 1000 * max(steps)
    return figures | _commands(rig, known) if eviction == "adaptive" else figures


def deep(nodes: int) -> dict[str, float]:
    """A thousand conversations. With ten times the nodes, each prompt too is ten times as long."""
    rig, steps = Rig(nodes * _NODE_TOKENS), list[float]()
    known = [end.prefix() for end in _plant(rig, nodes, deep=True)[-100:]]
    turn = _serve(rig, [prompt + rig.text(_NODE_TOKENS) for prompt in known], steps)
    figures = {"a turn, which evicts, ms": 1000 * turn, "their longest step, ms": 1000 * max(steps)}
    return figures | _commands(rig, known)


def remembered(requests: int) -> dict[str, float]:
    """A flush of the two histories of token ids. The larger size fills them."""
    rig = Rig(MAX_NODES * _NODE_TOKENS)
    for _ in range(requests):
        rig.serve(rig.text(_NODE_TOKENS // 2))
    flush = [seconds(rig.engine.handle, Flush(0, "")), *rig.finish()]
    return {"a flush, ms": 1000 * sum(flush), "its longest step, ms": 1000 * max(flush)}


def _commands(rig: Rig, prompts: list[Tokens]) -> dict[str, float]:
    explain = fmean(seconds(rig.engine.handle, Explain(rig.request(prompt))) for prompt in prompts)
    rig.step()
    snapshot = [seconds(rig.engine.handle, TakeSnapshot(0, "")), seconds(rig.step)]
    while not rig.answered:
        snapshot.append(seconds(rig.step))
    for number, prompt in enumerate(prompts[:MAX_PIN_NAMES]):  # so that the flush has to erase around them
        rig.longest_step(Submit(0, prompt, Sampling(0), pins=(PinRequest(_NODE_TOKENS, None, str(number)),)))
    flush = [seconds(rig.engine.handle, Flush(0, "")), *rig.finish()]
    assert rig.cache.placement.device_tokens == rig.engine.stats().pinned_tokens > 0
    figures = {
        "explain": explain,
        "the dashboard's snapshot": sum(snapshot),
        "the snapshot's longest step": max(snapshot),
        "flush": sum(flush),
        "the flush's longest step": max(flush),
    }
    return {f"{name}, ms": 1000 * value for name, value in figures.items()}
