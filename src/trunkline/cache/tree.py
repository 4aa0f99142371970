"""A radix tree over token ids, with a root for each namespace. Placement manages its memory."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from trunkline.cache.eviction.lifetimes import GroupKind
from trunkline.records import CHECKPOINT, CacheUsage, Namespace, Slots, Tokens, common_length
from trunkline.tier_jobs import Divergence


class Tier(IntEnum):
    """Where a node's KV is. A child is never in a faster tier than its parent."""

    DEVICE = auto()
    HOST = auto()
    NOWHERE = auto()  # a new node, or a pinned one that had to be evicted


class LoadState(Enum):
    """Whether storage has been asked for the KV that a node lacks."""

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
    open: bool = True  # once it is closed, work on its nodes is charged to whoever does it

    @property
    def found(self) -> int:
        return self.device + self.host + self.disk + self.shared

    def usage(self, prompt_length: int, pinned_tokens: int) -> CacheUsage:
        """Tokens that were found but had to run again come off the slowest sources first."""
        cached = max(0, prompt_length - max(1, self.computed))  # the last token always runs
        device = min(self.device, cached)
        host = min(self.host, cached - device)
        disk = min(self.disk, cached - device - host)
        shared = min(self.shared, cached - device - host - disk)
        return CacheUsage(device, cached - device - host - disk - shared, host, disk, pinned_tokens, shared)


@dataclass(slots=True, eq=False)
class TokenGroup:
    """Consecutive nodes that adaptive eviction expects to be reused together."""

    kind: GroupKind
    uses: int  # requests that used it, or the turns that led up to it
    size: int = 0  # tokens, in the history
    watch: int | None = None  # its index in `Lifetimes`, once a request has released it
    leaves: list["Node"] = field(default_factory=list)  # those of its nodes that could be evicted now


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A run of tokens. In a split or merge, the object keeps its end, so references to an end stay valid."""

    parent: "Node | None"
    namespace: Namespace
    start: int
    tokens: Tokens
    children: dict[int, "Node"] = field(default_factory=dict)
    device_children: int = 0
    tier: Tier = Tier.NOWHERE
    slots: "array[int]" = field(default_factory=lambda: array("i"))  # in its tier's pool
    written: int = 0  # leading tokens whose KV is computed or launched; all of them, unless it is held
    load_state: LoadState = LoadState.NOT_NEEDED
    reuse: ReuseRecord | None = None  # of the request that the unwritten tokens are charged to
    holders: int = 0  # paths through this node
    pins: int = 0  # pins through this node
    last_used: int = 0
    rank: Any = None  # its entry in a ranking. A dict of these would stall a step whenever it was resized.
    group: TokenGroup | None = None
    wants_checkpoint: bool = False  # whoever computes its last token is to take a checkpoint there
    tokens_saved: int = 0  # for a superseded checkpoint: its distance from the previous one
    is_shared: bool = False  # for a checkpoint: whether many chats start from it, so that none supersedes it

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
        """Its tokens that have KV, or that a request is about to compute. Reading ahead promises nothing."""
        is_owed = self.tier is not Tier.NOWHERE and (self.reuse is None or self.reuse.open)
        return len(self.tokens) if is_owed else self.written

    def upwards(self) -> Iterator["Node"]:
        """This node and its ancestors, except the root."""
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
        # By tenant and then by salt, so that a flush costs the same however many salts there are.
        self._roots: dict[str, dict[str, Node]] = {}

    @property
    def roots(self) -> dict[Namespace, Node]:
        return {root.namespace: root for roots in self._roots.values() for root in roots.values()}

    def roots_of(self, tenant: str) -> dict[str, Node]:
        return self._roots.setdefault(tenant, {})

    def match(self, namespace: Namespace, tokens: Tokens) -> PrefixMatch:
        """The longest prefix of `tokens` in the tree. Changes nothing."""
        nodes: list[Node] = []
        node, length = self.roots_of(namespace.tenant).get(namespace.salt), 0
        while node is not None and length == node.end < len(tokens):
            if node := node.children.get(tokens[length]):
                nodes.append(node)
                wanted = tokens[length : node.end]
                length += node.size if wanted == node.tokens else common_length(node.tokens, wanted)
        return PrefixMatch(nodes, length)

    def root(self, namespace: Namespace) -> Node:
        roots = self.roots_of(namespace.tenant)
        if namespace.salt not in roots:
            roots[namespace.salt] = Node(None, namespace, 0, array("i"))
        return roots[namespace.salt]

    def take_roots(self, tenant: str, salt: str | None) -> dict[str, Node]:
        """Takes all of a tenant's roots out of the tree, or only the one with that salt."""
        if salt is None:
            return self._roots.pop(tenant, {})
        return {salt: root} if (root := self.roots_of(tenant).pop(salt, None)) else {}

    def end_of(self, namespace: Namespace, match: PrefixMatch) -> Node:
        """The node at which a match ends, split off or made a root if need be."""
        return self.boundary(match.nodes[-1], match.length) if match.nodes else self.root(namespace)

    def add_child(self, parent: Node, tokens: Tokens) -> Node:
        child = parent.children[tokens[0]] = Node(parent, parent.namespace, parent.end, tokens)
        return child

    def boundary(self, tip: Node, position: int) -> Node:
        """The node that ends at `position` on the path to `tip`, split off if need be."""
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
            del self._roots[top.namespace.tenant][top.namespace.salt]

    def _split(self, node: Node, size: int) -> Node:
        assert node.parent is not None
        # The head takes over the arrays, so that trimming a long node costs only what is cut off.
        head = replace(node, children={node.tokens[size]: node}, written=min(node.written, size))
        head.device_children = int(node.tier is Tier.DEVICE)
        head.rank, head.wants_checkpoint, head.tokens_saved = None, False, 0  # these belong to the node's end
        node.parent.children[head.tokens[0]] = head
        node.parent, node.start, node.written = head, head.start + size, node.written - head.written
        node.tokens, node.slots = head.tokens[size:], head.slots[size:]
        del head.tokens[size:], head.slots[size:]
        return head
