"""Keeps checkpoints that later ones have overtaken from crowding out everything else."""

from trunkline.cache.eviction.interface import Ranking
from trunkline.cache.eviction.ordering import LowestFirst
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
        self._floor = 0.0
        self._overtaken = LowestFirst[Node](lambda node: self._floor + node.saves)

    def add(self, node: Node) -> None:
        self._others.add(node)
        if node.saves and node not in self._overtaken:
            self._overtaken.add(node)
            self._tokens += node.size

    def discard(self, node: Node) -> None:
        self._others.discard(node)
        if node in self._overtaken:
            self._overtaken.remove(node)
            self._tokens -= node.size

    def victim(self) -> Node | None:
        if self._tokens <= self._most_tokens or not (lowest := self._overtaken.lowest()):
            return self._others.victim()
        worth, victim = lowest
        self._floor = max(self._floor, worth)
        return victim
