"""Launches the kernels of recurrent layers."""

import torch
from torch import Tensor

from trunkline.kernels.cuda import convolution, delta
from trunkline.kernels.cuda.chaining import Options
from trunkline.kernels.cuda.state_updates import CHUNK_ROWS, TILE_ROWS, StateUpdateTables
from trunkline.kernels.cuda.tuning import block_dim, cdiv
from trunkline.kernels.interface import DeltaWeights

_BLOCK_CHANNELS = 128
_BLOCK_VALUES = 32


def convolve(
    x: Tensor, weight: Tensor, tails: Tensor, plan: StateUpdateTables[Tensor], gated: bool, chained: Options
) -> Tensor:
    _, tail, channels = tails.shape
    out = x.new_empty(len(x), channels)
    sizes = tails.stride(0), tail, channels, gated, TILE_ROWS, _BLOCK_CHANNELS
    convolution.convolve[len(plan.tiles), cdiv(channels, _BLOCK_CHANNELS)](
        x, weight, tails, out, plan.updates, plan.tiles, *sizes, **chained
    )
    return out


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    z: Tensor,
    weights: DeltaWeights,
    states: Tensor,
    plan: StateUpdateTables[Tensor],
    chained: Options,
) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    key_heads = (qkv.shape[1] - z.shape[1]) // (2 * key_dim)
    blocks = block_dim(key_dim), block_dim(value_dim)
    shape = delta.DeltaShape(heads, key_heads, key_dim, value_dim, *blocks, states.stride(0))
    out = torch.empty_like(z)
    if len(plan.stepped):
        delta.step[len(plan.stepped), heads](
            qkv, gates, z, *weights, states, out, plan.updates, plan.stepped, shape, num_warps=8, **chained
        )
    if len(plan.chunked):
        scratch = states.new_empty(len(plan.chunks), heads, 2 * CHUNK_ROWS + 4, CHUNK_ROWS)
        mixed, block = states.new_empty(z.shape), min(_BLOCK_VALUES, shape.block_value)
        sizes = shape, CHUNK_ROWS, "tf32" if qkv.itemsize == 2 else "tf32x3"
        each_chunk = len(plan.chunks), heads
        delta.prepare[each_chunk](
            qkv, gates, weights.decay_rate, weights.decay_bias, scratch, plan.chunks, *sizes
        )
        delta.scan[len(plan.chunked), heads, cdiv(value_dim, block)](
            qkv, scratch, states, mixed, plan.updates, plan.chunked, *sizes, block, num_stages=2
        )
        delta.finish[each_chunk](mixed, z, weights.norm, weights.eps, out, plan.chunks, shape, CHUNK_ROWS)
    return out
