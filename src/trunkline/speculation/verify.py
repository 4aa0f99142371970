"""Runs drafts as ordinary spans, and finds how much of each is accepted.

Every position is sampled as it would be without a draft: from the model's own logits, with the random
number that belongs to that position. A draft token is accepted only if it equals the token sampled. So a
draft can change when a token comes, but never which.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trunkline.plan import Accepted, Masker, MaskQuery, SampleRequest, Span, StateUse, StepResult
from trunkline.speculation.interface import Draft, DraftToken


def add_masks(drafts: Sequence[Draft], masker: Masker) -> None:
    """A draft token is not verified if its grammar forbids it, or if the mask after it is late."""
    guided = [draft for draft in drafts if draft.span.samples[0].mask is not None]
    draft_tokens = [(draft, node) for draft in guided for node in draft.nodes if node.slot is not None]
    if not draft_tokens:
        return
    masks = masker.masks([_query(draft, node) for draft, node in draft_tokens])
    for (_, node), mask in zip(draft_tokens, masks, strict=True):
        assert node.parent is not None
        follows = not node.parent.depth or node.parent.slot is not None
        if not mask.cancel() and mask.done() and not mask.exception() and follows:
            node.mask = mask.result()
        else:
            node.slot = None


def chains(draft: Draft) -> list[list[DraftToken]]:
    """For each leaf among the tokens to verify, the path to it from the root."""
    leaves = [node for node in draft.nodes if node.slot is not None and not any(_verified(node))]
    return [[draft.root, *leaf.lineage()] for leaf in leaves]


def chain_span(draft: Draft, chain: list[DraftToken], first_sample: int) -> Span:
    """Runs the part of `chain` that no earlier span of the draft has, and numbers its samples."""
    span, new = draft.span, [node for node in chain if node.sample is None]
    for index, node in enumerate(new, first_sample):
        node.sample = index
    is_first = new[0] is draft.root
    # Sequence state exists only at the root, so each chain has to run again from there.
    rows = chain if span.state else new
    state = span.state and replace(span.state if is_first else StateUse(span.state.slot), tentative=True)
    return Span(
        slots=np.concatenate([span.slots, np.array([node.slot for node in chain[1:]], np.int32)]),
        start=span.start + rows[0].depth,
        tokens=array("i", [node.token for node in rows]),
        write_from=span.write_from if is_first else span.start + new[0].depth,
        samples=[_sample_after(draft, chain, node.depth) for node in new],
        state=state,
        long_rope=span.long_rope,
    )


def walk(draft: Draft, result: StepResult) -> list[DraftToken]:
    """The root, and then the accepted draft tokens."""
    reached, stop_tokens = [draft.root], draft.span.samples[0].sampling.stop_tokens
    while (token := sampled_after(reached[-1], result)) not in stop_tokens:
        right = next((node for node in _verified(reached[-1]) if node.token == token), None)
        if right is None or right.sample is None:
            break
        reached.append(right)
    return reached


def sampled_after(node: DraftToken, result: StepResult) -> int:
    assert node.sample is not None
    return result.tokens[node.sample]


def accepted(node: DraftToken, result: StepResult) -> Accepted:
    assert node.slot is not None
    assert node.sample is not None
    return Accepted(node.slot, result.tokens[node.sample], result.sample_scores.get(node.sample))


def _verified(parent: DraftToken) -> Iterator[DraftToken]:
    return (node for node in parent.children if node.slot is not None)


def _query(draft: Draft, node: DraftToken) -> MaskQuery:
    (own,), context = draft.span.samples, draft.span.context
    assert context is not None
    drafted = array("i", [ancestor.token for ancestor in node.lineage()])
    return MaskQuery(*own.owner, own.sampling, context[own.prompt_length : draft.span.end] + drafted)


def _sample_after(draft: Draft, chain: list[DraftToken], depth: int) -> SampleRequest:
    (own,) = draft.span.samples
    history = own.history and own.history + array("i", [node.token for node in chain[1 : depth + 1]])
    uniform = draft.uniforms[depth - 1] if depth else own.uniform
    mask = chain[depth].mask if depth else own.mask
    back, tokens_owed = len(chain) - 1 - depth, own.tokens_owed - depth
    return SampleRequest(
        own.sampling, uniform, history, own.prompt_length, own.owner, back, mask, tokens_owed
    )
