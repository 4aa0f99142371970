"""Schedules Python's full garbage collections, each of which stops every stream while it walks the heap."""

import gc
import sys
import time

from trunkline.server.http.json_reader import JsonDocument

_PERIOD_SECONDS = 10.0
_SMALL_HEAP_BLOCKS = 400_000  # about one for each object: a heap that has grown by so many takes under 50 ms
_LONGEST_WAIT_SECONDS = 600.0


class IdleGarbageCollector:
    """Puts off full collections until the heap is small or the server idle. Minor ones run as usual."""

    def __init__(self) -> None:
        gc.freeze()  # so that imported modules are never walked
        gc.set_threshold(*gc.get_threshold()[:2], 2**30)
        self._frozen_blocks = sys.getallocatedblocks()
        self._collected_at = self._checked_at = time.monotonic()

    def collect_if_due(self, *, idle: bool) -> None:
        now = time.monotonic()
        if now - self._checked_at < _PERIOD_SECONDS:
            return
        self._checked_at = now
        is_small = (
            not JsonDocument.large and sys.getallocatedblocks() - self._frozen_blocks < _SMALL_HEAP_BLOCKS
        )
        if idle or is_small or now - self._collected_at > _LONGEST_WAIT_SECONDS:
            gc.collect()
            self._collected_at = now
