"""Matmuls of so few rows that reading the weights is all their cost, and those by expert or by head.

`scales` is a `quantization.Scales`, or None unless the weight is int8. `GATE` is None, "silu" or "gelu".
"""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous
from trunkline.kernels.cuda.elementwise import GROUP, activated


@triton.jit
def _load_inputs(pointers, column, INPUTS: tl.constexpr, BLOCK_IN: tl.constexpr):
    if INPUTS % BLOCK_IN == 0:
        return tl.load(pointers + column)
    else:
        return tl.load(pointers + column, column < INPUTS, 0.0)


@triton.jit
def _widened(weights):
    if weights.dtype == tl.int8:
        # Into the low bits of 1.5 * 2 ** 23. The conversion instruction could barely keep up with memory.
        return (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        return weights.to(tl.float32)


@triton.jit
def _weight_rows(OUTPUTS: tl.constexpr, GATED: tl.constexpr, BLOCK_OUT: tl.constexpr):
    """This program's rows of the weight. A gated weight's come in pairs: gate, then up."""
    lane = tl.arange(0, BLOCK_OUT)
    if GATED:
        output = tl.program_id(0) * (BLOCK_OUT // 2) + lane // 2
        row = tl.minimum(output, OUTPUTS - 1) + lane % 2 * OUTPUTS
    else:
        row = tl.minimum(tl.program_id(0) * BLOCK_OUT + lane, OUTPUTS - 1)
    return row.to(tl.int64)


@triton.jit
def _scaled(sums, scales, weight_rows):
    """`sums` is [rows, rows of the weight]."""
    return sums if scales is None else sums * tl.load(scales.rows + weight_rows)[None, :]


@triton.jit
def _gates_and_ups(sums):
    return tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))


@triton.jit
def _store_outputs(targets, sums, present, OUTPUTS: tl.constexpr, GATE: tl.constexpr):
    """`targets` is a column of row pointers."""
    if GATE is not None:
        gate, up = _gates_and_ups(sums)
        result = activated(gate, up, GATE, None, None)
    else:
        result = sums
    output = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(targets + output, result, present & (output < OUTPUTS))


@triton.jit
def _row_products(block, x, scales, weight_rows, column, INPUTS: tl.constexpr, BLOCK_IN: tl.constexpr):
    factors = _load_inputs(x, column, INPUTS, BLOCK_IN).to(tl.float32)
    if scales is not None:
        factors *= _load_inputs(scales.channels, column, INPUTS, BLOCK_IN).to(tl.float32)
        groups = scales.groups + weight_rows[:, None] * ((INPUTS + GROUP - 1) // GROUP)
        factors = factors * tl.load(groups + column // GROUP, column < INPUTS, 0.0).to(tl.float32)
    return _widened(block) * factors


@triton.jit
def one_row_matmul(
    x,
    weight,
    scales,
    out,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: blocks of the weight's rows."""
    weight_rows = _weight_rows(OUTPUTS, GATE is not None, BLOCK_OUT)
    weights = weight + weight_rows[:, None] * INPUTS
    # Eight to a thread in int8 too, as of `x`: otherwise the two would meet through shared memory.
    column = tl.max_contiguous(tl.arange(0, BLOCK_IN), 8)[None, :]
    # Weights never change, so the first are fetched while the previous kernel still runs.
    first = _load_inputs(weights, column, INPUTS, BLOCK_IN)
    follow_previous(CHAINED)
    sums = _row_products(first, x, scales, weight_rows, column, INPUTS, BLOCK_IN)
    for start in range(BLOCK_IN, INPUTS, BLOCK_IN):
        block = _load_inputs(weights, start + column, INPUTS, BLOCK_IN)
        sums += _row_products(block, x, scales, weight_rows, start + column, INPUTS, BLOCK_IN)
    row = tl.arange(0, 1)[:, None]
    _store_outputs(out + row, _scaled(tl.sum(sums, 1)[None, :], scales, weight_rows), row < 1, OUTPUTS, GATE)


@triton.jit
def _times_group_scales(block, scales, weight_rows, start, INPUTS: tl.constexpr):
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    COUNT: tl.constexpr = (block.shape[1] + GROUP - 1) // GROUP
    group = start // GROUP + tl.arange(0, COUNT)[None, :]
    found = tl.load(scales.groups + weight_rows[:, None] * GROUPS + group, group < GROUPS, 0.0)
    grouped = tl.reshape(block, (block.shape[0], COUNT, block.shape[1] // COUNT))
    return tl.reshape(grouped * found[:, :, None], block.shape)


@triton.jit
def _products(weight, scales, expert, weight_rows, inputs, INPUTS: tl.constexpr, BLOCK_IN: tl.constexpr):
    """`inputs` is a column of row pointers. The weight is the left operand, whose tile is the tall one."""
    weights = weight + weight_rows[:, None] * INPUTS
    column = tl.arange(0, BLOCK_IN)[None, :]
    sums = tl.zeros((weights.shape[0], inputs.shape[0]), tl.float32)
    for start in range(0, INPUTS, BLOCK_IN):
        block = _load_inputs(weights, start + column, INPUTS, BLOCK_IN)
        factors = _load_inputs(inputs, start + column, INPUTS, BLOCK_IN)
        block = block.to(factors.dtype)
        if scales is not None:  # on this side, since int8 weights pass through registers anyway
            block = _times_group_scales(block, scales, weight_rows, start, INPUTS)
            block *= _load_inputs(scales.channels + expert * INPUTS, start + column, INPUTS, BLOCK_IN)
        sums = tl.dot(block, tl.trans(factors), sums, input_precision="ieee")
    return _scaled(tl.trans(sums), scales, weight_rows)


@triton.jit(do_not_specialize=["rows"])
def few_row_matmul(
    x,
    weight,
    scales,
    out,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: blocks of the weight's rows."""
    weight_rows = _weight_rows(OUTPUTS, GATE is not None, BLOCK_OUT)
    inputs = x + tl.minimum(tl.arange(0, BLOCK_ROWS), rows - 1)[:, None] * INPUTS
    follow_previous(CHAINED)
    sums = _products(weight, scales, 0, weight_rows, inputs, INPUTS, BLOCK_IN)
    row = tl.arange(0, BLOCK_ROWS)[:, None]
    _store_outputs(out + row * OUTPUTS, sums, row < rows, OUTPUTS, GATE)


@triton.jit
def grouped_matmul(
    x,
    weight,
    scales,
    biases,
    out,
    order,
    tiles,
    PAIRS_A_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    SHARPNESS: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: blocks of an expert's rows, tiles as in `routing`. Without `order`, each pair's expert.

    `biases` has one for each row of the weight, or is None. So is `KIND` if there is no activation.
    """
    follow_previous(CHAINED)
    lane = tl.arange(0, BLOCK_ROWS)[:, None]
    if order is None:
        expert, pair, present = tl.load(tiles + tl.program_id(1)), tl.program_id(1) + 0 * lane, lane == 0
    else:
        tile = tiles + 3 * tl.program_id(1)
        expert, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        if start >= end:
            return
        pair, present = tl.load(order + tl.minimum(start + lane, end - 1)), start + lane < end
    pair = pair.to(tl.int64)
    weight_rows = expert * (2 * OUTPUTS if GATED else OUTPUTS) + _weight_rows(OUTPUTS, GATED, BLOCK_OUT)
    inputs = x + pair // PAIRS_A_ROW * INPUTS
    sums = _products(weight, scales, expert, weight_rows, inputs, INPUTS, BLOCK_IN)
    if biases is not None:
        sums += tl.load(biases + weight_rows)[None, :]
    if GATED:
        gate, up = _gates_and_ups(sums)
        result = activated(gate, up, KIND, SHARPNESS, LIMIT)
    elif KIND is not None:
        result = activated(None, sums, KIND, SHARPNESS, LIMIT)
    else:
        result = sums
    _store_outputs(out + pair * OUTPUTS, result, present, OUTPUTS, None)


@triton.jit(do_not_specialize=["rows"])
def head_matmul(
    x,
    weight,
    scales,
    out,
    rows,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEPT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: blocks of a head's outputs, heads, blocks of rows. A head's first KEPT elements are copied."""
    head, row = tl.program_id(1), tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    at = tl.minimum(row, rows - 1).to(tl.int64) * HEADS + head
    sources, targets = x + at * DIM, out + at * (KEPT + OUTPUTS)
    weight_rows = head * OUTPUTS + _weight_rows(OUTPUTS, False, BLOCK_OUT)
    follow_previous(CHAINED)
    sums = _products(weight, scales, head, weight_rows, sources + (DIM - INPUTS), INPUTS, BLOCK_IN)
    _store_outputs(targets + KEPT, sums, row < rows, OUTPUTS, None)
    if KEPT > 0 and tl.program_id(0) == 0:
        element = tl.arange(0, BLOCK_KEPT)[None, :]
        inside = (row < rows) & (element < KEPT)
        tl.store(targets + element, tl.load(sources + element, inside), inside)
