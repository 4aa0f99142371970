"""The shared tier's threads and deadlines. A job that is late ends with what it has so far."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trunkline.tier_jobs import ChangePin, Erase, Locate, ReadResult, Save, StorageResult, WriteResult
from trunkline.tiers.finite import FiniteCheck
from trunkline.tiers.interface import SAVE_DEADLINE_SECONDS
from trunkline.tiers.shared.jobs import AbandonedError, JobQueue, JobRunner, PendingJob
from trunkline.tiers.shared.leases import Leases
from trunkline.tiers.shared.sync import ReplicaSync

PATIENCE_SECONDS = 0.7  # the most that the store may cost a request, beyond the compute that it saves
_SAVE_SECONDS = 10.0  # or saves would pile up behind a slow store
_ASSUMED_RATE = 2000.0  # tokens computed a second, until the engine has measured that
_RETRY_SECONDS = 0.025  # between looks at a peer's work
_RENEW_SECONDS = 0.1
_EXCHANGE_SECONDS = 0.25
_LOAD_THREADS = 4


class SharedTier:
    """Its public methods are for the engine's thread, and never wait once it has been made."""

    def __init__(self, sync: ReplicaSync, finite: FiniteCheck) -> None:
        self.compute_rate = 0.0
        self.sync = sync
        self._connection = sync.store.connection
        self.leases = Leases(self._connection, wants_checkpoints=sync.store.paths.checkpoint_tokens > 0)
        self._jobs = JobRunner(sync.store, sync, self.leases, finite)
        self._pending: list[PendingJob] = []
        self._erases: dict[Erase, float] = {}  # with when each was submitted
        self._queues = self._reads, self._writes = JobQueue(_LOAD_THREADS), JobQueue(1)
        self._closed = threading.Event()
        self._exchanged = threading.Event()
        serving = [partial(self._serve, each) for each in self._queues for _ in range(each.threads)]
        loops: list[Callable[[], None]] = [self._exchange_all, self._renew_all, *serving]
        for loop in loops:
            threading.Thread(target=loop, name="trunkline-shared", daemon=True).start()
        self._exchanged.wait(PATIENCE_SECONDS)

    def look_up(self, on_disk: ReadResult) -> None:
        """Goes on with a load or a `Locate` from where the disk got to."""
        pending = PendingJob(on_disk, self._reads, self._reads.moved_tokens)
        pending.due_at = time.monotonic() + PATIENCE_SECONDS
        self._start(pending, on_disk.job.namespace.tenant)

    def submit(self, job: Save | Erase | ChangePin) -> None:
        """`sync` has been told of an `Erase` already."""
        now = time.monotonic()
        if isinstance(job, ChangePin):
            self.sync.change_pin(job)
        elif isinstance(job, Erase):
            self._erases[job] = now
        else:
            pending = PendingJob(WriteResult(job), self._writes, self._writes.moved_tokens)
            if job.claim:  # a peer's request waits for it
                pending.due_at = now + PATIENCE_SECONDS
            else:
                pending.cutoff = now + _SAVE_SECONDS
            self._start(pending, job.namespace.tenant)

    def collect(self) -> list[StorageResult]:
        now, wanted = time.monotonic(), self.leases.wanted
        finished = {pending: None for pending in self._pending if self._has_ended(pending, now)}
        self._pending = [pending for pending in self._pending if pending not in finished]
        ended: list[StorageResult] = [pending.result for pending in finished]
        ended += [wanted.popleft() for _ in range(len(wanted))]
        if change := self.sync.ended_change():
            ended.append(change)
        for job, submitted_at in list(self._erases.items()):
            is_owed = not job.relayed and self.sync.owes_flush(job.tenant)
            is_late = now > max(submitted_at, self.sync.progress_at) + PATIENCE_SECONDS
            if not is_owed or is_late or self.sync.refused_at > submitted_at:
                del self._erases[job]
                ended.append(WriteResult(job, "the shared store is not erased yet" if is_owed else None))
        return ended

    def expedite_saves(self) -> None:
        for pending in self._pending:
            if pending.job_queue is self._writes:
                pending.cutoff = min(pending.cutoff, time.monotonic() + SAVE_DEADLINE_SECONDS)

    def close(self) -> None:
        """Gives the last notices a moment to leave."""
        for _ in range(2):  # the exchange in progress may have begun before them
            self._exchanged.clear()
            self.sync.changed.set()
            if self._closed.is_set() or not (self._exchanged.wait(PATIENCE_SECONDS) and self._connection.up):
                break
        self._closed.set()
        for job_queue in self._queues:
            for _ in range(job_queue.threads):
                job_queue.turns.put(None)

    def _start(self, pending: PendingJob, tenant: str) -> None:
        self._pending.append(pending)
        if (flush_stamp := self.sync.flush_stamp(tenant)) is not None:
            pending.job_queue.turns.put((pending, self._jobs.run(pending, flush_stamp)))
        else:
            pending.ends_at = 0
            self._release_claim(pending)

    def _release_claim(self, pending: PendingJob) -> None:
        if isinstance(job := pending.result.job, Save):
            self.leases.release(job.claim)

    def _has_ended(self, pending: PendingJob, now: float) -> bool:
        if pending.ends_at < math.inf:
            return now >= pending.ends_at
        # Jobs share their queue as they would share the model, so what any of them moves earns time for all.
        job_queue = pending.job_queue
        moved_tokens = job_queue.moved_tokens - pending.moved_before
        earned_seconds = moved_tokens / (self.compute_rate or _ASSUMED_RATE)
        is_silent = now > max(pending.due_at, job_queue.moved_at + PATIENCE_SECONDS)
        is_late = is_silent or now > min(pending.due_at + earned_seconds, pending.cutoff)
        if not ((is_late or not self._connection.up) and pending.abandon()):
            return False
        self._release_claim(pending)
        if is_silent and job_queue is self._reads:
            self._connection.up = False
            self._connection.log.report("going on without the store", "it is not answering in time")
        return True

    def _exchange_all(self) -> None:
        while not self._closed.is_set():
            self.sync.changed.clear()
            with self._connection.surviving("cannot reach the store"):
                self.sync.exchange()
            self._exchanged.set()
            self.sync.changed.wait(_EXCHANGE_SECONDS)

    def _renew_all(self) -> None:
        while not self._closed.wait(_RENEW_SECONDS):
            with self._connection.surviving("cannot renew a lease"):
                self.leases.renew_all()

    def _serve(self, job_queue: JobQueue) -> None:
        while turn := job_queue.turns.get():
            pending, work = turn
            job = pending.result.job
            with self._connection.surviving(f"cannot {type(job).__name__.lower()}"), suppress(AbandonedError):
                if next(work, False):
                    job_queue.turns.put(turn)
                    continue
            # The engine asks again at once while a peer is computing, so a look that found nothing ends late.
            result, delay = pending.result, 0.0
            if isinstance(result, ReadResult) and result.peer_is_computing:
                delay = _RETRY_SECONDS if isinstance(job, Locate) or not result.shared else 0.0
            pending.ends_at = time.monotonic() + delay
