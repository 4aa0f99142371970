"""The shared tier's threads and deadlines. A job that its thread is late with ends without it."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trunkline.tier_jobs import ERASE_REFUSED, ChangePin, Erase, Load, Locate, Save, StorageJob
from trunkline.tiers.interface import HURRY_SECONDS, KvAccess
from trunkline.tiers.shared.connection import StoreConnection
from trunkline.tiers.shared.finite import FiniteCheck
from trunkline.tiers.shared.jobs import AbandonedError, Jobs, Lane, Ticket
from trunkline.tiers.shared.leases import Leases
from trunkline.tiers.shared.store import SharedStore
from trunkline.tiers.shared.sync import ReplicaSync

PATIENCE_SECONDS = 0.7  # the most that the store may cost a request, beyond what its rows save
_SAVE_SECONDS = 10.0  # or saves would pile up behind a slow store
_ASSUMED_RATE = 2000.0  # tokens computed a second, until the engine has measured that
_RETRY_SECONDS = 0.025  # between looks at a peer's work
_RENEW_SECONDS = 0.1
_EXCHANGE_SECONDS = 0.25
_READERS = 4


class SharedTier:
    """Its public methods are for the engine's thread, and never wait once it has been made."""

    def __init__(
        self,
        connection: StoreConnection,
        store: SharedStore,
        sync: ReplicaSync,
        rows: KvAccess,
        finite: FiniteCheck,
        checkpoint_tokens: int,
    ) -> None:
        self.compute_rate = 0.0
        self.sync = sync
        self._connection = connection
        self._leases = Leases(connection, wants_checkpoints=checkpoint_tokens > 0)
        self._jobs = Jobs(store, sync, self._leases, rows, finite, checkpoint_tokens)
        self._tickets: list[Ticket] = []
        self._erases: dict[Erase, float] = {}  # with when each was submitted
        self._lanes = self._reads, self._writes = Lane(_READERS), Lane(1)
        self._closed = threading.Event()
        self._exchanged = threading.Event()
        serving = [partial(self._serve, lane) for lane in self._lanes for _ in range(lane.threads)]
        loops: list[Callable[[], None]] = [self._exchange_all, self._renew_all, *serving]
        for loop in loops:
            threading.Thread(target=loop, name="trunkline-shared", daemon=True).start()
        self._exchanged.wait(PATIENCE_SECONDS)

    @property
    def is_reachable(self) -> bool:
        return self._connection.up

    def submit(self, job: Load | Locate | Save | Erase | ChangePin) -> None:
        """The board has been told of an `Erase` already."""
        if isinstance(job, ChangePin):
            return self.sync.change_pin(job)
        now = time.monotonic()
        if isinstance(job, Erase):
            self._erases[job] = now
            return
        lane = self._writes if isinstance(job, Save) else self._reads
        self._tickets.append(ticket := Ticket(job, lane, lane.moved_tokens))
        if lane is self._reads or job.claim:  # a request waits for it, here or on a peer
            ticket.due_at = now + PATIENCE_SECONDS
        else:
            ticket.cutoff = now + _SAVE_SECONDS
        if (epoch := self.sync.epoch(job.namespace.tenant)) is not None:
            return lane.turns.put((ticket, self._jobs.run(ticket, epoch)))
        ticket.ends_at = 0
        if job.claim:
            self._leases.abandon(job.claim)

    def collect(self) -> list[tuple[StorageJob, int]]:
        now = time.monotonic()
        tickets = {ticket: None for ticket in self._tickets if self._has_ended(ticket, now)}
        self._tickets = [ticket for ticket in self._tickets if ticket not in tickets]
        ended: list[tuple[StorageJob, int]] = [(ticket.job, ticket.filled) for ticket in tickets]
        if change := self.sync.ended_change():
            ended.append((change, 0))
        for job, submitted_at in list(self._erases.items()):
            is_owed = not job.relayed and self.sync.owes_flush(job.tenant)
            is_late = now > max(submitted_at, self.sync.progress_at) + PATIENCE_SECONDS
            if not is_owed or is_late or self.sync.refused_at > submitted_at:
                del self._erases[job]
                ended.append((job, ERASE_REFUSED if is_owed else 0))
        return ended

    def hurry(self) -> None:
        for ticket in self._tickets:
            if isinstance(ticket.job, Save):
                ticket.cutoff = min(ticket.cutoff, time.monotonic() + HURRY_SECONDS)

    def close(self) -> None:
        """Gives the last notices a moment to leave."""
        for _ in range(2):  # the exchange in progress may have begun before them
            self._exchanged.clear()
            self.sync.changed.set()
            if self._closed.is_set() or not (self._exchanged.wait(PATIENCE_SECONDS) and self._connection.up):
                break
        self._closed.set()
        for lane in self._lanes:
            for _ in range(lane.threads):
                lane.turns.put(None)

    def _has_ended(self, ticket: Ticket, now: float) -> bool:
        if ticket.ends_at < math.inf:
            return now >= ticket.ends_at
        # Jobs share their lane as they would share the model, so what any of them moves earns time for all.
        job, lane = ticket.job, ticket.lane
        earned_seconds = (lane.moved_tokens - ticket.moved_before) / (self.compute_rate or _ASSUMED_RATE)
        is_silent = now > max(ticket.due_at, lane.moved_at + PATIENCE_SECONDS)
        is_late = is_silent or now > min(ticket.due_at + earned_seconds, ticket.cutoff)
        if not ((is_late or not self._connection.up) and ticket.abandon()):
            return False
        if job.claim:
            self._leases.abandon(job.claim)
        if is_silent and lane is self._reads:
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
                self._leases.renew_all()

    def _serve(self, lane: Lane) -> None:
        while turn := lane.turns.get():
            ticket, work = turn
            job = ticket.job
            with self._connection.surviving(f"cannot {type(job).__name__.lower()}"), suppress(AbandonedError):
                if next(work, False):
                    lane.turns.put(turn)
                    continue
            is_in_vain = job.claim and job.claim.waiting and not ticket.filled
            ticket.ends_at = time.monotonic() + (_RETRY_SECONDS if is_in_vain else 0.0)
