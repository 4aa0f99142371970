"""Runs planned steps. This class is complete for a device that computes as it is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.kernels.interface import Kernels
from trunkline.models.interface import Activations, Batch, Model, RowGroup
from trunkline.plan import MAX_RUNNING, MAX_SNAPSHOTS, Span, StateNeeds, StepBudget, StepResult
from trunkline.runner.carrier import Carrier
from trunkline.runner.layout import Layout, lay_out
from trunkline.runner.machine import available_memory_bytes
from trunkline.runner.sampling import Sampler, Scores, score

# Bounds the memory that a prompt's logits take.
_SCORED_ROWS_AT_ONCE = 64
_CHECKPOINT_INTERVALS = (256, 512, 1024, 2048, 4096)
_MOST_CHECKPOINT_TOKENS = 8192
_FILLER_DIM = 256


class Trace(NamedTuple):
    """What a step computed on the way. Valid until the next launch."""

    layout: Layout
    activations: Activations


@dataclass(slots=True)
class Outputs:
    """A step's tensors, which may still be on their way."""

    spans: Sequence[Span]
    trace: Trace
    tokens: Tensor | None
    draw_scores: Scores | None
    span_scores: dict[int, list[Scores]]

    def ready(self) -> bool:
        return True

    def await_later_work(self) -> None:
        """Makes what has been launched since part of this step, so that no tier reads a slot before it."""

    def result(self) -> StepResult:
        result = StepResult([] if self.tokens is None else self.tokens.tolist())
        if self.draw_scores is not None:
            tops = (draw.sampling.logprobs for span in self.spans for draw in span.draws)
            asked = [(index, top) for index, top in enumerate(tops) if top is not None]
            for (index, top), found in zip(asked, self.draw_scores.unpack(), strict=True):
                result.draw_scores[index] = found._replace(top=found.top[:top])
        for index, parts in self.span_scores.items():
            result.span_scores[index] = [found for part in parts for found in part.unpack()]
        return result


class Runner:
    budget = StepBudget(alone=512, shared=128)
    page_size = 16
    on_host = True
    lookahead = 0

    def __init__(self, model: Model, kernels: Kernels[Any, Any]) -> None:
        self.model = model
        self.kernels = kernels
        self.pools: list[Tensor] = []
        self._fillers = self._filler()
        self.row_groups = (*model.row_groups, *self._fillers)
        self.taps: tuple[int, ...] = ()  # see Batch; set before `allocate`
        self.drafted_rows = 0  # the most that a step has beyond those planned
        self.state_slots = 1  # set before `allocate`
        self._carrier: Carrier | None = None
        if model.state:
            self.lookahead = 0  # a state cannot be taken back from a token that turns out to end the reply
        self.sampler = Sampler(kernels, self.upload)

    @property
    def bytes_per_token(self) -> int:
        return sum(planes * dim for planes, dim in self.row_groups) * self.kernels.dtype.itemsize

    @property
    def state_needs(self) -> StateNeeds | None:
        if self._carrier is None:
            return None
        # Regular checkpoints then take about as much memory as the rows between them.
        tokens, intervals = self._carrier.checkpoint_tokens, _CHECKPOINT_INTERVALS
        return StateNeeds(
            self.state_slots, tokens, next((n for n in intervals if n >= tokens), intervals[-1])
        )

    def make_room_for_drafts(
        self, row_groups: tuple[RowGroup, ...], taps: tuple[int, ...], rows: int
    ) -> None:
        """Before `allocate`. The drafter's pools are the last."""
        self.row_groups += row_groups
        self.taps, self.drafted_rows = taps, rows

    def spare_bytes(self) -> int:
        """The most that the device tier could take."""
        return available_memory_bytes()

    def default_cache_bytes(self, spare_bytes: int, host_ratio: float) -> int:
        # Both tiers come out of memory that the rest of the machine needs too.
        return int(spare_bytes / 2 / (1 + host_ratio))

    def allocate(self, slots: int) -> None:
        """Makes the pools, and does whatever would otherwise slow the first request."""
        self.pools = [self.kernels.empty_pool(planes, slots, dim) for planes, dim in self.row_groups]
        for pool in self.pools:
            pool[:, 0] = 0
        self.model.bind(self.pools[: len(self.model.row_groups)])
        if state := self.model.state:
            state.allocate(
                self.state_slots + MAX_SNAPSHOTS, self.budget.alone + MAX_RUNNING + self.drafted_rows
            )
            self._carrier = Carrier(state, self.state_slots, self.pools, self.kernels, self.upload)

    def own_host_tier(self, slots: int) -> Any:
        """A device with memory of its own brings a host tier to match. None where plain copies serve."""
        return None

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values)

    def launch(self, spans: Sequence[Span]) -> Outputs:
        layout = lay_out(spans)
        outputs = Outputs(spans, Trace(layout, self._advance(spans, layout)), None, None, {})
        hidden = outputs.trace.activations.hidden
        draws = [draw for span in spans for draw in span.draws]
        if draws:
            logits = self.model.logits(hidden[: len(draws)])
            outputs.tokens, outputs.draw_scores = self.sampler.sample(logits, draws)
        row = len(draws)
        for index, span in enumerate(spans):
            if span.score_targets:
                outputs.span_scores[index] = self._score(hidden[row : row + len(span.score_targets)], span)
                row += len(span.score_targets)
        return outputs

    def settle(self) -> None:
        """A step leaves nothing for later."""

    def _advance(self, spans: Sequence[Span], layout: Layout) -> Activations:
        if self._carrier is None:
            return self._forward(layout)
        self._carrier.before_step(spans)
        if not layout.rows:
            return Activations(torch.empty(0), None)
        if self._fillers:  # or what the slots last held would be saved with these tokens
            self.pools[len(self.model.row_groups)][:, self.upload(layout.written_slots)] = 0
        activations = self._forward(layout, self._carrier.plan(spans, layout))
        self._carrier.after_step()
        return activations

    def _forward(self, layout: Layout, state: Any = None) -> Activations:
        tokens, positions, write_slots = self.upload(layout.inputs)
        if self.lookahead:
            tokens = self.sampler.resolve(tokens)
        attention = self.kernels.plan_attention(layout.reads, layout.rows, self.model.config.heads)
        wants_all = layout.output_rows == list(range(layout.rows))
        output_rows = None if wants_all else self.upload(np.array(layout.output_rows, np.int32))
        return self.model.forward(
            Batch(tokens, positions, write_slots, attention, output_rows, self.taps, state)
        )

    def _filler(self) -> tuple[RowGroup, ...]:
        """Widens the slots of a model that keeps few rows or none, or a checkpoint would take millions."""
        least = self.model.state.slot_bytes // self.kernels.dtype.itemsize if self.model.state else 0
        missing = least // _MOST_CHECKPOINT_TOKENS - sum(
            planes * dim for planes, dim in self.model.row_groups
        )
        return (RowGroup(-(-missing // _FILLER_DIM), _FILLER_DIM),) if missing > 0 else ()

    def _score(self, hidden: Tensor, span: Span) -> list[Scores]:
        targets = self.upload(np.array(span.score_targets, np.int32))
        return [
            score(self.model.logits(rows).log_softmax(dim=1), tokens, span.score_top)
            for rows, tokens in zip(
                torch.split(hidden, _SCORED_ROWS_AT_ONCE),
                torch.split(targets, _SCORED_ROWS_AT_ONCE),
                strict=True,
            )
        ]
