"""A sequence's nodes in the tree from the root to a tip, their slot table, and how much KV is written."""

from dataclasses import dataclass, field

import numpy as np

from trunkline.cache.tree import LoadState, Node, ReuseRecord
from trunkline.records import Namespace, Slots

_NO_LOAD = LoadState.NOT_NEEDED  # an enum's member is slow to look up, and this one is read for every token
DISCARD = -1  # older than any tenant's epoch, for a path whose nodes must not stay cached


@dataclass(slots=True, eq=False)
class Path:
    """Everyone who holds a node sees the same frontier, so whoever runs next continues the work."""

    tip: Node
    length: int  # the tip's end
    reuse: ReuseRecord  # its request's counts of cached and computed tokens
    table: Slots  # a slot for each position, and room to grow
    fence: int  # how many copies to or from the host tier must have finished before the slots are used
    epoch: int | None  # its request's. The nodes stay cached after release only if it is current.
    reserved_slots: list[int] = field(default_factory=list)  # for output tokens; the last is used next
    checkpoints: list[Node] = field(default_factory=list)  # held besides the nodes down to its tip
    checkpoint_slots: list[Slots] = field(default_factory=list)  # reserved for checkpoints yet to be taken
    set_aside_slots: list[Slots] = field(default_factory=list)  # for checkpoints that it cannot do without

    @property
    def namespace(self) -> Namespace:
        return self.tip.namespace

    def unwritten(self) -> list[Node]:
        """The nodes that still lack KV, from the frontier down."""
        nodes = []
        node = self.tip
        while node.written < len(node.tokens) and node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def frontier(self) -> tuple[int, LoadState]:
        """How many leading tokens are written, and whether storage has been asked for what follows."""
        if nodes := self.unwritten():
            # A failed step may have moved the frontier back from where a load began.
            is_loading = len(nodes) > 1 and any(node.load_state is LoadState.LOADING for node in nodes)
            return nodes[0].start + nodes[0].written, LoadState.LOADING if is_loading else nodes[0].load_state
        return self.length, _NO_LOAD

    def advance(self, end: int, *, loaded: bool = False, shared: bool = False) -> None:
        """Moves the frontier to `end`, and charges each token to the request that added it to the tree."""
        for node in self.unwritten():
            if node.start + node.written >= end:  # a sequence state may be catching up behind the frontier
                break
            count = min(node.size, end - node.start) - node.written
            node.written += count
            node.load_state = _NO_LOAD
            reuse = node.reuse if node.reuse and node.reuse.open else self.reuse
            if node.is_checkpoint:
                break
            if shared:
                reuse.shared += count
            elif loaded:
                reuse.disk += count
            else:
                reuse.computed += count

    def rewind(self, position: int) -> None:
        """Moves the frontier back, after a step that failed."""
        for node in self.tip.upwards():
            node.written = min(node.written, max(0, position - node.start))

    def advance_by_last_token(self) -> bool:
        """Moves the frontier to the end, if only the last token lacks KV and nobody else holds it."""
        tip = self.tip
        if 0 < tip.written == len(tip.tokens) - 1 and tip.holders == 1 and tip.load_state is _NO_LOAD:
            tip.written += 1
            return True
        return False

    def set_load_state(self, state: LoadState) -> None:
        for node in self.unwritten():
            node.load_state = state

    def set_slot(self, position: int, slot: int) -> None:
        if position == len(self.table):
            self.table = np.concatenate([self.table, np.empty(position // 4 + 64, np.int32)])
        self.table[position] = slot

    def put_next(self, slot: int) -> None:
        """Makes one of the reserved slots the next to be used."""
        self.reserved_slots.remove(slot)
        self.reserved_slots.append(slot)

    def use_set_aside_slots(self, *, leaving: int = 0) -> None:
        """Makes them the next that its checkpoints take. Whatever is not taken in this step is released."""
        while len(self.set_aside_slots) > leaving:
            self.checkpoint_slots.append(self.set_aside_slots.pop())

    def pinned_tokens(self) -> int:
        return next((node.end for node in self.tip.upwards() if node.pins), 0)
