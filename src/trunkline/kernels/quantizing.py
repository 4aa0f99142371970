"""Rounds weights to GGUF's types, with the quantizers in csrc/quantize.cpp."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.formats import FORMATS, StoredPart

# Part of the fingerprint. Raise it when a quantizer's bytes, int4's types or a widening changes.
ROUNDING_REVISION = 1
_TILE_WEIGHTS = 256  # that a quantizer takes at once

_native: Any = import_module("trunkline.kernels._native")


def quantized(part: StoredPart, format: str) -> StoredPart:
    """A block with a weight that is not finite, or far too large for the format, decodes as not finite."""
    block_weights, block_bytes, _ = FORMATS[format]

    def quantize_rows(rows: StoredPart) -> Tensor:
        weights = rows.decode().to("cpu", torch.float32).flatten()
        tiles = functional.pad(weights, (0, -len(weights) % _TILE_WEIGHTS))
        blocks = torch.empty(len(tiles) // block_weights, block_bytes, dtype=torch.uint8)
        _native.quantize(format, tiles.numpy(), blocks.numpy())
        return blocks[: len(weights) // block_weights].view(len(rows.data), -1)

    return part.converted(format, quantize_rows, thread_count())


def thread_count() -> int:
    """As many as the CPU's kernels were given."""
    return int(_native.thread_count())
