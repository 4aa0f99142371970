"""Made-up steps that between them meet every kernel variant and cuDNN shape, and the peak of memory."""

from array import array
from collections.abc import Iterator

import numpy as np

from trunkline.kernels.cuda import dense, tuning
from trunkline.plan import MAX_RUNNING, Draw, Span, StateUse
from trunkline.records import Sampling

_GREEDY = Draw(Sampling(1, temperature=0), 0.5)
_PLAIN = Sampling(1, logprobs=20)
_ADJUSTED = Sampling(1, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1)


def _span(start: int, rows: int, draws: list[Draw]) -> Span:
    """Reads and writes only slot 0, which every pool has."""
    return Span(np.zeros(start + rows, np.int32), start, array("i", [0] * rows), start, draws)


def small_steps() -> Iterator[list[Span]]:
    yield [_span(0, 1, [_GREEDY])]
    yield [_span(600, 1, [Draw(_ADJUSTED, 0.5, array("i", [0, 0]), 1)])]
    for rows in tuning.FEW_ROWS:
        yield [_span(600, rows, [_GREEDY] * rows)]
    scored = _span(600, 70, [_GREEDY])
    scored.score_targets, scored.score_top = scored.tokens, 1
    yield [scored]


def checkpoint_copies(checkpoint_tokens: int) -> list[Span]:
    span, slots = _span(600, 70, [_GREEDY]), np.zeros(checkpoint_tokens, np.int32)
    span.state = StateUse(0, slots, [(span.start + 1, slots)])
    return [span]


def long_prefills() -> Iterator[list[Span]]:
    for keys in dense.KEY_COUNTS:
        yield [_span(keys, sum(dense.ROW_COUNTS), [_GREEDY])]


def largest_step(prompt_tokens: int, drafted_rows: int = 0) -> list[Span]:
    decoding = [_span(64, 1, [Draw(_PLAIN, 0.5)]) for _ in range(MAX_RUNNING + drafted_rows)]
    prompt = _span(dense.KEY_COUNTS[0], prompt_tokens, [])
    prompt.score_targets = prompt.tokens[:256]
    return [*decoding, prompt]
