"""A flush takes effect at once. Its memory is freed over the following steps, and then it is answered."""

from dataclasses import dataclass

from trunkline.cache.placement import Placement
from trunkline.cache.recent import RecentTree
from trunkline.engine.named_pins import NamedPins
from trunkline.engine.snapshots import TreeSnapshots
from trunkline.messages import Done, Failed, Flushed
from trunkline.scheduler.scheduler import Scheduler
from trunkline.tier_jobs import Erase, WriteResult


@dataclass(slots=True, eq=False)
class _PendingFlush:
    tenant: str
    request_id: int | None  # None if it was made on another replica
    launched_steps: int  # since start-up. Until those have ended, finished requests hold their paths.
    awaits_unpin: bool  # what an earlier unpin is about to free must go too, so it then erases again
    erase: Erase | None = None  # while storage is at it
    is_refused: bool = False


class Flushes:
    def __init__(self, scheduler: Scheduler, named_pins: NamedPins, snapshots: TreeSnapshots) -> None:
        self.pending: list[_PendingFlush] = []
        self._scheduler = scheduler
        self._named_pins = named_pins
        self._snapshots = snapshots
        self._trees: list[Placement | RecentTree] = [scheduler.cache.placement, scheduler.misses.history]
        self._trees += scheduler.cache.histories

    @property
    def busy(self) -> bool:
        return bool(self.pending) or any(tree.erased for tree in self._trees)

    def start(self, tenant: str, request_id: int | None, launched_steps: int) -> None:
        awaits_unpin = request_id is not None and self._named_pins.is_unpinning(tenant)
        self.pending.append(flush := _PendingFlush(tenant, request_id, launched_steps, awaits_unpin))
        self._scheduler.flush(tenant)
        self._erase_elsewhere(flush)
        if request_id is None:
            self._scheduler.events.append(Flushed(-1, tenant))

    def erase_ended(self, result: WriteResult) -> None:
        for flush in self.pending:
            if flush.erase is result.job:
                flush.erase, flush.is_refused = None, result.refusal is not None

    def advance(self, committed_steps: int) -> bool:
        """Frees a slice of each tree and answers the flushes that are complete. True if it did either."""
        advanced = False
        for tree in self._trees:
            advanced |= tree.sweep()
        for flush in self.pending[:]:
            if flush.awaits_unpin and not self._named_pins.is_unpinning(flush.tenant):
                flush.awaits_unpin = False
                self._scheduler.erase(flush.tenant)
                self._erase_elsewhere(flush)
            is_freed = not any(flush.tenant in tree.erased for tree in self._trees)
            is_waiting = flush.awaits_unpin or flush.erase or flush.launched_steps > committed_steps
            if is_freed and not is_waiting:
                self.pending.remove(flush)
                advanced = True
                if flush.request_id is not None:
                    answer = Failed.not_erased if flush.is_refused else Done
                    self._scheduler.events.append(answer(flush.request_id))
        return advanced

    def _erase_elsewhere(self, flush: _PendingFlush) -> None:
        self._snapshots.forget(flush.tenant)
        if self._scheduler.transfers.has_storage:
            self._named_pins.record_changes()  # first, since storage keeps the pins that it knows of
            keep = self._scheduler.cache.pins.prefixes(flush.tenant)
            flush.erase = Erase(flush.tenant, keep, relayed=flush.request_id is None)
            self._scheduler.transfers.new_jobs.append(flush.erase)
