"""A picture of some namespaces' trees, small enough to draw, made in slices between steps."""

from array import array
from collections.abc import Generator
from typing import TypeAlias

import numpy as np

from trunkline.cache.tree import Node, Tier
from trunkline.messages import EXCERPT_TOKENS, Block, Outline
from trunkline.records import CHECKPOINT

MAX_BLOCKS = 600
_MAX_MARKS = 32  # checkpoints shown on one block
_SLICE_NODES = 128

# Yields whenever it can pause. The result has each block's last node, by the block's id.
Drawing: TypeAlias = Generator[None, None, tuple[Outline, dict[int, Node]]]


class _Chains:
    """Runs of alike nodes without a fork, parents first.

    Columns rather than records: 100,000 new objects would set off a full garbage collection.
    """

    def __init__(self) -> None:
        self.firsts: list[Node] = []
        self.lasts: list[Node] = []
        self.parents = array("i")  # -1 under a root
        self.weights = array("q")  # tokens, those of descendants included once they are summed
        self.favoured = array("i")  # those that are pinned or in use
        self.marks: dict[int, list[int]] = {}
        self.tokens = dict.fromkeys(Tier, 0)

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
                children = list(node.children.values())
                if checkpoint := node.children.get(CHECKPOINT):
                    children.remove(checkpoint)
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


def draw(roots: list[Node]) -> Drawing:
    """Keeps the blocks that are pinned or in use, and then those with the most tokens under them.

    The tree may change at each pause, which blurs the picture a little.
    """
    chains = _Chains()
    for count, root in enumerate(roots):
        chains.open(list(root.children.values()), -1)
        if count % _SLICE_NODES == _SLICE_NODES - 1:
            yield
    yield from chains.follow()
    yield from chains.sum_weights()
    weights = np.frombuffer(chains.weights, np.int64)
    total = int(weights[np.frombuffer(chains.parents, np.int32) < 0].sum())
    ranks = weights.copy()  # a parent outranks its children, so the best blocks hang together
    ranks[chains.favoured] += total
    yield
    best = np.argpartition(-ranks, min(MAX_BLOCKS, len(ranks)) - 1)[:MAX_BLOCKS]
    yield
    blocks: dict[int, Block] = {}
    for index in sorted(best.tolist()):
        if (parent := chains.parents[index]) < 0 or parent in blocks:
            blocks[index] = _block(chains, index, blocks.get(parent))
        if len(blocks) % (_SLICE_NODES // 8) == 0:
            yield
    device, host = chains.tokens[Tier.DEVICE], chains.tokens[Tier.HOST]
    outline = Outline(list(blocks.values()), total, device, host)
    return outline, {block.id: chains.lasts[index] for index, block in blocks.items()}


def _block(chains: _Chains, index: int, parent: Block | None) -> Block:
    first, last = chains.firsts[index], chains.lasts[index]
    quote, node = first.tokens[:EXCERPT_TOKENS], first
    while len(quote) < EXCERPT_TOKENS and node is not last:
        if not (following := next((n for token, n in node.children.items() if token != CHECKPOINT), None)):
            break
        node = following
        quote += node.tokens[: EXCERPT_TOKENS - len(quote)]
    marks = chains.marks.get(index, [])
    return Block(
        id=hash((last, "block")) % 2**48,  # lasts as long as the node, and shows no address
        parent=parent.id if parent else None,
        start=parent.end if parent else 0,
        end=last.end,
        weight=chains.weights[index],
        tier=last.tier.name.lower(),
        frontier=last.end if last.written == last.size else first.start + first.written,
        pinned=last.pins > 0,
        requests=last.holders,
        salted=bool(last.namespace.salt),
        checkpoints=marks[:: len(marks) // _MAX_MARKS + 1],
        quote=quote,
    )


def _looks(node: Node) -> tuple[Tier, int, int, bool]:
    return node.tier, node.pins, node.holders, node.written == node.size
