"""Where these tests run: on a card, or, for those that need no streams, under TRITON_INTERPRET=1."""

import os
import random
from array import array

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from triton.runtime import interpreter

from trunkline.kernels.cuda.backend import CudaKernels
from trunkline.kernels.cuda.tuning import Card
from trunkline.models.config import read_config
from trunkline.models.families import FAMILIES
from trunkline.models.layers import Loader
from trunkline.models.weights import SafetensorsWeights
from trunkline.plan import Draw, Span
from trunkline.records import Sampling

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_CARD = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda" if HAS_CARD else "cpu")
# The interpreter's tl.dot is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * HAS_CARD

needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a CUDA device")
needs_triton = pytest.mark.skipif(
    not (HAS_CARD or INTERPRETED), reason="needs a CUDA device, or is run by tests/kernels/test_cuda.py"
)


def _mend_interpreter():
    """Triton 3.6's turns a loop bound into an integer in a way that NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index


if INTERPRETED:
    _mend_interpreter()


def cuda_kernels(dtype):
    if HAS_CARD:
        return CudaKernels(dtype, DEVICE, Card.of(DEVICE))
    kernels = CudaKernels(dtype, DEVICE, Card("interpreter", 6, hopper=True))
    kernels._chained = {"CHAINED": False}  # the interpreter runs no inline assembly
    return kernels


def load_model(folder, kernels):
    config = read_config(folder, list(FAMILIES))
    return FAMILIES[config.family](Loader(config, SafetensorsWeights(folder), kernels))


def span(tokens, slots, start=0, draws=()):
    """Runs tokens[start:]."""
    return Span(np.array(slots, np.int32), start, array("i", tokens[start:]), start, list(draws))


def varied_steps(count):
    """Steps of many sizes, with every kind of output. They use slots 0 to 63."""
    rng = random.Random(0)
    samplings = [
        Sampling(1, temperature=0),
        Sampling(1, top_k=5, top_p=0.9, logprobs=3),
        Sampling(1, repetition_penalty=1.2, frequency_penalty=0.1, logit_bias={3: 1.0}),
    ]
    for _ in range(count):
        spans = []
        for _ in range(rng.choice([1, 1, 2, 3, 17])):
            start, rows = rng.choice([0, 1, 16, 777, 4099]), rng.choice([1, 1, 1, 2, 16, 33, 1025])
            samples = rng.choices(samplings, k=rng.choice([0, 1, 1, 2]))
            draws = [Draw(how, 0.5, array("i", [1, 2]) if how.penalized else None, 1) for how in samples]
            spans.append(span([1] * (start + rows), np.arange(start + rows) % 64, start, draws))
            if rng.random() < 0.2:
                spans[-1].score_targets = spans[-1].tokens[:70]
        yield spans
