"""The recent prompts, cached or not, so that what eviction learns does not depend on what it evicted."""

from itertools import groupby

from trunkline.cache.eviction.lifetimes import Lifetimes, Role, kind_of
from trunkline.cache.recent import RecentTree
from trunkline.cache.tree import Node, TokenGroup
from trunkline.records import Namespace, Tokens


class ReuseHistory:
    """Divides each prompt into token groups, and reports their reuse."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.recent = RecentTree(0, self._on_forgotten)
        self._lifetimes = lifetimes

    def look_up(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> TokenGroup | None:
        """Learns from a new request. If it reused only a group's start, returns the rest, reclassified."""
        tip = self.recent.seen(namespace, tokens)
        runs = _runs(tip)
        newest = len(tokens) - tip.end
        turn, passed = 1, None
        for group, nodes in runs:
            size = sum(node.size for node in nodes)
            mostly = 2 * size >= group.size
            if mostly and group.kind.role in (Role.NEW, Role.SUFFIX):
                turn = group.uses + 1
            self._shrink(group, size, reused=True)
            if mostly and group.size:
                passed = self._pass(group)
        # Earlier turns have been used equally often, and so become one group.
        for uses, alike in groupby(runs, lambda run: run[0].uses + 1):
            nodes = [node for _, nodes in alike for node in nodes]
            own = uses == turn or nodes[-1] is tip
            kind = kind_of(Role.EARLIER, uses, newest) if own else kind_of(Role.SHARED, uses, 0)
            _assign(nodes, TokenGroup(kind, uses))
        for role, end in ((Role.NEW, prefix_length), (Role.SUFFIX, None)):
            if rest := tokens[tip.end : end]:
                tip = self._add(tip, rest, TokenGroup(kind_of(role, turn, newest), turn))
        self.recent.touch(tip)
        return passed

    def release(self, namespace: Namespace, tokens: Tokens) -> list[tuple[int, TokenGroup]]:
        """Starts to watch for these tokens' reuse. Returns their groups, each with where it starts."""
        tip = self.recent.seen(namespace, tokens)
        if output := tokens[tip.end :]:
            last = tip.group or TokenGroup(kind_of(Role.NEW, 1, 0), 1)
            role = Role.SUFFIX if last.kind.role is Role.SUFFIX else Role.OUTPUT
            tip = self._add(tip, output, TokenGroup(last.kind._replace(role=role), last.uses))
        starts = [(nodes[0].start, group) for group, nodes in _runs(tip)]
        for _, group in starts:
            if group.watch is not None:
                self._lifetimes.end(group.watch, 1, reused=False)
            # A few tokens that prompts share by chance say little about the groups that fill a cache.
            group.watch = self._lifetimes.start(group.kind, min(1, 16 * group.size / len(tokens)))
        self.recent.touch(tip)
        return starts

    def _add(self, parent: Node, tokens: Tokens, group: TokenGroup) -> Node:
        node = self.recent.add_child(parent, tokens)
        _assign([node], group)
        return node

    def _pass(self, group: TokenGroup) -> TokenGroup:
        group.kind = kind_of(Role.PASSED, group.uses, group.size)
        if group.watch is not None:
            self._lifetimes.reclassify(group.watch, group.kind, 1)
        return group

    def _shrink(self, group: TokenGroup, tokens: int, *, reused: bool) -> None:
        if group.watch is not None:
            self._lifetimes.end(group.watch, tokens / group.size, reused=reused)
        group.size -= tokens

    def _on_forgotten(self, leaf: Node) -> None:
        assert leaf.group is not None
        self._shrink(leaf.group, leaf.size, reused=False)


def _runs(tip: Node) -> list[tuple[TokenGroup, list[Node]]]:
    """The groups on the path to `tip`, each with its nodes there."""
    runs = groupby(tip.lineage(), lambda node: node.group)
    return [(group, list(nodes)) for group, nodes in runs if group]


def _assign(nodes: list[Node], group: TokenGroup) -> None:
    for node in nodes:
        node.group = group
        group.size += node.size
