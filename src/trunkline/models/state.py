"""Working slots for what cannot be rewound: sliding windows' rows, and recurrent layers' states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.interface import NOWHERE, Kernels, Read, StateUpdate, chains
from trunkline.models.layers.attention import Attention, share_out
from trunkline.models.layers.recurrent import Recurrent
from trunkline.records import Slots
from trunkline.sources.config import ModelConfig


class WindowPlan(NamedTuple):
    write_slots: Tensor
    attention: Any
    updates: Sequence[StateUpdate]


class Rings:
    """The latest rows of the window layers, in one pool:

        | slot 0's ring | slot 1's ring | ... | scratch, a row for each of the step's |

    Position p lies at p % window of a ring. A step writes only scratch, so it may be longer than the window
    and leaves its sources intact. `store_windows` then moves into the targets' rings the rows that they need.
    """

    def __init__(self, layers: Sequence[Attention], config: ModelConfig, kernels: Kernels[Any, Any]) -> None:
        assert config.window
        self._layers, self._kernels = layers, kernels
        self._window, self._heads = config.window, config.heads
        self._planes = len(layers) * 2 * config.heads.key_value
        self.slot_bytes = self._planes * self._window * config.heads.dim * kernels.dtype.itemsize

    def allocate(self, slots: int, step_rows: int) -> None:
        self._scratch = slots * self._window
        self._pool = self._kernels.empty_pool(self._planes, self._scratch + step_rows, self._heads.dim)
        self._scratch_slots = self._upload(np.arange(step_rows, dtype=np.int32) + self._scratch)
        share_out(self._pool, self._layers)

    def view(self, slot: int) -> Tensor:
        return self._pool[:, slot * self._window : (slot + 1) * self._window]

    def plan(self, updates: Sequence[StateUpdate]) -> WindowPlan:
        reads = []
        for chain in chains(updates):
            first, rows = chain[0], sum(update.rows for update in chain)
            slots = self._slots(first, self._oldest_seen(first.position), first.position + rows)
            reads.append(Read(first.first_row, rows, slots, causal=True, window=self._window))
        rows = sum(read.rows for read in reads)
        assert rows <= len(self._scratch_slots)
        attention = self._kernels.plan_attention(reads, rows, self._heads)
        return WindowPlan(self._scratch_slots[:rows], attention, updates)

    def store_windows(self, updates: Sequence[StateUpdate]) -> None:
        moves = {}  # by target, so that the later of two carries to one slot wins
        for chain in chains(updates):
            first = chain[0]
            for update in chain:
                if update.target != NOWHERE:
                    end = update.position + update.rows
                    start = max(
                        self._oldest_seen(end), first.position if update.target == first.source else 0
                    )
                    moves[update.target] = (
                        self._slots(first, start, end),
                        self._ring(update.target, start, end),
                    )
        if moves and (table := np.concatenate(list(moves.values()), axis=1)).size:
            sources, targets = self._upload(table)
            rows = self._pool.new_empty(len(sources), self._planes, self._heads.dim)
            self._kernels.gather_slots(self._pool, sources, rows)
            self._kernels.scatter_slots(self._pool, targets, rows)

    def _oldest_seen(self, position: int) -> int:
        return max(0, position + 1 - self._window)

    def _ring(self, slot: int, start: int, end: int) -> Slots:
        return np.arange(start, end, dtype=np.int32) % self._window + slot * self._window

    def _slots(self, first: StateUpdate, start: int, end: int) -> Slots:
        """Where positions `start` to `end` lie during a step, for the chain that begins with `first`."""
        shift = self._scratch + first.first_row - first.position
        fresh = np.arange(max(start, first.position) + shift, end + shift, dtype=np.int32)
        return np.concatenate([self._ring(first.source, start, first.position), fresh])

    def _upload(self, slots: Slots) -> Tensor:
        return torch.from_numpy(slots).to(self._kernels.device, non_blocking=True)


@dataclass(slots=True)
class RecurrencePlan:
    """The step's carries, and each layer's inputs for the rows that `keep` may yet apply."""

    updates: Any
    offsets: dict[int, int]  # from the first row of a carry to NOWHERE to its place among `rows`
    rows: Tensor | None  # None if they are all of the step's
    inputs: dict[Recurrent, list[Tensor]] = field(default_factory=dict)

    def remember(self, layer: Recurrent, inputs: list[Tensor]) -> None:
        if self.rows is not None:
            self.inputs[layer] = [x.index_select(0, self.rows) for x in inputs]
        elif self.offsets:
            self.inputs[layer] = inputs


class Recurrences:
    """The recurrent layers' float32 states. All of a slot's lie together, so a checkpoint is one copy."""

    def __init__(self, layers: Sequence[Recurrent], kernels: Kernels[Any, Any]) -> None:
        self._layers, self._kernels = layers, kernels
        self._sizes = [math.prod(shape) for layer in layers for shape in layer.shapes]
        self.slot_bytes = sum(self._sizes) * torch.float32.itemsize

    def allocate(self, slots: int, step_rows: int) -> None:
        memory = self._kernels.empty_pool(1, slots, self.slot_bytes // self._kernels.dtype.itemsize)
        self._states = memory[0].view(torch.float32)
        parts = iter(self._states.split_with_sizes(self._sizes, dim=1))
        for layer in self._layers:
            layer.states = [next(parts).view(slots, *shape) for shape in layer.shapes]

    def view(self, slot: int) -> Tensor:
        return self._states[slot]

    def plan(self, updates: Sequence[StateUpdate]) -> RecurrencePlan:
        offsets: dict[int, int] = {}
        rows: list[int] = []
        for update in updates:
            if update.target == NOWHERE:
                offsets[update.first_row] = len(rows)
                rows += range(update.first_row, update.first_row + update.rows)
        chosen = None
        if 0 < len(offsets) < len(updates):
            chosen = torch.tensor(rows, dtype=torch.int32).to(self._kernels.device, non_blocking=True)
        self._last = RecurrencePlan(self._kernels.plan_state_updates(updates), offsets, chosen)
        return self._last

    def keep(self, updates: Sequence[StateUpdate]) -> None:
        moved = [update._replace(first_row=self._last.offsets[update.first_row]) for update in updates]
        plan = self._kernels.plan_state_updates(moved)
        for layer, inputs in self._last.inputs.items():
            layer.advance(inputs, plan)


class StatePlan(NamedTuple):
    window: WindowPlan | None
    recurrence: RecurrencePlan | None


class HybridState:
    """The State of a model with window layers, recurrent layers or both."""

    def __init__(self, rings: Rings | None, recurrences: Recurrences | None) -> None:
        self._rings, self._recurrences = rings, recurrences
        self._parts = [part for part in (rings, recurrences) if part is not None]
        self.slot_bytes = sum(part.slot_bytes for part in self._parts)

    def allocate(self, slots: int, step_rows: int) -> None:
        for part in self._parts:
            part.allocate(slots, step_rows)

    def views(self, slot: int) -> list[Tensor]:
        return [part.view(slot) for part in self._parts]

    def plan(self, updates: Sequence[StateUpdate]) -> StatePlan:
        updates = sorted(updates)
        return StatePlan(
            self._rings.plan(updates) if self._rings else None,
            self._recurrences.plan(updates) if self._recurrences else None,
        )

    def finish(self, plan: StatePlan) -> None:
        """Once every layer has run."""
        if self._rings and plan.window:
            self._rings.store_windows(plan.window.updates)

    def keep(self, updates: Sequence[StateUpdate]) -> None:
        for update in updates:
            if not update.rows and update.position and update.target != update.source:
                for target, source in zip(self.views(update.target), self.views(update.source), strict=True):
                    target.copy_(source)
        updates = sorted(update for update in updates if update.rows)
        if self._rings and updates:
            self._rings.store_windows(updates)
        if self._recurrences and updates:
            self._recurrences.keep(updates)
