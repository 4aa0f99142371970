"""Logs a tier's faults without flooding: a broken store fails the same way for every request."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)
_QUIET_SECONDS = 60.0


class FaultLog:
    def __init__(self, tier: str) -> None:
        self._tier = tier
        self._last_logged: dict[tuple[str, type], float] = {}

    def report(self, what: str, cause: object) -> None:
        """`what` is a fixed phrase. It is logged at most once a minute for each type of cause."""
        kind, now = (what, type(cause)), time.monotonic()
        if now - self._last_logged.get(kind, -math.inf) >= _QUIET_SECONDS:
            self._last_logged[kind] = now
            logger.warning("%s: %s: %s", self._tier, what, cause)

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the engine holds slots until a job ends, whatever went wrong
            self.report(what, error)
