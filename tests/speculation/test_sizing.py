"""What automatic sizing chooses, given costs and a drafter's record."""

from array import array

import numpy as np
import pytest

from trunkline.plan import DraftSlots, SampleRequest, Span
from trunkline.records import Sampling
from trunkline.speculation import sizing
from trunkline.speculation.costs import StepCosts
from trunkline.speculation.interface import Draft
from trunkline.speculation.ledger import StepReport
from trunkline.speculation.sizing import AdaptiveSizer

# Four rows are nearly free, as when reading the weights takes longer than the arithmetic.
COSTS = StepCosts({1: 1.0, 4: 1.1, 16: 4.0}, seconds_per_key=0.0)


class SureDrafter:
    """Always confident of token 1. A level takes a tenth of a step."""

    def __init__(self):
        self.levels = 0
        self.now = 0.0

    def perf_counter(self):
        return self.now

    def grow(self, drafts):
        self.levels += 1
        self.now += 0.1 * COSTS.seconds(len(drafts))
        for draft in drafts:
            draft.frontier = [draft.add(draft.frontier[0], 1, 0.9)]


@pytest.fixture
def drafter(monkeypatch):
    monkeypatch.setattr(sizing, "time", drafter := SureDrafter())
    return drafter


def run(sizer, drafter, steps, sampled, batch=1, other_rows=0, hidden_cost=0.0):
    """Returns how many draft tokens each step verified. Each takes `hidden_cost` longer than it should."""
    verified, is_offered = [], True
    for _ in range(steps):
        span = Span(
            np.zeros(2, np.int32), 1, array("i", [0]), 1, [SampleRequest(Sampling(9, temperature=0), 0.0)]
        )
        drafts, began = (
            [Draft(span, DraftSlots(list(range(8)), [0.0] * 8)) for _ in range(batch)],
            drafter.now,
        )
        if is_offered:
            sizer.draft(drafter, drafts, other_rows)
        verified.append(count := sum(node.slot is not None for draft in drafts for node in draft.nodes))
        for draft in drafts:
            sizer.learn(draft, draft.root, sampled)
        drafter.now += COSTS.seconds(batch + other_rows + count) + hidden_cost * count
        report = StepReport(batch, other_rows, 0, is_offered, drafter.now - began)
        is_offered = sizer.wants_drafts_after(report)
    return verified


def test_it_stops_drafting_while_drafts_fail_and_starts_again_when_they_hold(drafter):
    sizer = AdaptiveSizer(8, COSTS)
    assert run(sizer, drafter, 50, sampled=1)[-1] >= 3
    run(sizer, drafter, 400, sampled=0)
    assert not sizer.is_crowded, "or a draft model would skip the prompts, and no probe could succeed"
    before = drafter.levels
    assert sum(run(sizer, drafter, 400, sampled=0)) < 40
    assert 0 < (drafter.levels - before) * 0.1 < 0.01 * 400, "looking costs under a hundredth of the time"
    assert max(run(sizer, drafter, 2000, sampled=1)[-2:]) >= 3


@pytest.mark.parametrize("crowd", [{"batch": 32}, {"other_rows": 128}])
def test_nothing_is_verified_once_every_row_costs_as_much_as_a_token(drafter, crowd):
    assert not any(run(AdaptiveSizer(8, COSTS), drafter, 100, sampled=1, **crowd))


def test_drafts_that_cost_more_than_was_measured_lose_under_a_fiftieth_of_the_time(drafter):
    verified = run(AdaptiveSizer(8, COSTS), drafter, 3000, sampled=1, hidden_cost=1.0)
    assert sum(verified) > 0
    assert 0.98 < (3000 + sum(verified)) / drafter.now < 1


def test_a_crowd_is_planned_without_drafts_until_it_thins(drafter):
    sizer = AdaptiveSizer(8, COSTS)
    run(sizer, drafter, 200, sampled=1, batch=32)
    assert sizer.is_crowded
    wanted = [sizer.wants_drafts_after(StepReport(load, 0, 0, False, 5.0)) for load in (32, 40, 20, 16)]
    assert wanted == [False, False, False, True]
    assert not sizer.is_crowded


def test_a_long_context_shortens_the_draft(drafter):
    short = run(AdaptiveSizer(8, COSTS), drafter, 50, sampled=1)[-1]
    costly_keys = StepCosts({1: 1.0, 4: 1.1, 16: 4.0}, seconds_per_key=50.0)
    assert run(AdaptiveSizer(8, costly_keys), drafter, 50, sampled=1)[-1] < short
