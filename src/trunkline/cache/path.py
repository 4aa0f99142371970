"""A hold on the tree from a root to a tip, and how far along it the rows are written."""

from dataclasses import dataclass, field

import numpy as np

from trunkline.cache.tree import Fetch, Node, ReuseRecord
from trunkline.records import Slots

_NO_FETCH = Fetch.NOT_NEEDED  # an enum's member is slow to look up, and this one is wanted for every token


@dataclass(slots=True, eq=False)
class Path:
    """Everyone who holds a node sees the same frontier, so whoever runs next continues the work."""

    tip: Node
    length: int  # the tip's end
    reuse: ReuseRecord
    table: Slots  # a slot for each position, and room to grow
    fence: int  # host copies that must be finished before the slots are used
    reserved_slots: list[int] = field(default_factory=list)  # private slots for output; the last is next
    keep: bool = True  # whether its nodes stay cached when it is released
    checkpoints: list[Node] = field(default_factory=list)  # that it holds, besides the way to its tip
    checkpoint_slots: list[Slots] = field(
        default_factory=list
    )  # private slots for checkpoints still to be taken

    def unwritten(self) -> list[Node]:
        """The nodes that still lack rows, from the frontier down."""
        nodes = []
        node = self.tip
        while node.written < len(node.tokens) and node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def frontier(self) -> tuple[int, Fetch]:
        """How many leading tokens are written, and whether storage has been asked for what follows."""
        if nodes := self.unwritten():
            return nodes[0].start + nodes[0].written, nodes[0].fetch
        return self.length, _NO_FETCH

    def advance(self, end: int, *, loaded: bool = False, shared: bool = False) -> None:
        """Moves the frontier to `end`, and charges each token to the request that brought it."""
        for node in self.unwritten():
            if node.start >= end:
                break
            count = min(node.size, end - node.start) - node.written
            node.written += count
            node.fetch = _NO_FETCH
            reuse = node.reuse if node.reuse and node.reuse.open else self.reuse
            if node.is_checkpoint:
                break
            if shared:
                reuse.shared += count
            elif loaded:
                reuse.disk += count
            else:
                reuse.computed += count

    def advance_by_last_token(self) -> bool:
        """Moves the frontier to the end, if only the last token lacks rows and nobody else holds it."""
        tip = self.tip
        if 0 < tip.written == len(tip.tokens) - 1 and tip.holders == 1 and tip.fetch is _NO_FETCH:
            tip.written += 1
            return True
        return False

    def set_fetch(self, fetch: Fetch) -> None:
        for node in self.unwritten():
            node.fetch = fetch

    def set_slot(self, position: int, slot: int) -> None:
        if position == len(self.table):
            self.table = np.concatenate([self.table, np.empty(position // 4 + 64, np.int32)])
        self.table[position] = slot

    def put_next(self, slot: int) -> None:
        """Makes one of the spare slots the next."""
        self.reserved_slots.remove(slot)
        self.reserved_slots.append(slot)

    def pinned_tokens(self) -> int:
        return next((node.end for node in self.tip.upwards() if node.pins), 0)
