"""Random weights in GGUF's types, and the `gguf` package's reading of them."""

import gguf
import numpy as np
import torch

from tests.gguf_files import usual_blocks
from trunkline.kernels.formats import StoredPart


def dequantized(part):
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(part.data.contiguous().numpy(), gguf.GGMLQuantizationType[part.format])
    return torch.from_numpy(weights)


def random_blocks(format, outputs, inputs, seed=0):
    kind = gguf.GGMLQuantizationType[format]
    count = inputs // gguf.GGML_QUANT_SIZES[kind][0]
    chosen = np.random.default_rng(seed).choice(usual_blocks(kind), (outputs, count))
    return StoredPart(torch.from_numpy(chosen).flatten(1), format)


def relative_error(found, expected):
    assert found.shape == expected.shape
    return float((found.double() - expected.double()).norm() / expected.double().norm())
