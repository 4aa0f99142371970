"""A linear layer, made of the weights that a checkpoint stores for it."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from torch import Tensor

from trunkline.kernels.formats import StoredPart
from trunkline.kernels.interface import GELU, Activation, Kernels


class Shard(NamedTuple):
    """One device's share of a projection that several compute together.

    Split by columns, each device computes some of every part's outputs. Split by rows, each reads some of the
    inputs, and their results are summed.
    """

    split: Literal["columns", "rows"] = "columns"
    rank: int = 0
    devices: int = 1

    def of(self, part: StoredPart) -> StoredPart:
        outputs, inputs = part.shape
        if self.split == "columns":
            return part.select_outputs(self._share(outputs))
        return part.select_inputs(self._share(inputs))

    def of_bias(self, bias: Tensor) -> Tensor:
        """Summed results must hold the bias only once."""
        return bias[self._share(len(bias))] if self.split == "columns" else bias * (self.rank == 0)

    def _share(self, size: int) -> slice:
        return slice(size * self.rank // self.devices, size * (self.rank + 1) // self.devices)


class Projection:
    """x @ weight.T + bias + delta(x), for parts that share an input and whose outputs lie side by side.

    With an `activation`, the parts are its gate, if it has one, and its up projection.
    """

    def __init__(
        self,
        kernels: Kernels,
        parts: Sequence[StoredPart],
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        delta: "LowRankDelta | None" = None,
    ) -> None:
        self._kernels, self._bias, self._activation, self._delta = kernels, bias, activation, delta
        # Neighbours in one format make one matrix, and so one matmul.
        groups = [list(group) for _, group in groupby(parts, key=lambda part: (part.format, part.quantize))]
        is_one_matmul = len(groups) == 1 and bias is None and delta is None
        self._is_fused = activation is not None and activation.can_fuse and is_one_matmul
        self.matrices = [kernels.pack(group, gated=self._is_fused) for group in groups]

    def __call__(self, x: Tensor) -> Tensor:
        kernels, activation = self._kernels, self._activation
        if self._is_fused:
            return kernels.gated_linear(x, self.matrices[0], gelu=activation == GELU)
        products = [kernels.linear(x, matrix) for matrix in self.matrices]
        result = kernels.concatenate(products) if len(products) > 1 else products[0]
        if self._bias is not None:
            kernels.add(result, self._bias)
        if self._delta:
            kernels.add(result, self._delta.expand(self._delta.shrink(x)))
        return kernels.activate(result, activation) if activation else result


class LowRankDelta(NamedTuple):
    """A change to a projection's weights, as the product of two thin matrices."""

    shrink: Projection
    expand: Projection
