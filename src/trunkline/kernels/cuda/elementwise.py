"""The small operations between matmuls, each one pass over memory."""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous
from trunkline.kernels.cuda.quantization import GROUP_INPUTS

GROUP = tl.constexpr(GROUP_INPUTS)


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
def clamped(x, least, most):
    """Unlike tl.minimum and tl.maximum, it keeps NaN."""
    return tl.where(x < least, least, tl.where(x > most, most, x))


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away most of a slow decay.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, series, tl.log(1 + small))


@triton.jit
def activated(gate, up, KIND: tl.constexpr, SHARPNESS: tl.constexpr, LIMIT: tl.constexpr):
    """The constants are the fields of an `interface.Activation`. `gate` is None if it has none."""
    if KIND == "squared_relu":
        return tl.where(up < 0, 0.0, up * up)
    elif KIND == "clamped_silu":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        return gate * tl.sigmoid(SHARPNESS * gate) * (clamped(up, -LIMIT, LIMIT) + 1)
    elif KIND == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        return gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        return gate * tl.sigmoid(gate) * up


@triton.jit
def activate(
    gate_up,
    out,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    SHARPNESS: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows, blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    follow_previous(CHAINED)
    if GATED:
        gate = tl.load(gate_up + row * 2 * WIDTH + column, inside).to(tl.float32)
        up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, inside).to(tl.float32)
    else:
        gate = None
        up = tl.load(gate_up + row * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, activated(gate, up, KIND, SHARPNESS, LIMIT), inside)


@triton.jit(do_not_specialize_on_alignment=["rows"])
def widen(values, scales, rows, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: rows of `out`, blocks of columns. `rows` says which of an int8 matrix's; None is all."""
    target = tl.program_id(0).to(tl.int64)
    source = target if rows is None else tl.load(rows + target).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(values + source * WIDTH + column, column < WIDTH).to(tl.float32)
    groups = scales.groups + source * ((WIDTH + GROUP - 1) // GROUP)
    found *= tl.load(groups + column // GROUP, column < WIDTH).to(tl.float32)
    found *= tl.load(scales.channels + column, column < WIDTH).to(tl.float32)
    tl.store(out + target * WIDTH + column, found * tl.load(scales.rows + source), column < WIDTH)


@triton.jit
def _normalized(
    x,
    scale,
    query_norm,
    key_norm,
    value_norm,
    head,
    element,
    inside,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
):
    element = tl.broadcast_to(element, x.shape)
    weight = tl.where(
        head < HEADS, tl.load(query_norm + element, inside), tl.load(key_norm + element, inside)
    )
    value = x if value_norm is None else x * scale * tl.load(value_norm + element, inside)
    return tl.where(head < HEADS + KV_HEADS, x * scale * weight, value)


@triton.jit(do_not_specialize=["pool_slots"], do_not_specialize_on_alignment=["write_slots"])
def rotate_and_store(
    qkv,
    rotation,
    write_slots,
    keys,
    values,
    pool_slots,
    query_norm,
    key_norm,
    value_norm,
    eps,
    TURNED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows, blocks of `qkv`'s heads. Queries are rotated where they lie.

    The norms may be None, or that of values alone. With no KV_HEADS, nothing is stored. If `keys` is None,
    keys and values are left where they lie too.
    """
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    element = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (element < HALF)
    # Elements that do not turn are paired too, and go through a rotation by nothing.
    low_at, gap = element, HALF
    if TURNED > 0 and TURNED < DIM:
        low_at = tl.where(element < TURNED // 2, element, element + TURNED // 2)
        gap = tl.where(element < TURNED // 2, TURNED // 2, HALF - TURNED // 2)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + low_at
    follow_previous(CHAINED)
    if keys is not None:
        slot = tl.load(write_slots + row)[None, None]
    cos, sin = 1.0, 0.0
    if TURNED > 0:
        cos = tl.load(rotation + row * TURNED + element, element < TURNED // 2, 1.0)
        sin = tl.load(rotation + row * TURNED + TURNED // 2 + element, element < TURNED // 2, 0.0)
    low = tl.load(source, inside).to(tl.float32)
    high = tl.load(source + gap, inside).to(tl.float32)
    if query_norm is not None:
        squares = tl.sum(tl.where(inside, low * low + high * high, 0.0), 1, keep_dims=True)
        scale = tl.rsqrt(squares / DIM + eps)
        low = _normalized(low, scale, query_norm, key_norm, value_norm, head, low_at, inside, HEADS, KV_HEADS)
        high = _normalized(
            high, scale, query_norm, key_norm, value_norm, head, low_at + gap, inside, HEADS, KV_HEADS
        )
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin

    is_query = inside & (head < HEADS)
    tl.store(source, turned_low, is_query)
    tl.store(source + gap, turned_high, is_query)
    if keys is None and KV_HEADS > 0:
        is_kv, is_value = inside & (head >= HEADS), head >= HEADS + KV_HEADS
        tl.store(source, tl.where(is_value, low, turned_low), is_kv)
        tl.store(source + gap, tl.where(is_value, high, turned_high), is_kv)
    elif KV_HEADS > 0:
        is_key = inside & (head >= HEADS) & (head < HEADS + KV_HEADS) & (slot >= 0)
        key = keys + ((head - HEADS).to(tl.int64) * pool_slots + slot) * DIM + low_at
        tl.store(key, turned_low, is_key)
        tl.store(key + gap, turned_high, is_key)
        is_value = inside & (head >= HEADS + KV_HEADS) & (slot >= 0)
        value = values + ((head - HEADS - KV_HEADS).to(tl.int64) * pool_slots + slot) * DIM + low_at
        tl.store(value, low, is_value)
        tl.store(value + gap, high, is_value)


@triton.jit(do_not_specialize_on_alignment=["write_slots"])
def store_keys(x, write_slots, keys, DIM: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Grid: rows."""
    follow_previous(CHAINED)
    row, element = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot = tl.load(write_slots + row).to(tl.int64)
    if slot >= 0:
        tl.store(keys + slot * DIM + element, tl.load(x + row * DIM + element, element < DIM), element < DIM)


@triton.jit(do_not_specialize=["pool_slots", "planes"], do_not_specialize_on_alignment=["slots"])
def move_slots(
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
