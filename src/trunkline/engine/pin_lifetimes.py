"""When the named pins that the cache does not hold run out: those kept on disk, and dormant ones."""

from collections.abc import Callable, Iterator

from trunkline.cache.eviction.ordering import LowestFirst
from trunkline.records import PinKey


class PinLifetimes:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._ends_at: dict[PinKey, float] = {}
        self._soonest_first = LowestFirst(self._ends_at.__getitem__)

    def __contains__(self, key: PinKey) -> bool:
        return key in self._ends_at

    def __len__(self) -> int:
        return len(self._ends_at)

    def start(self, key: PinKey, ttl: float | None) -> None:
        """Again, if it was running. A `ttl` of None never ends."""
        if self._ends_at.pop(key, None) is not None:
            self._soonest_first.remove(key)
        if ttl is not None:
            self._ends_at[key] = self._clock() + ttl
            self._soonest_first.add(key)

    def take_ended(self) -> Iterator[PinKey]:
        while (first := self._soonest_first.lowest()) and first[0] < self._clock():
            self.start(first[1], None)
            yield first[1]
