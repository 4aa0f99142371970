"""How far to draft, and which draft tokens to verify."""

import time
from collections.abc import Sequence
from typing import Protocol

from trunkline.plan import MAX_DRAFTED
from trunkline.speculation.costs import StepCosts
from trunkline.speculation.interface import Draft, Drafter, DraftToken
from trunkline.speculation.ledger import Ledger, StepReport

_BANDS = 20  # of confidence, each with its own record
_MEMORY = 0.99  # what is left of a band's record after one more trial
_PRIOR_TRIALS = 4  # that a drafter's own confidence counts for
# Draft tokens have costs that are not measured, such as their bookkeeping and the drafter's KV for them.
_LEAST_GAIN = 0.04  # of a step's tokens
_COST_MARGIN = 1.25
_BATCH_COST_MARGIN = 1.7  # in a batch, a draft token helps one reply and delays them all


class Sizer(Protocol):
    @property
    def is_crowded(self) -> bool:
        """Whether drafting has paused for a batch."""

    def draft(self, drafter: Drafter, drafts: Sequence[Draft], other_rows: int) -> None:
        """Grows the drafts, and gives a slot to each token that is to be verified."""

    def learn(self, draft: Draft, node: DraftToken, sampled: int) -> None:
        """The model sampled `sampled` after `node`."""

    def wants_drafts_after(self, step: StepReport) -> bool:
        """Called after each step. Says whether the next should be offered to `draft`."""


class FixedSizer:
    """Drafts as deep as is allowed, and verifies the likeliest `draft_tokens`."""

    is_crowded = False

    def __init__(self, draft_tokens: int) -> None:
        self._draft_tokens = draft_tokens

    def draft(self, drafter: Drafter, drafts: Sequence[Draft], other_rows: int) -> None:
        growing = drafts = drafts[: MAX_DRAFTED // self._draft_tokens]
        while growing := [draft for draft in growing if _can_grow(draft)]:
            drafter.grow(growing)
        for draft in drafts:
            for node in draft.nodes:
                assert node.parent is not None
                node.chance = node.parent.chance * node.confidence
            _give_slots(draft, _likeliest(draft, self._draft_tokens))

    def learn(self, draft: Draft, node: DraftToken, sampled: int) -> None:
        """A size that the user has set does not adapt."""

    def wants_drafts_after(self, step: StepReport) -> bool:
        return True


class AdaptiveSizer:
    """Drafts and verifies a token only if that should yield more output than plain decoding in the same time.

    Acceptance rates are learned even from tokens that are not verified, by comparing them with those sampled.
    """

    def __init__(self, draft_tokens: int, costs: StepCosts) -> None:
        self._draft_tokens = draft_tokens
        self._costs = costs
        self._records = [[0.0, 0.0] for _ in range(2 * _BANDS)]  # hits and trials; greedy, then sampled
        self._usual_chance = 1.0  # that a new level's likeliest token follows its parent
        self._level_share = 0.0  # a level's time, over that of the model's step with as many rows
        self._ledger = Ledger(costs)
        self._extra_tokens = 0.0  # expected of the last drafts
        self._may_be_behind = False  # whether the drafter has missed a step, and may have to catch up
        self._usual_tokens = self._usual_time = 1.0  # of recent steps, each over that of a plain one

    @property
    def is_crowded(self) -> bool:
        return self._ledger.paused_at > 1

    def draft(self, drafter: Drafter, drafts: Sequence[Draft], other_rows: int) -> None:
        step = _DraftBudget(self._costs, drafts, other_rows, max(1, self._usual_tokens / self._usual_time))
        growing = self._worth_growing(drafts, step, self._usual_chance)
        if not growing and (len(drafts) > 1 or not other_rows):  # a prompt beside one reply soon passes
            self._ledger.pause(len(drafts))
            if self._worth_growing(drafts, step, chance=1):  # then better drafts would pay, so go on learning
                growing = [min(drafts, key=_output_length)]  # which leaves the least to catch up on
        while growing:
            self._grow(drafter, growing, step)
            step.choose([(node, d) for d in drafts for node in _likeliest(d, self._draft_tokens)])
            deepened = [d for d in growing if _can_grow(d) and d.frontier[0] in step.chosen]
            growing = self._worth_growing(deepened, step, self._usual_chance)
        self._extra_tokens = step.extra_tokens
        self._may_be_behind = not step.drafting_seconds
        for draft in drafts if step.chosen else ():
            _give_slots(draft, [node for node in draft.nodes if node in step.chosen])
        self._usual_tokens += (1 + step.extra_tokens / len(drafts) - self._usual_tokens) / 16
        self._usual_time += (step.relative_time() - self._usual_time) / 16

    def learn(self, draft: Draft, node: DraftToken, sampled: int) -> None:
        for child in node.children:
            record = self._record(draft, child)
            record[0] = record[0] * _MEMORY + (child.token == sampled)
            record[1] = record[1] * _MEMORY + 1

    def wants_drafts_after(self, step: StepReport) -> bool:
        self._may_be_behind |= not step.was_offered
        return self._ledger.record(step, self._extra_tokens)

    def _record(self, draft: Draft, node: DraftToken) -> list[float]:
        sampled = draft.span.samples[0].sampling.temperature > 0
        return self._records[sampled * _BANDS + min(int(node.confidence * _BANDS), _BANDS - 1)]

    def _grow(self, drafter: Drafter, drafts: Sequence[Draft], step: "_DraftBudget") -> None:
        known, began = [len(draft.nodes) for draft in drafts], time.perf_counter()
        drafter.grow(drafts)
        seconds = time.perf_counter() - began
        step.drafting_seconds += seconds
        share = seconds / self._costs.seconds(len(drafts))
        # Limited, or one pause of the whole process would end drafting for long.
        most = 2 * self._level_share + 0.1
        if self._may_be_behind or not any(draft.nodes for draft in drafts):  # it may be catching up
            most = self._level_share
        self._level_share += (min(share, most) - self._level_share) / 8
        for draft, first in zip(drafts, known, strict=True):
            for node in draft.nodes[first:]:
                assert node.parent is not None
                hits, trials = self._record(draft, node)
                follows = (hits + _PRIOR_TRIALS * node.confidence) / (trials + _PRIOR_TRIALS)
                node.chance = node.parent.chance * follows
                if draft.frontier and node is draft.frontier[0]:
                    self._usual_chance += (follows - self._usual_chance) / 64

    def _worth_growing(self, drafts: Sequence[Draft], step: "_DraftBudget", chance: float) -> Sequence[Draft]:
        """If a new level's token follows its parent by that `chance`."""
        drafts = sorted(drafts, key=lambda draft: -draft.frontier[0].chance)
        tokens, keys = step.extra_tokens, step.keys
        best, best_gain = 0, max(step.least_gain, step.gain(tokens, len(step.chosen), keys))
        for count, draft in enumerate(drafts, 1):
            tokens += draft.frontier[0].chance * chance
            keys += draft.span.end
            level_seconds = self._level_share * self._costs.seconds(count)
            if (gain := step.gain(tokens, len(step.chosen) + count, keys, level_seconds)) > best_gain:
                best, best_gain = count, gain
        return drafts[:best]


class _DraftBudget:
    """The draft tokens chosen for the coming step, with their expected gain and cost."""

    def __init__(self, costs: StepCosts, drafts: Sequence[Draft], other_rows: int, speed_up: float) -> None:
        self._costs = costs
        self._rows = other_rows + len(drafts)
        self._plain_matmuls = costs.seconds(self._rows)
        # Prompts in the step would take their time anyway, so it is left out.
        own_matmuls = self._plain_matmuls * len(drafts) / self._rows
        self.plain_seconds = own_matmuls + sum(draft.span.end for draft in drafts) * costs.seconds_per_key
        margin = _COST_MARGIN if len(drafts) == 1 else _BATCH_COST_MARGIN
        self._tokens_a_second = margin * speed_up * len(drafts) / self.plain_seconds
        self.least_gain = _LEAST_GAIN * len(drafts)
        self.drafting_seconds = 0.0
        self.chosen: set[DraftToken] = set()
        self.extra_tokens = 0.0
        self.keys = 0  # that the chosen attend to

    def gain(self, tokens: float, draft_tokens: int, keys: int, other_seconds: float = 0.0) -> float:
        """`tokens`, less those that would come in the time that they cost."""
        return tokens - (self._extra_seconds(draft_tokens, keys) + other_seconds) * self._tokens_a_second

    def relative_time(self) -> float:
        extra_seconds = self.drafting_seconds + self._extra_seconds(len(self.chosen), self.keys)
        return 1 + min(extra_seconds / self.plain_seconds, len(self.chosen) + 1)

    def choose(self, candidates: list[tuple[DraftToken, Draft]]) -> None:
        candidates.sort(key=lambda candidate: -candidate[0].chance)  # stable, so parents stay ahead
        tokens, keys = self.extra_tokens, self.keys = 0.0, 0
        best, best_gain = 0, self.least_gain
        for count, (node, draft) in enumerate(candidates[:MAX_DRAFTED], 1):
            tokens += node.chance
            keys += draft.span.end
            if (gain := self.gain(tokens, count, keys)) > best_gain:
                best, best_gain, self.extra_tokens, self.keys = count, gain, tokens, keys
        self.chosen = {node for node, _ in candidates[:best]}

    def _extra_seconds(self, draft_tokens: int, keys: int) -> float:
        matmuls = self._costs.seconds(self._rows + draft_tokens) - self._plain_matmuls
        return matmuls + keys * self._costs.seconds_per_key


def _output_length(draft: Draft) -> int:
    return draft.span.end - draft.span.samples[0].prompt_length


def _can_grow(draft: Draft) -> bool:
    return bool(draft.frontier) and draft.frontier[0].depth < len(draft.uniforms)


def _likeliest(draft: Draft, most: int) -> list[DraftToken]:
    """No token is likelier than its parent, so these form a tree."""
    return sorted(draft.nodes, key=lambda node: -node.chance)[: min(most, len(draft.slots))]


def _give_slots(draft: Draft, draft_tokens: list[DraftToken]) -> None:
    for node, slot in zip(draft_tokens, draft.slots, strict=False):
        node.slot = slot
