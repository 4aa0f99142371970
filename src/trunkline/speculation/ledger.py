"""Checks by the clock that speculation saves time, and pauses it when it does not.

The sizer's estimates miss costs, such as bookkeeping in cold caches and the experts that more rows wake. So
each step that was offered for drafting is compared with what plain steps have really taken at the same load.
"""

from typing import NamedTuple

from trunkline.speculation.costs import StepCosts

# Credit is counted in the time of one plain step.
# Each step earns an allowance, which is all that drafting may lose in the long run. A batch has less to gain.
_ALLOWANCES = (0.008, 0.004, 0.002)  # for one decode, two, and more
_STAKE = 0.5  # that must be earned back to end a pause
_MOST_CREDIT = 4.0  # enough for a run of bad luck, and soon spent if drafts stop paying
_MOST_LOSS = 8.0  # in one step, or a stall of the whole process would end drafting for hours
_PLANNING_SECONDS = 5e-5  # for each offered reply, which the scheduler spends outside the step
_WORTH_IN_A_BATCH = 0.7  # of a token, since a reply that ends sooner leaves a smaller, less efficient batch
_BASELINE_STEPS = 48  # after which plain steps are timed again


class StepReport(NamedTuple):
    decodes: int
    prompt_rows: int
    keys: int  # that the decodes attend to
    was_offered: bool
    seconds: float = 0


class _Baseline(NamedTuple):
    slowness: float  # a plain step's time, over the estimate for it
    timed_at: int  # the step's number


class Ledger:
    def __init__(self, costs: StepCosts) -> None:
        self.paused_at = 0  # the number of decodes at which drafting was paused; 0 while it is not
        self._costs = costs
        self._credit = 2 * _STAKE
        self._baselines: dict[int, _Baseline] = {}  # by the number of decodes
        self._steps = 0

    def pause(self, decodes: int) -> None:
        self.paused_at = decodes
        self._credit = min(self._credit, 0)

    def record(self, step: StepReport, extra_tokens: float) -> bool:
        """Says whether the next step should be offered for drafting.

        `extra_tokens` is what the step's drafts were expected to add, by their record. Counting those that
        were accepted would let a few unlucky steps end drafting that pays.
        """
        self._steps += 1
        if step.prompt_rows or not step.decodes:  # no plain step is like it
            return not self.paused_at
        allowance = _ALLOWANCES[min(step.decodes, len(_ALLOWANCES)) - 1]
        self._credit = min(self._credit + allowance, _MOST_CREDIT)
        self._compare(step, extra_tokens)
        has_thinned = step.decodes <= self.paused_at // 2
        if self.paused_at and self._credit >= (0 if has_thinned else _STAKE):
            self.paused_at = 0
            self._credit = max(self._credit, _STAKE)
        return not self.paused_at and self._has_fresh_baseline(step.decodes)

    def _compare(self, step: StepReport, extra_tokens: float) -> None:
        estimate = self._costs.seconds(step.decodes) + step.keys * self._costs.seconds_per_key
        baseline = self._baselines.get(step.decodes)
        if not step.was_offered:
            slowness = step.seconds / estimate
            if baseline:
                slowness = baseline.slowness + (min(slowness, 2 * baseline.slowness) - baseline.slowness) / 3
            self._baselines[step.decodes] = _Baseline(slowness, self._steps)
        elif baseline:
            seconds = step.seconds + _PLANNING_SECONDS * step.decodes
            worth = 1 if step.decodes == 1 else _WORTH_IN_A_BATCH
            gain = 1 + worth * extra_tokens / step.decodes - seconds / (estimate * baseline.slowness)
            self._credit += max(gain, -_MOST_LOSS)
            if self._credit < 0:
                self.pause(step.decodes)

    def _has_fresh_baseline(self, decodes: int) -> bool:
        baseline = self._baselines.get(decodes)
        return baseline is not None and self._steps - baseline.timed_at < _BASELINE_STEPS
