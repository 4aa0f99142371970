"""Turns the GGUF types that have no kernels into the smallest type with kernels that holds them well.

Each adds an error of under 1% of the weights' root mean square. A change here needs a new ROUNDING_REVISION.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.codebooks import Bytes, Floats
from trunkline.kernels.formats import FORMATS, StoredPart
from trunkline.kernels.quantizing import quantized, thread_count

_TERNARY = ("TQ1_0", "TQ2_0")
# Their grids have uneven steps, or a scale for each 16 weights, which no smaller type can follow.
_REQUANTIZED = ("IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "NVFP4")
WIDENED_FORMATS = (*_TERNARY, "IQ1_S", "IQ3_S", *_REQUANTIZED)


def widened(part: StoredPart, *, exact: bool) -> StoredPart:
    """With `exact`, no weight changes, which leaves most types as float32."""
    if part.format in _TERNARY:
        return _transcoded(part, "Q2_K", _ternary_to_q2_k)
    if exact:
        return part.as_floats(torch.float32, thread_count())
    if part.format in _REQUANTIZED:
        return quantized(part, "Q8_0" if part.shape[1] % 256 else "Q6_K")
    return _transcoded(part, "Q4_K", _iq1_s_to_q4_k if part.format == "IQ1_S" else _iq3_s_to_q4_k)


def _transcoded(part: StoredPart, format: str, transcode: Callable[[Bytes, str], Bytes]) -> StoredPart:
    """For types whose levels and scales can be copied into the wider type's, with no search."""

    def transcode_rows(rows: StoredPart) -> Tensor:
        blocks = rows.data.reshape(-1, FORMATS[part.format].block_bytes).numpy()
        return torch.from_numpy(transcode(blocks, part.format)).view(len(rows.data), -1)

    return part.converted(format, transcode_rows, thread_count())


def _unscaled(blocks: Bytes, format: str, scale_at: slice) -> Floats:
    """The weights that the blocks would hold if their float16 scale were 1."""
    blocks = blocks.copy()
    blocks[:, scale_at] = np.ones(1, np.float16).view(np.uint8)
    return StoredPart(torch.from_numpy(blocks), format).decode().numpy()


def _ternary_to_q2_k(blocks: Bytes, format: str) -> Bytes:
    """A weight is scale * (level - 1), so every group's step and offset are the block's scale."""
    scale_at = slice(-2, None)
    levels = (_unscaled(blocks, format, scale_at) + 1).astype(np.uint8).reshape(-1, 2, 4, 32)
    packed = levels[:, :, 0] | levels[:, :, 1] << 2 | levels[:, :, 2] << 4 | levels[:, :, 3] << 6
    ones = np.full((len(blocks), 16), 0x11, np.uint8)
    return np.hstack([ones, packed.reshape(-1, 64), blocks[:, scale_at], blocks[:, scale_at]])


def _iq1_s_to_q4_k(blocks: Bytes, format: str) -> Bytes:
    """Its levels are -1, 0 and 1, all shifted up or down by an eighth: quarters, counted from -9/8."""
    return _to_q4_k(blocks, format, 2 * (blocks[:, 35::2] >> 4 & 7) + 1, step=0.25, zero_level=4.5)


def _iq3_s_to_q4_k(blocks: Bytes, format: str) -> Bytes:
    """Its levels are the odd numbers from -15 to 15."""
    nibbles = np.stack([blocks[:, -4:] & 15, blocks[:, -4:] >> 4], axis=2).reshape(-1, 8)
    return _to_q4_k(blocks, format, 2 * nibbles + 1, step=2, zero_level=7.5)


def _to_q4_k(blocks: Bytes, format: str, group_scales: Bytes, step: float, zero_level: float) -> Bytes:
    """A weight is the block's scale * its group's scale * step * (level - zero_level)."""
    scale_at = slice(0, 2)
    groups = _unscaled(blocks, format, scale_at).reshape(-1, 8, 32)
    steps = group_scales[..., None] * np.float32(step)
    levels = (groups / steps + zero_level).astype(np.uint8).reshape(-1, 4, 2, 32)  # the division is exact
    nibbles = (levels[:, :, 0] | levels[:, :, 1] << 4).reshape(-1, 128)
    step_unit = blocks[:, scale_at].view(np.float16) * np.float16(step)
    offset_unit = step_unit * np.float16(zero_level)
    first, last = group_scales[:, :4], group_scales[:, 4:]
    high = first | last >> 4 << 6  # a group's 6-bit step and offset are equal
    low = (last & 15) * np.uint8(0x11)
    return np.hstack([step_unit.view(np.uint8), offset_unit.view(np.uint8), high, high, low, nibbles])
