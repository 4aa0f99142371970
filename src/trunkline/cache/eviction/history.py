"""What was asked for lately, cached or not, so that what is learned does not depend on what was evicted."""

from itertools import groupby

from trunkline.cache.eviction.lifetimes import Lifetimes, Role, kind_of
from trunkline.cache.recent import RecentTree
from trunkline.cache.tree import Node, Stretch
from trunkline.records import Namespace, Tokens


class ReuseHistory:
    """Sorts each prompt into stretches, and reports their reuse."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.recent = RecentTree(0, self._lose)
        self._lifetimes = lifetimes

    def look_up(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> Stretch | None:
        """Learns from a new request. Returns the stretch whose kind it changed by passing it by, if any."""
        tip = self.recent.seen(namespace, tokens)
        runs = _runs(tip)
        newest = len(tokens) - tip.end
        turn, passed = 1, None
        for stretch, nodes in runs:
            size = sum(node.size for node in nodes)
            mostly = 2 * size >= stretch.size
            if mostly and stretch.kind.role in (Role.NEW, Role.SUFFIX):
                turn = stretch.uses + 1
            self._shrink(stretch, size, reused=True)
            if mostly and stretch.size:
                passed = self._pass(stretch)
        # Earlier turns have been used equally often, and so become one stretch.
        for uses, alike in groupby(runs, lambda run: run[0].uses + 1):
            nodes = [node for _, nodes in alike for node in nodes]
            own = uses == turn or nodes[-1] is tip
            kind = kind_of(Role.EARLIER, uses, newest) if own else kind_of(Role.SHARED, uses, 0)
            _assign(nodes, Stretch(kind, uses))
        for role, end in ((Role.NEW, prefix_length), (Role.SUFFIX, None)):
            if rest := tokens[tip.end : end]:
                tip = self._add(tip, rest, Stretch(kind_of(role, turn, newest), turn))
        self.recent.touch(tip)
        return passed

    def release(self, namespace: Namespace, tokens: Tokens) -> list[tuple[int, Stretch]]:
        """Starts the wait for these tokens' reuse. Returns their stretches, each with where it starts."""
        tip = self.recent.seen(namespace, tokens)
        if output := tokens[tip.end :]:
            last = tip.stretch or Stretch(kind_of(Role.NEW, 1, 0), 1)
            role = Role.SUFFIX if last.kind.role is Role.SUFFIX else Role.OUTPUT
            tip = self._add(tip, output, Stretch(last.kind._replace(role=role), last.uses))
        starts = [(nodes[0].start, stretch) for stretch, nodes in _runs(tip)]
        for _, stretch in starts:
            if stretch.row is not None:
                self._lifetimes.end(stretch.row, 1, reused=False)
            # A few tokens that prompts share by chance say little about the stretches that fill a cache.
            stretch.row = self._lifetimes.watch(stretch.kind, min(1, 16 * stretch.size / len(tokens)))
        self.recent.touch(tip)
        return starts

    def _add(self, parent: Node, tokens: Tokens, stretch: Stretch) -> Node:
        node = self.recent.add_child(parent, tokens)
        _assign([node], stretch)
        return node

    def _pass(self, stretch: Stretch) -> Stretch:
        stretch.kind = kind_of(Role.PASSED, stretch.uses, stretch.size)
        if stretch.row is not None:
            self._lifetimes.reclassify(stretch.row, stretch.kind, 1)
        return stretch

    def _shrink(self, stretch: Stretch, tokens: int, *, reused: bool) -> None:
        if stretch.row is not None:
            self._lifetimes.end(stretch.row, tokens / stretch.size, reused=reused)
        stretch.size -= tokens

    def _lose(self, leaf: Node) -> None:
        assert leaf.stretch is not None
        self._shrink(leaf.stretch, leaf.size, reused=False)


def _runs(tip: Node) -> list[tuple[Stretch, list[Node]]]:
    """The stretches on the way to `tip`, each with its nodes there."""
    runs = groupby(tip.lineage(), lambda node: node.stretch)
    return [(stretch, list(nodes)) for stretch, nodes in runs if stretch]


def _assign(nodes: list[Node], stretch: Stretch) -> None:
    for node in nodes:
        node.stretch = stretch
        stretch.size += node.size
