"""Checkpoints: copies of a sequence state, kept in the tree as leaves at the position of the copy."""

from array import array
from collections.abc import Container, Iterable, Iterator
from itertools import islice

from trunkline.cache.path import Path
from trunkline.cache.pins import PinAccounting
from trunkline.cache.placement import Placement
from trunkline.cache.tree import LoadState, Node, Tier, slots_of
from trunkline.records import Slots, with_checkpoint

_WORTHLESS_RATIO = 64  # slots for each token saved, as when prompts share a few words by chance


def checkpoints_above(node: Node, by: int) -> Iterator[Node]:
    """The checkpoints above `node`'s end and up to position `by`, deepest first. Some may be loading."""
    found = (above.checkpoint for above in node.upwards() if above.end <= by)
    return (checkpoint for checkpoint in found if checkpoint and _exists(checkpoint))


def has_checkpoint(node: Node, position: int) -> bool:
    found = next(checkpoints_above(node, position), None)
    return found is not None and found.start == position


def _exists(checkpoint: Node | None) -> bool:
    return checkpoint is not None and checkpoint.tier is not Tier.NOWHERE


class Checkpoints:
    def __init__(self, placement: Placement, pins: PinAccounting, size: int) -> None:
        self.size = size  # in slots; 0 for a model that needs none
        self._tree = placement.tree
        self._placement = placement
        self._pins = pins
        self._last_use = 0  # as the eviction policy counts time

    def mark(self, tip: Node, positions: Iterable[int]) -> None:
        """Asks for checkpoints on the path to `tip`, from whoever computes those tokens."""
        for position in sorted(positions, reverse=True):
            tip = self._tree.boundary(tip, position)
            tip.wants_checkpoint = not _exists(tip.checkpoint)

    def due(self, path: Path, positions: range, interval: int | None) -> dict[int, bool]:
        """The positions at which a span should take a checkpoint, each with whether the tree forks there."""
        due: dict[int, bool] = {}
        if interval:
            first = max(1, -(-positions.start // interval)) * interval
            due = dict.fromkeys(range(first, positions.stop, interval), False)
        for node in path.tip.upwards():
            if node.end < positions.start:
                break
            if _exists(node.checkpoint):
                due.pop(node.end, None)
            # A checkpoint that is in the tree but does not exist is a pinned one that had to be evicted.
            elif node.end in positions and (node.wants_checkpoint or node.checkpoint):
                due[node.end] = len(node.children) > 1
        return due

    def reserve(self, path: Path, count: int, headroom: int) -> int:
        """Gets the path slots for as many of `count` checkpoints as fit, and returns how many."""
        while len(path.checkpoint_slots) < count and self._fits(headroom):
            path.checkpoint_slots.append(self._allocate(path))
        return min(count, len(path.checkpoint_slots))

    def set_aside(self, path: Path, count: int) -> None:
        """The path was admitted with room for these."""
        for _ in range(count):
            path.set_aside_slots.append(self._allocate(path))

    def _allocate(self, path: Path) -> Slots:
        slots = self._placement.allocate(self.size, self._pins.ends())
        path.fence = max(path.fence, self._placement.fence(slots))
        return slots

    def add(self, path: Path, position: int, *, to_load: bool = False) -> Node:
        """Adds a checkpoint in reserved slots, and holds it. Unless `to_load`, it counts as written."""
        parent = self._tree.boundary(path.tip, position)
        parent.wants_checkpoint = False
        checkpoint = parent.checkpoint or self._tree.add_child(parent, with_checkpoint(array("i"), self.size))
        checkpoint.last_used = self._last_use
        self.hold(path, checkpoint)
        self._placement.assign(checkpoint, array("i", path.checkpoint_slots.pop().tobytes()))
        if to_load:
            checkpoint.written, checkpoint.load_state = 0, LoadState.LOADING
        self._supersede(parent)
        return checkpoint

    def fetch(self, path: Path, checkpoint: Node, headroom: int) -> bool:
        """Holds a checkpoint on the device, unless there is no room to bring it there."""
        if checkpoint.tier is Tier.HOST and not self._fits(headroom):
            return False
        self.hold(path, checkpoint)
        self._placement.bring_in([checkpoint], self._pins.ends())
        path.fence = max(path.fence, self._placement.fence(slots_of([checkpoint])))
        return True

    def hold(self, path: Path, checkpoint: Node) -> None:
        if checkpoint not in path.checkpoints:
            path.checkpoints.append(checkpoint)
            checkpoint.tokens_saved = 0
            self._placement.change(checkpoint, holders=1)

    def release(self, path: Path, except_at: Iterable[int] = ()) -> None:
        """Releases the path's checkpoints and reserved slots, once no launched step uses them."""
        while path.checkpoint_slots:
            self._placement.device.release(path.checkpoint_slots.pop())
        held, path.checkpoints = path.checkpoints, []
        for checkpoint in held:
            if checkpoint.start in except_at:
                path.checkpoints.append(checkpoint)
            else:
                self._placement.change(checkpoint, holders=-1)

    def discard(self, path: Path, positions: Container[int]) -> None:
        """Drops the checkpoints that a failed step was to take for the path."""
        for checkpoint in [held for held in path.checkpoints if held.start in positions]:
            path.checkpoints.remove(checkpoint)
            self._placement.change(checkpoint, holders=-1)
            self._placement.drop(checkpoint)

    def used(self, tip: Node) -> None:
        """Counts a request's use of its path as a use of the checkpoints that a next turn would start at."""
        self._last_use = tip.last_used
        for node in tip.upwards():
            if (checkpoint := node.checkpoint) and not checkpoint.tokens_saved:
                self._placement.change(checkpoint, holders=1)  # takes it out of its ranking meanwhile
                checkpoint.last_used, checkpoint.group = node.last_used, node.group
                self._placement.change(checkpoint, holders=-1)

    def share(self, tip: Node, by: int) -> None:
        """Marks the deepest checkpoint up to `by`, which is where a named pin ends."""
        if checkpoint := next(checkpoints_above(tip, by), None):
            self._placement.change(checkpoint, holders=1)  # takes it out of its ranking meanwhile
            checkpoint.is_shared, checkpoint.tokens_saved = True, 0
            self._placement.change(checkpoint, holders=-1)

    def _fits(self, headroom: int) -> bool:
        return self._placement.available(with_pins=False) >= self.size + headroom

    def _supersede(self, node: Node) -> None:
        """A next turn starts from one of a path's last two checkpoints, or at a fork. Marks the third."""
        older = list(islice(checkpoints_above(node, node.end), 2, 4))
        if not older or (superseded := older[0]).parent is None or superseded.is_shared:
            return
        tokens_saved = superseded.start - (older[1].start if len(older) > 1 else 0)
        if len(superseded.parent.children) == 2 or tokens_saved * _WORTHLESS_RATIO < self.size:
            self._placement.change(superseded, holders=1)
            superseded.tokens_saved = tokens_saved
            self._placement.change(superseded, holders=-1)
