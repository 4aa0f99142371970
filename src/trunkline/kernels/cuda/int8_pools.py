"""Launches the kernels of `int8_kv`. Activations are [rows, heads, dim], and may be a part of wider rows."""

import torch
from torch import Tensor

from trunkline.kernels.cuda import int8_kv
from trunkline.kernels.cuda.chaining import Options
from trunkline.kernels.cuda.tuning import cdiv, next_power_of_2

_TILE_ELEMENTS = 1024


def store(x: Tensor, write_slots: Tensor, pool: Tensor, channel_scales: Tensor, chained: Options) -> None:
    grid, sizes = _tiling(x)
    int8_kv.encode[grid](x, write_slots, pool, channel_scales, pool.shape[1], *sizes, **chained)


def change_basis(x: Tensor, channel_scales: Tensor, chained: Options, *, to_stored: bool) -> Tensor:
    (grid, sizes), group = _tiling(x), x.shape[1] // len(channel_scales)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    int8_kv.change_basis[grid](x, out, channel_scales, to_stored, group, *sizes, **chained)
    return out


def gather_decoded(pool: Tensor, slots: Tensor, out: Tensor) -> None:
    tokens, heads, dim = out.shape
    block_dim = next_power_of_2(dim)
    block_tokens = cdiv(_TILE_ELEMENTS, block_dim)
    launch = int8_kv.gather_decoded[cdiv(tokens, block_tokens), heads]
    launch(pool, slots, out, pool.shape[1], tokens, dim, block_tokens, block_dim)


def _tiling(x: Tensor) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The grid, and the constants from STRIDE to BLOCK_DIM."""
    rows, heads, dim = x.shape
    block_dim, rounds = next_power_of_2(dim), (dim & -dim).bit_length() - 1
    block_heads = min(next_power_of_2(heads), cdiv(_TILE_ELEMENTS, block_dim))
    return (rows, cdiv(heads, block_heads)), (x.stride(0), heads, dim, rounds, block_heads, block_dim)
