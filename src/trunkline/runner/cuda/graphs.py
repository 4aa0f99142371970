"""Replays small steps as CUDA graphs: launching their kernels one by one takes longer than running them.

A graph keeps no state about requests. Each step uploads its inputs, its attention tables and its state
updates into fixed buffers that all the graphs read.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.kernels.cuda.backend import CudaAttentionPlan, CudaKernels
from trunkline.kernels.cuda.planning import divide, roomy_extent
from trunkline.kernels.cuda.state_updates import StateUpdateTables, tabulate
from trunkline.kernels.interface import NOWHERE, StateUpdate
from trunkline.models.interface import Activations, Batch, Model
from trunkline.models.state import StatePlan
from trunkline.runner.layout import StepLayout

# The larger ones also serve the short question that follows a cached document.
ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
_EXTRA_WORDS = 2**20
# A step that reads more slots than this is too long for its launches to matter.
_MOST_LISTED_SLOTS = 2**24
_WORDS_PER_ROW = 12  # three inputs, and nine words of state update tables


class FixedBatches:
    """A batch for each of ROW_COUNTS, whose tensors never move. A smaller step is padded."""

    def __init__(
        self, model: Model, kernels: CudaKernels, slots: int, aux_layers: tuple[int, ...] = ()
    ) -> None:
        self._model, self._kernels = model, kernels
        self._shapes = model.attention_shapes + (model.state.attention_shapes if model.state else ())
        self._tiles = [kernels.tile_shapes(shape.heads) for shape in self._shapes]
        self._has_recurrence = bool(model.state and model.state.recurrent)
        # A shared prefix is listed once, so a step seldom lists more slots than there are.
        words = min(slots, _MOST_LISTED_SLOTS) + _EXTRA_WORDS
        self._tables = [self._zeros(words) for _ in self._shapes]
        self._inputs = self._zeros(_WORDS_PER_ROW * ROW_COUNTS[-1])
        self.batches = [self._batch(rows, aux_layers) for rows in ROW_COUNTS]

    def load(self, layout: StepLayout, updates: Sequence[StateUpdate] = ()) -> int | None:
        """Fills the smallest batch that holds the step, if one does, and returns its index."""
        index = bisect_left(ROW_COUNTS, layout.rows)
        if index == len(ROW_COUNTS) or (self._has_recurrence and not _only_decodes(updates)):
            return None
        state, rows = self._model.state, ROW_COUNTS[index]
        reads = [layout.reads] * len(self._model.attention_shapes)
        reads += state.window_reads(updates) if state else []
        for each_reads, tiles, table in zip(reads, self._tiles, self._tables, strict=True):
            work, extent = divide(each_reads, layout.rows, tiles), roomy_extent(rows, tiles)
            if not (extent.holds(work.extent) and self._fill(table, work.table(extent))):
                return None
        self._fill(self._inputs, self._padded_inputs(rows, layout.inputs, updates))
        return index

    def clear(self, index: int) -> None:
        """Makes a batch all padding."""
        for table in self._tables:
            table.zero_()
        self._fill(self._inputs, self._padded_inputs(ROW_COUNTS[index], np.empty((3, 0), np.int32), ()))

    def _batch(self, rows: int, aux_layers: tuple[int, ...]) -> Batch:
        pieces = self._padded_inputs(rows, np.empty((3, 0), np.int32), ())
        words = self._inputs[: sum(piece.size for piece in pieces)].split([piece.size for piece in pieces])
        inputs, *tables = (part.view(piece.shape) for part, piece in zip(words, pieces, strict=True))
        plans = [
            CudaAttentionPlan(table, roomy_extent(rows, tiles), windowed=shape.window is not None)
            for table, tiles, shape in zip(self._tables, self._tiles, self._shapes, strict=True)
        ]
        (tokens, positions, write_slots), full = inputs, len(self._model.attention_shapes)
        batch = Batch(tokens, positions, write_slots, plans[:full], None, aux_layers)
        if state := self._model.state:
            state_updates = StateUpdateTables(*tables) if tables else None
            batch.state = StatePlan((), state.window_slots(rows), plans[full:], state_updates)
        return batch

    def _padded_inputs(
        self, rows: int, given: NDArray[np.int32], updates: Sequence[StateUpdate]
    ) -> list[NDArray[np.int32]]:
        """Padding rows write no KV, are in no attention read, and update no state."""
        inputs, used = np.zeros((3, rows), np.int32), given.shape[1]
        inputs[2] = -1
        inputs[:, :used] = given
        if not self._has_recurrence:
            return [inputs]
        padding = [StateUpdate(row, 1, 0, 0, NOWHERE) for row in range(used, rows)]
        return [inputs, *(np.array(table, np.int32) for table in tabulate([*updates, *padding]))]

    def _fill(self, words: Tensor, pieces: Sequence[NDArray[np.int32]]) -> bool:
        if (length := sum(piece.size for piece in pieces)) > len(words):
            return False
        words[:length].copy_(self._kernels.stage([piece.ravel() for piece in pieces]), non_blocking=True)
        return True

    def _zeros(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self._kernels.device)


def _only_decodes(updates: Sequence[StateUpdate]) -> bool:
    """The recurrent kernels' launches are fixed only if each row advances a state of its own, in place."""
    return all(update.rows == 1 and update.source == update.target for update in updates)


class Graphs:
    def __init__(self, model: Model, kernels: CudaKernels, slots: int, aux_layers: tuple[int, ...]) -> None:
        self._state = model.state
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

    def replay(
        self, layout: StepLayout, updates: Sequence[StateUpdate], resolve: Callable[[Tensor], Tensor]
    ) -> Activations | None:
        """Every row's activations, valid until the next replay; or None if no graph holds the step."""
        index = self._fixed.load(layout, updates)
        if index is None:
            return None
        if layout.inputs[0].min() < 0:
            tokens = self._fixed.batches[index].tokens
            tokens.copy_(resolve(tokens))
        self._graphs[index].replay()
        if self._state:
            self._state.finish_step(updates)
        hidden, features, _ = self._results[index]
        return Activations(hidden[: layout.rows], None if features is None else features[: layout.rows])
