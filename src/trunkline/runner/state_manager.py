"""Gives each span the state that it continues, and copies states to and from checkpoints.

A checkpoint is a state's bytes, cut into token-sized pieces and put in ordinary slots. So it is paid for
out of the same memory as tokens are, and every tier moves it without knowing what it is.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.kernels.interface import NOWHERE, Kernels, StateUpdate
from trunkline.models.caches import PoolShape
from trunkline.models.interface import Model
from trunkline.models.state import SequenceState
from trunkline.plan import MAX_SPAN_CHECKPOINTS, Span, StateNeeds
from trunkline.records import Slots
from trunkline.runner.layout import StepLayout

_CHECKPOINT_INTERVALS = (256, 512, 1024, 2048, 4096)
_MOST_CHECKPOINT_TOKENS = 8192
_FILLER_DIM = 256


def filler_pools(model: Model) -> tuple[PoolShape, ...]:
    """Widens the slots of a model that keeps little KV or none, or a checkpoint would take millions."""
    dtype, state_bytes = model.pool_shapes[0].dtype, model.state.slot_bytes if model.state else 0
    token_bytes = sum(shape.bytes_per_token for shape in model.pool_shapes)
    missing = (state_bytes // _MOST_CHECKPOINT_TOKENS - token_bytes) // dtype.itemsize
    return (PoolShape(-(-missing // _FILLER_DIM), _FILLER_DIM, dtype),) if missing > 0 else ()


def packing_order(state: SequenceState, slot: int) -> list[Tensor]:
    """A state's parts as a checkpoint holds them. Wider types lead, to keep all aligned."""
    return sorted(state.views(slot), key=lambda view: -view.itemsize)


class StateManager:
    def __init__(
        self,
        state: SequenceState,
        working_slots: int,
        pools: Sequence[Tensor],
        kernels: Kernels,
        upload: Callable[[NDArray[Any]], Tensor],
    ) -> None:
        """`state` has MAX_SPAN_CHECKPOINTS slots after its working ones."""
        self._state = state
        self._mid_span_slots = range(working_slots, working_slots + MAX_SPAN_CHECKPOINTS)
        self._pools = pools
        self._kernels = kernels
        self._upload = upload
        token_bytes = sum(pool[:, 0].nbytes for pool in pools)
        tokens = -(-state.slot_bytes // token_bytes)
        # Regular checkpoints then take about as much memory as the KV between them.
        interval = next((n for n in _CHECKPOINT_INTERVALS if n >= tokens), _CHECKPOINT_INTERVALS[-1])
        self.needs = StateNeeds(working_slots, tokens, interval)
        self._bytes = torch.zeros(tokens * token_bytes, dtype=torch.uint8, device=kernels.device)
        self._due: list[tuple[int, Slots]] = []  # state slots to store once the step has run

    def before_step(self, spans: Sequence[Span]) -> None:
        uses = [(span.start, span.state) for span in spans if span.state]
        # Clearing comes last, since a slot that starts again may first be another's source.
        for start, use in sorted(uses, key=lambda pair: not pair[0]):
            if not start:
                self._clear(use.slot)
            elif isinstance(use.source, int):
                self._state.copy(use.source, use.slot)
            elif use.source is not None:
                self._restore(use.slot, use.source)
        for start, use in uses:
            for position, slots in use.checkpoints:
                if position == start:
                    self._store(use.slot, slots)

    def updates(self, spans: Sequence[Span], layout: StepLayout) -> list[StateUpdate]:
        """Cuts each span where it has a checkpoint to take."""
        updates, spare_slots = [], iter(self._mid_span_slots)
        for span, first_row in zip(spans, layout.first_rows, strict=True):
            use, start = span.state, span.start
            assert use is not None
            source, shift = use.slot, first_row - span.start  # from a position to its row
            for position, slots in use.checkpoints:
                if position == span.end > start:
                    self._due.append((use.slot, slots))
                elif position > start:
                    self._clear(spare := next(spare_slots))
                    updates.append(StateUpdate(start + shift, position - start, start, source, spare))
                    self._due.append((spare, slots))
                    start, source = position, spare
            if span.tokens:
                target = NOWHERE if use.tentative else use.slot
                updates.append(StateUpdate(start + shift, span.end - start, start, source, target))
        return sorted(updates)

    def after_step(self) -> None:
        while self._due:
            self._store(*self._due.pop())

    def _clear(self, slot: int) -> None:
        """A window that is not yet full would take another request's leftovers into its checkpoints."""
        for view in self._state.views(slot):
            view.zero_()

    def _store(self, slot: int, checkpoint: Slots) -> None:
        for view, packed in self._packed(slot):
            packed.copy_(view)
        for pool, share in self._pool_shares():
            self._kernels.scatter_slots(pool, self._upload(checkpoint), share)

    def _restore(self, slot: int, checkpoint: Slots) -> None:
        for pool, share in self._pool_shares():
            self._kernels.gather_slots(pool, self._upload(checkpoint), share)
        for view, packed in self._packed(slot):
            view.copy_(packed)

    def _packed(self, slot: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of a state, with its place among the bytes."""
        rest = self._bytes
        for view in packing_order(self._state, slot):
            yield view, rest[: view.nbytes].view(view.dtype).view(view.shape)
            rest = rest[view.nbytes :]

    def _pool_shares(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each pool, with its share of the bytes."""
        tokens = self.needs.checkpoint_tokens
        shares = torch.split(self._bytes, [tokens * pool[:, 0].nbytes for pool in self._pools])
        for pool, share in zip(self._pools, shares, strict=True):
            yield pool, share.view(pool.dtype).view(tokens, pool.shape[0], pool.shape[2])
