"""Launches a layer of routed experts. The launches depend on the number of rows alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.cuda import matmul, routing, tuning
from trunkline.kernels.cuda.chaining import Options
from trunkline.kernels.cuda.quantization import CudaMatrix
from trunkline.kernels.cuda.tuning import cdiv, next_power_of_2

_BLOCK = 1024
# So few rows seldom share an expert, and each pair is a tile of its own.
_MOST_UNSORTED_ROWS = 4


class StackedExperts(NamedTuple):
    """The experts' matrices, one below the other."""

    gate_up: CudaMatrix
    down: CudaMatrix


def mix(
    x: Tensor, logits: Tensor, experts: StackedExperts, top_k: int, rescale: bool, chained: Options
) -> Tensor:
    (rows, count), hidden, inner = logits.shape, x.shape[1], experts.down.values.shape[1]
    pairs, tile = rows * top_k, tuning.expert_tile(x)
    chosen, shares = x.new_empty(pairs, dtype=torch.int32), x.new_empty(pairs, dtype=torch.float32)
    routing.choose[(rows,)](
        logits, chosen, shares, count, top_k, rescale, next_power_of_2(count), num_warps=1, **chained
    )
    order, tiles = None, chosen
    if rows > _MOST_UNSORTED_ROWS:
        order, tiles = torch.empty_like(chosen), chosen.new_empty(pairs // tile.rows + count, 3)
        routing.group[(count,)](chosen, order, tiles, pairs, tile.rows, _BLOCK, **chained)

    def multiply(
        source: Tensor, weight: CudaMatrix, outputs: int, pairs_a_row: int, gate: str | None
    ) -> Tensor:
        out = x.new_empty(pairs, outputs)
        blocks = cdiv(len(weight.values) // count, tile.outputs)
        sizes = pairs_a_row, source.shape[1], outputs, gate, tile.rows, tile.outputs, tile.inputs
        matmul.grouped_matmul[(blocks, len(tiles))](
            source, weight.values, weight.scales, out, order, tiles, *sizes, num_stages=tile.stages, **chained
        )
        return out

    results = multiply(multiply(x, experts.gate_up, inner, top_k, "silu"), experts.down, hidden, 1, None)
    out = torch.empty_like(x)
    routing.combine[rows, cdiv(hidden, _BLOCK)](results, shares, out, hidden, top_k, _BLOCK, **chained)
    return out
