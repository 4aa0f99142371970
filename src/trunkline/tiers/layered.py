"""The shared tier behind the disk tier, if there is one, as one `Storage`."""

from collections.abc import Iterable
from dataclasses import replace

from trunkline.records import NamedPin, Namespace, Tokens
from trunkline.tier_jobs import (
    ERASE_REFUSED,
    ChangePin,
    Divergence,
    Erase,
    Load,
    Locate,
    PinJob,
    PinOffer,
    RecordPins,
    Save,
    StorageJob,
    key_of_pin,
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
        self._loads: dict[StorageJob, Load] = {}  # by the part that the store was asked for
        self._writes: dict[StorageJob, int | None] = {}  # the outcome at the tier that ended first
        self._stamps: dict[StorageJob, int] = {}
        self._undoing: dict[StorageJob, ChangePin] = {}  # by the job that takes each back
        self._ended: list[tuple[StorageJob, int]] = []

    def submit(self, job: StorageJob) -> None:
        if isinstance(job, ChangePin | RecordPins):
            return self._submit_pins(job)
        if isinstance(job, Erase):
            self._stamps[job] = self._shared.sync.flush(job)
        disk = self._readable_disk if isinstance(job, Load | Locate) else self._disk
        # The disk takes a request's state once a draw has vouched for it.
        if disk is None or (isinstance(job, Save) and job.claim):
            return self._pass_on(job, 0)
        disk.submit(job)
        if isinstance(job, Save | Erase):
            self._writes[job] = None
            self._shared.submit(job)

    def collect(self) -> list[tuple[StorageJob, int]]:
        self._shared.compute_rate = self.compute_rate
        ended, self._ended = self._ended, []
        if self._disk:
            self._disk.compute_rate, self._disk.paced = self.compute_rate, self.paced
        for job, outcome in self._disk.collect() if self._disk else ():
            if isinstance(job, Erase) and outcome != ERASE_REFUSED:
                self._shared.sync.erased_on_disk(job.tenant, self._stamps[job])
            if isinstance(job, Locate) or (isinstance(job, Load) and outcome < len(job.slots)):
                self._pass_on(job, outcome)
            elif isinstance(job, ChangePin) and not job.refusal:
                self._shared.submit(job)
            else:
                ended.append((self._undoing.pop(job, job), outcome))
        for job, outcome in self._shared.collect():
            if load := self._loads.pop(job, None):
                assert isinstance(job, Load)
                load.shared, load.divergence = outcome, job.divergence
                ended.append((load, job.start - load.start + outcome))
            elif isinstance(job, ChangePin) and job.refusal and self._disk:
                self._undo(job, self._disk)
            else:
                ended.append((job, outcome))
        return [whole for job, outcome in ended if (whole := self._join(job, outcome))]

    def stored_length(self, namespace: Namespace, tokens: Tokens) -> int:
        return self._readable_disk.stored_length(namespace, tokens) if self._readable_disk else 0

    def divergence(self, namespace: Namespace, tokens: Tokens) -> Divergence:
        return self._readable_disk.divergence(namespace, tokens) if self._readable_disk else Divergence()

    def hurry(self) -> None:
        self._shared.hurry()
        if self._disk:
            self._disk.hurry()

    def found_pins(self) -> list[NamedPin]:
        return self._disk.found_pins() if self._disk else []

    def found_offers(self) -> list[PinOffer]:
        return self._disk.found_offers() if self._disk else []

    def close(self, last: Iterable[Save] = ()) -> None:
        self._shared.close()
        if self._disk:
            self._disk.close(last)

    @property
    def _readable_disk(self) -> Storage | None:
        """None while it is unknown whether the disk has missed a flush."""
        return self._disk if self._shared.sync.record.is_read else None

    def _submit_pins(self, job: PinJob) -> None:
        if isinstance(job, ChangePin):
            job.stamp = self._shared.sync.next_pin_stamp(job.tenant)
        if isinstance(job, ChangePin) and not self._shared.is_reachable:
            job.refusal = STORE_IS_AWAY
            self._ended.append((job, 0))
        elif self._disk:
            self._disk.submit(job)
        elif isinstance(job, ChangePin):
            self._shared.submit(job)
        else:
            self._ended.append((job, 0))

    def _undo(self, job: ChangePin, disk: Storage) -> None:
        undo = RecordPins({key_of_pin(job.pin): None} if job.pin else {}, job.replaced_stamps)
        undo.pins.update({key_of_pin(pin): pin for pin in job.replaced})
        self._undoing[undo] = job
        disk.submit(undo)

    def _pass_on(self, job: Load | Locate | Save | Erase, filled: int) -> None:
        if isinstance(job, Load):
            rest = replace(job, start=job.start + filled, slots=job.slots[filled:])
            self._loads[rest], job = job, rest
        elif isinstance(job, Locate):
            job.start = max(job.start, job.checkpoint)
        self._shared.submit(job)

    def _join(self, job: StorageJob, outcome: int) -> tuple[StorageJob, int] | None:
        """None while the other tier still has the job."""
        if (other := self._writes.pop(job, outcome)) is None:
            self._writes[job] = outcome
            return None
        self._stamps.pop(job, None)
        return job, min(outcome, other)
