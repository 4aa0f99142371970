"""Drafts with a head that reads the model's hidden states: EAGLE-3, or the model's own multi-token head.

Slot i holds the model's fused features at token i, and the head's keys and values for token i with the
features at i - 1. Both depend only on tokens up to i, so the cache's ordinary key is right for them, and
whatever continues a cached prefix finds the features that it needs in the prefix's last slot. Slot 0 has no
pair: the head never attends to it, and numbers its positions from token 1.

While a crowd has paused drafting, only the features are kept, and the keys and values are zeros. They
follow from the features, so a draft first computes those that its sequence lacks.
"""

import sys
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.interface import Read
from trunkline.models.caches import KvCache, KvLayout, PoolShape
from trunkline.plan import Span
from trunkline.records import Slots
from trunkline.runner.layout import StepLayout
from trunkline.runner.runner import Runner, Trace
from trunkline.speculation.interface import Draft, Drafter, DraftToken

_MOST_DEFERRED_ROWS = 512
_MOST_CATCH_UP_TOKENS = 1024  # for a sequence in one step


_Owner: TypeAlias = tuple[int, int]  # a sequence, as in SampleRequest


class DraftHead(Protocol):
    """One layer over a token and the state before it. `inputs` are as a StepLayout's."""

    cache: KvCache
    width: int  # of a state
    window: int | None
    aux_layers: tuple[int, ...]  # the model's layers whose inputs are its features
    activations: torch.dtype
    vocabulary: Sequence[int]  # the model's id for each of its logits

    def fuse(self, features: Tensor) -> Tensor:
        """Makes states of the model's features."""

    def store(self, states: Tensor, inputs: Tensor) -> None:
        """Only writes keys and values."""

    def step(self, states: Tensor, inputs: Tensor, attention: Any) -> tuple[Tensor, Tensor]:
        """The next states, and float32 logits. It may overwrite `states`."""


class _Memo(NamedTuple):
    """What the head needs to continue from a draft token."""

    state: Tensor  # its parent's output
    slots: Slots  # of the head's KV before it
    likelihood: float  # the product of the confidences down to it


class HeadDrafter(Drafter):
    _features: Tensor
    _kv_pool: Tensor

    def __init__(self, head: DraftHead, runner: Runner, branches: int) -> None:
        self._kv = KvLayout([head.cache])
        features = PoolShape(1, head.width, runner.kernels.dtype)
        self.pool_shapes = (features, *self._kv.pool_shapes)
        self.aux_layers = head.aux_layers
        self._head = head
        self._runner = runner
        self._branches = min(branches, len(head.vocabulary))
        self._deferred: list[Trace] = []  # steps whose KV is not written yet
        self._slots_before: list[int] = []  # for each of their rows, the slot of the token before
        self._owners: list[_Owner | None] = []  # of the last step's spans
        self._is_crowded = False
        self._complete_until: dict[_Owner | None, int] = {}  # the position up to which each lacks no KV

    def bind(self, pools: Sequence[Tensor]) -> None:
        self._features, self._kv_pool = pools
        self._kv.bind([self._kv_pool])

    def before_step(self, spans: Sequence[Span], is_crowded: bool) -> None:
        """A sequence that has left may have freed slots for which a write is still deferred."""
        owners = _decoding_owners(spans)
        if owners != self._owners:
            self.finish_deferred_writes()
            self._complete_until = {owner: self._complete_until.get(owner, 1) for owner in owners if owner}
        self._owners, self._is_crowded = owners, is_crowded

    def after_step(self, spans: Sequence[Span], trace: Trace) -> None:
        """Writes are batched over several steps, since one row costs nearly as much as many."""
        if trace.activations.features is not None:
            self._deferred.append(trace)
            self._slots_before += _slots_before(spans, trace.layout)
        # A rejected draft token's slot is soon used again, and one batch must not write a slot twice.
        only_decodes = trace.layout.rows == len(spans) and None not in self._owners
        can_wait = self._runner.on_cpu and only_decodes
        if not can_wait or len(self._slots_before) >= _MOST_DEFERRED_ROWS:
            self.finish_deferred_writes()

    def finish_deferred_writes(self) -> None:
        """Computes the head's KV from the model's true features, over what drafting left in the slots."""
        if not self._deferred:
            return
        deferred, slots_before = self._deferred, np.array(self._slots_before, np.int32)
        self._deferred, self._slots_before = [], []
        parts = [trace.activations.features for trace in deferred if trace.activations.features is not None]
        features = torch.cat(parts) if len(parts) > 1 else parts[0]
        # For each row: its token, the head's position, its write slot and the slot before.
        table = np.vstack([np.hstack([trace.layout.inputs for trace in deferred]), slots_before])
        table[1] -= 1
        written = np.flatnonzero(table[2] >= 0)
        if not len(written):
            return
        if len(written) < len(features):
            table, features = np.ascontiguousarray(table[:, written]), features[self._runner.upload(written)]
        inputs, fused = self._runner.upload(table), self._head.fuse(features)
        kernels, pool, states = self._runner.kernels, self._features, fused[:, None].to(self._features.dtype)
        kernels.scatter_slots(pool, inputs[2], states)
        if self._is_crowded:
            self._runner.zero_slots(self._kv_pool, inputs[2])
            self._complete_until.clear()
        else:
            self._store(inputs)

    def _store(self, table: Tensor) -> None:
        states = self._features.new_empty(table.shape[1], 1, self._head.width)
        self._runner.kernels.gather_slots(self._features, table[3], states)
        self._head.store(states[:, 0].to(self._head.activations), table[:3])

    def _catch_up(self, span: Span) -> bool:
        """Computes some of the KV that the span's earlier tokens lack. Says whether that was all."""
        owner = span.samples[0].owner
        if (start := self._complete_until.get(owner, 1)) > span.write_from:
            return True
        assert span.context is not None
        slots, upload = span.slots, self._runner.upload
        # In int8 a code is often zero, but the last byte is the top of a scale, which never is.
        last_elements = self._kv_pool[0, upload(slots[start : span.write_from]), -1]
        lacking = start + np.flatnonzero((last_elements == 0).cpu().numpy())
        now, later = np.split(lacking, [_MOST_CATCH_UP_TOKENS])
        if len(now):
            tokens = np.frombuffer(span.context, np.int32)[now]
            self._store(upload(np.array([tokens, now - 1, slots[now], slots[now - 1]], np.int32)))
        self._complete_until[owner] = later.item(0) if len(later) else sys.maxsize
        return not len(later)

    def grow(self, drafts: Sequence[Draft]) -> None:
        self.finish_deferred_writes()
        for draft in drafts:
            if not self._catch_up(draft.span):
                draft.frontier = []
        if not (drafts := [draft for draft in drafts if draft.frontier]):
            return
        parents = [(draft, node) for draft in drafts for node in draft.frontier]
        spans = [self._span(draft, node) for draft, node in parents]
        layout, runner = self._runner.lay_out(spans), self._runner
        by_row = np.argsort(layout.first_rows).tolist()
        inputs = runner.upload(layout.inputs)
        window, reads = self._head.window, layout.reads
        if window and any(len(span.slots) > window for span in spans):
            # Each row sees its own last slots, so none shares a read.
            reads = [Read(row, 1, spans[index].slots[-window:], True) for row, index in enumerate(by_row)]
        attention = runner.kernels.plan_attention(reads, layout.rows, self._head.cache.heads)
        states = torch.stack([self._state_before(*parents[index]) for index in by_row])
        states, logits = self._head.step(states.to(self._head.activations), inputs, attention)
        probabilities = logits.softmax(dim=1).nan_to_num_()
        if self._branches > 1:
            confidences, tokens = probabilities.topk(self._branches)
        else:  # quicker than topk(1)
            confidences, tokens = probabilities.max(dim=1, keepdim=True)
        for draft in drafts:
            draft.frontier = []
        for index, state, *top in zip(by_row, states, tokens.tolist(), confidences.tolist(), strict=True):
            draft, parent = parents[index]
            for token, confidence in zip(*top, strict=True):
                node = draft.add(parent, self._head.vocabulary[token], confidence)
                likelihood = confidence * (parent.memo.likelihood if parent.memo else 1)
                node.memo = _Memo(state, spans[index].slots, likelihood)
                draft.frontier.append(node)
        for draft in drafts:
            draft.frontier.sort(key=lambda node: -node.memo.likelihood)
            free_slots = len(draft.slots) - (draft.frontier[0].depth - 1) * self._branches
            del draft.frontier[max(0, min(self._branches, free_slots)) :]

    def _span(self, draft: Draft, node: DraftToken) -> Span:
        """One row of the head, in its own positions."""
        own = draft.span
        if node is draft.root:
            return Span(own.slots[1:], own.start - 1, own.tokens, own.write_from - 1)
        slot = draft.slots[(node.depth - 1) * self._branches + draft.frontier.index(node)]
        slots, position = np.append(node.memo.slots, np.int32(slot)), len(node.memo.slots)
        return Span(slots, position, array("i", [node.token]), position)

    def _state_before(self, draft: Draft, node: DraftToken) -> Tensor:
        return node.memo.state if node.memo else self._features[0, draft.span.slots.item(-2)]


def _slots_before(spans: Sequence[Span], layout: StepLayout) -> list[int]:
    """Position 0 has none, and gets its own."""
    before = [0] * layout.rows
    for span, row in zip(spans, layout.first_rows, strict=True):
        if rows := len(span.tokens):
            before[row] = span.slots.item(max(0, span.start - 1))
        if rows > 1:
            before[row + 1 : row + rows] = span.slots[span.start : span.end - 1].tolist()
    return before


def _decoding_owners(spans: Sequence[Span]) -> list[_Owner | None]:
    """None for a span with a prompt's tokens, which others may be waiting to read."""
    return [
        span.samples[0].owner if span.samples and span.start >= span.samples[0].prompt_length else None
        for span in spans
    ]
