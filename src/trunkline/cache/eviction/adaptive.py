"""Evicts the tokens with the fewest expected reuses for each unit of time held, as learned while serving."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from sortedcontainers import SortedList

from trunkline.cache.eviction.history import ReuseHistory
from trunkline.cache.eviction.interface import Ranking
from trunkline.cache.eviction.lifetimes import GroupKind, Lifetimes, Role, kind_of
from trunkline.cache.eviction.novelty import Novelty
from trunkline.cache.tree import Node, TokenGroup, Tree
from trunkline.records import Namespace, Tokens

_HISTORY_RATIO = 16  # tokens remembered for each token of capacity
_MAX_HISTORY_TOKENS = 2**26
_UNSORTED = kind_of(Role.NEW, 1, 0)  # for nodes that a flushed request has pinned

_Entry = tuple[int, int, Node, GroupKind]  # last use, a serial number, the node, and the queue it is in


class Adaptive:
    """Both tiers rank by one model: a reuse is a reuse, wherever it finds its tokens."""

    def __init__(self) -> None:
        self.lifetimes = Lifetimes()
        self.history = ReuseHistory(self.lifetimes)
        self.histories = [self.history.recent]
        self._novelty = Novelty()
        self._rankings: list[_LeastWorthFirst] = []
        self._serials = count()
        self._capacity = 0

    def ranking(self, capacity: int) -> Ranking:
        self._capacity += capacity
        # A history no longer than the cache would never see what keeping things longer could gain.
        most = max(_MAX_HISTORY_TOKENS, 2 * self._capacity)
        self.history.recent.max_tokens = min(_HISTORY_RATIO * self._capacity, most)
        self._rankings.append(_LeastWorthFirst(self.lifetimes, self._novelty, self._serials))
        return self._rankings[-1]

    def requested(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> None:
        self.lifetimes.tick()
        self._novelty.observe(self.history.recent.tree.match(namespace, tokens).length, len(tokens))
        if passed := self.history.look_up(namespace, tokens, prefix_length):
            for ranking in self._rankings:
                ranking.refile(passed)

    def used(self, tree: Tree, tip: Node) -> None:
        starts = self.history.release(tip.namespace, tip.prefix())
        node = tip
        for start, group in reversed(starts):
            while node.parent and node.end > start:
                if node.start < start:
                    tree.boundary(node, start)
                node.group, node.last_used = group, self.lifetimes.now
                node = node.parent


class _LeastWorthFirst:
    """A kind's worth has at most one peak over age, so its least valuable node is the oldest or the newest.

    Only those two are compared, and a choice costs no more as the tree grows.
    """

    def __init__(self, lifetimes: Lifetimes, novelty: Novelty, serials: Iterator[int]) -> None:
        self._novelty = novelty
        self._lifetimes = lifetimes
        self._serials = serials
        self._queues: dict[GroupKind, SortedList] = defaultdict(SortedList)  # of entries, oldest first
        self._candidates: dict[GroupKind, tuple[float, _Entry]] = {}
        self._changed: set[GroupKind] = set()  # kinds whose candidates are out of date
        self._compared = 0  # when all candidates were last chosen

    def add(self, node: Node) -> None:
        if node.rank is not None:
            return
        kind = node.group.kind if node.group else _UNSORTED
        node.rank = (node.last_used, next(self._serials), node, kind)
        self._queues[kind].add(node.rank)
        self._changed.add(kind)
        if node.group:
            node.group.leaves.append(node)

    def discard(self, node: Node) -> None:
        if node.rank is None:
            return
        kind = node.rank[3]
        self._queues[kind].remove(node.rank)
        node.rank = None
        if not self._queues[kind]:
            del self._queues[kind]
        self._candidates.pop(kind, None)
        self._changed.add(kind)
        if node.group:
            node.group.leaves.remove(node)

    def refile(self, group: TokenGroup) -> None:
        """The group's kind has changed."""
        for node in [node for node in group.leaves if node.rank in self._queues.get(node.rank[3], ())]:
            self.discard(node)
            self.add(node)

    def victim(self) -> Node | None:
        if self._novelty.traffic_has_changed and self._queues:
            oldest: _Entry = min(queue[0] for queue in self._queues.values())
            return oldest[2]
        now, worth = self._lifetimes.now, self._lifetimes.worth
        for kind in self._changed if now == self._compared else self._queues:
            if queue := self._queues.get(kind):
                ends = queue[0], queue[-1]
                self._candidates[kind] = min([(worth(kind, now - end[0]), end) for end in ends])
        self._changed.clear()
        self._compared = now
        return min(self._candidates.values())[1][2] if self._candidates else None
