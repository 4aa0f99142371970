"""Logs how far a long pin has come, since that may take hours and at start-up nobody can ask."""

import logging
import time

logger = logging.getLogger(__name__)

_FIRST_SECONDS = 2.0  # a pin that takes less logs nothing
_EVERY_SECONDS = 5.0


class PinProgressLog:
    def __init__(self, name: str, total: int) -> None:
        self._name = name
        self._total = total
        self._next_line_at = time.monotonic() + _FIRST_SECONDS
        self._logged = 0

    def update(self, processed: int, cached: int) -> None:
        if time.monotonic() >= self._next_line_at and processed > self._logged:
            self._next_line_at, self._logged = time.monotonic() + _EVERY_SECONDS, processed
            counts = f"{processed:,} of {self._total:,} tokens ({processed * 100 // self._total}%)"
            logger.info("pin %r: %s%s", self._name, counts, f", {cached:,} from the cache" if cached else "")

    def finish(self) -> None:
        if self._logged:
            logger.info("pin %r: all %s tokens are done", self._name, f"{self._total:,}")
            self._logged = 0
