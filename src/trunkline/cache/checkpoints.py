"""Checkpoints: copies of a state that cannot be rewound, hung in the tree where they were taken."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from trunkline.cache.path import Path
from trunkline.cache.pins import PinAccounting
from trunkline.cache.placement import Placement
from trunkline.cache.tree import Fetch, Node, Tier, Tree, slots_of
from trunkline.records import with_checkpoint

_WORTHLESS_RATIO = 64  # slots for each token saved, as when prompts share a few words by chance


def on_the_way(node: Node, by: int) -> Iterator[Node]:
    """The checkpoints above `node`'s end and up to position `by`, deepest first. Some may be loading."""
    found = (above.checkpoint for above in node.upwards() if above.end <= by)
    return (checkpoint for checkpoint in found if checkpoint and _exists(checkpoint))


def has_checkpoint(node: Node, position: int) -> bool:
    found = next(on_the_way(node, position), None)
    return found is not None and found.start == position


def _exists(checkpoint: Node | None) -> bool:
    return checkpoint is not None and checkpoint.tier is not Tier.NOWHERE


class Checkpoints:
    def __init__(self, tree: Tree, placement: Placement, pins: PinAccounting, size: int) -> None:
        self.size = size  # in slots; 0 for a model that needs none
        self._tree = tree
        self._placement = placement
        self._pins = pins
        self._last_use = 0  # as the eviction policy counts time

    def mark(self, tip: Node, positions: Iterable[int]) -> None:
        """Asks for checkpoints on the way to `tip`, from whoever computes those tokens."""
        for position in sorted(positions, reverse=True):
            tip = self._tree.boundary(tip, position)
            tip.marked = not _exists(tip.checkpoint)

    def due(self, path: Path, positions: range, interval: int | None) -> dict[int, bool]:
        """Where a span through `positions` should take one, each with whether prompts part there."""
        due: dict[int, bool] = {}
        if interval:
            first = max(1, -(-positions.start // interval)) * interval
            due = dict.fromkeys(range(first, positions.stop, interval), False)
        for node in path.tip.upwards():
            if node.end < positions.start:
                break
            if _exists(node.checkpoint):
                due.pop(node.end, None)
            elif node.end in positions and (node.marked or node.checkpoint):  # a pin's may have had to yield
                due[node.end] = len(node.children) > 1
        return due

    def reserve(self, path: Path, count: int, headroom: int) -> int:
        """Gets the path slots for as many of `count` checkpoints as fit, and returns how many."""
        while len(path.checkpoint_slots) < count and self._fits(headroom):
            path.checkpoint_slots.append(self._placement.allocate(self.size, self._pins.ends()))
            path.fence = max(path.fence, self._placement.fence(path.checkpoint_slots[-1]))
        return min(count, len(path.checkpoint_slots))

    def add(self, path: Path, position: int, *, to_load: bool = False) -> Node:
        """Hangs a checkpoint in reserved slots, and holds it. Unless `to_load`, it counts as written."""
        parent = self._tree.boundary(path.tip, position)
        parent.marked = False
        checkpoint = parent.checkpoint or self._tree.add_child(parent, with_checkpoint(array("i"), self.size))
        checkpoint.last_used = self._last_use
        self.hold(path, checkpoint)
        self._placement.assign(checkpoint, array("i", path.checkpoint_slots.pop().tobytes()))
        if to_load:
            checkpoint.written, checkpoint.fetch = 0, Fetch.LOADING
        self._overtake(parent)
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
            checkpoint.saves = 0
            self._placement.change(checkpoint, holders=1)

    def let_go(self, path: Path, but_at: Iterable[int] = ()) -> None:
        """Gives up the path's checkpoints and reserved slots, once no launched step uses them."""
        while path.checkpoint_slots:
            self._placement.device.release(path.checkpoint_slots.pop())
        held, path.checkpoints = path.checkpoints, []
        for checkpoint in held:
            if checkpoint.start in but_at:
                path.checkpoints.append(checkpoint)
            else:
                self._placement.change(checkpoint, holders=-1)

    def used(self, tip: Node) -> None:
        """A request's use of the way to `tip` counts for the checkpoints that a sequel would start at."""
        self._last_use = tip.last_used
        for node in tip.upwards():
            if (checkpoint := node.checkpoint) and not checkpoint.saves:
                self._placement.change(checkpoint, holders=1)  # takes it out of its ranking meanwhile
                checkpoint.last_used, checkpoint.stretch = node.last_used, node.stretch
                self._placement.change(checkpoint, holders=-1)

    def _fits(self, headroom: int) -> bool:
        return self._placement.available(with_pins=False) >= self.size + headroom

    def _overtake(self, node: Node) -> None:
        """A sequel starts from one of a path's last two checkpoints, or where prompts have parted before."""
        overtaken, before = [*islice(on_the_way(node, node.end), 2, 4), None, None][:2]
        if overtaken is None or overtaken.parent is None:
            return
        saves = overtaken.start - (before.start if before else 0)
        if len(overtaken.parent.children) == 2 or saves * _WORTHLESS_RATIO < self.size:
            self._placement.change(overtaken, holders=1)
            overtaken.saves = saves
            self._placement.change(overtaken, holders=-1)
