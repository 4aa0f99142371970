"""Runs a planned step: lays its spans out as rows, runs the model on them, and samples.

This is all that a CPU needs. `cuda/runner.py` adds what is asynchronous on a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.kernels.interface import Kernels, StateUpdate
from trunkline.models.caches import PoolShape
from trunkline.models.interface import Activations, Batch, KeptRows, Model
from trunkline.plan import MAX_RUNNING, MAX_SPAN_CHECKPOINTS, Masker, Span, StateNeeds, StepBudget, StepResult
from trunkline.records import ALONE
from trunkline.runner.layout import StepLayout, lay_out, reads_of_rows
from trunkline.runner.machine import available_memory_bytes
from trunkline.runner.sampling import Sampler, Scores, score
from trunkline.runner.state_manager import StateManager, filler_pools

# Bounds the memory that a prompt's logits take.
_SCORED_ROWS_AT_ONCE = 64


class Trace(NamedTuple):
    """A step's rows and hidden states, for drafters and for training. Valid until the next launch."""

    layout: StepLayout
    activations: Activations


@dataclass(slots=True)
class Outputs:
    """A step's tensors, which may still be on their way."""

    spans: Sequence[Span]
    trace: Trace
    tokens: Tensor | None
    sample_scores: Scores | None
    span_scores: dict[int, list[Scores]]

    def ready(self) -> bool:
        return True

    def await_later_work(self) -> None:
        """Delays `ready` until the kernels launched since have ended too, such as a drafter's writes."""

    def result(self) -> StepResult:
        result = StepResult([] if self.tokens is None else self.tokens.tolist())
        if self.sample_scores is not None:
            tops = (sample.sampling.logprobs for span in self.spans for sample in span.samples)
            asked = [(index, top) for index, top in enumerate(tops) if top is not None]
            for (index, top), found in zip(asked, self.sample_scores.unpack(), strict=True):
                result.sample_scores[index] = found._replace(top=found.top[:top])
        for index, parts in self.span_scores.items():
            result.span_scores[index] = [found for part in parts for found in part.unpack()]
        return result


class Runner:
    budget = StepBudget(alone=512, with_decodes=128)
    page_size = 16
    on_cpu = True
    lookahead = 0

    def __init__(self, model: Model, kernels: Kernels) -> None:
        self.model = model
        self.kernels = kernels
        self.pools: list[Tensor] = []
        self._fillers = filler_pools(model)
        self.pool_shapes = (*model.pool_shapes, *self._fillers)
        self.aux_layers: tuple[int, ...] = ()  # see Batch; set before `allocate`
        self.drafted_rows = 0  # the most draft tokens that a step verifies
        self.memory_share = ALONE  # set before `allocate`
        self.state_slots = 1  # set before `allocate`
        self.watcher: Callable[[Sequence[Span], Trace], None] | None = None  # called after every step
        self.masker: Masker | None = None
        self._state_manager: StateManager | None = None
        if model.state:
            self.lookahead = 0  # a state cannot be taken back from a token that turns out to end the reply
        self.sampler = Sampler(kernels, self.upload)

    @property
    def bytes_per_token(self) -> int:
        return sum(shape.bytes_per_token for shape in self.pool_shapes)

    @property
    def state_needs(self) -> StateNeeds | None:
        return self._state_manager.needs if self._state_manager else None

    def reserve_for_drafter(
        self, pools: tuple[PoolShape, ...], aux_layers: tuple[int, ...], rows: int
    ) -> None:
        """Before `allocate`. The drafter's pools are the last."""
        self.pool_shapes += pools
        self.aux_layers, self.drafted_rows = aux_layers, rows

    def spare_bytes(self) -> int:
        """The most memory that the KV cache could take."""
        return max(0, available_memory_bytes() - self.memory_share.promised_bytes)

    def default_cache_bytes(self, spare_bytes: int, host_ratio: float) -> int:
        # Both tiers come out of memory that the rest of the machine needs too.
        return int(spare_bytes / 2 / (1 + host_ratio))

    def allocate(self, slots: int) -> None:
        """Makes the pools, and does whatever would otherwise slow the first request."""
        # The state is allocated first, to free that of a trial run before the pools take what is left.
        if state := self.model.state:
            step_rows = self.budget.alone + MAX_RUNNING + self.drafted_rows
            state.allocate(self.state_slots + MAX_SPAN_CHECKPOINTS, step_rows)
        self.pools = [
            self.kernels.empty_pool(planes, slots, dim, dtype) for planes, dim, dtype in self.pool_shapes
        ]
        for pool in self.pools:
            pool[:, 0] = 0
        self.model.bind(self.pools[: len(self.model.pool_shapes)])
        if state:
            self._state_manager = StateManager(state, self.state_slots, self.pools, self.kernels, self.upload)

    def own_host_tier(self, slots: int) -> Any:
        """Returns a host tier with pinned memory on a GPU, and None where plain copies will do."""
        return None

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values)

    def zero_slots(self, pool: Tensor, slots: Tensor) -> None:
        planes, _, dim = pool.shape
        self.kernels.scatter_slots(pool, slots, pool.new_zeros(len(slots), planes, dim))

    def lay_out(self, spans: Sequence[Span]) -> StepLayout:
        return lay_out(spans, self.kernels.attention_block_keys)

    def batch(self, layout: StepLayout, model: Model) -> Batch:
        """Puts a step on the device, for this runner's model or a draft model."""
        tokens, positions, write_slots = map(self.upload, layout.inputs)
        plan, rows = self.kernels.plan_attention, layout.rows
        attention = [plan(layout.reads, rows, shape.heads) for shape in model.attention_shapes]
        return Batch(tokens, positions, write_slots, attention, self._output_rows(layout))

    def launch(self, spans: Sequence[Span]) -> Outputs:
        layout = self.lay_out(spans)
        samples = [sample for span in spans for sample in span.samples]
        # Rows that are only scored may be very many, so their logits are computed a few at a time.
        only_samples = 0 < len(samples) == len(layout.output_rows)
        activations = self._run_model(spans, layout, wants_logits=only_samples)
        outputs, (hidden, _, logits) = Outputs(spans, Trace(layout, activations), None, None, {}), activations
        if samples:
            logits = self.model.logits(hidden[: len(samples)]) if logits is None else logits
            outputs.tokens, outputs.sample_scores = self.sampler.sample(logits, samples)
        row = len(samples)
        for index, span in enumerate(spans):
            if span.score_targets:
                outputs.span_scores[index] = self._score(hidden[row : row + len(span.score_targets)], span)
                row += len(span.score_targets)
        if self.watcher:
            self.watcher(spans, outputs.trace)
        return outputs

    def finish_deferred_writes(self) -> None:
        """Only a drafter defers any."""

    def _run_model(self, spans: Sequence[Span], layout: StepLayout, wants_logits: bool) -> Activations:
        if self._state_manager is None:
            return self._forward(layout, (), wants_logits)
        self._state_manager.before_step(spans)
        if not layout.rows:
            return Activations(torch.empty(0), None)
        if self._fillers:  # otherwise the slots' old contents would be saved with these tokens
            self.pools[len(self.model.pool_shapes)][:, self.upload(layout.written_slots)] = 0
        activations = self._forward(layout, self._state_manager.updates(spans, layout), wants_logits)
        self._state_manager.after_step()
        return activations

    def _forward(
        self, layout: StepLayout, updates: Sequence[StateUpdate] = (), wants_logits: bool = False
    ) -> Activations:
        batch = self.batch(layout, self.model)
        batch.aux_layers, batch.wants_logits = self.aux_layers, wants_logits
        if self.model.state:
            batch.state = self.model.state.plan(updates)
        if self.model.shares_kv:
            batch.kept = self._kept_rows(layout, updates)
        if layout.long_rope is not None:
            batch.long_rope = self.upload(layout.long_rope)
        if self.lookahead:
            batch.tokens = self.sampler.resolve(batch.tokens)
        return self.model.forward(batch)

    def _output_rows(self, layout: StepLayout) -> Tensor | None:
        wants_all = layout.output_rows == list(range(layout.rows))
        return None if wants_all else self.upload(np.array(layout.output_rows, np.int32))

    def _kept_rows(self, layout: StepLayout, updates: Sequence[StateUpdate]) -> KeptRows | None:
        kept, outputs = np.unique(np.array(layout.output_rows, np.int32), return_inverse=True)
        if len(kept) in (0, layout.rows):
            return None
        model, rows = self.model, kept.tolist()
        all_reads = [(layout.reads, shape) for shape in model.attention_shapes]
        if model.state:
            all_reads += zip(model.state.window_reads(updates), model.state.attention_shapes, strict=True)
        plan = self.kernels.plan_attention
        plans = [plan(reads_of_rows(reads, rows), len(rows), shape.heads) for reads, shape in all_reads]
        return KeptRows(self.upload(kept), self.upload(outputs.astype(np.int32)), plans)

    def _score(self, hidden: Tensor, span: Span) -> list[Scores]:
        targets = self.upload(np.array(span.score_targets, np.int32))
        parts = (slice(at, at + _SCORED_ROWS_AT_ONCE) for at in range(0, len(hidden), _SCORED_ROWS_AT_ONCE))
        return [
            score(self.model.logits(hidden[part]).log_softmax(dim=1), targets[part], span.score_top)
            for part in parts
        ]
