"""The KV of sliding-window layers, kept in a ring for each running sequence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.interface import NOWHERE, Kernels, Read, StateUpdate, chains
from trunkline.models.caches import KvCache, KvLayout
from trunkline.records import Slots


class WindowRings:
    """The latest keys and values of the layers that have one window size. Each pool is laid out as:

        | scratch: a slot for each row of the step | working slot 0's ring | working slot 1's ring | ...

    Position p lies at p % window of a ring. A step writes only to the scratch, so it may be longer than the
    window, and it leaves the rings that it reads intact. Afterwards `store` fills the rings from the scratch.
    """

    def __init__(self, caches: Sequence[KvCache], window: int, kernels: Kernels) -> None:
        self._layout, self._window, self._kernels = KvLayout(caches), window, kernels
        self.attention_shapes = self._layout.attention_shapes
        self.slot_bytes = window * sum(shape.bytes_per_token for shape in self._layout.pool_shapes)

    def allocate(self, slots: int, step_rows: int) -> None:
        self._first_ring, size = step_rows, step_rows + slots * self._window
        shapes = self._layout.pool_shapes
        self._pools = [self._kernels.empty_pool(planes, size, dim, dtype) for planes, dim, dtype in shapes]
        self._layout.bind(self._pools)

    def views(self, slot: int) -> list[Tensor]:
        start = self._first_ring + slot * self._window
        return [pool[:, start : start + self._window] for pool in self._pools]

    def reads(self, updates: Sequence[StateUpdate]) -> list[Read]:
        reads = []
        for chain in chains(updates):
            first, rows = chain[0], sum(update.rows for update in chain)
            start = self._oldest_seen(first.position)
            slots = self._step_slots(first, start, first.position + rows)
            reads.append(Read(first.first_row, rows, slots, causal=True, window=self._window, position=start))
        return reads

    def store(self, updates: Sequence[StateUpdate]) -> None:
        moves = {}  # by target, so that the later of two updates to one slot wins
        for chain in chains(updates):
            first = chain[0]
            for update in chain:
                if update.target != NOWHERE:
                    end = update.position + update.rows
                    already_there = first.position if update.target == first.source else 0
                    start = max(self._oldest_seen(end), already_there)
                    moves[update.target] = (
                        self._step_slots(first, start, end),
                        self._ring(update.target, start, end),
                    )
        if moves and (table := np.concatenate(list(moves.values()), axis=1)).size:
            sources, targets = torch.from_numpy(table).to(self._kernels.device, non_blocking=True).unbind()
            for pool in self._pools:
                moved = pool.new_empty(table.shape[1], pool.shape[0], pool.shape[2])
                self._kernels.gather_slots(pool, sources, moved)
                self._kernels.scatter_slots(pool, targets, moved)

    def _oldest_seen(self, position: int) -> int:
        return max(0, position + 1 - self._window)

    def _ring(self, slot: int, start: int, end: int) -> Slots:
        return np.arange(start, end, dtype=np.int32) % self._window + (self._first_ring + slot * self._window)

    def _step_slots(self, first: StateUpdate, start: int, end: int) -> Slots:
        """Where positions `start` to `end` lie during a step, for the chain that begins with `first`."""
        shift = first.first_row - first.position
        in_scratch = np.arange(max(start, first.position) + shift, end + shift, dtype=np.int32)
        return np.concatenate([self._ring(first.source, start, first.position), in_scratch])
