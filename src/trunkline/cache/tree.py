"""A radix tree over token ids, with a root for each namespace. It knows shape, not memory."""

from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from trunkline.cache.eviction.lifetimes import StretchKind
from trunkline.records import CHECKPOINT, Namespace, Slots, Tokens, common_length
from trunkline.tier_jobs import Divergence


class Tier(IntEnum):
    """Where a node's rows are. Going down a path, this never moves back up the list."""

    DEVICE = auto()
    HOST = auto()
    NOWHERE = auto()  # a new node, or a pin that had to yield


class Fetch(Enum):
    """Whether storage has been asked for a node's unwritten rows."""

    NOT_NEEDED = auto()
    WANTED = auto()
    LOADING = auto()


@dataclass(slots=True, eq=False)
class ReuseRecord:
    """What a request found cached, and what was computed for it, in prompt tokens."""

    device: int = 0
    host: int = 0
    disk: int = 0
    shared: int = 0
    computed: int = 0
    divergence: Divergence = field(default_factory=Divergence)  # the deepest that storage has reported
    open: bool = True  # work on a closed bill is charged to whoever does it


@dataclass(slots=True, eq=False)
class Stretch:
    """Consecutive nodes that adaptive eviction expects to be reused together."""

    kind: StretchKind
    uses: int  # requests that used it, or the turns that led up to it
    size: int = 0  # tokens, in the history
    row: int | None = None  # in `Lifetimes`, once a request has let go of it
    leaves: list["Node"] = field(default_factory=list)  # those of its nodes that could be evicted now


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A run of tokens. Splits and merges keep the node that has the end, so an end can be referred to."""

    parent: "Node | None"
    namespace: Namespace
    start: int
    tokens: Tokens
    children: dict[int, "Node"] = field(default_factory=dict)
    device_children: int = 0
    tier: Tier = Tier.NOWHERE
    slots: "array[int]" = field(default_factory=lambda: array("i"))  # in its tier's pool
    written: int = 0  # leading tokens whose rows exist or are launched; all of them, unless it is held
    fetch: Fetch = Fetch.NOT_NEEDED
    reuse: ReuseRecord | None = None  # who pays for the unwritten tokens
    holders: int = 0  # paths through this node
    pins: int = 0  # pins through this node
    last_used: int = 0
    rank: Any = None  # its entry in a ranking. A table of them would stall a step whenever it was resized.
    stretch: Stretch | None = None
    marked: bool = False  # whoever computes its last token is to take a checkpoint there
    saves: int = 0  # for a checkpoint that later ones have overtaken: the tokens back to the one before

    @property
    def checkpoint(self) -> "Node | None":
        """The state at this node's end: a leaf that is held, pinned, moved and evicted whole."""
        return self.children.get(CHECKPOINT)

    @property
    def is_checkpoint(self) -> bool:
        return self.parent is not None and self.tokens[0] == CHECKPOINT

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def promised(self) -> int:
        """Its tokens that have rows, or will get them on some request's account. A reading promises none."""
        is_owed = self.tier is not Tier.NOWHERE and (self.reuse is None or self.reuse.open)
        return len(self.tokens) if is_owed else self.written

    def upwards(self) -> Iterator["Node"]:
        """This node and those above it, but for the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def lineage(self) -> list["Node"]:
        return [*self.upwards()][::-1]

    def subtree(self) -> list["Node"]:
        """Parents come before their children."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def prefix(self) -> Tokens:
        return array("i", b"".join(node.tokens for node in self.lineage()))


def slots_of(nodes: list[Node]) -> Slots:
    return np.frombuffer(bytearray().join(node.slots for node in nodes), np.int32)


class PrefixMatch(NamedTuple):
    nodes: list[Node]  # the last may run on past `length`
    length: int

    def overlap(self, node: Node) -> int:
        return min(node.end, self.length) - node.start


class Tree:
    def __init__(self) -> None:
        self.roots: dict[Namespace, Node] = {}

    def match(self, namespace: Namespace, tokens: Tokens) -> PrefixMatch:
        """The longest prefix of `tokens` in the tree. Changes nothing."""
        nodes: list[Node] = []
        node, length = self.roots.get(namespace), 0
        while node is not None and length == node.end < len(tokens):
            if node := node.children.get(tokens[length]):
                nodes.append(node)
                wanted = tokens[length : node.end]
                length += node.size if wanted == node.tokens else common_length(node.tokens, wanted)
        return PrefixMatch(nodes, length)

    def root(self, namespace: Namespace) -> Node:
        if namespace not in self.roots:
            self.roots[namespace] = Node(None, namespace, 0, array("i"))
        return self.roots[namespace]

    def roots_of(self, tenant: str, salt: str | None = None) -> list[Node]:
        """All of a tenant's, or only the one with that salt."""
        if salt is None:
            return [root for namespace, root in self.roots.items() if namespace.tenant == tenant]
        return [root] if (root := self.roots.get(Namespace(tenant, salt))) else []

    def take_roots(self, tenant: str, salt: str | None, but: Collection[Namespace] = ()) -> list[Node]:
        """Takes `roots_of` out, each with its whole tree. A tenant may have very many."""
        spared = {namespace: self.roots.pop(namespace) for namespace in but}
        if salt is None:
            taken = [root for namespace, root in self.roots.items() if namespace.tenant == tenant]
            self.roots = {
                namespace: root for namespace, root in self.roots.items() if namespace.tenant != tenant
            }
        else:
            taken = [root] if (root := self.roots.pop(Namespace(tenant, salt), None)) else []
        self.roots |= spared
        return taken

    def end_of(self, namespace: Namespace, match: PrefixMatch) -> Node:
        """The node at which a match ends, split off or made a root if need be."""
        return self.boundary(match.nodes[-1], match.length) if match.nodes else self.root(namespace)

    def add_child(self, parent: Node, tokens: Tokens) -> Node:
        child = parent.children[tokens[0]] = Node(parent, parent.namespace, parent.end, tokens)
        return child

    def boundary(self, tip: Node, position: int) -> Node:
        """The node that ends at `position` on the way to `tip`, split off if need be."""
        node = tip
        while node.parent and node.start >= position:
            node = node.parent
        return node if node.end == position else self._split(node, position - node.start)

    def merge_with_parent(self, node: Node) -> None:
        """Undoes a split. The parent must be wholly written, and alike in tier, holders and pins."""
        head = node.parent
        assert head is not None
        assert head.parent is not None
        head.parent.children[head.tokens[0]] = node
        node.parent, node.start = head.parent, head.start
        node.written += head.size
        head.tokens += node.tokens
        head.slots += node.slots
        node.tokens, node.slots = head.tokens, head.slots

    def remove(self, top: Node) -> None:
        """Cuts a node off, with whatever hangs from it."""
        parent = top.parent
        assert parent is not None
        del parent.children[top.tokens[0]]
        if parent.parent is None and not parent.children:
            del self.roots[top.namespace]

    def _split(self, node: Node, size: int) -> Node:
        assert node.parent is not None
        # The head takes over the arrays, so that trimming a long node costs only what is cut off.
        head = Node(
            parent=node.parent,
            namespace=node.namespace,
            start=node.start,
            tokens=node.tokens,
            children={node.tokens[size]: node},
            device_children=int(node.tier is Tier.DEVICE),
            tier=node.tier,
            slots=node.slots,
            written=min(node.written, size),
            fetch=node.fetch,
            reuse=node.reuse,
            holders=node.holders,
            pins=node.pins,
            last_used=node.last_used,
            stretch=node.stretch,
        )
        node.parent.children[head.tokens[0]] = head
        node.parent, node.start, node.written = head, head.start + size, node.written - head.written
        node.tokens, node.slots = head.tokens[size:], head.slots[size:]
        del head.tokens[size:], head.slots[size:]
        return head
