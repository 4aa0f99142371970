"""Guesses that text goes on as it did before: in the request itself, or in an earlier reply."""

from collections.abc import Sequence
from itertools import cycle, islice, takewhile

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trunkline.models.caches import PoolShape
from trunkline.plan import Span
from trunkline.runner.runner import Trace
from trunkline.speculation.interface import Draft

RECALLED_TOKENS = 2**16
_LONGEST_MATCH = 32
_MOST_PLACES = 128  # compared in full; more are first narrowed down a token at a time
_BACKWARDS = np.arange(_LONGEST_MATCH)


class Lookup:
    pool_shapes: tuple[PoolShape, ...] = ()
    aux_layers: tuple[int, ...] = ()

    def bind(self, pools: Sequence[Tensor]) -> None:
        """It keeps nothing."""

    def before_step(self, spans: Sequence[Span]) -> None: ...

    def after_step(self, spans: Sequence[Span], trace: Trace) -> None: ...

    def finish_deferred_writes(self) -> None: ...

    def grow(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            node, draft.frontier = draft.root, []
            matched, sequel = _sequel(draft)
            for length, token in enumerate(sequel, matched):
                node = draft.add(node, token, length / (length + 2))


def _sequel(draft: Draft) -> tuple[int, list[int]]:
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
    """The length and the end of the latest longest stretch that reads backwards as `ending` begins."""
    places = np.flatnonzero(text == ending[0])
    if not len(places):
        return 0, 0
    for back in range(1, len(ending)):
        if len(places) <= _MOST_PLACES:
            break
        if not len(fewer := places[text.take(places - back, mode="clip") == ending[back]]):
            break
        places = fewer
    places = places[::-1][:_MOST_PLACES]
    positions = places[:, None] - _BACKWARDS[: len(ending)]
    same = (text.take(positions, mode="clip") == ending) & (positions >= 0)
    lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1)
    best = lengths.argmax()
    return lengths.item(best), places.item(best) + 1
