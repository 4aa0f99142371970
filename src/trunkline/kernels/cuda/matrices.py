"""Multiplies by weights that are in the model's dtype or in 8 bits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.cuda import elementwise, matmul, tuning
from trunkline.kernels.cuda.chaining import Options
from trunkline.kernels.cuda.quantization import CudaMatrix, slabs
from trunkline.kernels.cuda.tuning import cdiv, next_power_of_2

_BLOCK = 2048


class StackedHeads(NamedTuple):
    """The heads' matrices, one below the other."""

    matrix: CudaMatrix
    heads: int


def stream(
    x: Tensor, weight: CudaMatrix, tile: tuning.MatmulTile, gate: str | None, chained: Options
) -> Tensor:
    """Reads the weights once for each `tile.rows` rows."""
    (rows, inputs), outputs = x.shape, len(weight.values) // (2 if gate else 1)
    out = x.new_empty(rows, outputs)
    grid = (cdiv(len(weight.values), tile.outputs),)
    sizes = inputs, outputs, gate
    options = {"BLOCK_OUT": tile.outputs, "BLOCK_IN": tile.inputs, "num_stages": tile.stages, **chained}
    if tile.rows == 1:
        matmul.one_row_matmul[grid](x, weight.values, weight.scales, out, *sizes, **options)
        return out
    for start in range(0, rows, tile.rows):
        count = min(tile.rows, rows - start)
        matmul.few_row_matmul[grid](
            x[start:], weight.values, weight.scales, out[start:], count, *sizes, tile.rows, **options
        )
    return out


def multiply(x: Tensor, weight: CudaMatrix) -> Tensor:
    """By cuBLAS. Torch's allocator hands every call the same memory to widen into, in a graph too."""
    if weight.scales is None:
        return functional.linear(x, weight.values)
    out = x.new_empty(len(x), len(weight.values))
    for rows in slabs(*weight.values.shape):
        scales = weight.scales._replace(rows=weight.scales.rows[rows], groups=weight.scales.groups[rows])
        slab = CudaMatrix(weight.values[rows], scales)
        torch.mm(x, widen(slab, None, x.dtype).T, out=out[:, rows])
    return out


def multiply_by_head(x: Tensor, weights: StackedHeads, keeps_rest: bool, chained: Options) -> Tensor:
    (matrix, heads), rows, tile = weights, len(x), tuning.expert_tile(x)
    dim, inputs, outputs = x.shape[1] // heads, matrix.values.shape[1], len(matrix.values) // heads
    kept = dim - inputs if keeps_rest else 0
    out = x.new_empty(rows, heads * (kept + outputs))
    sizes = heads, dim, kept, inputs, outputs, next_power_of_2(kept), tile.rows, tile.outputs, tile.inputs
    matmul.head_matmul[cdiv(outputs, tile.outputs), heads, cdiv(rows, tile.rows)](
        x, matrix.values, matrix.scales, out, rows, *sizes, num_stages=tile.stages, **chained
    )
    return out


def widen(weight: CudaMatrix, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Some rows of an int8 matrix, or all of them, without its mean."""
    count, width = len(weight.values if rows is None else rows), weight.values.shape[1]
    out = weight.values.new_empty(count, width, dtype=dtype)
    elementwise.widen[count, cdiv(width, _BLOCK)](weight.values, weight.scales, rows, out, width, _BLOCK)
    return out
