"""Dummy spans for warming up and timing. They read and write slot 0, so they are only for an empty cache."""

from array import array

import numpy as np

from trunkline.plan import SampleRequest, Span
from trunkline.records import Sampling

GREEDY = SampleRequest(Sampling(1, temperature=0), 0.0)


def dummy_span(start: int, rows: int, samples: list[SampleRequest]) -> Span:
    tokens = array("i", [0] * (start + rows))
    return Span(np.zeros(len(tokens), np.int32), start, tokens[start:], start, samples, context=tokens)
