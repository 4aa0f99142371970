"""Consecutive slots lie together in a host pool, so each run of them moves in one copy."""

from itertools import pairwise

from trunkline.records import Slots


def runs(slots: Slots, piece_slots: int | None = None) -> list[tuple[int, int, int]]:
    """Each as (offset in `slots`, first slot, count). None crosses a multiple of `piece_slots`."""
    breaks = slots[1:] != slots[:-1] + 1
    if piece_slots:
        breaks |= slots[1:] % piece_slots == 0
    edges = [0, *(breaks.nonzero()[0] + 1).tolist(), len(slots)] if len(slots) else []
    return [(start, slots.item(start), end - start) for start, end in pairwise(edges)]
