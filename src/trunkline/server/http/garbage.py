"""Times Python's full garbage collections, each of which stops every stream while it walks the heap."""

import gc
import sys
import time

from trunkline.server.http.json_reader import JsonDocument

_PERIOD_SECONDS = 10.0
_LIGHT_BLOCKS = 400_000  # about one for each object: a heap that has grown by so many takes under 50 ms
_LONGEST_WAIT_SECONDS = 600.0


class IdleGarbageCollector:
    """Waits until a large body or reply has gone, or until nobody would wait. Young objects go as usual."""

    def __init__(self) -> None:
        gc.freeze()  # all that was imported
        gc.set_threshold(*gc.get_threshold()[:2], 2**30)
        self._frozen_blocks = sys.getallocatedblocks()
        self._collected_at = self._checked_at = time.monotonic()

    def collect_if_due(self, *, idle: bool) -> None:
        now = time.monotonic()
        if now - self._checked_at < _PERIOD_SECONDS:
            return
        self._checked_at = now
        light = not JsonDocument.large and sys.getallocatedblocks() - self._frozen_blocks < _LIGHT_BLOCKS
        if idle or light or now - self._collected_at > _LONGEST_WAIT_SECONDS:
            gc.collect()
            self._collected_at = now
