"""How often reading ahead may add rows to a step that requests are waiting on."""

from trunkline.scheduler.fair_queue import PATIENCE

_SHARE = 0.1  # of the requests' time, that it may add
_LONGEST_REST_STEPS = 128  # or one stall of the machine would stop it for long


class Pace:
    """A few more rows cost little while a step is bound by reading the weights.

    How little is measured, since it depends on the machine, the weights' format, the experts that the rows
    wake and the context that they attend to. A step with such rows is compared with the plain ones after it.
    """

    def __init__(self) -> None:
        self._mixed_seconds = 0.0  # of the last step that read beside requests
        self._plain_seconds = 0.0  # of the last step that did not read
        self._rested_seconds = 0.0
        self._rested_steps = 0

    def is_due(self, *, beside_prompts: bool) -> bool:
        """A step with prompts is bound by arithmetic, so it is used only if no other has come."""
        if self._rested_steps < (PATIENCE if beside_prompts else 1):
            return False
        added = self._mixed_seconds - self._plain_seconds
        return added <= _SHARE * self._rested_seconds or self._rested_steps >= _LONGEST_REST_STEPS

    def rested(self, seconds: float) -> None:
        self._plain_seconds = seconds
        self._rested_seconds += seconds
        self._rested_steps += 1

    def read(self, seconds: float) -> None:
        """`seconds` is how long requests waited for that step."""
        self._mixed_seconds = seconds
        self._rested_seconds, self._rested_steps = 0.0, 0
