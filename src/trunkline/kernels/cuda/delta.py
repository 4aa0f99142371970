"""The gated delta rule. `state_updates` describes the tables.

Short chains go row by row through `step`. Long ones go a chunk at a time, as matmuls. With S the state
before a chunk, d[i] the decay from there to row i, and D[i, j] that from row j to row i, the rows' deltas
U solve a triangular system whose matrix does not depend on S:

    (I + below_diagonal(beta * D * K K')) U = beta * (V - d * K S)
    O = d * Q S + (D * Q K') U
    S = d[-1] * S + (D[-1] * K)' U

So `prepare` inverts it for all chunks at once, `scan` is left with five matmuls a chunk, and `finish`
normalizes, since `scan` divides each head's values among programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous
from trunkline.kernels.cuda.convolution import if_slot, load_update
from trunkline.kernels.cuda.elementwise import softplus


class DeltaShape(NamedTuple):
    heads: int  # of values
    key_heads: int
    key_dim: int
    value_dim: int
    block_key: int
    block_value: int
    slot_stride: int
    tiled_heads: bool


@triton.jit
def _load_head(qkv, row, present, head, element, PART: tl.constexpr, S: tl.constexpr):
    """Of a value head's queries (part 0), keys (1) or values (2)."""
    KEYS: tl.constexpr = S.key_heads * S.key_dim
    qkv += row.to(tl.int64) * (2 * KEYS + S.heads * S.value_dim) + PART * KEYS + element
    if PART == 2:
        found = tl.load(qkv + head * S.value_dim, present & (element < S.value_dim), 0.0)
    else:
        key_head = head % S.key_heads if S.tiled_heads else head // (S.heads // S.key_heads)
        found = tl.load(qkv + key_head * S.key_dim, present & (element < S.key_dim), 0.0)
    return found.to(tl.float32)


@triton.jit
def _inverse_length(x):
    return tl.rsqrt(tl.sum(x * x, -1) + 1e-6)


@triton.jit
def _load_gates(gates, decay_rate, decay_bias, row, present, head, S: tl.constexpr):
    """Beta, and the decay's logarithm. Both are 0 for absent rows, which then change nothing."""
    gates += row.to(tl.int64) * 2 * S.heads + head
    beta = tl.sigmoid(tl.load(gates, present, 0.0).to(tl.float32))
    a = tl.load(gates + S.heads, present, 0.0).to(tl.float32) + tl.load(decay_bias + head)
    return tl.where(present, beta, 0.0), tl.where(present, -tl.load(decay_rate + head) * softplus(a), 0.0)


@triton.jit
def _state_of(states, head, column, S: tl.constexpr):
    """Pointers to some columns of a head's state in slot 0, and their mask."""
    key = tl.arange(0, S.block_key)[:, None]
    pointers = states + (head * S.key_dim + key) * S.value_dim + column[None, :]
    return pointers, (key < S.key_dim) & (column[None, :] < S.value_dim)


@triton.jit
def _store_normalized(out, mixed, z, norm, eps, at, inside, element, S: tl.constexpr):
    gate = tl.load(z + at, inside, 0.0).to(tl.float32)
    mixed *= tl.rsqrt(tl.sum(mixed * mixed, -1, keep_dims=True) / S.value_dim + eps)
    weight = tl.load(norm + element, element < S.value_dim, 0.0)
    tl.store(out + at, mixed * weight * gate * tl.sigmoid(gate), inside)


@triton.jit(do_not_specialize_on_alignment=["updates", "chains"])
def step(
    qkv,
    gates,
    z,
    decay_rate,
    decay_bias,
    norm,
    eps,
    states,
    out,
    updates,
    chains,
    S: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: short chains, value heads."""
    follow_previous(CHAINED)
    chain, head = chains + 2 * tl.program_id(0), tl.program_id(1)
    key, column = tl.arange(0, S.block_key), tl.arange(0, S.block_value)
    pointers, in_state = _state_of(states, head, column, S)
    source = load_update(updates, tl.load(chain))[2]
    state = tl.load(pointers + source * S.slot_stride, if_slot(source, in_state), 0.0)
    tl.debug_barrier()  # a target may be the source
    for index in range(tl.load(chain), tl.load(chain + 1) + 1):
        first, end, _, target = load_update(updates, index)
        for offset in range(end - first):
            row = first + offset
            q = _load_head(qkv, row, key >= 0, head, key, 0, S)
            k = _load_head(qkv, row, key >= 0, head, key, 1, S)
            v = _load_head(qkv, row, column >= 0, head, column, 2, S)
            beta, log_decay = _load_gates(gates, decay_rate, decay_bias, row, row < end, head, S)
            q *= _inverse_length(q) * S.key_dim**-0.5
            k *= _inverse_length(k)
            state *= tl.exp(log_decay)
            state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
            at = (row.to(tl.int64) * S.heads + head) * S.value_dim + column
            mixed = tl.sum(q[:, None] * state, 0)
            _store_normalized(out, mixed, z, norm, eps, at, column < S.value_dim, column, S)
        tl.store(pointers + target * S.slot_stride, state, if_slot(target, in_state))


@triton.jit
def _invert(lower, CHUNK: tl.constexpr):
    """Of I + `lower`, by doubling inverted blocks on the diagonal. A power series fails on like keys."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in range(1, CHUNK.bit_length() - 1):
        joining = tl.dot(tl.where((i ^ j) >> level == 1, lower, 0.0), inverse, input_precision="tf32x3")
        inverse -= tl.dot(inverse, joining, input_precision="tf32x3")
    return inverse


@triton.jit
def _prepared(scratch, chunk, head, CHUNK: tl.constexpr, S: tl.constexpr):
    """Pointers to what `prepare` leaves for a chunk: two squares, and the first of four vectors."""
    lane = tl.arange(0, CHUNK)
    scratch += (chunk.to(tl.int64) * S.heads + head) * (2 * CHUNK + 4) * CHUNK
    square = scratch + lane[:, None] * CHUNK + lane[None, :]
    return square, square + CHUNK * CHUNK, scratch + 2 * CHUNK * CHUNK


@triton.jit(do_not_specialize_on_alignment=["chunks"])
def prepare(
    qkv,
    gates,
    decay_rate,
    decay_bias,
    scratch,
    chunks,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Grid: chunks, value heads. Queries and keys stay as they are: their lengths go into the factors."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    lane, key = tl.arange(0, CHUNK), tl.arange(0, S.block_key)[None, :]
    row = tl.load(chunks + 2 * chunk) + lane
    present = row < tl.load(chunks + 2 * chunk + 1)
    q = _load_head(qkv, row[:, None], present[:, None], head, key, 0, S)
    k = _load_head(qkv, row[:, None], present[:, None], head, key, 1, S)
    beta, log_decay = _load_gates(gates, decay_rate, decay_bias, row, present, head, S)
    # The zeros of a triangular matrix would carry a row's NaN to the rows before it. So a broken row is left
    # out here, and marked for `scan` in its factor.
    whole = (tl.sum(k * k, 1) + beta < float("inf")) & (log_decay <= 0)
    k, beta, log_decay = (
        tl.where(whole[:, None], k, 0.0),
        tl.where(whole, beta, 0.0),
        tl.where(whole, log_decay, 0.0),
    )
    q_scale, k_scale = _inverse_length(q) * S.key_dim**-0.5, _inverse_length(k)

    i, j = lane[:, None], lane[None, :]
    # Each is summed afresh: differences of one running sum would lose small decays behind a large one.
    between = tl.exp(tl.cumsum(tl.where(i > j, log_decay[:, None], 0.0), 0)) * k_scale[None, :]
    overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * (beta * k_scale)[:, None]
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between * q_scale[:, None]
    decay = tl.exp(tl.cumsum(log_decay, 0))

    solver, mixer, factors = _prepared(scratch, chunk, head, CHUNK, S)
    tl.store(solver, _invert(tl.where(i > j, overlaps, 0.0), CHUNK) * beta[None, :])
    tl.store(mixer, tl.where(i >= j, scores, 0.0))
    tl.store(factors + lane, decay * q_scale)
    tl.store(factors + CHUNK + lane, tl.where(whole, decay * k_scale, float("nan")))
    tl.store(factors + 2 * CHUNK + lane, tl.sum(tl.where(i == CHUNK - 1, between, 0.0), 0))
    tl.store(factors + 3 * CHUNK + lane, decay)


@triton.jit(do_not_specialize_on_alignment=["updates", "chains"])
def scan(
    qkv,
    scratch,
    states,
    mixed,
    updates,
    chains,
    S: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: long chains, value heads, blocks of a head's values."""
    chain, head = chains + 3 * tl.program_id(0), tl.program_id(1)
    lane, key = tl.arange(0, CHUNK)[:, None], tl.arange(0, S.block_key)[None, :]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pointers, in_state = _state_of(states, head, column, S)
    source, chunk = load_update(updates, tl.load(chain))[2], tl.load(chain + 2)
    state = tl.load(pointers + source * S.slot_stride, if_slot(source, in_state), 0.0)
    tl.debug_barrier()  # a target may be the source
    for index in range(tl.load(chain), tl.load(chain + 1) + 1):
        first, end, _, target = load_update(updates, index)
        for start in range(first, end, CHUNK):
            row = start + lane
            q = _load_head(qkv, row, row < end, head, key, 0, S)
            k = _load_head(qkv, row, row < end, head, key, 1, S)
            v = _load_head(qkv, row, row < end, head, column[None, :], 2, S)
            solver, mixer, factors = _prepared(scratch, chunk, head, CHUNK, S)
            v -= tl.dot(k, state, input_precision=PRECISION) * tl.load(factors + CHUNK + lane)
            # A broken row spoils those from it on, and no earlier one.
            whole = lane < tl.min(tl.where(tl.abs(v) < float("inf"), CHUNK, lane), 0, keep_dims=True)
            deltas = tl.dot(tl.load(solver), tl.where(whole, v, 0.0), input_precision=PRECISION)
            result = tl.dot(q, state, input_precision=PRECISION) * tl.load(factors + lane)
            result = tl.dot(tl.load(mixer), deltas, result, input_precision=PRECISION)
            result, deltas = tl.where(whole, result, float("nan")), tl.where(whole, deltas, float("nan"))
            at = (row.to(tl.int64) * S.heads + head) * S.value_dim + column[None, :]
            tl.store(mixed + at, result, (row < end) & (column[None, :] < S.value_dim))
            deltas *= tl.load(factors + 2 * CHUNK + lane)
            state *= tl.load(factors + 4 * CHUNK - 1)
            state += tl.dot(tl.trans(k), deltas, input_precision=PRECISION)
            chunk += 1
        tl.store(pointers + target * S.slot_stride, state, if_slot(target, in_state))


@triton.jit(do_not_specialize_on_alignment=["chunks"])
def finish(mixed, z, norm, eps, out, chunks, S: tl.constexpr, CHUNK: tl.constexpr):
    """Grid: chunks, value heads."""
    chunk = chunks + 2 * tl.program_id(0)
    row, column = tl.load(chunk) + tl.arange(0, CHUNK)[:, None], tl.arange(0, S.block_value)[None, :]
    inside = (row < tl.load(chunk + 1)) & (column < S.value_dim)
    at = (row.to(tl.int64) * S.heads + tl.program_id(1)) * S.value_dim + column
    _store_normalized(out, tl.load(mixed + at, inside, 0.0), z, norm, eps, at, inside, column, S)
