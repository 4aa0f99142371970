"""A short causal convolution whose state is its last inputs. `state_updates` describes the tables."""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous


@triton.jit
def load_update(updates, index):
    entry = updates + 4 * index
    source, target = tl.load(entry + 2).to(tl.int64), tl.load(entry + 3).to(tl.int64)
    return tl.load(entry), tl.load(entry + 1), source, target


@triton.jit
def if_slot(slot, mask):
    """`mask & (slot >= 0)`, which newer interpreters give the wrong type when `slot` is a scalar."""
    return tl.where(mask, slot, -1) >= 0


@triton.jit
def _inputs(
    x,
    tails,
    row,
    inside,
    first,
    source,
    SLOT_STRIDE,
    TAIL: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATED: tl.constexpr,
):
    """Rows from `first` on come from `x`, and those before from the source's tail."""
    fresh = inside & (row >= first)
    if GATED:
        x += row.to(tl.int64) * 3 * CHANNELS
        found = tl.load(x, fresh, 0.0).to(tl.float32) * tl.load(x + 2 * CHANNELS, fresh, 0.0).to(tl.float32)
    else:
        found = tl.load(x + row.to(tl.int64) * CHANNELS, fresh, 0.0).to(tl.float32)
    kept = tails + source * SLOT_STRIDE + (row - first + TAIL) * CHANNELS
    return found + tl.load(kept, if_slot(source, inside & (row < first)), 0.0)


@triton.jit(do_not_specialize_on_alignment=["updates", "tiles"])
def convolve(
    x,
    weight,
    bias,
    tails,
    out,
    updates,
    tiles,
    SLOT_STRIDE: tl.constexpr,
    TAIL: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: tiles, blocks of channels. Only a chain's first tile reads its source, and writes targets."""
    follow_previous(CHAINED)
    tile = tiles + 3 * tl.program_id(0)
    first_update, last_update, start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    origin, _, source, _ = load_update(updates, first_update)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x, tails = x + channel, tails + channel
    row = start + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < load_update(updates, last_update)[1]) & (channel < CHANNELS)
    sums = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(TAIL + 1):
        inputs = _inputs(
            x, tails, row - TAIL + tap, inside, origin, source, SLOT_STRIDE, TAIL, CHANNELS, GATED
        )
        sums += inputs * tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
    if bias is not None:
        sums += tl.load(bias + channel, channel < CHANNELS, 0.0)
    if GATED:
        sums *= tl.load(x + (row.to(tl.int64) * 3 + 1) * CHANNELS, inside, 0.0).to(tl.float32)
    else:
        sums *= tl.sigmoid(sums)
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, sums, inside)

    if start == origin:
        age = tl.arange(0, 4)[:, None]
        in_tail = (age < TAIL) & (channel < CHANNELS)
        for index in range(first_update, last_update + 1):
            first, end, before, target = load_update(updates, index)
            tail = _inputs(
                x, tails, end - TAIL + age, in_tail, first, before, SLOT_STRIDE, TAIL, CHANNELS, GATED
            )
            tl.debug_barrier()  # the target may be the source, and is the next update's
            tl.store(tails + target * SLOT_STRIDE + age * CHANNELS, tail, if_slot(target, in_tail))
            tl.debug_barrier()
