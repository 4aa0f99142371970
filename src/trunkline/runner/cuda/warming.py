"""Dummy steps that together reach every kernel variant and cuDNN shape, and the peak of memory."""

from array import array
from collections.abc import Iterator

import numpy as np

from trunkline.kernels.cuda import dense, tuning
from trunkline.plan import MAX_RUNNING, SampleRequest, Span, StateUse
from trunkline.records import Sampling
from trunkline.runner.dummy_spans import GREEDY, dummy_span

_PLAIN = Sampling(1, logprobs=20)
_ADJUSTED = Sampling(
    1,
    top_p=0.9,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    logprobs=1,
    stop_tokens=frozenset([0]),
    min_tokens=1,
)


def small_steps() -> Iterator[list[Span]]:
    yield [dummy_span(0, 1, [GREEDY])]
    yield [dummy_span(600, 1, [SampleRequest(_ADJUSTED, 0.5, array("i", [0, 0]), 1, tokens_owed=1)])]
    for rows in tuning.FEW_ROWS:
        yield [dummy_span(600, rows, [GREEDY] * rows)]
    scored = dummy_span(600, 70, [GREEDY])
    scored.score_targets, scored.score_top = scored.tokens, 1
    yield [scored]


def checkpoint_copies(checkpoint_tokens: int) -> list[Span]:
    span, slots = dummy_span(600, 70, [GREEDY]), np.zeros(checkpoint_tokens, np.int32)
    span.state = StateUse(0, slots, [(span.start + 1, slots)])
    return [span]


def long_prefills() -> Iterator[list[Span]]:
    for keys in dense.KEY_COUNTS:
        yield [dummy_span(keys, sum(dense.ROW_COUNTS), [GREEDY])]


def largest_step(prompt_tokens: int, drafted_rows: int = 0) -> list[Span]:
    decoding = [dummy_span(64, 1, [SampleRequest(_PLAIN, 0.5)]) for _ in range(MAX_RUNNING + drafted_rows)]
    prompt = dummy_span(dense.KEY_COUNTS[0], prompt_tokens, [])
    prompt.score_targets = prompt.tokens[:256]
    return [*decoding, prompt]
