"""An eviction policy only ranks. The cache decides when to evict, and does it."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Protocol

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
    def ranking(self, capacity: int) -> Ranking:
        """Called once for each tier, with the tokens that it holds."""

    def requested(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> None:
        """A new request has been admitted with this prompt."""

    def used(self, tree: Tree, tip: Node) -> None:
        """A request is letting go of the way to `tip`, whose nodes the policy may split."""

    def forget(self, doomed: Callable[[Namespace], bool]) -> None:
        """Erases whatever the policy remembers of those namespaces' tokens."""


class Lru:
    def __init__(self) -> None:
        self._ticks = count(1)

    def ranking(self, capacity: int) -> Ranking:
        return LowestFirst(lambda node: node.last_used)

    def requested(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> None:
        """Only the order of release matters."""

    def used(self, tree: Tree, tip: Node) -> None:
        tick = next(self._ticks)
        for node in tip.upwards():
            node.last_used = tick

    def forget(self, doomed: Callable[[Namespace], bool]) -> None:
        """Nothing is remembered outside the nodes."""


class LowestFirst:
    """Ranks by `key` as it is when a node joins.

    A heap, since a parent joins when its last child goes, however long ago it was used.
    """

    def __init__(self, key: Callable[[Node], int]) -> None:
        self._key = key
        # Stale entries linger in the heap, so they must not keep an erased node's tokens alive.
        self._heap: list[tuple[int, int]] = []
        self._entries: dict[Node, tuple[int, int]] = {}
        self._nodes: dict[tuple[int, int], Node] = {}
        self._serials = count()

    def __contains__(self, node: Node) -> bool:
        return node in self._entries

    def key_of(self, node: Node) -> int:
        return self._entries[node][0]

    def add(self, node: Node) -> None:
        if node not in self._entries:
            entry = self._entries[node] = (self._key(node), next(self._serials))
            self._nodes[entry] = node
            heapq.heappush(self._heap, entry)

    def discard(self, node: Node) -> None:
        if entry := self._entries.pop(node, None):
            del self._nodes[entry]
            if len(self._heap) > 2 * len(self._nodes) + 16:
                self._heap = sorted(self._nodes)

    def victim(self) -> Node | None:
        while self._heap and self._heap[0] not in self._nodes:
            heapq.heappop(self._heap)
        return self._nodes[self._heap[0]] if self._heap else None
