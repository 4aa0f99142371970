"""The small operations between matmuls, each one pass over memory."""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous


@triton.jit
def add_and_normalize(
    residual, update, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    """Grid: rows. `update` may be None."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, inside)
    follow_previous(CHAINED)
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, inside)


@triton.jit
def gated(gate, up):
    return gate * tl.sigmoid(gate) * up


@triton.jit
def activate(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Grid: rows, blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    follow_previous(CHAINED)
    gate = tl.load(gate_up + row * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, gated(gate, up), inside)


@triton.jit(do_not_specialize=["pool_slots"], do_not_specialize_on_alignment=["write_slots"])
def rotate_and_store(
    qkv,
    rotation,
    write_slots,
    keys,
    values,
    pool_slots,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows, blocks of `qkv`'s heads. Queries are rotated where they lie."""
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    element = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (element < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + element
    follow_previous(CHAINED)
    slot = tl.load(write_slots + row)[None, None]
    cos = tl.load(rotation + row * DIM + element, element < HALF)
    sin = tl.load(rotation + row * DIM + HALF + element, element < HALF)
    low = tl.load(source, inside).to(tl.float32)
    high = tl.load(source + HALF, inside).to(tl.float32)
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin

    is_query = inside & (head < HEADS)
    tl.store(source, turned_low, is_query)
    tl.store(source + HALF, turned_high, is_query)
    is_key = inside & (head >= HEADS) & (head < HEADS + KV_HEADS) & (slot >= 0)
    key = keys + ((head - HEADS).to(tl.int64) * pool_slots + slot) * DIM + element
    tl.store(key, turned_low, is_key)
    tl.store(key + HALF, turned_high, is_key)
    is_value = inside & (head >= HEADS + KV_HEADS) & (slot >= 0)
    value = values + ((head - HEADS - KV_HEADS).to(tl.int64) * pool_slots + slot) * DIM + element
    tl.store(value, low, is_value)
    tl.store(value + HALF, high, is_value)


@triton.jit(do_not_specialize=["pool_slots", "planes"], do_not_specialize_on_alignment=["slots"])
def move_rows(
    pool,
    slots,
    rows,
    pool_slots,
    planes,
    TO_POOL: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_PLANES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Grid: tokens, blocks of planes."""
    token = tl.program_id(0).to(tl.int64)
    plane = (tl.program_id(1) * BLOCK_PLANES + tl.arange(0, BLOCK_PLANES)).to(tl.int64)[:, None]
    element = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (plane < planes) & (element < DIM)
    in_pool = pool + (plane * pool_slots + tl.load(slots + token)) * DIM + element
    in_rows = rows + (token * planes + plane) * DIM + element
    if TO_POOL:
        tl.store(in_pool, tl.load(in_rows, inside), inside)
    else:
        tl.store(in_rows, tl.load(in_pool, inside), inside)
