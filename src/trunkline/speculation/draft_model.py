"""Drafts with a second, smaller model."""

from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from trunkline.models.caches import PoolShape
from trunkline.models.interface import Model
from trunkline.plan import SampleRequest, Span
from trunkline.records import Sampling, Slots
from trunkline.runner.runner import Runner
from trunkline.speculation.interface import Draft, Drafter

_LAST_ROW = [SampleRequest(Sampling(1), 0.0)]
_MOST_CATCH_UP_TOKENS = 256  # tokens of missing KV computed for a sequence in one step


class DraftModel(Drafter):
    """While drafting does not pay, this model's KV for new output is not computed either.

    So each slot has a flag that says whether it holds that KV, and a draft first computes what is missing.
    A token is verified in the slot where it was drafted, so nothing has to be written after a step.
    """

    _has_kv: Tensor  # [slots], 1 or 0

    def __init__(self, model: Model, runner: Runner) -> None:
        self._model = model
        self._runner = runner
        # The flags come first: tiers read pools in order, so KV written during a save is flagged missing.
        self.pool_shapes = (PoolShape(1, 8, runner.kernels.dtype), *model.pool_shapes)

    def bind(self, pools: Sequence[Tensor]) -> None:
        self._pools = pools
        self._has_kv = pools[0][0, :, 0]
        self._model.bind(pools[1:])

    def before_step(self, spans: Sequence[Span], is_crowded: bool) -> None:
        self._clear(np.concatenate([span.slots[span.write_from :] for span in spans]))
        for span in () if is_crowded else spans:
            # Too long to catch up on later. Spans run one by one, since each may continue the one before.
            if len(span.tokens) > 1 and span.end > _MOST_CATCH_UP_TOKENS:
                self._run([self._missing(span, len(span.tokens) + _MOST_CATCH_UP_TOKENS)])

    def grow(self, drafts: Sequence[Draft]) -> None:
        if unused_slots := [draft.slots for draft in drafts if not draft.nodes]:
            self._clear(np.concatenate(unused_slots, dtype=np.int32))
        spans = [self._next_span(draft) for draft in drafts]
        current = [draft for draft, span in zip(drafts, spans, strict=True) if span.samples]
        hidden = self._run(spans)
        parents = [draft.frontier[0] for draft in current]
        for draft in drafts:
            draft.frontier = []
        if not current:
            return
        logits = self._model.logits(hidden)[:, : self._runner.model.config.vocab_size]
        confidences, tokens = logits.softmax(dim=1).nan_to_num_().max(dim=1)
        draft_tokens = zip(current, parents, tokens.tolist(), confidences.tolist(), strict=True)
        for draft, parent, token, confidence in draft_tokens:
            draft.frontier = [draft.add(parent, token, confidence)]

    def _clear(self, slots: Slots) -> None:
        """Clears the KV too, or the slots' old contents would be saved with their new tokens."""
        if not len(slots):
            return
        uploaded = self._runner.upload(slots)
        for pool in self._pools:
            self._runner.zero_slots(pool, uploaded)

    def _next_span(self, draft: Draft) -> Span:
        node, own = draft.frontier[0], draft.span
        if node is draft.root:
            span = self._missing(own, _MOST_CATCH_UP_TOKENS)
            span.samples = _LAST_ROW if span.end == own.end else []
            return span
        slots = np.concatenate([own.slots, np.array(draft.slots[: node.depth], np.int32)])
        return Span(slots, len(slots) - 1, array("i", [node.token]), len(slots) - 1, _LAST_ROW)

    def _missing(self, span: Span, most: int) -> Span:
        """The tokens up to the span's end that lack KV, or else the last token again."""
        assert span.context is not None
        written = int(self._has_kv[self._runner.upload(span.slots)].int().cumprod(dim=0).sum())
        start = min(written, span.end - 1)
        end = min(span.end, start + most)
        return Span(span.slots[:end], start, span.context[start:end], written)

    def _run(self, spans: list[Span]) -> Tensor:
        layout, runner = self._runner.lay_out(spans), self._runner
        last_token = self._model.config.vocab_size - 1  # vocabularies may be padded to different sizes
        np.minimum(layout.inputs[0], last_token, out=layout.inputs[0])
        hidden = self._model.forward(runner.batch(layout, self._model)).hidden
        self._has_kv[runner.upload(layout.written_slots)] = 1
        return hidden
