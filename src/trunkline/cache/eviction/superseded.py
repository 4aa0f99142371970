"""Keeps checkpoints that later ones have superseded from crowding out everything else."""

from trunkline.cache.eviction.interface import Ranking
from trunkline.cache.eviction.ordering import LowestFirst
from trunkline.cache.tree import Node

_SHARE = 4  # they may fill one part in this many of a tier


class SupersededFirst:
    """Wraps a `Ranking`. Once superseded checkpoints exceed their share, the one that saves least goes first.

    Each eviction raises the base score of later arrivals, so that none stays for ever (GreedyDual).
    """

    def __init__(self, others: Ranking, capacity: int) -> None:
        self._others = others
        self._most_tokens = capacity // _SHARE
        self._tokens = 0
        self._floor = 0.0
        self._superseded = LowestFirst[Node](lambda node: self._floor + node.tokens_saved)

    def add(self, node: Node) -> None:
        self._others.add(node)
        if node.tokens_saved and node not in self._superseded:
            self._superseded.add(node)
            self._tokens += node.size

    def discard(self, node: Node) -> None:
        self._others.discard(node)
        if node in self._superseded:
            self._superseded.remove(node)
            self._tokens -= node.size

    def victim(self) -> Node | None:
        if self._tokens <= self._most_tokens or not (lowest := self._superseded.lowest()):
            return self._others.victim()
        worth, victim = lowest
        self._floor = max(self._floor, worth)
        return victim
