"""Loads and saves, as the shared tier's threads carry them out."""

import math
import queue
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

import redis

from trunkline.records import CHECKPOINT
from trunkline.tier_jobs import Load, ReadResult, Save, WriteResult
from trunkline.tiers.finite import FiniteCheck
from trunkline.tiers.segments import SEGMENT_TOKENS
from trunkline.tiers.shared.leases import Leases
from trunkline.tiers.shared.store import SharedStore
from trunkline.tiers.shared.sync import ReplicaSync
from trunkline.tiers.stored_paths import SegmentMatch, end_of


class AbandonedError(Exception):
    """The job has been handed back, and its slots may have another owner."""


@dataclass(slots=True, eq=False)
class JobQueue:
    threads: int  # that serve only this queue
    turns: "queue.SimpleQueue[Turn | None]" = field(default_factory=queue.SimpleQueue)
    moved_tokens: int = 0
    moved_at: float = 0.0

    def count(self, tokens: int) -> None:
        self.moved_tokens += tokens
        self.moved_at = time.monotonic()


@dataclass(slots=True, eq=False)
class PendingJob:
    result: ReadResult | WriteResult  # so far, and what the engine gets if the job is abandoned now
    job_queue: JobQueue
    moved_before: int  # the queue's `moved_tokens` when the job was submitted
    due_at: float = math.inf  # extended for what the queue moves meanwhile
    cutoff: float = math.inf  # never extended
    ends_at: float = math.inf  # set by its thread
    abandoned: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held for every use of the job's slots or result, and never across the network."""
        with self._lock:
            if self.abandoned:
                raise AbandonedError
            yield

    def update(self, result: ReadResult) -> None:
        with self.locked():
            self.result = result

    def abandon(self) -> bool:
        """False while it is locked."""
        if self._lock.acquire(blocking=False):
            self.abandoned = True
            self._lock.release()
        return self.abandoned


Turn: TypeAlias = tuple[PendingJob, Iterator[bool]]  # a job, and the rest of its work


@dataclass(frozen=True, slots=True)
class JobRunner:
    """Blocking, for any thread."""

    store: SharedStore
    sync: ReplicaSync
    leases: Leases
    finite: FiniteCheck

    def run(self, pending: PendingJob, flush_stamp: int) -> Iterator[bool]:
        """Yields after each segment loaded, so that a short job need not wait for long ones to end."""
        if pending.abandoned:
            return
        if isinstance(result := pending.result, ReadResult):
            yield from self._look_up(pending, result)
        elif isinstance(result.job, Save):
            self._save(pending, result.job, flush_stamp)

    def _look_up(self, pending: PendingJob, result: ReadResult) -> Iterator[bool]:
        """Goes on from `result`, which has what the disk found."""
        job, start, paths = result.job, result.end, self.store.paths
        wanted = list(paths.cut(job.namespace, job.tokens, start))
        path = [match for match in self.store.match(job.namespace.tenant, wanted) if match.end > start]
        matched = max(start, end_of(path))
        if isinstance(job, Load) and not (yield from self._load(pending, job, result, path)):
            return
        if isinstance(job, Load):
            result = result._replace(end=matched, shared=matched - start)
        else:
            # A load takes all the KV that the disk has, even past the disk's last checkpoint.
            end, on_disk = paths.deepest_start(job, matched, start), max(start, result.divergence.known)
            result = result._replace(end=end, shared=max(0, end - on_disk))
        if path and result.divergence.known < matched:
            result = result._replace(divergence=paths.divergence(job, path))
        pending.update(result)
        if job.may_claim:
            missing = [segment for segment in wanted if segment.end > matched]
            peer_is_computing, claim = self.leases.try_claim(job.namespace.tenant, missing)
            try:
                pending.update(result._replace(peer_is_computing=peer_is_computing, claim=claim))
            except AbandonedError:
                self.leases.release(claim)
                raise

    def _load(
        self, pending: PendingJob, job: Load, before: ReadResult, path: list[SegmentMatch]
    ) -> Generator[bool, None, bool]:
        """Returns False if a segment was missing or damaged."""
        tenant, position = job.namespace.tenant, before.end
        for index, (segment, length) in enumerate(path):
            if (state := self.store.read(tenant, segment)) is None:
                self.store.remove(tenant, [segment])
                for later, _ in path[index + 1 :]:  # or each later save would repair only one
                    if self.store.read(tenant, later) is None:
                        self.store.remove(tenant, [later])
                    pending.job_queue.count(0)
                    yield True
                return False
            with pending.locked():
                end = segment.start + length
                slots = job.slots[position - job.start : end - job.start]
                self.store.kv.write(slots, [pool[position - segment.start : length] for pool in state])
                pending.job_queue.count(end - position)
                pending.result, position = before._replace(end=end, shared=end - before.end), end
            del state  # or every load that waits for its turn would keep a segment
            yield True
        return True

    def _save(self, pending: PendingJob, job: Save, flush_stamp: int) -> None:
        is_published = False
        try:
            is_published = self._publish(pending, job, flush_stamp)
        except redis.ResponseError:
            self.leases.refused()
            raise
        finally:
            if not is_published:
                self.leases.release(job.claim)
        if job.claim and job.tokens[-1] != CHECKPOINT:
            self.leases.published(job.claim, len(job.tokens))

    def _publish(self, pending: PendingJob, job: Save, flush_stamp: int) -> bool:
        tenant = job.namespace.tenant
        if self.sync.flush_stamp(tenant) != flush_stamp:
            return False
        kv_tokens = len(job.tokens) - self.store.paths.checkpoint_tokens * (job.tokens[-1] == CHECKPOINT)
        segments = self.store.lacks(tenant, list(self.store.paths.cut(job.namespace, job.tokens)))
        if kv_tokens < len(job.tokens) and segments:
            with pending.locked():
                checkpoint = self.store.kv.read(job.device_slots[kv_tokens:], job.host_slots)
            if not self.finite.checkpoint(checkpoint):
                return False
        elif job.claim:  # the rest of its last segment is on the way
            segments = [segment for segment in segments if segment.length == SEGMENT_TOKENS]
        # A checkpoint goes first: a peer stops waiting when it sees the KV.
        for segment in sorted(segments, key=lambda segment: segment.end <= kv_tokens):
            with pending.locked():
                slots = job.device_slots[segment.start : segment.end]
                pools = self.store.kv.read(slots, job.host_slots)
            if not self.finite.kv([pool[: max(0, kv_tokens - segment.start)] for pool in pools]):
                return False
            self.store.put(tenant, segment, pools)
            pending.job_queue.count(segment.length)
            if not self.sync.is_current(tenant, flush_stamp):
                self.store.remove(tenant, [segment])  # the flush's sweep may have passed already
                return False
        return True
