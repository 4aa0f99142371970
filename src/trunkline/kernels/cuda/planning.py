"""Cuts a step's reads into items of about equal work, and writes them as one table for the kernels.

The table is int32:   items, for each tile shape | merges | slots | targets

An item is some rows and a range of keys. It finds its slots and its targets (the partial result that
each of its rows writes) by their place in the table, so a CUDA graph needs to know only how long the
first parts are. Entries of zeros are padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.kernels.interface import Read

Words = NDArray[np.int32]


class WorkItem(NamedTuple):
    keys: int
    slots_at: int
    first_row: int
    rows: int
    first_seen: int  # keys that the first row sees; each later row sees one more
    targets_at: int = -1  # negative when this item alone covers its rows
    window: int = 2**30  # of the keys that a row would see, it sees only the last so many


ITEM_WORDS = len(WorkItem._fields)
MERGE_WORDS = 3  # how many partial results, the first of them, the row
_, _SLOTS_AT, _FIRST_ROW, _ROWS, _, _TARGETS_AT, _ = range(ITEM_WORDS)
# Items shorter than this are not cut again for the sake of more turns.
_LEAST_KEYS_FOR_A_TURN = 2048


class TileShape(NamedTuple):
    rows: int
    items: int  # that fill the card
    least_keys: int  # in an item: fewer cost more to merge than splitting saves
    block_keys: int
    turns: int  # how many times over a step of many rows may fill the card

    def most_items(self, rows: int) -> int:
        """With only a few tiles, one turn divides evenly among them. With more it may leave half idle."""
        return self.items * (self.turns if 4 * rows > self.items * self.rows else 1)


class Extent(NamedTuple):
    """What the kernels' launches depend on."""

    items: tuple[int, ...]  # for each tile shape
    merges: int
    partials: int

    def holds(self, other: "Extent") -> bool:
        pairs = zip((*self.items, *self[1:]), (*other.items, *other[1:]), strict=True)
        return all(room >= need for room, need in pairs)


class Work(NamedTuple):
    """Places in the table are still relative to their own parts."""

    items: list[Words]
    merges: Words
    slots: list[Words]
    targets: Words

    @property
    def extent(self) -> Extent:
        return Extent(tuple(map(len, self.items)), len(self.merges), len(self.targets))

    def table(self, extent: Extent) -> list[Words]:
        """The table in pieces, padded to `extent`."""
        slots_at = sum(extent.items) * ITEM_WORDS + extent.merges * MERGE_WORDS
        targets_at = slots_at + sum(map(len, self.slots))
        items = np.concatenate(list(map(_padded, self.items, extent.items)))
        items[:, _SLOTS_AT] += slots_at
        items[items[:, _TARGETS_AT] >= 0, _TARGETS_AT] += targets_at
        return [items.ravel(), _padded(self.merges, extent.merges).ravel(), *self.slots, self.targets]


def divide(reads: Sequence[Read], rows: int, shapes: Sequence[TileShape]) -> Work:
    """`shapes` go from narrowest to widest."""
    groups = [_split_keys(*pair, rows) for pair in zip(_tiles(reads, shapes), shapes, strict=True)]
    items = np.array([item for group in groups for item in group], np.int32)
    merges, targets = _assign_targets(items, rows)
    ends = np.cumsum([len(group) for group in groups])
    return Work(np.split(items, ends[:-1]), merges, [read.slots for read in reads], targets)


def roomy_extent(rows: int, shapes: Sequence[TileShape]) -> Extent:
    """Holds all but freakish steps of up to `rows` rows."""
    items = []
    least_rows = 1
    for shape in shapes:
        tiles = rows // least_rows * 3 // 2  # each row's own read, and some shared ones
        tiles = max(tiles, 2 * rows // shape.rows)  # in tiles of one row, a shared read takes as many again
        items.append(tiles + shape.most_items(rows) if tiles else 0)
        least_rows = shape.rows + 1
    partials = sum(shape.most_items(rows) * min(shape.rows, rows) for shape in shapes) + 4 * rows
    return Extent(tuple(items), rows, partials)


def _tiles(reads: Sequence[Read], shapes: Sequence[TileShape]) -> list[list[WorkItem]]:
    """Cuts reads by rows, and gives each piece to the narrowest shape that holds it."""
    tiles: list[list[WorkItem]] = [[] for _ in shapes]
    slots_at = 0
    for read in reads:
        length = len(read.slots)
        for start in range(0, read.rows, shapes[-1].rows):
            rows = min(shapes[-1].rows, read.rows - start)
            first_seen = length - (read.rows - 1 - start) if read.causal else length
            keys = min(length, first_seen + rows - 1)
            narrowest = sum(shape.rows < rows for shape in shapes)
            tile = WorkItem(keys, slots_at, read.first_row + start, rows, first_seen)
            tiles[narrowest].append(_within(tile, read.window) if read.window else tile)
        slots_at += length
    return tiles


def _within(tile: WorkItem, window: int) -> WorkItem:
    """Drops the keys before the first row's window."""
    passed = max(0, tile.first_seen - window)
    keys, slots_at, first_seen = tile.keys - passed, tile.slots_at + passed, tile.first_seen - passed
    return tile._replace(keys=keys, slots_at=slots_at, first_seen=first_seen, window=window)


def _split_keys(tiles: list[WorkItem], shape: TileShape, step_rows: int) -> list[WorkItem]:
    """Longest first, so that the short ones fill the end of the launch."""
    total = sum(tile.keys for tile in tiles)
    share = min(total / shape.items, max(total / shape.most_items(step_rows), _LEAST_KEYS_FOR_A_TURN))
    share = max(share, shape.least_keys)
    items = []
    for tile in tiles:
        # Rounded down: one item more than the card holds would take a second turn all by itself.
        pieces = int(tile.keys / share + 1e-6)
        if pieces < 2:
            items.append(tile)
            continue
        step = -(-tile.keys // (pieces * shape.block_keys)) * shape.block_keys
        keys, slots_at, first_row, rows, first_seen, *rest = tile
        items += [
            WorkItem(min(step, keys - start), slots_at + start, first_row, rows, first_seen - start, *rest)
            for start in range(0, keys, step)
        ]
    return sorted(items, reverse=True)


def _assign_targets(items: Words, rows: int) -> tuple[Words, Words]:
    """Fills in the items' `targets_at`, and returns the merges and the targets."""
    counts = items[:, _ROWS]
    starts = counts.cumsum() - counts
    covered = np.repeat(items[:, _FIRST_ROW] - starts, counts) + np.arange(counts.sum())
    partial = np.maximum.reduceat(np.bincount(covered)[covered], starts) > 1
    items[partial, _TARGETS_AT] = counts[partial].cumsum() - counts[partial]
    covered = covered[np.repeat(partial, counts)]
    targets = np.empty(len(covered), np.int32)
    targets[covered.argsort(kind="stable")] = np.arange(len(covered))
    parts = np.bincount(covered, minlength=rows)
    merges = np.stack([parts, parts.cumsum() - parts, np.arange(rows)], axis=1, dtype=np.int32)
    return merges[parts > 0], targets


def _padded(entries: Words, length: int) -> Words:
    padded = np.zeros((length, entries.shape[1]), np.int32)
    padded[: len(entries)] = entries
    return padded
