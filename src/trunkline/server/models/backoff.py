"""Remembers that a model failed to load, so that a client's retries do not keep unloading the others."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trunkline.errors import ModelLoadError, StartupError

logger = logging.getLogger(__name__)

FIRST_WAIT_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 300.0


class LoadBackoff:
    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._name = name
        self._clock = clock
        self._cause = ""
        self._wait_seconds = 0.0
        self._retry_at = -math.inf

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Turns a failure into `ModelLoadError`, and raises that again until it is time for another try."""
        if self._clock() < self._retry_at:
            raise self._error()
        try:
            yield
        except Exception as error:
            is_expected = isinstance(error, StartupError)
            self._cause = str(error) if is_expected else repr(error)
            self._wait_seconds = min(2 * self._wait_seconds or FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS)
            self._retry_at = self._clock() + self._wait_seconds
            logger.error("%s", self._error(), exc_info=not is_expected)
            raise self._error() from None
        self._wait_seconds = 0.0

    def _error(self) -> ModelLoadError:
        seconds = math.ceil(self._retry_at - self._clock())
        return ModelLoadError(
            f"the model {self._name!r} could not be loaded: {self._cause} "
            f"(a request in {seconds} s or later will try again)"
        )
