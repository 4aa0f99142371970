"""Mamba-2's scan. `state_updates` describes the tables.

Short chains go row by row through `step`. Long ones go through `scan` a chunk at a time, as matmuls. With S
the state before a chunk, d[i] the decay from there to row i, and D[i, j] that from row j to row i times
row j's step:

    Y = d * C S + (D * C B') X
    S = d[-1] * S + B' (D[-1] * X)

Both leave Y in float32 for `finish`, whose norm spans the heads of a group.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.cuda.chaining import follow_previous
from trunkline.kernels.cuda.convolution import if_slot, load_update
from trunkline.kernels.cuda.elementwise import clamped, softplus


class ScanShape(NamedTuple):
    heads: int
    groups: int
    state_dim: int
    head_dim: int
    block_state: int
    slot_stride: int


class HeadWeights(NamedTuple):
    """The fields of `interface.MambaWeights` that the recurrence reads."""

    decay_rate: Tensor
    step_bias: Tensor
    skip: Tensor
    least_step: float
    most_step: float


@triton.jit
def _load_inputs(xbc, row, present, head, column, element, S: tl.constexpr):
    """Some columns of a head's x, and its group's B and C."""
    INNER: tl.constexpr = S.heads * S.head_dim
    SHARED: tl.constexpr = S.groups * S.state_dim
    xbc += row.to(tl.int64) * (INNER + 2 * SHARED)
    x = tl.load(xbc + head * S.head_dim + column, tl.where(present, column, S.head_dim) < S.head_dim, 0.0)
    group = xbc + INNER + head // (S.heads // S.groups) * S.state_dim + element
    inside = tl.where(present, element, S.state_dim) < S.state_dim
    b, c = tl.load(group, inside, 0.0), tl.load(group + SHARED, inside, 0.0)
    return x.to(tl.float32), b.to(tl.float32), c.to(tl.float32)


@triton.jit
def _load_steps(steps, weights, row, present, head, S: tl.constexpr):
    """The step, and the decay's logarithm. Both are 0 for absent rows, which then change nothing."""
    found = tl.load(steps + row.to(tl.int64) * S.heads + head, present, 0.0).to(tl.float32)
    size = clamped(softplus(found + tl.load(weights.step_bias + head)), weights.least_step, weights.most_step)
    size = tl.where(present, size, 0.0)
    return size, -tl.load(weights.decay_rate + head) * size


@triton.jit
def _state_of(states, head, column, S: tl.constexpr):
    """Pointers to some columns of a head's state in slot 0, and their mask."""
    element = tl.arange(0, S.block_state)[:, None]
    pointers = states + (head * S.state_dim + element) * S.head_dim + column[None, :]
    return pointers, (element < S.state_dim) & (column[None, :] < S.head_dim)


@triton.jit(do_not_specialize_on_alignment=["updates", "chains"])
def step(
    xbc,
    steps,
    weights,
    states,
    mixed,
    updates,
    chains,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: short chains, heads, blocks of a head."""
    follow_previous(CHAINED)
    chain, head = chains + 2 * tl.program_id(0), tl.program_id(1)
    element, column = tl.arange(0, S.block_state), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pointers, in_state = _state_of(states, head, column, S)
    source, skip = load_update(updates, tl.load(chain))[2], tl.load(weights.skip + head)
    state = tl.load(pointers + source * S.slot_stride, if_slot(source, in_state), 0.0)
    tl.debug_barrier()  # a target may be the source
    for index in range(tl.load(chain), tl.load(chain + 1) + 1):
        first, end, _, target = load_update(updates, index)
        for offset in range(end - first):
            row = first + offset
            x, b, c = _load_inputs(xbc, row, row < end, head, column, element, S)
            size, log_decay = _load_steps(steps, weights, row, row < end, head, S)
            state = state * tl.exp(log_decay) + b[:, None] * (size * x)[None, :]
            at = (row.to(tl.int64) * S.heads + head) * S.head_dim + column
            tl.store(mixed + at, tl.sum(c[:, None] * state, 0) + skip * x, column < S.head_dim)
        tl.store(pointers + target * S.slot_stride, state, if_slot(target, in_state))


@triton.jit(do_not_specialize_on_alignment=["updates", "chains"])
def scan(
    xbc,
    steps,
    weights,
    states,
    mixed,
    updates,
    chains,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Grid: long chains, heads, blocks of a head."""
    chain, head = chains + 3 * tl.program_id(0), tl.program_id(1)
    lane, element = tl.arange(0, CHUNK), tl.arange(0, S.block_state)[None, :]
    i, j = lane[:, None], lane[None, :]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pointers, in_state = _state_of(states, head, column, S)
    source, skip = load_update(updates, tl.load(chain))[2], tl.load(weights.skip + head)
    state = tl.load(pointers + source * S.slot_stride, if_slot(source, in_state), 0.0)
    tl.debug_barrier()  # a target may be the source
    for index in range(tl.load(chain), tl.load(chain + 1) + 1):
        first, end, _, target = load_update(updates, index)
        for start in range(first, end, CHUNK):
            row = start + i
            x, b, c = _load_inputs(xbc, row, row < end, head, column[None, :], element, S)
            size, log_decay = _load_steps(steps, weights, start + lane, start + lane < end, head, S)
            # Summed afresh: differences of one running sum would lose small decays behind a large one.
            between = tl.exp(tl.cumsum(tl.where(i > j, log_decay[:, None], 0.0), 0)) * size[None, :]
            mixer = tl.where(i >= j, tl.dot(c, tl.trans(b), input_precision=PRECISION) * between, 0.0)
            # The zeros of a triangular matrix would carry a row's NaN to the rows before it.
            whole = i < tl.min(tl.where(tl.abs(x) < float("inf"), CHUNK, i), 0, keep_dims=True)
            result = tl.dot(c, state, input_precision=PRECISION) * tl.exp(tl.cumsum(log_decay, 0))[:, None]
            result = tl.dot(mixer, tl.where(whole, x, 0.0), result, input_precision=PRECISION)
            result = tl.where(whole, result + skip * x, float("nan"))
            at = (row.to(tl.int64) * S.heads + head) * S.head_dim + column[None, :]
            tl.store(mixed + at, result, (row < end) & (column[None, :] < S.head_dim))
            written = x * tl.sum(tl.where(i == CHUNK - 1, between, 0.0), 0)[:, None]
            state *= tl.exp(tl.sum(log_decay))
            state += tl.dot(tl.trans(b), written, input_precision=PRECISION)
        tl.store(pointers + target * S.slot_stride, state, if_slot(target, in_state))


@triton.jit
def finish(
    mixed,
    z,
    norm,
    eps,
    out,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: rows, groups. The gate, and then the norm."""
    group, column = tl.program_id(1), tl.arange(0, BLOCK)
    at, inside = (tl.program_id(0).to(tl.int64) * GROUPS + group) * WIDTH + column, column < WIDTH
    weight = tl.load(norm + group * WIDTH + column, inside)
    follow_previous(CHAINED)
    gate = tl.load(z + at, inside, 0.0).to(tl.float32)
    y = tl.load(mixed + at, inside, 0.0) * gate * tl.sigmoid(gate)
    tl.store(out + at, y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * weight, inside)
