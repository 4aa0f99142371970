"""Loads and saves, as the shared tier's threads carry them out."""

import math
import queue
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import redis

from trunkline.records import CHECKPOINT
from trunkline.tier_jobs import Divergence, Load, Locate, Save
from trunkline.tiers.interface import KvAccess
from trunkline.tiers.segments import SEGMENT_TOKENS, Segment
from trunkline.tiers.shared.finite import FiniteCheck
from trunkline.tiers.shared.leases import Leases
from trunkline.tiers.shared.store import SharedStore
from trunkline.tiers.shared.sync import ReplicaSync


class AbandonedError(Exception):
    """The job has been handed back, and its slots may have another owner."""


@dataclass(slots=True, eq=False)
class Lane:
    """A queue of jobs with threads of its own."""

    threads: int
    turns: "queue.SimpleQueue[tuple[Ticket, Iterator[bool]] | None]" = field(
        default_factory=queue.SimpleQueue
    )
    moved_tokens: int = 0
    moved_at: float = 0.0

    def count(self, tokens: int) -> None:
        self.moved_tokens += tokens
        self.moved_at = time.monotonic()


@dataclass(slots=True, eq=False)
class Ticket:
    job: Load | Locate | Save
    lane: Lane
    moved_before: int  # the lane's count, when the job was submitted
    due_at: float = math.inf  # what the lane moves meanwhile earns it more time
    cutoff: float = math.inf  # nothing puts this off
    ends_at: float = math.inf  # set by its thread
    filled: int = 0
    abandoned: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around every touch of the job's slots or answers, and never around the network."""
        with self._lock:
            if self.abandoned:
                raise AbandonedError
            yield

    def abandon(self) -> bool:
        """False while it is held."""
        if self._lock.acquire(blocking=False):
            self.abandoned = True
            self._lock.release()
        return self.abandoned


@dataclass(frozen=True, slots=True)
class Jobs:
    """Blocking, for any thread."""

    store: SharedStore
    sync: ReplicaSync
    leases: Leases
    rows: KvAccess
    finite: FiniteCheck
    checkpoint_tokens: int

    def run(self, ticket: Ticket, epoch: int) -> Iterator[bool]:
        """Yields after each segment loaded, so that a short job need not wait for long ones to end."""
        if ticket.abandoned:
            return
        if isinstance(ticket.job, Save):
            self._save(ticket, ticket.job, epoch)
        else:
            yield from self._look_up(ticket, ticket.job)

    def _look_up(self, ticket: Ticket, job: Load | Locate) -> Iterator[bool]:
        tenant = job.namespace.tenant
        wanted = self.store.cut(job.namespace, job.tokens, job.start)
        path = [match for match in self.store.match(tenant, wanted) if match[1] > job.start]
        if isinstance(job, Locate):
            self._locate(ticket, job, path[-1][1] if path else 0)
        elif not (yield from self._load(ticket, job, path)):
            return
        end = path[-1][1] if path else job.start
        if path and job.divergence.known < end:
            is_whole = end == len(job.tokens)
            divergence = Divergence(end) if is_whole else self.store.divergence(tenant, *path[-1])
            with ticket.held():
                job.divergence = divergence
        if job.claim:
            missing = [segment for segment in wanted if segment.end > end]
            answer = self.leases.contest(job.claim, tenant, missing)
            with ticket.held():
                job.claim.waiting, job.claim.end = answer

    def _load(
        self, ticket: Ticket, job: Load, path: list[tuple[Segment, int]]
    ) -> Generator[bool, None, bool]:
        """Returns whether all were sound."""
        tenant, position = job.namespace.tenant, job.start
        for index, (segment, end) in enumerate(path):
            if (state := self.store.read(tenant, segment)) is None:
                self.store.remove(tenant, [segment])
                for later, _ in path[index + 1 :]:  # or each later save would mend only one
                    if self.store.read(tenant, later) is None:
                        self.store.remove(tenant, [later])
                    ticket.lane.count(0)
                    yield True
                return False
            with ticket.held():
                slots = job.slots[position - job.start : end - job.start]
                self.rows.write(
                    slots, [pool[position - segment.start : end - segment.start] for pool in state]
                )
                ticket.lane.count(end - position)
                ticket.filled, position = end - job.start, end
            del state  # or every load that waits for its turn would keep a segment
            yield True
        return True

    def _locate(self, ticket: Ticket, job: Locate, matched: int) -> None:
        found = matched
        if matched and (size := self.checkpoint_tokens):
            found = self.store.deepest_checkpoint(job.namespace, job.tokens[:matched], job.start, size)
        with ticket.held():
            job.checkpoint, job.matched = max(job.checkpoint, found), max(job.matched, matched)

    def _save(self, ticket: Ticket, job: Save, epoch: int) -> None:
        is_published = False
        try:
            is_published = self._publish(ticket, job, epoch)
        except redis.ResponseError:
            self.leases.refused()
            raise
        finally:
            if job.claim and not is_published:
                self.leases.abandon(job.claim)
        if job.claim and job.tokens[-1] != CHECKPOINT:
            self.leases.published(job.claim, len(job.tokens))

    def _publish(self, ticket: Ticket, job: Save, epoch: int) -> bool:
        tenant = job.namespace.tenant
        if self.sync.epoch(tenant) != epoch:
            return False
        row_tokens = len(job.tokens) - self.checkpoint_tokens * (job.tokens[-1] == CHECKPOINT)
        segments = self.store.lacks(tenant, self.store.cut(job.namespace, job.tokens))
        if row_tokens < len(job.tokens) and segments:
            with ticket.held():
                checkpoint = self.rows.read(job.device_slots[row_tokens:], job.host_slots)
            if not self.finite.checkpoint(checkpoint):
                return False
        elif job.claim:  # the rest of its last segment is on the way
            segments = [segment for segment in segments if segment.length == SEGMENT_TOKENS]
        # A checkpoint goes first: a peer stops waiting when it sees the rows.
        for segment in sorted(segments, key=lambda segment: segment.end <= row_tokens):
            with ticket.held():
                slots = job.device_slots[segment.start : segment.end]
                pools = self.rows.read(slots, job.host_slots)
            if not self.finite.rows([pool[: max(0, row_tokens - segment.start)] for pool in pools]):
                return False
            self.store.put(tenant, segment, pools)
            ticket.lane.count(segment.length)
            if not self.sync.is_current(tenant, epoch):
                self.store.remove(tenant, [segment])  # the flush's sweep may have passed already
                return False
        return True
