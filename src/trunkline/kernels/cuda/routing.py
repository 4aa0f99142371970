"""Sends rows to experts and back. A pair is a row and one of its experts, numbered row * top_k + rank."""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous


@triton.jit
def choose(
    logits,
    chosen,
    shares,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RESCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows. Writes each pair's expert and share."""
    follow_previous(CHAINED)
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x))
    x = tl.where(x == x, x, float("inf"))
    rank = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in range(TOP_K):
        left = rank == TOP_K
        best = tl.max(tl.where(left, x, float("-inf")))
        rank = tl.where(expert == tl.min(tl.where(left & (x == best), expert, BLOCK)), place, rank)
    won = rank < TOP_K
    if RESCALE:
        weights = tl.where(won, weights, 0.0)
    tl.store(chosen + row * TOP_K + rank, expert, won)
    tl.store(shares + row * TOP_K + rank, weights / tl.sum(weights), won)


@triton.jit(do_not_specialize=["pairs"])
def group(chosen, order, tiles, pairs, TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Grid: experts. Sorts the pairs by expert, and cuts them into tiles: expert, start and end in `order`.

    Each expert gets one tile more than the multiples of TILE_ROWS that its pairs pass, which may stay empty.
    So it needs only the count of pairs before its own, and there are always pairs // TILE_ROWS + experts.
    """
    follow_previous(CHAINED)
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        earlier += (tl.load(chosen + first + lane, first + lane < pairs, expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, BLOCK):
        own = (tl.load(chosen + first + lane, first + lane < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, first + lane, own != 0)
        end += tl.sum(own)
    for index in range(end // TILE_ROWS - start // TILE_ROWS + 1):
        tile = tiles + 3 * (start // TILE_ROWS + expert + index)
        tl.store(tile, expert)
        tl.store(tile + 1, start + index * TILE_ROWS)
        tl.store(tile + 2, end)


@triton.jit
def combine(
    results, shares, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    """Grid: rows, blocks of columns."""
    follow_previous(CHAINED)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mixed = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        result = tl.load(results + pair * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        mixed += result * tl.load(shares + pair)
    tl.store(out + row * WIDTH + column, mixed, column < WIDTH)
