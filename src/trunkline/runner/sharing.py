"""Finds the prefixes that a step's spans share, so that attention reads each once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from trunkline.kernels.interface import MAX_SHARED_READS
from trunkline.plan import Span

# A shorter prefix costs less to read again than to merge.
MIN_SHARED_TOKENS = 64
# A longer span already spreads the cost of reading its prefix over its own rows.
MAX_SHARING_ROWS = 8


class SharedPrefix(NamedTuple):
    """Some spans, from place `first` in the order, have the same slots at positions start to end."""

    first: int
    spans: int
    start: int
    end: int


class Sharing(NamedTuple):
    order: list[int]  # indices of spans, arranged so that those that share are neighbours
    prefixes: list[SharedPrefix]  # outer before inner


def find_sharing(spans: Sequence[Span], block_keys: int) -> Sharing:
    """Walks the tree that the slot tables imply: two paths with one slot in common agree up to it.

    Only whole blocks of `block_keys` positions are shared.
    """
    order: list[int] = []
    prefixes: list[SharedPrefix] = []
    least_tokens = math.ceil(MIN_SHARED_TOKENS / block_keys) * block_keys

    def arrange(members: list[int], start: int, levels: int) -> None:
        """Places `members`, whose positions before `start` are already read together."""
        if len(members) < 2 or not levels:
            order.extend(members)
            return
        for group in _groups_sharing(spans, members, start + least_tokens):
            if len(group) == 1:
                order.extend(group)
                continue
            end = _common_length([spans[index] for index in group]) // block_keys * block_keys
            if levels == 1 and (subgroups := _deeper_subgroups(spans, group, start, end)):
                for subgroup in subgroups:
                    arrange(subgroup, start, levels)
                continue
            prefixes.append(SharedPrefix(len(order), len(group), start, end))
            arrange(group, end, levels - 1)

    short = [index for index, span in enumerate(spans) if 0 < len(span.tokens) <= MAX_SHARING_ROWS]
    arrange(short, 0, MAX_SHARED_READS)
    if len(short) < len(spans):
        order.extend(sorted(set(range(len(spans))).difference(short)))
    return Sharing(order, prefixes)


def _deeper_subgroups(spans: Sequence[Span], group: list[int], start: int, end: int) -> list[list[int]]:
    """The last level is better spent on parts of the group, if some share twice as much as all do."""
    subgroups = _groups_sharing(spans, group, end + (end - start))
    return subgroups if len(subgroups) <= len(group) // 2 else []


def _groups_sharing(spans: Sequence[Span], members: list[int], length: int) -> list[list[int]]:
    """Groups spans by their first `length` slots. One that starts before that stands alone."""
    groups: dict[int, list[int]] = {}
    for index in members:
        span = spans[index]
        key = span.slots.item(length - 1) if span.start >= length else -1 - index
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _common_length(spans: list[Span]) -> int:
    first = spans[0].slots
    length = min([span.start for span in spans])
    last_slot = first.item(length - 1)
    for span in spans:
        if (other := span.slots).item(length - 1) != last_slot:
            length = bisect_left(range(length), True, key=lambda at: other.item(at) != first.item(at))
            last_slot = first.item(length - 1)
    return length
