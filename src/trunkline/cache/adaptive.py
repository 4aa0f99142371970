"""Evicts what promises the least reuse for each token and unit of time held, as learned while serving."""

from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count

from trunkline.cache.eviction import Ranking
from trunkline.cache.history import History
from trunkline.cache.lifetimes import Kind, Lifetimes, Role, kind_of
from trunkline.cache.novelty import Novelty
from trunkline.cache.tree import Node, Stretch, Tree
from trunkline.records import Namespace, Tokens

_HISTORY_RATIO = 16  # tokens remembered for each token of capacity
_MAX_HISTORY_TOKENS = 2**26
_UNSORTED = kind_of(Role.NEW, 1, 0)  # for what a flushed request leaves to a pin

_Entry = tuple[int, int, Node]  # last use, a serial number, and the node


class Adaptive:
    """Both tiers rank by one model: a reuse is a reuse, wherever it finds its tokens."""

    def __init__(self) -> None:
        self.lifetimes = Lifetimes()
        self.history = History(self.lifetimes)
        self._novelty = Novelty()
        self._rankings: list[_LeastWorthFirst] = []
        self._capacity = 0

    def ranking(self, capacity: int) -> Ranking:
        self._capacity += capacity
        # A history no longer than the cache would never see what keeping things longer could gain.
        most = max(_MAX_HISTORY_TOKENS, 2 * self._capacity)
        self.history.max_tokens = min(_HISTORY_RATIO * self._capacity, most)
        self._rankings.append(_LeastWorthFirst(self.lifetimes, self._novelty))
        return self._rankings[-1]

    def requested(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> None:
        self.lifetimes.tick()
        self._novelty.observe(self.history.tree.match(namespace, tokens).length, len(tokens))
        if passed := self.history.look_up(namespace, tokens, prefix_length):
            for ranking in self._rankings:
                ranking.refile(passed)

    def used(self, tree: Tree, tip: Node) -> None:
        starts = self.history.release(tip.namespace, tip.prefix())
        node = tip
        for start, stretch in reversed(starts):
            while node.parent and node.end > start:
                if node.start < start:
                    tree.boundary(node, start)
                node.stretch, node.last_used = stretch, self.lifetimes.now
                node = node.parent

    def forget(self, doomed: Callable[[Namespace], bool]) -> None:
        self.history.forget(doomed)


class _LeastWorthFirst:
    """A kind's worth mostly rises with age, falls, or does one and then the other.

    So only its oldest and its newest node are compared, and a choice costs no more as the tree grows.
    """

    def __init__(self, lifetimes: Lifetimes, novelty: Novelty) -> None:
        self._novelty = novelty
        self._lifetimes = lifetimes
        self._queues: dict[Kind, list[_Entry]] = {}  # oldest first
        self._filed: dict[Node, tuple[Kind, _Entry]] = {}
        self._leaves: dict[Stretch | None, Node] = {}
        self._serials = count()
        self._candidates: dict[Kind, tuple[float, _Entry]] = {}
        self._changed: set[Kind] = set()  # kinds whose candidates are out of date
        self._compared = 0  # when the others were chosen

    def add(self, node: Node) -> None:
        if node in self._filed:
            return
        kind = node.stretch.kind if node.stretch else _UNSORTED
        entry = (node.last_used, next(self._serials), node)
        insort(self._queues.setdefault(kind, []), entry)
        self._filed[node] = kind, entry
        self._leaves[node.stretch] = node
        self._changed.add(kind)

    def discard(self, node: Node) -> None:
        if node not in self._filed:
            return
        kind, entry = self._filed.pop(node)
        queue = self._queues[kind]
        del queue[bisect_left(queue, entry)]
        if not queue:
            del self._queues[kind]
        self._leaves.pop(node.stretch, None)
        self._candidates.pop(kind, None)
        self._changed.add(kind)

    def refile(self, stretch: Stretch) -> None:
        """The stretch's kind has changed."""
        if node := self._leaves.get(stretch):
            self.discard(node)
            self.add(node)

    def victim(self) -> Node | None:
        if self._novelty.unsettled and self._queues:
            return min(queue[0] for queue in self._queues.values())[2]
        now, worth = self._lifetimes.now, self._lifetimes.worth
        for kind in self._changed if now == self._compared else self._queues:
            if queue := self._queues.get(kind):
                oldest, newest = queue[0], queue[-1]
                self._candidates[kind] = min(
                    (worth(kind, now - oldest[0]), oldest), (worth(kind, now - newest[0]), newest)
                )
        self._changed.clear()
        self._compared = now
        return min(self._candidates.values())[1][2] if self._candidates else None
