"""What was asked for lately, cached or not, so that what is learned does not depend on what was evicted."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import groupby

from trunkline.cache.lifetimes import Lifetimes, Role, kind_of
from trunkline.cache.tree import Node, Stretch, Tree
from trunkline.records import Namespace, Tokens

MAX_NODES = 2**16


class History:
    """A second tree, of token ids alone. It sorts each prompt into stretches, and reports their reuse."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.max_tokens = 0
        self.tokens = 0
        self.tree = Tree()
        self._lifetimes = lifetimes
        self._oldest_first: OrderedDict[Node, None] = OrderedDict()  # children before their parents

    def look_up(self, namespace: Namespace, tokens: Tokens, prefix_length: int | None) -> Stretch | None:
        """Learns from a new request. Returns the stretch whose kind it changed by passing it by, if any."""
        tip = self._seen(namespace, tokens)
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
        self._touch(tip)
        return passed

    def release(self, namespace: Namespace, tokens: Tokens) -> list[tuple[int, Stretch]]:
        """Starts the wait for these tokens' reuse. Returns their stretches, each with where it starts."""
        tip = self._seen(namespace, tokens)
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
        self._touch(tip)
        return starts

    def forget(self, doomed: Callable[[Namespace], bool]) -> None:
        for root in [root for namespace, root in self.tree.roots.items() if doomed(namespace)]:
            for node in root.subtree()[:0:-1]:
                self._remove(node)

    def _seen(self, namespace: Namespace, tokens: Tokens) -> Node:
        """The node at which the longest known prefix ends."""
        match = self.tree.match(namespace, tokens)
        return self.tree.boundary(match.nodes[-1], match.length) if match.nodes else self.tree.root(namespace)

    def _add(self, parent: Node, tokens: Tokens, stretch: Stretch) -> Node:
        node = self.tree.add_child(parent, tokens)
        self.tokens += node.size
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

    def _touch(self, tip: Node) -> None:
        for node in tip.upwards():
            self._oldest_first[node] = None
            self._oldest_first.move_to_end(node)
        while self.tokens > self.max_tokens or len(self._oldest_first) > MAX_NODES:
            self._remove(next(iter(self._oldest_first)))

    def _remove(self, leaf: Node) -> None:
        assert leaf.stretch is not None
        self._shrink(leaf.stretch, leaf.size, reused=False)
        self.tokens -= leaf.size
        del self._oldest_first[leaf]
        self.tree.remove(leaf)


def _runs(tip: Node) -> list[tuple[Stretch, list[Node]]]:
    """The stretches on the way to `tip`, each with its nodes there."""
    return [
        (stretch, list(nodes)) for stretch, nodes in groupby(tip.lineage(), lambda n: n.stretch) if stretch
    ]


def _assign(nodes: list[Node], stretch: Stretch) -> None:
    for node in nodes:
        node.stretch = stretch
        stretch.size += node.size
