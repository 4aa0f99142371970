"""Keeps checkpoints that later ones have overtaken from crowding out everything else."""

import heapq
from itertools import count

from trunkline.cache.eviction import Ranking
from trunkline.cache.tree import Node

_SHARE = 4  # they may fill one part in this many of a tier


class OvertakenFirst:
    """A `Ranking` around another. They cost alike, so past their share the one that saves least goes first.

    Each eviction raises the floor on which newcomers stand, so that none stays for ever (GreedyDual).
    """

    def __init__(self, others: Ranking, capacity: int) -> None:
        self._others = others
        self._most_tokens = capacity // _SHARE
        self._tokens = 0
        self._floor = 0
        self._heap: list[tuple[int, int]] = []
        self._entries: dict[Node, tuple[int, int]] = {}
        self._nodes: dict[tuple[int, int], Node] = {}
        self._serials = count()

    def add(self, node: Node) -> None:
        self._others.add(node)
        if node.saves and node not in self._entries:
            entry = self._entries[node] = (self._floor + node.saves, next(self._serials))
            self._nodes[entry] = node
            self._tokens += node.size
            heapq.heappush(self._heap, entry)

    def discard(self, node: Node) -> None:
        self._others.discard(node)
        if entry := self._entries.pop(node, None):
            del self._nodes[entry]
            self._tokens -= node.size
            if len(self._heap) > 2 * len(self._nodes) + 16:
                self._heap = sorted(self._nodes)

    def victim(self) -> Node | None:
        if self._tokens <= self._most_tokens:
            return self._others.victim()
        while self._heap[0] not in self._nodes:
            heapq.heappop(self._heap)
        self._floor = max(self._floor, self._heap[0][0])
        return self._nodes[self._heap[0]]
