"""Launches a layer of routed experts. The launches depend on the number of rows alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.cuda import matmul, routing, tuning
from trunkline.kernels.cuda.chaining import Options
from trunkline.kernels.cuda.quantization import CudaMatrix
from trunkline.kernels.cuda.tuning import cdiv, next_power_of_2
from trunkline.kernels.interface import SILU, Activation, Routing

_BLOCK = 1024
# So few rows seldom share an expert, and each pair is a tile of its own.
_MOST_UNSORTED_ROWS = 4


class StackedExperts(NamedTuple):
    """The experts' matrices, one below the other."""

    gate_up: CudaMatrix
    down: CudaMatrix
    activation: Activation = SILU
    gate_up_bias: Tensor | None = None  # float32, one for each row of the matrix
    down_bias: Tensor | None = None


def mix(x: Tensor, logits: Tensor, experts: StackedExperts, rule: Routing, chained: Options) -> Tensor:
    (rows, count), hidden, top_k = logits.shape, x.shape[1], rule.top_k
    pairs, tile = rows * top_k, tuning.expert_tile(x)
    chosen, shares = _choose(logits, rule, chained)
    order, tiles = None, chosen
    if rows > _MOST_UNSORTED_ROWS:
        order, tiles = torch.empty_like(chosen), chosen.new_empty(pairs // tile.rows + count, 3)
        routing.group[(count,)](chosen, order, tiles, pairs, tile.rows, _BLOCK, **chained)

    def multiply(
        source: Tensor,
        weight: CudaMatrix,
        bias: Tensor | None,
        pairs_a_row: int,
        activation: Activation | None,
    ) -> Tensor:
        gated, weight_rows = bool(activation and activation.has_gate), len(weight.values) // count
        out = x.new_empty(pairs, weight_rows // (2 if gated else 1))
        tensors = source, weight.values, weight.scales, bias, out, order, tiles
        sizes = pairs_a_row, source.shape[1], out.shape[1], gated, *(activation or (None, None, None))
        matmul.grouped_matmul[cdiv(weight_rows, tile.outputs), len(tiles)](
            *tensors, *sizes, tile.rows, tile.outputs, tile.inputs, num_stages=tile.stages, **chained
        )
        return out

    inner = multiply(x, experts.gate_up, experts.gate_up_bias, top_k, experts.activation)
    results = multiply(inner, experts.down, experts.down_bias, 1, None)
    out = torch.empty_like(x)
    routing.combine[rows, cdiv(hidden, _BLOCK)](results, shares, out, hidden, top_k, _BLOCK, **chained)
    return out


def _choose(logits: Tensor, rule: Routing, chained: Options) -> tuple[Tensor, Tensor]:
    """Each pair's expert, and its share."""
    rows, count = logits.shape
    chosen = logits.new_empty(rows * rule.top_k, dtype=torch.int32)
    shares = torch.empty_like(chosen, dtype=torch.float32)
    sizes = count, rule.top_k, rule.rescale, rule.groups, rule.top_groups
    blocks = next_power_of_2(count), next_power_of_2(rule.groups)
    routing.choose[(rows,)](
        logits, rule.sigmoid_bias, rule.scales, chosen, shares, *sizes, *blocks, num_warps=1, **chained
    )
    return chosen, shares
