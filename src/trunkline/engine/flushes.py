"""A flush takes effect at once. Its memory is freed over the following steps, and then it is answered."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from trunkline.cache.placement import Placement
from trunkline.cache.recent import RecentTree
from trunkline.engine.named_pins import NamedPins
from trunkline.engine.snapshots import TreeSnapshots
from trunkline.messages import Done, Event, Failed, Flush, Flushed, PlainTokens
from trunkline.scheduler.scheduler import Scheduler


class _Unanswered(NamedTuple):
    tenant: str
    # Those launched before it, counted from start-up. Until they end, finished requests hold their paths.
    steps: int


class Flushes:
    def __init__(
        self, scheduler: Scheduler, named_pins: NamedPins, snapshots: TreeSnapshots, own_ids: Iterator[int]
    ) -> None:
        self._scheduler = scheduler
        self._named_pins = named_pins
        self._snapshots = snapshots
        self._own_ids = own_ids
        cache = scheduler.cache
        self._trees: list[Placement | RecentTree] = [
            cache.placement,
            *cache.histories,
            scheduler.misses.history,
        ]
        self._unanswered: dict[int, _Unanswered] = {}
        self._behind_unpins: list[Flush] = []

    @property
    def busy(self) -> bool:
        return bool(self._behind_unpins) or any(tree.erased for tree in self._trees)

    def start(self, flush: Flush, launched_steps: int) -> None:
        # What an earlier unpin is about to free must go too, so such a flush runs twice.
        if not flush.relayed and self._named_pins.is_unpinning(flush.tenant):
            self._behind_unpins.append(flush)
            flush = replace(flush, request_id=next(self._own_ids))
        self._flush(flush, launched_steps)
        if flush.relayed:
            self._scheduler.events.append(Flushed(flush.request_id, flush.tenant))

    def advance(self, launched_steps: int) -> bool:
        """Frees a slice of each tree, and says whether there was any."""
        for flush in [f for f in self._behind_unpins if not self._named_pins.is_unpinning(f.tenant)]:
            self._behind_unpins.remove(flush)
            self._flush(flush, launched_steps)
        swept = [tree.sweep() for tree in self._trees]
        return any(swept)

    def take_events(self, committed_steps: int) -> list[Event | PlainTokens]:
        """All but the answers of flushes that the counts do not show yet, which stay with the scheduler."""
        events, self._scheduler.events = self._scheduler.events, []
        if not self._unanswered:
            return events
        ready: list[Event | PlainTokens] = []
        for event in events:
            if isinstance(event, Done | Failed) and (flush := self._unanswered.get(event.request_id)):
                if flush.steps > committed_steps or any(flush.tenant in tree.erased for tree in self._trees):
                    self._scheduler.events.append(event)
                    continue
                del self._unanswered[event.request_id]
            ready.append(event)
        return ready

    def _flush(self, flush: Flush, launched_steps: int) -> None:
        spared = self._named_pins.before_flush(flush.tenant)
        self._snapshots.flush(flush.tenant)
        self._scheduler.flush(flush, spared)
        self._unanswered[flush.request_id] = _Unanswered(flush.tenant, launched_steps)
