"""Matmuls of so few rows that reading the weights is all their cost."""

import triton
import triton.language as tl

from trunkline.kernels.cuda.chaining import follow_previous
from trunkline.kernels.cuda.elementwise import gated


@triton.jit
def _load_inputs(pointers, column, INPUTS: tl.constexpr, BLOCK_IN: tl.constexpr):
    if INPUTS % BLOCK_IN == 0:
        return tl.load(pointers + column)
    else:
        return tl.load(pointers + column, column < INPUTS, 0.0)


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
def _store_outputs(out, sums, rows, OUTPUTS: tl.constexpr, GATED: tl.constexpr):
    """`sums` is [rows, rows of the weight]."""
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        result = gated(gate, up)
    else:
        result = sums
    row = tl.arange(0, result.shape[0])[:, None]
    output = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + row * OUTPUTS + output, result, (row < rows) & (output < OUTPUTS))


@triton.jit
def one_row_matmul(
    x,
    weight,
    out,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: blocks of the weight's rows."""
    weights = weight + _weight_rows(OUTPUTS, GATED, BLOCK_OUT)[:, None] * INPUTS
    column = tl.arange(0, BLOCK_IN)[None, :]
    # Weights never change, so the first are fetched while the previous kernel still runs.
    first = _load_inputs(weights, column, INPUTS, BLOCK_IN)
    follow_previous(CHAINED)
    sums = first.to(tl.float32) * _load_inputs(x, column, INPUTS, BLOCK_IN).to(tl.float32)
    for start in range(BLOCK_IN, INPUTS, BLOCK_IN):
        block = _load_inputs(weights, start + column, INPUTS, BLOCK_IN)
        sums += block.to(tl.float32) * _load_inputs(x, start + column, INPUTS, BLOCK_IN).to(tl.float32)
    _store_outputs(out, tl.sum(sums, 1)[None, :], 1, OUTPUTS, GATED)


@triton.jit(do_not_specialize=["rows"])
def few_row_matmul(
    x,
    weight,
    out,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Grid: blocks of the weight's rows. The weight is the left operand, whose tile is the tall one."""
    weights = weight + _weight_rows(OUTPUTS, GATED, BLOCK_OUT)[:, None] * INPUTS
    inputs = x + tl.minimum(tl.arange(0, BLOCK_ROWS), rows - 1)[:, None] * INPUTS
    column = tl.arange(0, BLOCK_IN)[None, :]
    sums = tl.zeros((BLOCK_OUT, BLOCK_ROWS), tl.float32)
    follow_previous(CHAINED)
    for start in range(0, INPUTS, BLOCK_IN):
        block = _load_inputs(weights, start + column, INPUTS, BLOCK_IN)
        factors = _load_inputs(inputs, start + column, INPUTS, BLOCK_IN)
        sums = tl.dot(block, tl.trans(factors), sums, input_precision="ieee")
    _store_outputs(out, tl.trans(sums), rows, OUTPUTS, GATED)
