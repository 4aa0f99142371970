"""Prompt lookup: drafts what followed the same tokens before, in the request or in an earlier reply."""

from collections.abc import Sequence
from itertools import cycle, islice, takewhile

import numpy as np
from numpy.typing import NDArray

from trunkline.speculation.interface import Draft, Drafter

RECALLED_TOKENS = 2**16
_LONGEST_MATCH = 32
_MOST_CANDIDATES = 128  # compared in full; more are first narrowed down a token at a time
_BACKWARDS = np.arange(_LONGEST_MATCH)


class Lookup(Drafter):
    def grow(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            node, draft.frontier = draft.root, []
            matched, continuation = _continuation(draft)
            for length, token in enumerate(continuation, matched):
                node = draft.add(node, token, length / (length + 2))


def _continuation(draft: Draft) -> tuple[int, list[int]]:
    """How many tokens the best match has, and what followed it."""
    assert draft.span.context is not None
    own, most = np.frombuffer(draft.span.context, np.int32), len(draft.uniforms)
    ending = own[::-1][:_LONGEST_MATCH]
    matched, after = _longest_match(own[:-1], ending)
    if draft.earlier_outputs:
        earlier = np.frombuffer(draft.earlier_outputs, np.int32)
        longer, there = _longest_match(earlier, ending)
        if longer > matched and earlier[there] >= 0:
            return longer, list(takewhile(lambda token: token >= 0, earlier[there : there + most].tolist()))
    # A match close behind runs into the text's end, which means that the text is repeating itself.
    return matched, list(islice(cycle(own[after : after + most].tolist()), most if matched else 0))


def _longest_match(text: NDArray[np.int32], ending: NDArray[np.int32]) -> tuple[int, int]:
    """The length and the end of the longest match of `ending`, which is reversed. The latest one wins."""
    ends = np.flatnonzero(text == ending[0])
    if not len(ends):
        return 0, 0
    for back in range(1, len(ending)):
        if len(ends) <= _MOST_CANDIDATES:
            break
        if not len(fewer := ends[text.take(ends - back, mode="clip") == ending[back]]):
            break
        ends = fewer
    ends = ends[::-1][:_MOST_CANDIDATES]
    positions = ends[:, None] - _BACKWARDS[: len(ending)]
    same = (text.take(positions, mode="clip") == ending) & (positions >= 0)
    lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1)
    best = lengths.argmax()
    return lengths.item(best), ends.item(best) + 1
