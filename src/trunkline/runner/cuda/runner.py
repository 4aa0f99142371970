"""Runs steps on a GPU. Nothing here waits for it after start-up."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.cuda.backend import CudaKernels
from trunkline.kernels.cuda.tuning import Card
from trunkline.kernels.interface import StateUpdate
from trunkline.models.interface import Activations
from trunkline.plan import Span, StateUse, StepBudget
from trunkline.runner.cuda import warming
from trunkline.runner.cuda.copier import STAGING_BYTES, CudaHostTier
from trunkline.runner.cuda.graphs import Graphs
from trunkline.runner.layout import StepLayout
from trunkline.runner.runner import Outputs, Runner
from trunkline.runner.sampling import Scores

# For the graphs, kernels that the driver loads on first use, and the allocator's fragments.
_MARGIN_BYTES = 2**30


def open_kernels(dtype: torch.dtype) -> CudaKernels:
    device = torch.device("cuda")
    card = Card.of(device)
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise StartupError(f"{card.name} is not an NVIDIA card of Ampere or later: use --device cpu")
    return CudaKernels(dtype, device, card)


@dataclass(slots=True)
class _Downloading(Outputs):
    arrived: torch.cuda.Event

    def ready(self) -> bool:
        return bool(self.arrived.query())

    def await_later_work(self) -> None:
        self.arrived.record()


class CudaRunner(Runner):
    budget = StepBudget(alone=8192, with_decodes=1024)
    page_size = 64  # attention does not care, but each run of host slots is one copy to issue
    on_cpu = False
    lookahead = 1

    kernels: CudaKernels
    _graphs: Graphs | None = None

    def spare_bytes(self) -> int:
        working = self._peak_step_bytes + STAGING_BYTES + _MARGIN_BYTES
        torch.cuda.empty_cache()
        return max(0, torch.cuda.mem_get_info()[0] - working)

    def default_cache_bytes(self, spare_bytes: int, host_ratio: float) -> int:
        return max(0, spare_bytes - 2**26)  # so that it still fits if free memory wavers

    @cached_property
    def _peak_step_bytes(self) -> int:
        super().allocate(1)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        self._warm(warming.largest_step(self.budget.alone, self.drafted_rows))
        return torch.cuda.max_memory_reserved() - before

    def allocate(self, slots: int) -> None:
        self._graphs = None
        super().allocate(slots)
        for spans in warming.small_steps():
            self._warm(spans)
        if any(self.kernels.uses_cudnn(shape.heads) for shape in self.model.attention_shapes):
            for spans in warming.long_prefills():
                self._warm(spans)
        if needs := self.state_needs:
            self.launch(warming.checkpoint_copies(needs.checkpoint_tokens))
        if self.model.capturable:
            self._graphs = Graphs(self.model, self.kernels, slots, self.aux_layers)
        for spans in (*warming.small_steps(), warming.largest_step(self.budget.alone, self.drafted_rows)):
            self._warm(spans)
        torch.cuda.synchronize()

    def own_host_tier(self, slots: int) -> CudaHostTier:
        return CudaHostTier(self.kernels, self.pools, slots)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return self.kernels.upload(values)

    def launch(self, spans: Sequence[Span]) -> Outputs:
        outputs = super().launch(spans)
        downloading = _Downloading(
            spans,
            outputs.trace,
            None if outputs.tokens is None else _download(outputs.tokens),
            outputs.sample_scores and _download_scores(outputs.sample_scores),
            {index: list(map(_download_scores, parts)) for index, parts in outputs.span_scores.items()},
            torch.cuda.Event(),
        )
        downloading.arrived.record()
        return downloading

    def _warm(self, spans: list[Span]) -> None:
        for span in spans if self.model.state else ():  # only one may write, and a long one must
            span.state = StateUse(1) if span is spans[-1] else StateUse(0, tentative=True)
        self.launch(spans)

    def _forward(
        self, layout: StepLayout, updates: Sequence[StateUpdate] = (), wants_logits: bool = False
    ) -> Activations:
        replayed = self._graphs.replay(layout, updates, self.sampler.resolve) if self._graphs else None
        if replayed is None:
            return super()._forward(layout, updates, wants_logits)
        rows = self._output_rows(layout)
        return replayed if rows is None else replayed._replace(hidden=replayed.hidden[rows])


def _download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _download_scores(scores: Scores) -> Scores:
    return Scores(*map(_download, scores))
