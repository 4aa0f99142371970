"""Runs drafts as ordinary spans, and reads off how far each was right.

Every position is drawn as it would be without a draft: from the model's own logits, with the randomness
that belongs to that position. A guess is accepted only if it is the token drawn. So a draft can change when a
token comes, but never which.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trunkline.plan import Accepted, Masker, MaskQuery, SampleRequest, Span, StateUse, StepResult
from trunkline.speculation.interface import Draft, DraftToken


def add_masks(drafts: Sequence[Draft], masker: Masker) -> None:
    """A guess goes unverified if its grammar forbids it, or has no mask for what follows it in time."""
    guided = [draft for draft in drafts if draft.span.samples[0].mask is not None]
    draft_tokens = [
        (draft, draft_token)
        for draft in guided
        for draft_token in draft.draft_tokens
        if draft_token.slot is not None
    ]
    if not draft_tokens:
        return
    for (_, draft_token), mask in zip(
        draft_tokens, masker.masks([_query(*pair) for pair in draft_tokens]), strict=True
    ):
        assert draft_token.parent is not None
        follows = not draft_token.parent.depth or draft_token.parent.slot is not None
        if not mask.cancel() and mask.done() and not mask.exception() and follows:
            draft_token.mask = mask.result()
        else:
            draft_token.slot = None


def chains(draft: Draft) -> list[list[DraftToken]]:
    """For each leaf among the guesses to verify, the way down to it from the root."""
    leaves = [
        draft_token
        for draft_token in draft.draft_tokens
        if draft_token.slot is not None and not any(_verified(draft_token))
    ]
    return [[draft.root, *leaf.lineage()] for leaf in leaves]


def chain_span(draft: Draft, chain: list[DraftToken], first_sample: int) -> Span:
    """Runs the part of `chain` that no earlier span of the draft has, and numbers its draws."""
    span, new = draft.span, [draft_token for draft_token in chain if draft_token.sample is None]
    for index, draft_token in enumerate(new, first_sample):
        draft_token.sample = index
    is_first = new[0] is draft.root
    # Carried state exists only at the root, so each chain has to replay the way from there.
    rows = chain if span.state else new
    state = span.state and replace(span.state if is_first else StateUse(span.state.slot), tentative=True)
    return Span(
        slots=np.concatenate(
            [span.slots, np.array([draft_token.slot for draft_token in chain[1:]], np.int32)]
        ),
        start=span.start + rows[0].depth,
        tokens=array("i", [draft_token.token for draft_token in rows]),
        write_from=span.write_from if is_first else span.start + new[0].depth,
        samples=[_sample_after(draft, chain, draft_token.depth) for draft_token in new],
        state=state,
        long_rope=span.long_rope,
    )


def walk(draft: Draft, result: StepResult) -> list[DraftToken]:
    """The root, and the guesses that were drawn in turn."""
    reached, stop_tokens = [draft.root], draft.span.samples[0].sampling.stop_tokens
    while (token := sampled_after(reached[-1], result)) not in stop_tokens:
        right = next(
            (draft_token for draft_token in _verified(reached[-1]) if draft_token.token == token), None
        )
        if right is None or right.sample is None:
            break
        reached.append(right)
    return reached


def sampled_after(draft_token: DraftToken, result: StepResult) -> int:
    assert draft_token.sample is not None
    return result.tokens[draft_token.sample]


def accepted(draft_token: DraftToken, result: StepResult) -> Accepted:
    assert draft_token.slot is not None
    assert draft_token.sample is not None
    return Accepted(
        draft_token.slot, result.tokens[draft_token.sample], result.sample_scores.get(draft_token.sample)
    )


def _verified(parent: DraftToken) -> Iterator[DraftToken]:
    return (draft_token for draft_token in parent.children if draft_token.slot is not None)


def _query(draft: Draft, draft_token: DraftToken) -> MaskQuery:
    (own,), context = draft.span.samples, draft.span.context
    assert context is not None
    drafted = array("i", [ancestor.token for ancestor in draft_token.lineage()])
    return MaskQuery(*own.owner, own.sampling, context[own.prompt_length : draft.span.end] + drafted)


def _sample_after(draft: Draft, chain: list[DraftToken], depth: int) -> SampleRequest:
    (own,) = draft.span.samples
    history = own.history and own.history + array(
        "i", [draft_token.token for draft_token in chain[1 : depth + 1]]
    )
    uniform = draft.draft_slots.uniforms[depth - 1] if depth else own.uniform
    mask = chain[depth].mask if depth else own.mask
    return SampleRequest(
        own.sampling, uniform, history, own.prompt_length, own.owner, len(chain) - 1 - depth, mask
    )
