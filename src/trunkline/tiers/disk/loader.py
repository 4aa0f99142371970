"""Loads KV from disk, unless that is clearly slower than computing it."""

import time

from trunkline.tier_jobs import Load
from trunkline.tiers.disk.store import DiskStore
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.interface import KvAccess
from trunkline.tiers.segments import SEGMENT_TOKENS
from trunkline.tiers.stored_paths import SegmentMatch

_RECOMPUTE_MARGIN_SECONDS = 0.1
_AVERAGED_TOKENS = 1024  # about how far back the measured read rate looks


class DiskLoader:
    """One thread calls `load`. Any may call `is_worthwhile`."""

    def __init__(self, store: DiskStore, kv: KvAccess, log: FaultLog) -> None:
        self._store = store
        self._kv = kv
        self._log = log
        self._buffer = kv.empty(SEGMENT_TOKENS)  # reused, so it stays mapped and in the processor's cache
        self._seconds_per_token = 0.0

    def is_worthwhile(self, job: Load, compute_rate: float) -> bool:
        path = self._path(job, job.start)
        if not path or not compute_rate:
            return bool(path)
        read_seconds = sum(match.segment.length for match in path) * self._seconds_per_token
        if read_seconds - (path[-1].end - job.start) / compute_rate < _RECOMPUTE_MARGIN_SECONDS:
            return True
        self._seconds_per_token *= 0.9  # a disk that was slow once is tried again before long
        return False

    def load(self, job: Load) -> int:
        """Returns the position up to which the slots are filled."""
        position = job.start
        with self._log.surviving("cannot load"):
            # The writer may replace a partial segment with a longer one under us, so look a second time.
            for _ in range(2):
                for match in self._path(job, position):
                    if not self._restore(job, match, position):
                        break
                    position = match.end
                else:
                    break
        return position

    def _path(self, job: Load, position: int) -> list[SegmentMatch]:
        path = self._store.match(job.namespace, job.tokens[: job.start + len(job.slots)])
        path = [match for match in path if match.end > position]
        if path:
            self._store.catalog.touch(path[-1].segment.key)
        return path

    def _restore(self, job: Load, match: SegmentMatch, position: int) -> bool:
        began = time.perf_counter()
        segment = match.segment
        state = [pool[: segment.length] for pool in self._buffer]
        if not self._store.read(segment, state):
            return False
        slots = job.slots[position - job.start : match.end - job.start]
        self._kv.write(slots, [pool[position - segment.start : match.length] for pool in state])
        surprise_seconds = time.perf_counter() - began - segment.length * self._seconds_per_token
        self._seconds_per_token += surprise_seconds / _AVERAGED_TOKENS
        return True
