"""The disk tier: one thread loads, another saves and erases, and a miss is answered on the spot."""

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trunkline.errors import StartupError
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
)
from trunkline.tiers.disk import replica_folders
from trunkline.tiers.disk.loader import DiskLoader
from trunkline.tiers.disk.store import DiskStore
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.interface import HURRY_SECONDS, KvAccess

# The share of one core that paced saves take. Stalling one compute thread soon stalls them all.
DUTY_CYCLE = 0.05
_RETRY_SECONDS = 5.0  # between an idle writer's tries at what the disk has refused
_LONGEST_REST_SECONDS = 1.0  # or the save after a large erase would pay for it


@dataclass(slots=True)
class _Write:
    job: Save | Erase
    deadline: float = math.inf  # set by `hurry`: a save is given up after it


class DiskTier:
    """Implements `Storage`."""

    def __init__(
        self, folder: Path, max_bytes: int, fingerprint: bytes, rows: KvAccess, checkpoint_tokens: int = 0
    ) -> None:
        self.compute_rate = 0.0
        self.paced = True
        self._log = FaultLog(logging.getLogger(__name__), "disk cache")
        self._folder = folder
        replica_folders.reconcile(folder, [folder], self._log)
        self._store = DiskStore(folder, max_bytes, fingerprint, rows, self._log, checkpoint_tokens)
        self._store.open()
        self._loader = DiskLoader(self._store, rows, self._log)
        self._ended: deque[tuple[StorageJob, int]] = deque()
        self._charged_cpu_seconds = 0.0

        self._changed = threading.Condition()  # guards the five fields below
        self._writes: deque[_Write] = deque()  # the first is in progress
        self._erasing: Counter[str] = Counter()  # by tenant
        self._loads_behind_erases: list[Load] = []
        self._pin_jobs: deque[PinJob] = deque()  # the first is in progress
        self._closing = False

        self._loading = ThreadPoolExecutor(1, "disk-load")
        self._writer = threading.Thread(target=self._write_all, name="disk-write", daemon=True)
        self._writer.start()

    def submit(self, job: StorageJob) -> None:
        with self._changed:
            if isinstance(job, Load):
                return self._start_load(job)
            if isinstance(job, Locate):
                job.checkpoint, job.matched = self._locate(job.namespace, job.tokens)
                job.divergence = self.divergence(job.namespace, job.tokens)
                return self._ended.append((job, 0))
            if isinstance(job, ChangePin | RecordPins):
                self._pin_jobs.append(job)
            else:
                self._writes.append(_Write(job))
            if isinstance(job, Erase):
                self._erasing[job.tenant] += 1
            self._changed.notify()

    def collect(self) -> list[tuple[StorageJob, int]]:
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def stored_length(self, namespace: Namespace, tokens: Tokens) -> int:
        return self._locate(namespace, tokens[:-1])[0]

    def divergence(self, namespace: Namespace, tokens: Tokens) -> Divergence:
        return Divergence() if self._erasing[namespace.tenant] else self._store.divergence(namespace, tokens)

    def hurry(self) -> None:
        deadline = time.monotonic() + HURRY_SECONDS
        with self._changed:
            for write in reversed(self._writes):
                if write.deadline < math.inf:
                    break
                write.deadline = deadline
            self._changed.notify()

    def found_pins(self) -> list[NamedPin]:
        if self._pin_jobs or not self._store.has_found_pins:  # an open job may be about to remove one
            return []
        self._store.has_found_pins = False
        return self.named_pins()

    def found_offers(self) -> list[PinOffer]:
        if self._pin_jobs or not self._store.has_found_offers:
            return []
        self._store.has_found_offers = False
        return self._store.offers()

    def named_pins(self) -> list[NamedPin]:
        return self._store.named_pins()

    def close(self, last: Iterable[Save] = ()) -> None:
        with self._changed:
            if self._closing:
                return
            self._closing = True
            self._changed.notify()
        self._writer.join()
        self._loading.shutdown()
        for job in last:
            with self._log.surviving("cannot save"):
                self._store.save(job, lambda: True)
        with self._log.surviving("cannot write the index"):
            self._store.close()

    def _locate(self, namespace: Namespace, tokens: Tokens) -> tuple[int, int]:
        return (0, 0) if self._erasing[namespace.tenant] else self._store.locate(namespace, tokens)

    def _start_load(self, job: Load) -> None:
        if self._erasing[job.namespace.tenant]:
            self._loads_behind_erases.append(job)
            return
        job.divergence = self._store.divergence(job.namespace, job.tokens)
        if self._loader.is_worthwhile(job, self.compute_rate):
            self._loading.submit(lambda: self._ended.append((job, self._loader.load(job))))
        else:
            self._ended.append((job, 0))

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._writes or self._pin_jobs or self._closing,
                    None if self._store.is_sound else _RETRY_SECONDS,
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
        job, outcome = write.job, 0
        if isinstance(job, Save):
            with self._log.surviving("cannot save"):
                self._store.save(job, lambda: self._rest(write))
        else:
            outcome = ERASE_REFUSED
            with self._log.surviving("cannot erase yet, so the tenant's files remain but are not used"):
                self._store.erase(job)
                if not job.relayed:
                    with replica_folders.others(self._folder) as folders:
                        for folder in folders:
                            self._store.erase_idle(folder, job.tenant)
                outcome = 0
        with self._changed:
            self._writes.popleft()
            self._ended.append((job, outcome))
            if isinstance(job, Erase):
                self._erasing -= Counter([job.tenant])
                loads, self._loads_behind_erases = self._loads_behind_erases, []
                for load in loads:
                    self._start_load(load)

    def _write_pins(self) -> None:
        while self._pin_jobs:
            job = self._pin_jobs[0]
            try:
                if isinstance(job, ChangePin):
                    self._store.change_pin(job)
                else:
                    self._store.record_pins(job)
            except Exception as error:  # someone waits for the answer, whatever went wrong
                self._log.report("cannot record the named pins", error)
                if isinstance(job, ChangePin):
                    job.refusal = f"the disk cache cannot be written ({_cause(error)})"
            self._ended.append((self._pin_jobs.popleft(), 0))

    def _rest(self, write: _Write) -> bool:
        """Waits until the writer is within its duty cycle. False if the save is to be given up.

        Only processor time is charged: waiting for a slow disk takes nothing from the model.
        """
        cpu_seconds = time.thread_time()
        rest_seconds = (cpu_seconds - self._charged_cpu_seconds) * (1 / DUTY_CYCLE - 1)
        self._charged_cpu_seconds = cpu_seconds
        rested_at = time.monotonic() + min(rest_seconds, _LONGEST_REST_SECONDS)
        while True:
            self._write_pins()
            with self._changed:
                if self._closing:
                    return True
                now = time.monotonic()
                if now >= rested_at or not self.paced or self._erasing or write.deadline < math.inf:
                    return now < write.deadline
                if not self._pin_jobs:
                    self._changed.wait(rested_at - now)


def _cause(error: Exception) -> str:
    """For a client, so without the server's paths."""
    if isinstance(error, StartupError):
        return "another server has its folder"
    return (error.strerror if isinstance(error, OSError) else str(error)) or type(error).__name__
