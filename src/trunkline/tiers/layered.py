"""The shared tier behind the disk tier, if there is one, as one `Storage`."""

from collections.abc import Iterable
from dataclasses import replace

from trunkline.tier_jobs import (
    ChangePin,
    CheckRoom,
    Claim,
    Erase,
    Load,
    Locate,
    ReadResult,
    RecordPins,
    Save,
    StorageJob,
    StorageResult,
    StoredPin,
    WriteResult,
)
from trunkline.tiers.interface import Storage
from trunkline.tiers.shared.sync import STORE_IS_AWAY
from trunkline.tiers.shared.tier import SharedTier


class LayeredStorage:
    """A look-up goes to the disk, and then to the store for what remains. A write goes to both at once.

    A change to a pin goes to the disk first, and is taken back there if the store refuses it.
    """

    def __init__(self, disk: Storage | None, shared: SharedTier) -> None:
        self.compute_rate = 0.0
        self.paced = True
        self._disk = disk
        self._shared = shared
        self._first_results: dict[StorageJob, WriteResult | None] = {}  # of the writes that both tiers have
        self._flush_stamps: dict[StorageJob, int] = {}
        self._pin_on_disk: WriteResult | None = None  # of the change that the store has
        self._undoing: dict[StorageJob, WriteResult] = {}  # the store's refusal, by the job that undoes it
        self._ended: list[StorageResult] = []

    def submit(self, job: StorageJob) -> None:
        match job:
            case ChangePin() if not self._shared.sync.store.connection.up:
                self._ended.append(WriteResult(job, STORE_IS_AWAY))
            case ChangePin():
                stamped = replace(job, stamp=self._shared.sync.next_pin_stamp(job.tenant))
                (self._disk or self._shared).submit(stamped)
            case RecordPins() | CheckRoom() | Save(in_progress=True, claim=None) if self._disk:
                self._disk.submit(job)
            case RecordPins() | CheckRoom() | Save(in_progress=True, claim=None):
                self._ended.append(WriteResult(job))
            # Until the record of flushes has been read, the disk may have missed one.
            case Load() | Locate() if self._disk and self._shared.sync.record.is_read:
                self._disk.submit(job)
            case Load() | Locate():
                self._shared.look_up(ReadResult(job, job.start))
            case Save() | Erase():
                if isinstance(job, Erase):
                    self._flush_stamps[job] = self._shared.sync.flush(job)
                # The disk gets a claim's KV later, once the request's logits have shown that it is finite.
                if self._disk and not (isinstance(job, Save) and job.claim):
                    self._first_results[job] = None
                    self._disk.submit(job)
                self._shared.submit(job)

    def collect(self) -> list[StorageResult]:
        self._shared.compute_rate = self.compute_rate
        if self._disk:
            self._disk.compute_rate, self._disk.paced = self.compute_rate, self.paced
            for result in self._disk.collect():
                self._disk_ended(result)
        for result in self._shared.collect():
            self._shared_ended(result)
        ended, self._ended = self._ended, []
        return ended

    def release(self, claim: Claim) -> None:
        self._shared.leases.release(claim)

    def expedite_saves(self) -> None:
        self._shared.expedite_saves()
        if self._disk:
            self._disk.expedite_saves()

    def found_pins(self) -> list[StoredPin]:
        return self._disk.found_pins() if self._disk else []

    def close(self, last: Iterable[Save] = ()) -> None:
        self._shared.close()
        if self._disk:
            self._disk.close(last)

    def _disk_ended(self, result: StorageResult) -> None:
        match result:
            case ReadResult(Load() as job, end) if end == job.start + len(job.slots):
                self._ended.append(result)
            case ReadResult():
                self._shared.look_up(result)
            case WriteResult(ChangePin() as change, refusal=None):
                self._pin_on_disk = result
                self._shared.submit(change)
            case WriteResult(write, refusal):
                if isinstance(write, Erase) and not refusal:
                    self._shared.sync.erased_on_disk(write.tenant, self._flush_stamps[write])
                self._write_ended(self._undoing.pop(write, result))

    def _shared_ended(self, result: StorageResult) -> None:
        if not isinstance(result, WriteResult):
            return self._ended.append(result)
        if isinstance(result.job, ChangePin) and self._disk and (on_disk := self._pin_on_disk):
            self._pin_on_disk = None
            if result.refusal and on_disk.undo:
                self._undoing[on_disk.undo] = result
                return self._disk.submit(on_disk.undo)
            result = result._replace(removed=[*on_disk.removed, *result.removed])
        self._write_ended(result)

    def _write_ended(self, result: WriteResult) -> None:
        if (first := self._first_results.pop(result.job, result)) is None:  # the other tier still has it
            self._first_results[result.job] = result
        else:
            self._flush_stamps.pop(result.job, None)
            self._ended.append(first if first.refusal else result)
