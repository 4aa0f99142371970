"""Keeps a sequence out of the steps until its grammar has said which tokens may come next."""

from trunkline.messages import Failed
from trunkline.plan import Masker, MaskQuery
from trunkline.scheduler.sequence import Sequence


def await_masks(masker: Masker, running: list[Sequence]) -> tuple[set[Sequence], list[Failed]]:
    """The sequences that cannot sample yet, and the requests whose grammar has failed."""
    guided = [s for s in running if s.request.sampling.masked and not s.samples_in_flight]
    if unasked := [sequence for sequence in guided if sequence.mask is None]:
        for sequence, mask in zip(unasked, masker.masks([_query(s) for s in unasked]), strict=True):
            sequence.mask = mask
    waiting, failures = set(), {}
    for sequence in guided:
        assert sequence.mask is not None
        if not sequence.mask.done():
            waiting.add(sequence)
        elif error := sequence.mask.exception():
            message = f"the reply could not be held to its schema: {str(error)[:250]}"
            failures[sequence.request.id] = Failed(sequence.request.id, "grammar", message)
    return waiting, list(failures.values())


def _query(sequence: Sequence) -> MaskQuery:
    request = sequence.request
    return MaskQuery(request.id, sequence.choice, request.sampling, sequence.tokens[request.prompt_length :])
