"""Sequence state: sliding windows and recurrent states, which cannot be rewound to an earlier token."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.interface import NOWHERE, Kernels, Read, StateUpdate
from trunkline.models.caches import KvCache
from trunkline.models.layers.recurrent import Recurrent
from trunkline.models.windows import WindowRings


class StatePlan(NamedTuple):
    """What a step needs of the sequence state. It is made once for all layers."""

    updates: Sequence[StateUpdate] = ()
    window_slots: Tensor | None = None  # where the window layers write each row
    attention: Sequence[Any] = ()  # a plan for each of the state's `attention_shapes`
    state_updates: Any = None  # from Kernels.plan_state_updates, if there are recurrent layers
    draft_rows: Tensor | None = None  # rows that change no recurrent state unless `accept` applies them


class SequenceState:
    """A working slot of state for each running sequence."""

    def __init__(self, windows: Sequence[KvCache], recurrent: Sequence[Recurrent], kernels: Kernels) -> None:
        self._kernels, self.recurrent = kernels, recurrent
        self._rings = [
            WindowRings([cache for cache in windows if cache.window == window], window, kernels)
            for window in sorted({cache.window or 0 for cache in windows})
        ]
        self.attention_shapes = tuple(shape for rings in self._rings for shape in rings.attention_shapes)
        self._recurrent_sizes = [math.prod(shape) for layer in recurrent for shape in layer.cache.shapes]
        recurrent_bytes = sum(self._recurrent_sizes) * torch.float32.itemsize
        self.slot_bytes = sum(rings.slot_bytes for rings in self._rings) + recurrent_bytes
        self._last_updates: Sequence[StateUpdate] = ()
        self._draft_inputs: Sequence[Tensor] = ()

    def allocate(self, slots: int, step_rows: int) -> None:
        """`step_rows` is the most rows in a step. On a CPU, a slot takes no memory until it is used."""
        self._scratch_slots = torch.arange(step_rows, dtype=torch.int32, device=self._kernels.device)
        for rings in self._rings:
            rings.allocate(slots, step_rows)
        if self.recurrent:
            # All layers' states for one slot lie together, so a checkpoint is one copy.
            (self._states,) = self._kernels.empty_pool(1, slots, sum(self._recurrent_sizes), torch.float32)
            parts = iter(self._states.split_with_sizes(self._recurrent_sizes, dim=1))
            for layer in self.recurrent:
                layer.cache.states = [next(parts).view(slots, *shape) for shape in layer.cache.shapes]

    def views(self, slot: int) -> list[Tensor]:
        """All of a slot's state, in place."""
        windows = [view for rings in self._rings for view in rings.views(slot)]
        return [*windows, self._states[slot]] if self.recurrent else windows

    def copy(self, source: int, target: int) -> None:
        for theirs, ours in zip(self.views(source), self.views(target), strict=True):
            ours.copy_(theirs)

    def window_reads(self, updates: Sequence[StateUpdate]) -> list[list[Read]]:
        """For each of `attention_shapes`. Here and below, updates are in row order."""
        return [rings.reads(updates) for rings in self._rings for _ in rings.attention_shapes]

    def window_slots(self, rows: int) -> Tensor | None:
        assert rows <= len(self._scratch_slots)
        return self._scratch_slots[:rows] if self._rings else None

    def plan(self, updates: Sequence[StateUpdate]) -> StatePlan:
        kernels, rows = self._kernels, sum(update.rows for update in updates)
        window_reads = zip(self.window_reads(updates), self.attention_shapes, strict=True)
        attention = [kernels.plan_attention(reads, rows, shape.heads) for reads, shape in window_reads]
        state_updates, draft_rows = None, None
        if self.recurrent:
            state_updates = kernels.plan_state_updates(updates)
            if drafted := _drafted_rows(updates):
                draft_rows = torch.tensor(drafted, dtype=torch.int32).to(kernels.device, non_blocking=True)
        return StatePlan(updates, self.window_slots(rows), attention, state_updates, draft_rows)

    def finish_step(self, updates: Sequence[StateUpdate], draft_inputs: Sequence[Tensor] = ()) -> None:
        self._last_updates, self._draft_inputs = updates, draft_inputs
        for rings in self._rings:
            rings.store(updates)

    def accept(self, updates: Sequence[StateUpdate]) -> None:
        """Applies the accepted rows of the last step's updates to NOWHERE, without running the model again.

        Each of `updates` has the first row, position and source of one of those, as many rows or fewer, and
        a target.
        """
        for update in updates:
            if not update.rows and update.position and update.target != update.source:
                self.copy(update.source, update.target)
        updates = sorted(update for update in updates if update.rows)
        for rings in self._rings:
            rings.store(updates)
        if self.recurrent and updates:
            saved_at = {row: index for index, row in enumerate(_drafted_rows(self._last_updates))}
            moved = [update._replace(first_row=saved_at[update.first_row]) for update in updates]
            plan, saved = self._kernels.plan_state_updates(moved), iter(self._draft_inputs)
            for layer in self.recurrent:
                layer.advance([next(saved) for _ in layer.inputs], plan)


def _drafted_rows(updates: Sequence[StateUpdate]) -> list[int]:
    drafts = [update for update in updates if update.target == NOWHERE]
    return [row for draft in drafts for row in range(draft.first_row, draft.first_row + draft.rows)]
