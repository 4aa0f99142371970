"""Detects, within a few requests, that traffic has changed and what was learned no longer applies."""

import math

_MEMORY = 512  # requests over which the usual share of new prompts is taken
_UNLIKELY = math.log(1e4)  # a run of new prompts less likely than one in this many is a change
_PATIENCE = 3  # times the run's length, for which the change is then taken to last


class Novelty:
    """A run of new prompts is either a scan or new work whose reuse has yet to begin.

    Statistics of reuse cannot tell which until it is too late for the new work, so LRU is used for a while.
    """

    def __init__(self) -> None:
        self._new = self._all = 1.0
        self._run = 0
        self._run_surprise = 0.0
        self._requests_left = 0

    @property
    def traffic_has_changed(self) -> bool:
        return self._requests_left > 0

    def observe(self, seen_tokens: int, prompt_tokens: int) -> None:
        is_new = 4 * seen_tokens < prompt_tokens
        self._run = self._run + 1 if is_new else 0
        self._run_surprise = self._run_surprise + math.log(self._all / self._new) if is_new else 0.0
        self._requests_left -= 1
        if self._run_surprise > _UNLIKELY:
            self._requests_left = max(self._requests_left, min(_PATIENCE * self._run, _MEMORY))
        self._new = self._new * (1 - 1 / _MEMORY) + is_new
        self._all = self._all * (1 - 1 / _MEMORY) + 1
