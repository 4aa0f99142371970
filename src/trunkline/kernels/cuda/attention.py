"""Attention through slots. One kernel serves prefill, split-key decode and shared prefixes.

`planning` cuts a step's reads into items and describes them in one int32 table. A row that one item
covers is written at once; the others leave partial results, which `merge` combines. Scores and
log-sum-exps are in base 2. A sink joins a row's softmax where its result is written, which happens once.

A tile's width is a power of two. So a head such as latent attention's is held in two tiles: its first
`LEAD` elements, and the rest. `values` is None where a slot's key is its value too, and is loaded once.
"""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous
from trunkline.kernels.cuda.int8_kv import load_heads
from trunkline.kernels.cuda.planning import ITEM_WORDS, MERGE_WORDS

_ITEM_WORDS = tl.constexpr(ITEM_WORDS)
_MERGE_WORDS = tl.constexpr(MERGE_WORDS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row which sees no key of an item gets weights of 0 instead of NaN.
_LOWEST_SCORE = tl.constexpr(-1e30)
_CAREFUL_KEYS = tl.constexpr(16)  # the fewest that tl.dot takes, so that a rare path claims few registers


@triton.jit
def _load_slots(plane, slot, present, query, DIM: tl.constexpr, START: tl.constexpr):
    """A tile of each slot's elements from START on, with the width and the dtype of `query`."""
    WIDTH: tl.constexpr = query.shape[1]
    element = START + tl.arange(0, WIDTH)[None, :]
    pointers = plane + slot.to(tl.int64)[:, None] * DIM + element
    if plane.dtype.element_ty == tl.int8:
        return load_heads(plane, slot, present, DIM, START, WIDTH).to(query.dtype)
    elif present is not None:
        return tl.load(pointers, present[:, None] & (element < DIM), 0.0)
    elif DIM < START + WIDTH:
        return tl.load(pointers, element < DIM, 0.0)
    else:
        return tl.load(pointers)


@triton.jit
def _empty_state(query, LEAD: tl.constexpr):
    """The weighted sums of the values' rest and lead, the best score, and the sum of the weights."""
    best = tl.full((query.shape[0],), _LOWEST_SCORE, tl.float32)
    lead_mixed = tl.zeros((query.shape[0], LEAD if LEAD > 0 else 1), tl.float32)
    return tl.zeros(query.shape, tl.float32), lead_mixed, best, tl.zeros_like(best)


@triton.jit
def _accumulate(
    state,
    query,
    lead_query,
    keys,
    values,
    slots,
    start,
    end,
    seen,
    passed,
    SCORE_SCALE: tl.constexpr,
    DIM: tl.constexpr,
    LEAD: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Online softmax over a range of keys. A row sees those from `passed` on and before `seen`.

    Either may be None. Without `seen`, the range is of full blocks.
    """
    mixed, lead_mixed, best, total = state
    SCALE: tl.constexpr = SCORE_SCALE * _LOG2_E
    for first in range(start, end, BLOCK_KEYS):
        index = first + tl.arange(0, BLOCK_KEYS)
        if seen is None:
            present = None
            slot = tl.load(slots + index)
        else:
            present = index < end
            slot = tl.load(slots + index, present, 0)
        key = _load_slots(keys, slot, present, query, DIM, LEAD)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if LEAD > 0:
            lead = _load_slots(keys, slot, present, lead_query, DIM, 0)
            scores = tl.dot(lead_query, tl.trans(lead), scores, input_precision="ieee")
        if seen is not None:
            scores = tl.where(index[None, :] < seen[:, None], scores, float("-inf"))
        if passed is not None:
            scores = tl.where(index[None, :] >= passed[:, None], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        value = key if values is None else _load_slots(values, slot, present, query, DIM, LEAD)
        weights = weights.to(value.dtype)
        mixed = tl.dot(weights, value, mixed * decay[:, None], input_precision="ieee")
        if LEAD > 0:
            if values is not None:
                lead = _load_slots(values, slot, present, lead_query, DIM, 0)
            lead_mixed = tl.dot(weights, lead, lead_mixed * decay[:, None], input_precision="ieee")
        best = new_best
    return mixed, lead_mixed, best, total


@triton.jit
def _finite_part(value):
    """Zeros in place of what is not finite, and whether each row was finite throughout."""
    finite = tl.abs(value) < float("inf")
    return tl.where(finite, value, tl.zeros_like(value)), tl.min(finite.to(tl.int32), 1) == 1


@triton.jit
def _accumulate_around_broken_values(
    query,
    lead_query,
    keys,
    values,
    slots,
    end,
    seen,
    passed,
    SCORE_SCALE: tl.constexpr,
    DIM: tl.constexpr,
    LEAD: tl.constexpr,
):
    """As `_accumulate` from the start, but a value that is not finite spoils only the rows that see it."""
    mixed, lead_mixed, best, total = _empty_state(query, LEAD)
    for first in tl.range(0, end, _CAREFUL_KEYS, num_stages=1):
        index = first + tl.arange(0, _CAREFUL_KEYS)
        present = index < end
        slot = tl.load(slots + index, present, 0)
        key = _load_slots(keys, slot, present, query, DIM, LEAD)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        value = key if values is None else _load_slots(values, slot, present, query, DIM, LEAD)
        value, whole = _finite_part(value)
        if LEAD > 0:
            lead = _load_slots(keys, slot, present, lead_query, DIM, 0)
            scores = tl.dot(lead_query, tl.trans(lead), scores, input_precision="ieee")
            if values is not None:
                lead = _load_slots(values, slot, present, lead_query, DIM, 0)
            lead, whole_lead = _finite_part(lead)
            whole &= whole_lead
        scores = tl.where(whole[None, :], scores * (SCORE_SCALE * _LOG2_E), float("nan"))
        scores = tl.where(index[None, :] < seen[:, None], scores, float("-inf"))
        if passed is not None:
            scores = tl.where(index[None, :] >= passed[:, None], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        weights = weights.to(value.dtype)
        mixed = tl.dot(weights, value, mixed * decay[:, None], input_precision="ieee")
        if LEAD > 0:
            lead_mixed = tl.dot(weights, lead, lead_mixed * decay[:, None], input_precision="ieee")
        best = new_best
    return mixed, lead_mixed, best, total


@triton.jit
def _store_state(results, log_sums, at, state, active, DIM: tl.constexpr, LEAD: tl.constexpr):
    mixed, lead_mixed, best, total = state
    total = tl.where(total == 0, 1.0, total)
    results += at[:, None] * DIM
    element = LEAD + tl.arange(0, mixed.shape[1])[None, :]
    tl.store(results + element, mixed / total[:, None], active[:, None] & (element < DIM))
    if LEAD > 0:
        tl.store(results + tl.arange(0, LEAD)[None, :], lead_mixed / total[:, None], active[:, None])
    tl.store(log_sums + at, best + tl.log2(total), active)


@triton.jit
def _with_sinks(state, sinks):
    mixed, lead_mixed, best, total = state
    new_best = tl.maximum(best, sinks * _LOG2_E)
    decay = tl.exp2(best - new_best)
    total = total * decay + tl.exp2(sinks * _LOG2_E - new_best)
    return mixed * decay[:, None], lead_mixed * decay[:, None], new_best, total


@triton.jit(do_not_specialize=["items_at", "pool_slots"], do_not_specialize_on_alignment=["table"])
def attend(
    queries,
    keys,
    values,
    sinks,
    out,
    out_sums,
    partials,
    partial_sums,
    table,
    items_at,
    pool_slots,
    SCALE: tl.constexpr,
    WINDOWED: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SLOT_WIDTH: tl.constexpr,
    LEAD: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: blocks of query heads, items. A tile's lanes are rows times a block's heads, which share keys."""
    follow_previous(CHAINED)
    item = table + items_at + tl.program_id(1) * _ITEM_WORDS
    key_count, slots_at, first_row = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    rows, first_seen, targets_at = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if key_count == 0:
        return
    BLOCKS: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS  # in a group
    lane, kv_head = tl.arange(0, LANES), tl.program_id(0) // BLOCKS
    row, member = lane // TILE_HEADS, tl.program_id(0) % BLOCKS * TILE_HEADS + lane % TILE_HEADS
    head, active = kv_head * GROUP + member, (row < rows) & (member < GROUP)
    element = LEAD + tl.arange(0, BLOCK_DIM)[None, :]
    queries += ((first_row + row).to(tl.int64) * QUERY_STRIDE + head * DIM)[:, None]
    query, lead_query = tl.load(queries + element, active[:, None] & (element < DIM), 0.0), None
    if LEAD > 0:
        lead_query = tl.load(queries + tl.arange(0, LEAD)[None, :], active[:, None], 0.0)
    plane = kv_head.to(tl.int64) * pool_slots * SLOT_WIDTH
    keys, slots = keys + plane, table + slots_at
    if values is not None:
        values += plane

    state = _empty_state(query, LEAD)
    unmasked, passed = 0, None
    if WINDOWED:
        passed = first_seen + row - tl.load(item + 6)
    elif LANES >= 64:  # smaller tiles wait on memory, and a second loop would only add to that
        unmasked = tl.maximum(tl.minimum(first_seen, key_count), 0) // BLOCK_KEYS * BLOCK_KEYS
        state = _accumulate(
            state,
            query,
            lead_query,
            keys,
            values,
            slots,
            0,
            unmasked,
            None,
            None,
            SCALE,
            DIM,
            LEAD,
            BLOCK_KEYS,
        )
    seen = tl.minimum(first_seen + row, key_count)
    state = _accumulate(
        state,
        query,
        lead_query,
        keys,
        values,
        slots,
        unmasked,
        key_count,
        seen,
        passed,
        SCALE,
        DIM,
        LEAD,
        BLOCK_KEYS,
    )
    # A hidden key's weight is zero, and zero times NaN is NaN. The row that suffers may be in a prefix that
    # other requests share. Starting again keeps the check out of the loops above.
    rows_at_risk = tl.max(tl.where(tl.abs(state[0]) < float("inf"), 0, rows))
    if LEAD > 0:
        rows_at_risk |= tl.max(tl.where(tl.abs(state[1]) < float("inf"), 0, rows))
    if rows_at_risk > 1:
        state = _accumulate_around_broken_values(
            query, lead_query, keys, values, slots, key_count, seen, passed, SCALE, DIM, LEAD
        )

    if targets_at < 0:
        if sinks is not None:
            state = _with_sinks(state, tl.load(sinks + head, active, 0.0))
        at = (first_row + row).to(tl.int64) * HEADS + head
        _store_state(out, out_sums, at, state, active, DIM, LEAD)
    else:
        at = tl.load(table + targets_at + row, active, 0).to(tl.int64) * HEADS + head
        _store_state(partials, partial_sums, at, state, active, DIM, LEAD)


@triton.jit(do_not_specialize=["merges_at"], do_not_specialize_on_alignment=["table"])
def merge(
    partials,
    partial_sums,
    sinks,
    out,
    out_sums,
    table,
    merges_at,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: merges, query heads, blocks of a head. A row's partial results are consecutive."""
    follow_previous(CHAINED)
    entry = table + merges_at + tl.program_id(0) * _MERGE_WORDS
    parts, first_part, row = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if parts == 0:
        return
    element = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    mixed = tl.zeros((BLOCK_DIM,), tl.float32)
    best = tl.full((), _LOWEST_SCORE, tl.float32)
    total = tl.zeros((), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + tl.program_id(1)) * _LOG2_E
        best = tl.maximum(best, sink)
        total = tl.exp2(sink - best)
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)
        at = (first_part + part).to(tl.int64) * HEADS + tl.program_id(1)
        log_sums = tl.load(partial_sums + at, part < parts, float("-inf"))
        inside = (part < parts)[:, None] & (element < DIM)[None, :]
        results = tl.load(partials + at[:, None] * DIM + element[None, :], inside, 0.0)
        new_best = tl.maximum(best, tl.max(log_sums))
        weights, decay = tl.exp2(log_sums - new_best), tl.exp2(best - new_best)
        mixed = mixed * decay + tl.sum(results * weights[:, None], 0)
        total = total * decay + tl.sum(weights)
        best = new_best
    target = row.to(tl.int64) * HEADS + tl.program_id(1)
    tl.store(out + target * DIM + element, mixed / total, element < DIM)
    tl.store(out_sums + target, best + tl.log2(total), tl.program_id(2) == 0)


@triton.jit(do_not_specialize=["first_row", "rows"])
def fold(
    extra,
    extra_sums,
    out,
    out_sums,
    first_row,
    rows,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
):
    """Grid: rows. Adds to `out` a result over more keys, with natural log-sum-exps as [heads, rows]."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    element = tl.arange(0, DIM)[None, :]
    inside = head < HEADS
    at = (first_row + row) * HEADS + head
    old_sum = tl.load(out_sums + at, inside, 0.0)
    new_sum = tl.load(extra_sums + head * rows + row, inside, 0.0) * _LOG2_E
    old = tl.load(out + at * DIM + element, inside).to(tl.float32)
    new = tl.load(extra + (row * HEADS + head) * DIM + element, inside).to(tl.float32)
    best = tl.maximum(old_sum, new_sum)
    old_weight, new_weight = tl.exp2(old_sum - best), tl.exp2(new_sum - best)
    total = old_weight + new_weight
    tl.store(out + at * DIM + element, (old * old_weight + new * new_weight) / total, inside)
    tl.debug_barrier()  # several threads read each sum, and one writes it
    tl.store(out_sums + at, best + tl.log2(total), inside)
