"""Sends rows to experts and back. A pair is a row and one of its experts, numbered row * top_k + rank."""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous


@triton.jit
def _in_top_groups(x, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr):
    """For each expert, whether its group of SIZE is among those whose two largest `x` sum highest."""
    expert, index = tl.arange(0, x.shape[0])[None, :], tl.arange(0, BLOCK_GROUPS)
    belongs = expert // SIZE == index[:, None]
    members = tl.where(belongs, x[None, :], float("-inf"))
    best = tl.max(members, 1)
    best_at = tl.min(tl.where(members == best[:, None], expert, x.shape[0]), 1)
    worth = best + tl.max(tl.where(expert == best_at[:, None], float("-inf"), members), 1)
    ours, theirs = worth[:, None], worth[None, :]
    beaten = (theirs > ours) | ((theirs == ours) & (index[None, :] < index[:, None]))
    is_top = tl.sum(beaten.to(tl.int32), 1) < TOP_GROUPS
    return tl.max((belongs & is_top[:, None]).to(tl.int32), 0) == 1


@triton.jit
def choose(
    logits,
    sigmoid_bias,
    scales,
    chosen,
    shares,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RESCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows. Writes each pair's expert and share, as an `interface.Routing` says."""
    follow_previous(CHAINED)
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    if sigmoid_bias is None:
        weights = tl.exp(x - tl.max(x))
        weights /= tl.sum(weights)
    else:
        weights = tl.sigmoid(x)
        x = weights + tl.load(sigmoid_bias + expert, expert < EXPERTS, float("-inf"))
    x = tl.where(x == x, x, float("inf"))
    if TOP_GROUPS < GROUPS:
        x = tl.where(_in_top_groups(x, EXPERTS // GROUPS, TOP_GROUPS, BLOCK_GROUPS), x, float("-inf"))
    rank = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in range(TOP_K):
        left = rank == TOP_K
        best = tl.max(tl.where(left, x, float("-inf")))
        rank = tl.where(expert == tl.min(tl.where(left & (x == best), expert, BLOCK)), place, rank)
    won = rank < TOP_K
    if RESCALE:
        weights /= tl.sum(tl.where(won, weights, 0.0)) + 1e-20
    if scales is not None:
        weights *= tl.load(scales + expert, won, 0.0)
    tl.store(chosen + row * TOP_K + rank, expert, won)
    tl.store(shares + row * TOP_K + rank, weights, won)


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
