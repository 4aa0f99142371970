"""An eviction policy only ranks. The cache decides when to evict, and does it."""

from itertools import count
from typing import Protocol

from sortedcontainers import SortedList

from trunkline.cache.recent import RecentTree
from trunkline.cache.tree import Node, Tree
from trunkline.records import Namespace, Tokens


class Ranking(Protocol):
    """The nodes that one tier could evict now: its leaves that nobody holds or pins."""

    def add(self, node: Node) -> None:
        """Harmless if the node is there already, as `discard` is if it is not."""

    def discard(self, node: Node) -> None: ...

    def victim(self) -> Node | None:
        """The node least worth keeping. It stays ranked until it is discarded."""


class Policy(Protocol):
    @property
    def histories(self) -> list[RecentTree]:
        """The token ids that it remembers, for the cache to erase at a flush."""

    def ranking(self, capacity: int) -> Ranking:
        """Called once for each tier, with the tokens that it holds."""

    def requested(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> None:
        """A new request has been admitted with this prompt."""

    def used(self, tree: Tree, tip: Node) -> None:
        """A request is releasing the path to `tip`, whose nodes the policy may split."""


class Lru:
    def __init__(self) -> None:
        self.histories: list[RecentTree] = []
        self._ticks = count(1)

    def ranking(self, capacity: int) -> Ranking:
        return _OldestFirst()

    def requested(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> None:
        """Only the order of release matters."""

    def used(self, tree: Tree, tip: Node) -> None:
        tick = next(self._ticks)
        for node in tip.upwards():
            node.last_used = tick


class _OldestFirst:
    """Sorted, since a parent joins when its last child goes, however long ago it was used."""

    def __init__(self) -> None:
        self._queue = SortedList()
        self._serials = count()

    def add(self, node: Node) -> None:
        if node.rank is None:
            node.rank = (node.last_used, next(self._serials), node)
            self._queue.add(node.rank)

    def discard(self, node: Node) -> None:
        if node.rank is not None:
            self._queue.remove(node.rank)
            node.rank = None

    def victim(self) -> Node | None:
        return self._queue[0][2] if self._queue else None
