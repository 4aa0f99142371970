"""Writes and reads int8 keys and values, in the format that `interface.ChannelScales` describes.

Attention runs in the stored basis. So queries are put into it before, and results are taken out of it after.
"""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous
from trunkline.kernels.interface import SCALE_BYTES, TRIED_PEAKS

_SCALE_BYTES = tl.constexpr(SCALE_BYTES)
_TRIED_PEAKS = tl.constexpr(len(TRIED_PEAKS))
_HIGHEST_PEAK, _PEAK_STEP = tl.constexpr(TRIED_PEAKS[0]), tl.constexpr(TRIED_PEAKS[0] - TRIED_PEAKS[1])
_LEAST_LARGEST = tl.constexpr(2.0**-100)  # so that a head of zeros has a scale too


@triton.jit
def _hadamard(x, ROUNDS: tl.constexpr):
    """Of each row of `x`, in blocks of 2 ** ROUNDS."""
    element = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for done in tl.static_range(ROUNDS):
        other = tl.gather(x, element ^ (1 << done), 1)
        x = tl.where((element & (1 << done)) == 0, other + x, other - x)
    return x * 0.5 ** (ROUNDS / 2)


@triton.jit
def _best_peaks(x):
    """For each row of `x`, whose largest magnitude is 1."""
    best = tl.full((x.shape[0], 1), _HIGHEST_PEAK, tl.float32)
    least = tl.full((x.shape[0], 1), float("inf"), tl.float32)
    for tried in tl.static_range(_TRIED_PEAKS):
        peak = _HIGHEST_PEAK - tried * _PEAK_STEP
        errors = tl.floor(x * peak + 0.5) * (1 / peak) - x
        error = tl.sum(errors * errors, 1, keep_dims=True)
        best, least = tl.where(error < least, peak, best), tl.minimum(error, least)
    return best


@triton.jit
def _scale_pointers(rows, DIM: tl.constexpr):
    return (rows + DIM).to(tl.pointer_type(tl.float32))


@triton.jit
def load_heads(plane, slot, present, DIM: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr):
    """Some elements of each slot's head, in float32 and in the stored basis. `present` may be None."""
    rows = tl.multiple_of(plane + slot.to(tl.int64) * (DIM + _SCALE_BYTES), _SCALE_BYTES)
    element = START + tl.arange(0, WIDTH)[None, :]
    if present is None:
        codes = tl.load(rows[:, None] + element, element < DIM, 0)
        scales = tl.load(_scale_pointers(rows, DIM))
    else:
        codes = tl.load(rows[:, None] + element, present[:, None] & (element < DIM), 0)
        scales = tl.load(_scale_pointers(rows, DIM), present, 0.0)
    return codes.to(tl.float32) * scales[:, None]


@triton.jit(do_not_specialize=["pool_slots"], do_not_specialize_on_alignment=["write_slots", "pool"])
def encode(
    source,
    write_slots,
    pool,
    channel_scales,
    pool_slots,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows, blocks of heads."""
    row, element = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    inside = (head < HEADS) & (element < DIM)
    divisors = tl.load(channel_scales + head * DIM + element, inside, 1.0)
    follow_previous(CHAINED)
    slot = tl.load(write_slots + row)
    if slot >= 0:
        x = tl.load(source + row * STRIDE + head * DIM + element, inside, 0.0).to(tl.float32)
        x = _hadamard(x / divisors, ROUNDS)
        is_finite = tl.abs(x) < float("inf")
        largest = tl.max(tl.where(is_finite, tl.abs(x), float("inf")), 1, keep_dims=True)
        largest = tl.maximum(largest, _LEAST_LARGEST)
        x = tl.where(is_finite, x, 0.0) / largest
        peak = _best_peaks(x)
        target = pool + (head.to(tl.int64) * pool_slots + slot) * (DIM + _SCALE_BYTES)
        tl.store(target + element, tl.floor(x * peak + 0.5).to(tl.int8), inside)
        scale = tl.where(largest < float("inf"), largest / peak, float("nan"))
        tl.store(_scale_pointers(target, DIM), scale, head < HEADS)


@triton.jit
def change_basis(
    source,
    out,
    channel_scales,
    TO_STORED: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows, blocks of query heads. For queries if TO_STORED, and otherwise for results."""
    row, element = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    inside = (head < HEADS) & (element < DIM)
    factors = tl.load(channel_scales + head // GROUP * DIM + element, inside, 0.0)
    follow_previous(CHAINED)
    x = tl.load(source + row * STRIDE + head * DIM + element, inside, 0.0).to(tl.float32)
    x = _hadamard(x * factors, ROUNDS) if TO_STORED else _hadamard(x, ROUNDS) * factors
    tl.store(out + (row * HEADS + head) * DIM + element, x, inside)


@triton.jit(do_not_specialize=["pool_slots", "tokens"], do_not_specialize_on_alignment=["slots", "pool"])
def gather_decoded(
    pool,
    slots,
    out,
    pool_slots,
    tokens,
    DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Grid: blocks of tokens, heads. Fills [tokens, heads, dim] with floats, still in the stored basis."""
    token, head = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS), tl.program_id(1).to(tl.int64)
    present, element = token < tokens, tl.arange(0, BLOCK_DIM)[None, :]
    plane = pool + head * pool_slots * (DIM + _SCALE_BYTES)
    found = load_heads(plane, tl.load(slots + token, present, 0), present, DIM, 0, BLOCK_DIM)
    target = out + (token.to(tl.int64)[:, None] * tl.num_programs(1) + head) * DIM + element
    tl.store(target, found, present[:, None] & (element < DIM))
