"""Runs drafts as ordinary spans, and reads off how far each was right.

Every position is drawn as it would be without a draft: from the model's own logits, with the randomness
that belongs to that position. A guess is accepted only if it is the token drawn. So a draft can change when a
token comes, but never which.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trunkline.plan import Accepted, Draw, Masker, MaskQuery, Span, StateUse, StepResult
from trunkline.speculation.interface import Draft, Guess


def add_masks(drafts: Sequence[Draft], masker: Masker) -> None:
    """A guess goes unverified if its grammar forbids it, or has no mask for what follows it in time."""
    guided = [draft for draft in drafts if draft.span.draws[0].mask is not None]
    guesses = [(draft, guess) for draft in guided for guess in draft.guesses if guess.slot is not None]
    if not guesses:
        return
    for (_, guess), mask in zip(guesses, masker.masks([_query(*pair) for pair in guesses]), strict=True):
        assert guess.parent is not None
        follows = not guess.parent.depth or guess.parent.slot is not None
        if not mask.cancel() and mask.done() and not mask.exception() and follows:
            guess.mask = mask.result()
        else:
            guess.slot = None


def chains(draft: Draft) -> list[list[Guess]]:
    """For each leaf among the guesses to verify, the way down to it from the root."""
    leaves = [guess for guess in draft.guesses if guess.slot is not None and not any(_verified(guess))]
    return [[draft.root, *leaf.lineage()] for leaf in leaves]


def chain_span(draft: Draft, chain: list[Guess], first_draw: int) -> Span:
    """Runs the part of `chain` that no earlier span of the draft has, and numbers its draws."""
    span, new = draft.span, [guess for guess in chain if guess.draw is None]
    for index, guess in enumerate(new, first_draw):
        guess.draw = index
    is_first = new[0] is draft.root
    # Carried state exists only at the root, so each chain has to replay the way from there.
    rows = chain if span.state else new
    state = span.state and replace(span.state if is_first else StateUse(span.state.slot), tentative=True)
    return Span(
        slots=np.concatenate([span.slots, np.array([guess.slot for guess in chain[1:]], np.int32)]),
        start=span.start + rows[0].depth,
        tokens=array("i", [guess.token for guess in rows]),
        write_from=span.write_from if is_first else span.start + new[0].depth,
        draws=[_draw_after(draft, chain, guess.depth) for guess in new],
        state=state,
        long_rope=span.long_rope,
    )


def walk(draft: Draft, result: StepResult) -> list[Guess]:
    """The root, and the guesses that were drawn in turn."""
    reached, stop_tokens = [draft.root], draft.span.draws[0].sampling.stop_tokens
    while (token := drawn_after(reached[-1], result)) not in stop_tokens:
        right = next((guess for guess in _verified(reached[-1]) if guess.token == token), None)
        if right is None or right.draw is None:
            break
        reached.append(right)
    return reached


def drawn_after(guess: Guess, result: StepResult) -> int:
    assert guess.draw is not None
    return result.tokens[guess.draw]


def accepted(guess: Guess, result: StepResult) -> Accepted:
    assert guess.slot is not None
    assert guess.draw is not None
    return Accepted(guess.slot, result.tokens[guess.draw], result.draw_scores.get(guess.draw))


def _verified(parent: Guess) -> Iterator[Guess]:
    return (guess for guess in parent.children if guess.slot is not None)


def _query(draft: Draft, guess: Guess) -> MaskQuery:
    (own,), context = draft.span.draws, draft.span.context
    assert context is not None
    drafted = array("i", [ancestor.token for ancestor in guess.lineage()])
    return MaskQuery(*own.owner, own.sampling, context[own.prompt_length : draft.span.end] + drafted)


def _draw_after(draft: Draft, chain: list[Guess], depth: int) -> Draw:
    (own,) = draft.span.draws
    history = own.history and own.history + array("i", [guess.token for guess in chain[1 : depth + 1]])
    uniform = draft.room.uniforms[depth - 1] if depth else own.uniform
    mask = chain[depth].mask if depth else own.mask
    return Draw(own.sampling, uniform, history, own.prompt_length, own.owner, len(chain) - 1 - depth, mask)
