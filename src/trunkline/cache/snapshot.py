"""A snapshot of some namespaces' trees, small enough for the dashboard, taken in slices between steps.

A block is identified by digests of its whole prefix, so an id never comes to stand for other tokens.
"""

import secrets
from array import array
from collections.abc import Container, Generator
from typing import NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_64

from trunkline.cache.tree import Node, Tier
from trunkline.messages import EXCERPT_TOKENS, SnapshotBlock, TreeSnapshot
from trunkline.records import CHECKPOINT, Namespace, Tokens

MAX_BLOCKS = 600
_MAX_MARKS = 32  # checkpoints shown on one block
_SLICE_NODES = 128
_LONG_BLOCK_TOKENS = 8192  # copying and hashing one such is a slice's work
_SEED = secrets.token_bytes(16)  # or a digest could be used to test for a salt or a prompt
_DIGESTS = 2**53  # what a JSON number holds exactly


class _BlockTokens(NamedTuple):
    """A block, with a copy of its tokens: its nodes will be split, merged and evicted."""

    block: SnapshotBlock
    namespace: Namespace
    tokens: Tokens
    hash_before: xxh3_64
    hash_after: xxh3_64


class SnapshotIndex:
    """The tokens behind a snapshot, as they were when it was taken."""

    def __init__(self, runs: list[_BlockTokens]) -> None:
        self._runs = {run.block.id: run for run in runs}

    def find(self, digest: int, length: int) -> SnapshotBlock | None:
        """The block in which a prefix ends. The digest may come from an older snapshot."""
        for block, _, tokens, hash_before, _ in self._runs.values():
            if block.start < length <= block.end and digest == (
                block.digest if length == block.end else _digest(hash_before, tokens[: length - block.start])
            ):
                return block
        return None

    def prefix(self, block: SnapshotBlock, length: int) -> tuple[Namespace, Tokens]:
        lineage = [self._runs[block.id]]
        while (parent := lineage[-1].block.parent) is not None:
            lineage.append(self._runs[parent])
        return lineage[0].namespace, array("i", b"".join(run.tokens for run in reversed(lineage)))[:length]


# Yields whenever it can pause.
SnapshotInProgress: TypeAlias = Generator[None, None, tuple[TreeSnapshot, SnapshotIndex]]


class _Chains:
    """Runs of nodes that look the same and have no fork, parents first. Each may become a block.

    Columns rather than records: 100,000 new objects would set off a full garbage collection.
    """

    def __init__(self, hidden: Container[Node]) -> None:
        self.hidden = hidden
        self.firsts: list[Node] = []
        self.lasts: list[Node] = []
        self.parents = array("i")  # -1 under a root
        self.weights = array("q")  # tokens, those of descendants included once they are summed
        self.favoured = array("i")  # those that are pinned or in use
        self.marks: dict[int, list[int]] = {}
        self.tokens = dict.fromkeys(Tier, 0)

    def branches(self, node: Node) -> list[Node]:
        children = node.children.items()
        return [child for token, child in children if token != CHECKPOINT and child not in self.hidden]

    def open(self, nodes: list[Node], parent: int) -> None:
        self.firsts += nodes
        self.parents += array("i", [parent]) * len(nodes)

    def follow(self) -> Generator[None, None, None]:
        visited = 0
        for index, node in enumerate(self.firsts):
            weight = 0
            while True:
                weight += node.size
                self.tokens[node.tier] += node.size
                children = self.branches(node) if node.children else []
                if checkpoint := node.children.get(CHECKPOINT):
                    self.tokens[checkpoint.tier] += checkpoint.size
                    self.marks.setdefault(index, []).append(node.end)
                if (visited := visited + 1) % _SLICE_NODES == 0:
                    yield
                if len(children) != 1 or _looks(children[0]) != _looks(node):
                    break
                (node,) = children
            if node.pins or node.holders:
                self.favoured.append(index)
            self.lasts.append(node)
            self.weights.append(weight)
            self.open(children, index)

    def sum_weights(self) -> Generator[None, None, None]:
        for index in reversed(range(len(self.parents))):
            if (parent := self.parents[index]) >= 0:
                self.weights[parent] += self.weights[index]
            if index % (8 * _SLICE_NODES) == 0:
                yield


def take_snapshot(roots: list[Node], hidden: Container[Node] = ()) -> SnapshotInProgress:
    """Keeps the blocks that are pinned or in use, and then those with the most tokens under them.

    The tree may change at each pause, so the snapshot is only approximately consistent.
    """
    chains = _Chains(hidden)
    for count, root in enumerate(roots):
        chains.open(chains.branches(root), -1)
        if count % _SLICE_NODES == _SLICE_NODES - 1:
            yield
    yield from chains.follow()
    yield from chains.sum_weights()
    weights = np.frombuffer(chains.weights, np.int64)
    total = int(weights[np.frombuffer(chains.parents, np.int32) < 0].sum())
    ranks = weights.copy()  # a parent outranks its children, so the chosen blocks are connected
    ranks[chains.favoured] += total
    yield
    best = np.argpartition(-ranks, min(MAX_BLOCKS, len(ranks)) - 1)[:MAX_BLOCKS]
    yield
    runs: dict[int, _BlockTokens] = {}
    for index in sorted(best.tolist()):
        parent = chains.parents[index]
        if (parent < 0 or parent in runs) and (run := _run(chains, index, runs.get(parent))):
            runs[index] = run
            if len(runs) % (_SLICE_NODES // 8) == 0 or len(run.tokens) > _LONG_BLOCK_TOKENS:
                yield
    device, host = chains.tokens[Tier.DEVICE], chains.tokens[Tier.HOST]
    snapshot = TreeSnapshot([run.block for run in runs.values()], total, device, host)
    return snapshot, SnapshotIndex(list(runs.values()))


def _run(chains: _Chains, index: int, parent: _BlockTokens | None) -> _BlockTokens | None:
    """None if the chain has left the tree, or been hidden, during a pause."""
    first, last = chains.firsts[index], chains.lasts[index]
    start = parent.block.end if parent else 0
    tokens = _tokens_from(start, last)
    if last in chains.hidden or not 0 < len(tokens) == last.end - start:
        return None
    hash_before = parent.hash_after if parent else xxh3_64(_SEED + ascii(last.namespace).encode())
    hash_after = hash_before.copy()
    hash_after.update(tokens)
    before = parent.block.before + parent.tokens[-EXCERPT_TOKENS:] if parent else array("i")
    marks = chains.marks.get(index, [])
    block = SnapshotBlock(
        id=_digest(hash_before, tokens[:1]),
        digest=hash_after.intdigest() % _DIGESTS,
        parent=parent.block.id if parent else None,
        start=start,
        end=last.end,
        weight=chains.weights[index],
        tier=last.tier.name.lower(),
        frontier=last.end if last.written == last.size else first.start + first.written,
        pinned=last.pins > 0,
        requests=last.holders,
        salted=bool(last.namespace.salt),
        checkpoints=marks[:: len(marks) // _MAX_MARKS + 1],
        quote=tokens[:EXCERPT_TOKENS],
        before=before[-EXCERPT_TOKENS:],
    )
    return _BlockTokens(block, last.namespace, tokens, hash_before, hash_after)


def _tokens_from(start: int, last: Node) -> Tokens:
    pieces = []
    for node in last.upwards():
        if node.start <= start:
            pieces.append(node.tokens[start - node.start :])
            break
        pieces.append(node.tokens)
    return array("i", b"".join(reversed(pieces)))


def _digest(hash_before: xxh3_64, tokens: Tokens) -> int:
    state = hash_before.copy()
    state.update(tokens)
    return state.intdigest() % _DIGESTS


def _looks(node: Node) -> tuple[Tier, int, int, bool]:
    return node.tier, node.pins, node.holders, node.written == node.size
