"""What can be asked of any store of segments, given only its way to match a path and to list children."""

from array import array
from collections.abc import Callable, Iterator

from trunkline.messages import EXCERPT_TOKENS
from trunkline.records import CHECKPOINT, Tokens, with_checkpoint
from trunkline.tier_jobs import Divergence
from trunkline.tiers.segments import ID_BYTES, SEGMENT_TOKENS, Segment


def paths_of_pin(tokens: Tokens, matched_length: Callable[[Tokens], int]) -> Iterator[Tokens]:
    """The stored paths that a pin needs: its tokens, and any checkpoint at or just before their end.

    Another model's checkpoints are of unknown size, so a run of them is followed until it ends.
    """
    yield tokens
    for end in (len(tokens), len(tokens) - 1):
        size = SEGMENT_TOKENS
        while (matched := matched_length(with_checkpoint(tokens[:end], size))) == end + size:
            size *= 4
        if matched > end:
            yield with_checkpoint(tokens[:end], matched - end)


def diverge(last: Segment, known: int, children_of: Callable[[bytes, bytes], list[bytes]]) -> Divergence:
    """How the store goes on after position `known`, where a match has ended in the stored segment `last`.

    `children_of` gives the ids of segments under a parent that begin with some ids, best first.
    """
    instead = array("i")
    parent, opening = last.parent, last.ids[: (known - last.start) * ID_BYTES]
    while len(instead) < EXCERPT_TOKENS:
        if len(opening) == SEGMENT_TOKENS * ID_BYTES:
            parent, opening = Segment.under(parent, 0, opening).key, b""
        sequels = (_before_checkpoint(ids[len(opening) :]) for ids in children_of(parent, opening))
        if (sequel := next(filter(None, sequels), None)) is None:
            break
        instead += sequel
        opening += sequel.tobytes()
        if len(opening) < SEGMENT_TOKENS * ID_BYTES:
            break
    return Divergence(known, instead[:EXCERPT_TOKENS])


def _before_checkpoint(ids: bytes) -> Tokens:
    tokens = array("i", ids)
    return tokens[: tokens.index(CHECKPOINT)] if CHECKPOINT in tokens else tokens
