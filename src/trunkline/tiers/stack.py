"""The shared tier behind the disk tier, if there is one, as one `Storage`."""

from collections.abc import Iterable
from dataclasses import replace

from trunkline.records import NamedPin, Namespace, Tokens
from trunkline.tier_jobs import ERASE_REFUSED, Erase, Load, Locate, Save, StorageJob
from trunkline.tiers.interface import Storage
from trunkline.tiers.shared import SharedTier


class Stack:
    """A look-up goes to the disk, and then to the store for what remains. A write goes to both at once."""

    def __init__(self, disk: Storage | None, shared: SharedTier) -> None:
        self.compute_rate = 0.0
        self.paced = True
        self._disk = disk
        self._shared = shared
        self._loads: dict[StorageJob, Load] = {}  # by the part that the store was asked for
        self._writes: dict[StorageJob, int | None] = {}  # the outcome at the tier that ended first
        self._stamps: dict[StorageJob, int] = {}

    def submit(self, job: StorageJob) -> None:
        if isinstance(job, Erase):
            self._stamps[job] = self._shared.board.flush(job)
        # The disk takes a request's state once a draw has vouched for it.
        if self._disk is None or (isinstance(job, Save) and job.claim):
            return self._pass_on(job, 0)
        self._disk.submit(job)
        if isinstance(job, Save | Erase):
            self._writes[job] = None
            self._shared.submit(job)

    def collect(self) -> list[tuple[StorageJob, int]]:
        self._shared.compute_rate = self.compute_rate
        ended: list[tuple[StorageJob, int]] = []
        if self._disk:
            self._disk.compute_rate, self._disk.paced = self.compute_rate, self.paced
        for job, outcome in self._disk.collect() if self._disk else ():
            if isinstance(job, Erase) and outcome != ERASE_REFUSED:
                self._shared.board.erased_on_disk(job.tenant, self._stamps[job])
            if isinstance(job, Locate) or (isinstance(job, Load) and outcome < len(job.slots)):
                self._pass_on(job, outcome)
            else:
                ended.append((job, outcome))
        for job, outcome in self._shared.collect():
            if load := self._loads.pop(job, None):
                assert isinstance(job, Load)
                load.shared = outcome
                ended.append((load, job.start - load.start + outcome))
            else:
                ended.append((job, outcome))
        return [whole for job, outcome in ended if (whole := self._join(job, outcome))]

    def stored_length(self, namespace: Namespace, tokens: Tokens) -> int:
        return self._disk.stored_length(namespace, tokens) if self._disk else 0

    def hurry(self) -> None:
        self._shared.hurry()
        if self._disk:
            self._disk.hurry()

    def named_pins(self) -> list[NamedPin]:
        return self._disk.named_pins() if self._disk else []

    def remember_pins(self, pins: list[NamedPin]) -> None:
        if self._disk:
            self._disk.remember_pins(pins)

    def close(self, last: Iterable[Save] = ()) -> None:
        self._shared.close()
        if self._disk:
            self._disk.close(last)

    def _pass_on(self, job: StorageJob, filled: int) -> None:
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
