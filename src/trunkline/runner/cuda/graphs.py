"""Replays small steps as CUDA graphs: launching their kernels one by one takes longer than running them.

A graph keeps no state about requests. Each step uploads its inputs and its whole attention table into
one buffer that all the graphs read:   tokens | positions | write slots | table
"""

import gc
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.cuda.backend import CudaAttentionPlan, CudaKernels
from trunkline.kernels.cuda.planning import divide, roomy_extent
from trunkline.models.interface import Activations, Batch, Model
from trunkline.runner.layout import StepLayout

# The larger ones also serve the short question that follows a cached document.
ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
_SPARE_WORDS = 2**20
# A step that reads more slots than this is too long for its launches to matter.
_MOST_LISTED_SLOTS = 2**24


class FixedBatches:
    """A batch for each of ROW_COUNTS, whose tensors never move."""

    def __init__(
        self, model: Model, kernels: CudaKernels, slots: int, aux_layers: tuple[int, ...] = ()
    ) -> None:
        self._kernels = kernels
        self._shapes = kernels.tile_shapes(model.config.heads)
        # A shared prefix is listed once, so a step seldom lists more slots than there are.
        words = min(slots, _MOST_LISTED_SLOTS) + _SPARE_WORDS
        self._words = torch.zeros(words, dtype=torch.int32, device=kernels.device)
        self.batches = [self._batch(rows, aux_layers) for rows in ROW_COUNTS]

    def _batch(self, rows: int, aux_layers: tuple[int, ...]) -> Batch:
        tokens, positions, write_slots = self._words[: 3 * rows].view(3, rows)
        plan = CudaAttentionPlan(self._words[3 * rows :], roomy_extent(rows, self._shapes))
        return Batch(tokens, positions, write_slots, plan, None, aux_layers)

    def load(self, layout: StepLayout) -> int | None:
        """Fills the smallest batch that holds the step, if one does, and returns its index."""
        index = bisect_left(ROW_COUNTS, layout.rows)
        if index == len(ROW_COUNTS):
            return None
        work, extent = divide(layout.reads, layout.rows, self._shapes), self.batches[index].attention.extent
        if not extent.holds(work.extent):
            return None
        inputs = np.zeros((3, ROW_COUNTS[index]), np.int32)
        inputs[2] = -1  # padding rows write nothing, and no item reads for them
        inputs[:, : layout.rows] = layout.inputs
        pieces = [inputs.ravel(), *work.table(extent)]
        if (length := sum(map(len, pieces))) > len(self._words):
            return None
        self._words[:length].copy_(self._kernels.stage(pieces), non_blocking=True)
        return index

    def clear(self, index: int) -> None:
        """Makes a batch all padding."""
        self._words.zero_()
        self.batches[index].write_slots.fill_(-1)


class Graphs:
    def __init__(
        self, model: Model, kernels: CudaKernels, slots: int, aux_layers: tuple[int, ...] = ()
    ) -> None:
        self._fixed = FixedBatches(model, kernels, slots, aux_layers)
        self._graphs = [torch.cuda.CUDAGraph() for _ in ROW_COUNTS]
        self._results: dict[int, Activations] = {}
        gc.collect()  # an earlier runner's graphs, collected during a capture, would break it
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in the memory that it leaves.
            for index, batch in reversed(list(enumerate(self._fixed.batches))):
                self._fixed.clear(index)
                model.forward(batch)  # loads kernels and workspaces, which a capture may not do
                # torch.cuda.graph would also collect garbage and empty the allocator, each time.
                self._graphs[index].capture_begin(memory)
                self._results[index] = model.forward(batch)
                self._graphs[index].capture_end()
        stream.synchronize()

    def replay(self, layout: StepLayout, resolve: Callable[[Tensor], Tensor]) -> Activations | None:
        """Every row's activations, valid until the next replay; or None if no graph holds the step."""
        index = self._fixed.load(layout)
        if index is None:
            return None
        if layout.inputs[0].min() < 0:
            tokens = self._fixed.batches[index].tokens
            tokens.copy_(resolve(tokens))
        self._graphs[index].replay()
        hidden, features = self._results[index]
        return Activations(hidden[: layout.rows], None if features is None else features[: layout.rows])
