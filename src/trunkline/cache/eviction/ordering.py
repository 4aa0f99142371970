"""A priority queue with O(log n) updates."""

from collections.abc import Callable
from itertools import count
from typing import Generic, TypeVar

from sortedcontainers import SortedList

_Item = TypeVar("_Item")


class LowestFirst(Generic[_Item]):
    """Orders by `key` as it is when an item joins, and then by arrival."""

    def __init__(self, key: Callable[[_Item], float]) -> None:
        self._key = key
        self._entries: dict[_Item, tuple[float, int, _Item]] = {}
        self._sorted = SortedList()
        self._serials = count()

    def __contains__(self, item: _Item) -> bool:
        return item in self._entries

    def add(self, item: _Item) -> None:
        entry = self._entries[item] = (self._key(item), next(self._serials), item)
        self._sorted.add(entry)

    def remove(self, item: _Item) -> None:
        self._sorted.remove(self._entries.pop(item))

    def lowest(self) -> tuple[float, _Item] | None:
        """The lowest key, and its item."""
        if not self._entries:
            return None
        key, _, item = self._sorted[0]
        return key, item
