"""The shared tier's jobs. Threads do the waiting, and a job that they are late with ends without them."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import redis

from trunkline.plan import ERASE_REFUSED, Erase, Load, Locate, Save, StorageJob
from trunkline.records import CHECKPOINT
from trunkline.tiers.disk import HURRY_SECONDS
from trunkline.tiers.finite import FiniteCheck
from trunkline.tiers.interface import Rows
from trunkline.tiers.segments import SEGMENT_TOKENS, Segment
from trunkline.tiers.shared_board import Board
from trunkline.tiers.shared_leases import Leases
from trunkline.tiers.shared_link import Link
from trunkline.tiers.shared_store import SharedStore

PATIENCE_SECONDS = 0.7  # the most that asking the store may cost, beyond what its rows save
_ASSUMED_RATE = 2000.0  # tokens computed a second, until the engine has measured that
_RETRY_SECONDS = 0.025  # between looks at a peer's work
_RENEW_SECONDS = 0.1
_EXCHANGE_SECONDS = 0.25
_READERS = 4


class _AbandonedError(Exception):
    """The job has been handed back, and its slots may have another owner."""


@dataclass(slots=True, eq=False)
class _Ticket:
    job: StorageJob
    deadline: float
    loaded_before: int  # the tier's count, when the job was submitted
    flush: int  # the tenant's latest, when the job was submitted
    filled: int = 0
    ends_at: float = math.inf  # set by its thread
    abandoned: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around every touch of the job's slots or answers, and never around the network."""
        with self.lock:
            if self.abandoned:
                raise _AbandonedError
            yield


class SharedTier:
    """Its public methods are for the engine's thread, and never wait once it has been made."""

    def __init__(
        self,
        link: Link,
        store: SharedStore,
        board: Board,
        rows: Rows,
        finite: FiniteCheck,
        checkpoint_tokens: int,
    ) -> None:
        self.compute_rate = 0.0
        self.board = board
        self._link = link
        self._store = store
        self._leases = Leases(link, wants_checkpoints=checkpoint_tokens > 0)
        self._rows = rows
        self._finite = finite
        self._checkpoint_tokens = checkpoint_tokens
        self._tickets: list[_Ticket] = []
        self._loaded_tokens, self._loaded_at = 0, 0.0
        self._reads: queue.SimpleQueue[_Ticket | None] = queue.SimpleQueue()
        self._writes: queue.SimpleQueue[_Ticket | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._exchanged = threading.Event()
        serving = [partial(self._serve, jobs) for jobs in [self._reads] * _READERS + [self._writes]]
        loops: list[Callable[[], None]] = [self._exchange_all, self._renew_all, *serving]
        for loop in loops:
            threading.Thread(target=loop, name="trunkline-shared", daemon=True).start()
        self._exchanged.wait(PATIENCE_SECONDS)

    def submit(self, job: StorageJob) -> None:
        tenant = job.tenant if isinstance(job, Erase) else job.namespace.tenant
        deadline = math.inf if isinstance(job, Save) else time.monotonic() + PATIENCE_SECONDS
        ticket = _Ticket(job, deadline, self._loaded_tokens, self.board.tenants[tenant].flush)
        self._tickets.append(ticket)
        if isinstance(job, Erase):
            return
        if isinstance(job, Save) or self.board.is_usable(tenant):
            (self._writes if isinstance(job, Save) else self._reads).put(ticket)
        else:
            ticket.ends_at = 0

    def collect(self) -> list[tuple[StorageJob, int]]:
        now = time.monotonic()
        ended = {ticket: None for ticket in self._tickets if self._has_ended(ticket, now)}
        self._tickets = [ticket for ticket in self._tickets if ticket not in ended]
        return [(ticket.job, ticket.filled) for ticket in ended]

    def hurry(self) -> None:
        for ticket in self._tickets:
            if isinstance(ticket.job, Save):
                ticket.deadline = min(ticket.deadline, time.monotonic() + HURRY_SECONDS)

    def close(self) -> None:
        """Gives the last notices a moment to leave."""
        for _ in range(2):  # the exchange in progress may have begun before them
            self._exchanged.clear()
            self.board.changed.set()
            if self._closed.is_set() or not (self._link.up and self._exchanged.wait(PATIENCE_SECONDS)):
                break
        self._closed.set()
        for jobs in [self._reads] * _READERS + [self._writes]:
            jobs.put(None)

    def _has_ended(self, ticket: _Ticket, now: float) -> bool:
        job = ticket.job
        if isinstance(job, Erase):
            state = self.board.tenants[job.tenant]
            ticket.filled = ERASE_REFUSED if state.owed and not job.relayed else 0
            return not ticket.filled or now > state.progress_at + PATIENCE_SECONDS
        if ticket.ends_at < math.inf:
            return now >= ticket.ends_at
        # Loads queue as computing them would, so what any of them brings earns time for all.
        earned_seconds = (self._loaded_tokens - ticket.loaded_before) / (self.compute_rate or _ASSUMED_RATE)
        is_silent = now > max(ticket.deadline, self._loaded_at + PATIENCE_SECONDS)
        is_late = is_silent or now > ticket.deadline + earned_seconds
        if (is_late or not self._link.up) and ticket.lock.acquire(blocking=False):
            ticket.abandoned = True
            ticket.lock.release()
            if is_silent and not isinstance(job, Save):
                self._link.up = False
                self._link.log.report("going on without the store", "it is not answering in time")
        return ticket.abandoned

    def _exchange_all(self) -> None:
        while not self._closed.is_set():
            self.board.changed.clear()
            with self._link.surviving("cannot reach the store"):
                self.board.exchange()
            self._exchanged.set()
            self.board.changed.wait(_EXCHANGE_SECONDS)

    def _renew_all(self) -> None:
        while not self._closed.wait(_RENEW_SECONDS):
            with self._link.surviving("cannot renew a lease"):
                self._leases.renew_all()

    def _serve(self, jobs: "queue.SimpleQueue[_Ticket | None]") -> None:
        while ticket := jobs.get():
            job, pause = ticket.job, 0.0
            with self._link.surviving(f"cannot {type(job).__name__.lower()}"):
                if isinstance(job, Save):
                    self._save(ticket, job)
                elif isinstance(job, Load | Locate) and not ticket.abandoned:
                    pause = self._look_up(ticket, job)
            ticket.ends_at = time.monotonic() + pause

    def _look_up(self, ticket: _Ticket, job: Load | Locate) -> float:
        """Returns how long to keep the answer back."""
        tenant, claim = job.namespace.tenant, job.claim
        wanted = self._store.cut(job.namespace, job.tokens, job.start)
        path = [match for match in self._store.match(tenant, wanted) if match[1] > job.start]
        try:
            end = self._load(ticket, job, path) if isinstance(job, Load) else self._locate(ticket, job, path)
            if claim is None or end is None:
                return 0.0
            missing = [segment for segment in wanted if segment.start + segment.length > end]
            waiting, granted = self._leases.contest(claim, tenant, missing)
            with ticket.held():
                claim.waiting, claim.end = waiting, granted
        except _AbandonedError:
            return 0.0
        return _RETRY_SECONDS if waiting and not ticket.filled else 0.0

    def _load(self, ticket: _Ticket, job: Load, path: list[tuple[Segment, int]]) -> int | None:
        """Where the store's rows end, or None if some were unsound."""
        tenant, position = job.namespace.tenant, job.start
        for index, (segment, end) in enumerate(path):
            if (state := self._store.read(tenant, segment)) is None:
                # With those after it, or each later save would mend only one.
                self._store.remove(tenant, [segment for segment, _ in path[index:]])
                return None
            rows = [pool[position - segment.start : end - segment.start] for pool in state]
            with ticket.held():
                self._rows.write(job.slots[position - job.start : end - job.start], rows)
                self._loaded_tokens, self._loaded_at = self._loaded_tokens + end - position, time.monotonic()
                ticket.filled, position = end - job.start, end
        return position

    def _locate(self, ticket: _Ticket, job: Locate, path: list[tuple[Segment, int]]) -> int:
        matched = found = path[-1][1] if path else 0
        if matched and (size := self._checkpoint_tokens):
            found = self._store.deepest_checkpoint(job.namespace, job.tokens[:matched], job.start, size)
        with ticket.held():
            job.checkpoint, job.matched = max(job.checkpoint, found), max(job.matched, matched)
        return max(matched, job.start)

    def _save(self, ticket: _Ticket, job: Save) -> None:
        is_published = False
        try:
            is_published = self._publish(ticket, job)
        except _AbandonedError:
            pass
        except redis.ResponseError:
            self._leases.refused()
            raise
        finally:
            if job.claim and not is_published:
                self._leases.give_up(job.claim)
        if job.claim and job.tokens[-1] != CHECKPOINT:
            self._leases.published(job.claim, len(job.tokens))

    def _publish(self, ticket: _Ticket, job: Save) -> bool:
        tenant, state = job.namespace.tenant, self.board.tenants[job.namespace.tenant]
        if not self.board.is_usable(tenant) or state.flush != ticket.flush:
            return False
        row_tokens = len(job.tokens) - self._checkpoint_tokens * (job.tokens[-1] == CHECKPOINT)
        segments = self._store.lacks(tenant, self._store.cut(job.namespace, job.tokens))
        if row_tokens < len(job.tokens) and segments:
            with ticket.held():
                checkpoint = self._rows.read(job.device_slots[row_tokens:], job.host_slots)
            if not self._finite.checkpoint(checkpoint):
                return False
        elif job.claim:  # the rest of its last segment is on the way
            segments = [segment for segment in segments if segment.length == SEGMENT_TOKENS]
        # A checkpoint goes first: a peer stops waiting when it sees the rows.
        for segment in sorted(segments, key=lambda segment: segment.start + segment.length <= row_tokens):
            with ticket.held():
                slots = job.device_slots[segment.start : segment.start + segment.length]
                pools = self._rows.read(slots, job.host_slots)
            if not self._finite.rows([pool[: max(0, row_tokens - segment.start)] for pool in pools]):
                return False
            self._store.put(tenant, segment, pools)
            if state.flush != ticket.flush or not self.board.is_current(tenant, ticket.flush):
                self._store.remove(tenant, [segment])  # the flush's sweep may have passed already
                return False
        return True
