"""Decodes the IQ1, IQ2 and IQ3 types, whose blocks hold indices into a codebook of 4 or 8 weights a row.

The `gguf` package has the codebooks, and gives the same weights, but takes several times as long.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]  # [blocks, bytes]
Integers = NDArray[Any]
Floats = NDArray[np.float32]

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SIGNS = 1 - 2 * _BITS.astype(np.float32)  # of eight weights, by the byte that holds them
# With seven bits, the eighth sign makes the number of negative ones even.
_EVEN_SIGNS = np.hstack([_SIGNS[:128, :7], _SIGNS[:128].prod(axis=1, keepdims=True)])
_IQ1_SHIFT = 0.125


@cache
def _codebook(format: str) -> Floats:
    import gguf

    quantizer = getattr(gguf.quants, format)
    quantizer.init_grid()
    codebook: Floats = quantizer.grid[0, 0]
    return codebook


@cache
def _iq1_codebook() -> Floats:
    """Its 2,048 rows shifted up, and then shifted down."""
    return np.vstack([_codebook("IQ1_S") + _IQ1_SHIFT, _codebook("IQ1_S") - _IQ1_SHIFT], dtype=np.float32)


def _fields(words: Integers, bits: int, count: int) -> Integers:
    """The lowest `count` fields of each word, in order."""
    fields: Integers = np.stack([words >> bits * index for index in range(count)], axis=2) & 2**bits - 1
    return fields.reshape(len(words), -1).astype(np.uint16)


def _rows(table: Floats, indices: Integers) -> Floats:
    return table.take(indices, axis=0).reshape(len(indices), -1)


def _scaled(levels: Floats, scale: Integers, group_codes: Integers, unit: float) -> Floats:
    """`scale` holds a float16's bits. A group's own scale is the odd number 2 * code + 1, times `unit`."""
    scales = scale.view(np.float16).astype(np.float32) * (2 * group_codes + 1).astype(np.float32) * unit
    groups = levels.reshape(*scales.shape, -1)
    groups *= scales[..., None]
    return levels


def _iq1_s(blocks: Bytes) -> Floats:
    words = blocks[:, 34:].view(np.uint16)
    indices = blocks[:, 2:34] | _fields(words, 3, 4) << 8 | (words >> 15 << 11).repeat(4, axis=1)
    return _scaled(_rows(_iq1_codebook(), indices), blocks[:, :2], words >> 12 & 7, 1)


def _iq1_m(blocks: Bytes) -> Floats:
    words = blocks[:, 48:].view(np.uint16)
    indices = blocks[:, :32] | _fields(blocks[:, 32:48], 4, 2) << 8
    scale = (words >> 12 << np.array([0, 4, 8, 12], np.uint16)).sum(axis=1, keepdims=True, dtype=np.uint16)
    return _scaled(_rows(_iq1_codebook(), indices), scale, _fields(words, 3, 4), 1)


def _iq2_xxs(blocks: Bytes) -> Floats:
    words = blocks[:, 2:].view(np.uint32)
    levels = _rows(_codebook("IQ2_XXS"), _fields(words[:, ::2], 8, 4))
    levels *= _rows(_EVEN_SIGNS, _fields(words[:, 1::2], 7, 4))
    return _scaled(levels, blocks[:, :2], words[:, 1::2] >> 28, 1 / 8)


def _iq2_xs(blocks: Bytes) -> Floats:
    words = blocks[:, 2:66].view(np.uint16)
    levels = _rows(_codebook("IQ2_XS"), words & 511)
    levels *= _rows(_EVEN_SIGNS, words >> 9)
    return _scaled(levels, blocks[:, :2], _fields(blocks[:, 66:], 4, 2), 1 / 8)


def _iq2_s(blocks: Bytes) -> Floats:
    levels = _rows(_codebook("IQ2_S"), blocks[:, 2:34] | _fields(blocks[:, 66:74], 2, 4) << 8)
    levels *= _rows(_SIGNS, blocks[:, 34:66])
    return _scaled(levels, blocks[:, :2], _fields(blocks[:, 74:], 4, 2), 1 / 8)


def _iq3_xxs(blocks: Bytes) -> Floats:
    words = blocks[:, 66:].view(np.uint32)
    levels = _rows(_codebook("IQ3_XXS"), blocks[:, 2:66])
    levels *= _rows(_EVEN_SIGNS, _fields(words, 7, 4))
    return _scaled(levels, blocks[:, :2], words >> 28, 1 / 4)


def _iq3_s(blocks: Bytes) -> Floats:
    levels = _rows(_codebook("IQ3_S"), blocks[:, 2:66] | _fields(blocks[:, 66:74], 1, 8) << 8)
    levels *= _rows(_SIGNS, blocks[:, 74:106])
    return _scaled(levels, blocks[:, :2], _fields(blocks[:, 106:], 4, 2), 1)


DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
