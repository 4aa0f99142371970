"""The disk tier's threads: one looks up, one loads, and one saves and erases."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trunkline.errors import StartupError
from trunkline.records import NamedPin
from trunkline.tier_jobs import (
    ChangePin,
    CheckRoom,
    Claim,
    Erase,
    Load,
    Locate,
    PinJob,
    ReadResult,
    Save,
    StorageJob,
    StorageResult,
    StoredPin,
    WriteResult,
)
from trunkline.tiers.disk import replica_folders
from trunkline.tiers.disk.loader import DiskLoader
from trunkline.tiers.disk.store import DiskStore
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.finite import FiniteCheck
from trunkline.tiers.interface import SAVE_DEADLINE_SECONDS, KvAccess
from trunkline.tiers.stored_paths import end_of

# The share of one core that paced saves take. Stalling one compute thread soon stalls them all.
DUTY_CYCLE = 0.05
_RETRY_SECONDS = 5.0  # between an idle writer's tries at what the disk has refused
_LONGEST_PAUSE_SECONDS = 1.0  # or the save after a large erase would pay for it
# A look-up runs on the engine's thread, which saves a miss a step's wait, if it is within these.
_QUICK_TOKENS = 2**15
_QUICK_LOCK_SECONDS = 0.005


@dataclass(slots=True)
class _Write:
    job: Save | Erase
    deadline: float = math.inf  # set by `expedite_saves`: a save is given up after it


class DiskTier:
    """Implements `Storage`."""

    def __init__(
        self,
        folder: Path,
        max_bytes: int,
        fingerprint: bytes,
        kv: KvAccess,
        checkpoint_tokens: int = 0,
        finite: FiniteCheck | None = None,
        tenants: int = 1,
    ) -> None:
        self.compute_rate = 0.0
        self.paced = True
        self._log = FaultLog("disk cache")
        self._folder = folder
        replica_folders.reconcile(folder, [folder], self._log)
        self._store = DiskStore(
            folder, max_bytes, fingerprint, kv, self._log, checkpoint_tokens, finite, tenants
        )
        self._store.open()
        self._loader = DiskLoader(self._store, kv, self._log)
        self._ended: deque[StorageResult] = deque()
        self._charged_cpu_seconds = 0.0

        self._changed = threading.Condition()  # guards the five fields below
        self._writes: deque[_Write] = deque()  # the first is in progress
        self._erasing: Counter[str] = Counter()  # by tenant
        self._loads_behind_erases: list[Load] = []
        self._pin_jobs: deque[PinJob] = deque()  # the first is in progress
        self._closing = False

        self._looking_up = ThreadPoolExecutor(1, "disk-look-up")
        self._loading = ThreadPoolExecutor(1, "disk-load")
        self._writer = threading.Thread(target=self._write_all, name="disk-write", daemon=True)
        self._writer.start()

    def submit(self, job: StorageJob) -> None:
        if isinstance(job, Load | Locate):
            return self._start_look_up(job)
        with self._changed:
            if isinstance(job, PinJob):
                self._pin_jobs.append(job)
            else:
                self._writes.append(_Write(job))
            if isinstance(job, Erase):
                self._erasing[job.tenant] += 1
            self._changed.notify()

    def collect(self) -> list[StorageResult]:
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def release(self, claim: Claim) -> None:
        """The disk grants none."""

    def expedite_saves(self) -> None:
        deadline = time.monotonic() + SAVE_DEADLINE_SECONDS
        with self._changed:
            for write in reversed(self._writes):
                if write.deadline < math.inf:
                    break
                write.deadline = deadline
            self._changed.notify()

    def found_pins(self) -> list[StoredPin]:
        if self._pin_jobs or not self._store.has_found_pins:  # an open job may be about to remove one
            return []
        self._store.has_found_pins = False
        return self._store.stored_pins()

    def close(self, last: Iterable[Save] = ()) -> None:
        with self._changed:
            if self._closing:
                return
            self._closing = True
            self._changed.notify()
        self._writer.join()
        self._looking_up.shutdown()
        self._loading.shutdown()
        for job in last:
            with self._log.surviving("cannot save"):
                self._store.save(job)
        with self._log.surviving("cannot write the index"):
            self._store.close()

    def _start_look_up(self, job: Load | Locate) -> None:
        with self._changed:
            if self._erasing[job.namespace.tenant]:
                if isinstance(job, Load):  # what the erase keeps for a pin is worth the wait
                    return self._loads_behind_erases.append(job)
                return self._ended.append(ReadResult(job, job.start))
        lock = self._store.catalog.lock  # which the writer holds for long when it evicts or erases much
        if len(job.tokens) <= _QUICK_TOKENS and lock.acquire(timeout=_QUICK_LOCK_SECONDS):
            self._look_up(job)  # raises nothing
            lock.release()
        else:
            self._looking_up.submit(self._look_up, job)

    def _look_up(self, job: Load | Locate) -> None:
        result, paths = ReadResult(job, job.start), self._store.paths
        with self._log.surviving("cannot look up"):
            path = self._store.match(job.namespace, job.tokens)
            result = result._replace(divergence=paths.divergence(job, path))
            if isinstance(job, Locate):
                result = result._replace(end=paths.deepest_start(job, end_of(path), job.start))
            elif self._loader.is_worthwhile(job, self.compute_rate):
                self._loading.submit(lambda: self._ended.append(result._replace(end=self._loader.load(job))))
                return
        self._ended.append(result)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._writes or self._pin_jobs or self._closing,
                    None if self._store.is_healthy else _RETRY_SECONDS,
                )
                is_idle = not (self._writes or self._pin_jobs)
                if is_idle and self._closing:
                    return
            if is_idle:
                with self._log.surviving("cannot use the folder, so nothing is saved for now"):
                    self._store.repair()
            self._write_pins()
            if self._writes:
                self._run(self._writes[0])

    def _run(self, write: _Write) -> None:
        job, refusal = write.job, None
        if isinstance(job, Save):
            with self._log.surviving("cannot save"):
                self._store.save(job, lambda: self._pause(write))
        else:
            refusal = "the disk refused it"
            with self._log.surviving("cannot erase yet, so the tenant's files remain but are not used"):
                self._store.erase(job)
                if not job.relayed:
                    self._erase_idle_folders(job.tenant)
                refusal = None
        with self._changed:
            self._writes.popleft()
            self._ended.append(WriteResult(job, refusal))
            if isinstance(job, Erase):
                self._erasing -= Counter([job.tenant])
                for load in self._loads_behind_erases[:]:
                    if not self._erasing[load.namespace.tenant]:
                        self._loads_behind_erases.remove(load)
                        self._looking_up.submit(self._look_up, load)

    def _erase_idle_folders(self, tenant: str) -> None:
        with replica_folders.others(self._folder) as siblings:
            for folder, shares_pins in siblings:
                with self._store.visiting(folder, shares_pins=shares_pins) as idle:
                    idle.erase(Erase(tenant, []))

    def _unpin_in_idle_folders(self, job: ChangePin) -> list[NamedPin]:
        """Those that share our pins learn of the change from our own folder."""
        removed: list[NamedPin] = []
        with replica_folders.others(self._folder) as siblings:
            for folder in [each.folder for each in siblings if not each.shares_pins]:
                with self._store.visiting(folder, shares_pins=False) as idle:
                    removed += idle.change_pin(job).removed
        return removed

    def _write_pins(self) -> None:
        while self._pin_jobs:
            result = WriteResult(job := self._pin_jobs[0])
            try:
                if isinstance(job, ChangePin):
                    removed = self._unpin_in_idle_folders(job) if job.all_models else []
                    result = self._store.change_pin(job)
                    result = result._replace(removed=[*result.removed, *removed])
                elif isinstance(job, CheckRoom):
                    result = self._store.check_room(job)
                else:
                    self._store.record_pins(job)
            except Exception as error:  # someone waits for the answer, whatever went wrong
                self._log.report("cannot record the named pins", error)
                result = WriteResult(job, f"the disk cache cannot be written ({_cause(error)})")
            self._pin_jobs.popleft()
            self._charged_cpu_seconds = time.thread_time()  # or the next save would pause for a pin's state
            self._ended.append(result)

    def _pause(self, write: _Write) -> bool:
        """Waits until the writer is within its duty cycle. False if the save is to be given up.

        Only processor time is charged: waiting for a slow disk takes nothing from the model.
        """
        cpu_seconds = time.thread_time()
        pause_seconds = (cpu_seconds - self._charged_cpu_seconds) * (1 / DUTY_CYCLE - 1)
        self._charged_cpu_seconds = cpu_seconds
        resume_at = time.monotonic() + min(pause_seconds, _LONGEST_PAUSE_SECONDS)
        while True:
            self._write_pins()
            with self._changed:
                if self._closing:
                    return True
                # A pin's progress comes only as fast as it is computed, and is of no use if it is late.
                is_paced = self.paced and not (isinstance(write.job, Save) and write.job.in_progress)
                now = time.monotonic()
                if now >= resume_at or not is_paced or self._erasing or write.deadline < math.inf:
                    return now < write.deadline
                if not self._pin_jobs:
                    self._changed.wait(resume_at - now)


def _cause(error: Exception) -> str:
    """For a client, so without the server's paths."""
    if isinstance(error, StartupError):
        return "another server has its folder"
    return (error.strerror if isinstance(error, OSError) else str(error)) or type(error).__name__
