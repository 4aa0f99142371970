"""Weights in the model's dtype or in 8 bits, and the choice of who multiplies by them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.cuda import elementwise, matmul, tuning
from trunkline.kernels.cuda.chaining import Options
from trunkline.kernels.cuda.tuning import cdiv

# The most weights that are held wider than they are stored, while packing or for cuBLAS.
_WIDENED_AT_ONCE = 2**27
_BLOCK = 2048


class Matrix(NamedTuple):
    values: Tensor  # [outputs, inputs]
    scales: Tensor | None = None  # float32 [outputs], when the values are int8


def quantize(weight: Tensor, device: torch.device) -> Matrix:
    """Each row's largest magnitude becomes 127."""
    values = torch.empty(weight.shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(weight), device=device)
    for rows in _slabs(weight):
        exact = weight[rows].to(device).float()
        scales[rows] = exact.abs().amax(dim=1).clamp_(min=1e-30) / 127
        values[rows] = (exact / scales[rows, None]).round_()
    return Matrix(values, scales)


def join(parts: list[Matrix]) -> Matrix:
    scales = [part.scales for part in parts if part.scales is not None]
    return Matrix(torch.cat([part.values for part in parts]), torch.cat(scales) if scales else None)


def stream(x: Tensor, weight: Matrix, tile: tuning.MatmulTile, gate: str | None, chained: Options) -> Tensor:
    """Reads the weights once for each `tile.rows` rows."""
    (rows, inputs), outputs = x.shape, len(weight.values) // (2 if gate else 1)
    out = x.new_empty(rows, outputs)
    grid = (cdiv(len(weight.values), tile.outputs),)
    sizes = inputs, outputs, gate
    options = {"BLOCK_OUT": tile.outputs, "BLOCK_IN": tile.inputs, "num_stages": tile.stages, **chained}
    if tile.rows == 1:
        matmul.one_row_matmul[grid](x, *weight, out, *sizes, **options)
        return out
    for start in range(0, rows, tile.rows):
        count = min(tile.rows, rows - start)
        matmul.few_row_matmul[grid](x[start:], *weight, out[start:], count, *sizes, tile.rows, **options)
    return out


def multiply(x: Tensor, weight: Matrix) -> Tensor:
    """By cuBLAS. Torch's allocator hands every call the same memory to widen into, in a graph too."""
    if weight.scales is None:
        return functional.linear(x, weight.values)
    out = x.new_empty(len(x), len(weight.values))
    for rows in _slabs(weight.values):
        slab = Matrix(weight.values[rows], weight.scales[rows])
        torch.mm(x, widen(slab, None, x.dtype).T, out=out[:, rows])
    return out


def widen(weight: Matrix, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Some rows of an int8 matrix, or all of them."""
    count, width = len(weight.values if rows is None else rows), weight.values.shape[1]
    out = weight.values.new_empty(count, width, dtype=dtype)
    elementwise.widen[count, cdiv(width, _BLOCK)](*weight, rows, out, width, _BLOCK)
    return out


def _slabs(weight: Tensor) -> list[slice]:
    rows = max(1, _WIDENED_AT_ONCE // weight.shape[1] // 64) * 64  # so that every slab is aligned alike
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]
