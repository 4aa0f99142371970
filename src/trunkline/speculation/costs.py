"""How long this model's steps take on this machine, measured once at start-up."""

import time
from array import array
from bisect import bisect_left
from random import Random

import numpy as np

from trunkline.plan import Span, StateUse
from trunkline.runner.dummy_spans import GREEDY, dummy_span
from trunkline.runner.runner import Runner

_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 128, 256, 512)
_CONTEXT_TOKENS = 4096
_ROUNDS = 6
_MOST_SECONDS = 5.0  # a large model gets fewer rounds


class StepCosts:
    def __init__(self, seconds_by_rows: dict[int, float], seconds_per_key: float) -> None:
        self._rows = [0, *seconds_by_rows]
        self._seconds = [0.0, *np.maximum.accumulate(list(seconds_by_rows.values())).tolist()]
        self.seconds_per_key = seconds_per_key  # for one more row to attend to one key

    def seconds(self, rows: int) -> float:
        """For a step that samples from every row, without the cost of attention."""
        if rows >= self._rows[-1]:
            return self._seconds[-1] * rows / self._rows[-1]
        above = max(1, bisect_left(self._rows, rows))
        share = (self._rows[above] - rows) / (self._rows[above] - self._rows[above - 1])
        return self._seconds[above] - share * (self._seconds[above] - self._seconds[above - 1])


def trial_span(runner: Runner, start: int, rows: int, samples: int = 1) -> Span:
    span = dummy_span(start, rows, [GREEDY] * samples)
    # Equal tokens would all go to the same experts, and so seem cheap.
    span.tokens[:] = array("i", Random(rows).choices(range(runner.model.config.vocab_size), k=rows))
    span.state = StateUse(0) if runner.model.state else None
    return span


def measure(runner: Runner) -> StepCosts:
    """Goes through the sizes several times, so that a passing load on the machine distorts none of them."""
    began, seconds = time.perf_counter(), {1: min(_time(runner, 0, 1) for _ in range(2))}
    for rows in _ROW_COUNTS[1:]:
        seconds[rows] = _time(runner, 0, rows)
        if rows >= 16 and seconds[rows] > 3 * seconds[1]:  # bound by arithmetic, so linear from here on
            break
    with_keys = _time(runner, _CONTEXT_TOKENS, 8)
    for _ in range(_ROUNDS - 1):
        if time.perf_counter() - began < _MOST_SECONDS:
            seconds = {rows: min(least, _time(runner, 0, rows)) for rows, least in seconds.items()}
            with_keys = min(with_keys, _time(runner, _CONTEXT_TOKENS, 8))
    return StepCosts(seconds, max(0, with_keys - seconds[8]) / (8 * _CONTEXT_TOKENS))


def _time(runner: Runner, start: int, rows: int) -> float:
    start = max(0, min(start, runner.model.config.max_positions - rows))
    span = trial_span(runner, start, rows, samples=rows)
    began = time.perf_counter()
    outputs = runner.launch([span])
    while not outputs.ready():
        pass
    return time.perf_counter() - began
