"""A tree of token ids alone, which remembers what was asked for after the cache has evicted it."""

from collections import OrderedDict
from collections.abc import Callable

from trunkline.cache.erased import ErasedNodes
from trunkline.cache.tree import Node, Tree
from trunkline.records import Namespace, Tokens

MAX_NODES = 2**16


class RecentTree:
    """Past `max_tokens` or `MAX_NODES`, the least recently touched branches are forgotten."""

    def __init__(self, max_tokens: int, on_remove: Callable[[Node], None] = lambda leaf: None) -> None:
        self.max_tokens = max_tokens
        self.tokens = 0
        self.tree = Tree()
        self.erased = ErasedNodes()  # still counted in `tokens`
        self._on_remove = on_remove
        self._oldest_first: OrderedDict[Node, None] = OrderedDict()  # children before their parents

    def seen(self, namespace: Namespace, tokens: Tokens) -> Node:
        """The node at which the longest known prefix ends. `touch` must follow."""
        return self.tree.end_of(namespace, self.tree.match(namespace, tokens))

    def add_child(self, parent: Node, tokens: Tokens) -> Node:
        self.tokens += len(tokens)
        return self.tree.add_child(parent, tokens)

    def touch(self, tip: Node) -> None:
        for node in tip.upwards():
            self._oldest_first[node] = None
            self._oldest_first.move_to_end(node)
        while self.tokens > self.max_tokens or len(self._oldest_first) > MAX_NODES:
            if not self.sweep():
                self._discount(leaf := next(iter(self._oldest_first)))
                self.tree.remove(leaf)

    def forget(self, tenant: str, salt: str | None = None) -> None:
        """Takes effect at once. What one `sweep` does not free is left for later ones."""
        self.erased.add(tenant, [self.tree.take_roots(tenant, salt)])
        self.sweep()

    def sweep(self) -> bool:
        """Frees some of the nodes that were forgotten, and says whether there were any."""
        if not self.erased:
            return False
        for node in self.erased.take_slice():
            self._discount(node)
        return True

    def _discount(self, node: Node) -> None:
        self._on_remove(node)
        self.tokens -= node.size
        del self._oldest_first[node]
