"""Limits how much reading ahead may slow down the steps that requests are waiting on."""

from trunkline.scheduler.fair_queue import MAX_TIMES_PASSED_OVER

_MAX_OVERHEAD = 0.1  # as a share of the requests' time
_MAX_PLAIN_STEPS = 128  # in a row, or one stall of the machine would stop reading ahead for long


class ReadAheadThrottle:
    """Compares a *mixed* step, which reads ahead beside requests, with the *plain* steps after it.

    A few more tokens cost little while a step is bound by reading the weights. How little has to be
    measured, since it depends on the machine, the weights' format, the experts used and the context.
    """

    def __init__(self) -> None:
        self._last_mixed_seconds = self._last_plain_seconds = 0.0
        self._plain_steps, self._plain_seconds = 0, 0.0  # since the last mixed step

    def allows_mixed_step(self, *, has_prefill: bool) -> bool:
        """A prefill step is bound by arithmetic, so it is used only if no decode step has come."""
        if self._plain_steps < (MAX_TIMES_PASSED_OVER if has_prefill else 1):
            return False
        overhead = self._last_mixed_seconds - self._last_plain_seconds
        return overhead <= _MAX_OVERHEAD * self._plain_seconds or self._plain_steps >= _MAX_PLAIN_STEPS

    def record_plain_step(self, seconds: float) -> None:
        self._last_plain_seconds = seconds
        self._plain_seconds += seconds
        self._plain_steps += 1

    def record_mixed_step(self, seconds: float) -> None:
        self._last_mixed_seconds = seconds
        self._plain_steps, self._plain_seconds = 0, 0.0
