"""Finds one expert's weights in the tensors that hold those of a whole layer."""

from functools import cached_property

import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.formats import StoredPart
from trunkline.models.weights import StoredWeights
from trunkline.sources.config import ModelConfig
from trunkline.sources.family_options import options_of

_MXFP4_WEIGHTS = 32  # in a block


class FusedExperts:
    """`role` is "gate", "up" or "down". Gates and ups share a tensor, as two halves or in alternate rows."""

    def __init__(self, weights: StoredWeights, name: str, config: ModelConfig) -> None:
        assert config.experts is not None
        self._weights, self._alternates = weights, options_of(config.family).alternates_gates
        self._has_gates = f"{name}.up_proj" not in weights
        self._first, self._down = f"{name}.{'gate_up' if self._has_gates else 'up'}_proj", f"{name}.down_proj"
        self._is_mxfp4 = f"{self._down}_blocks" in weights
        self.exist = self._is_mxfp4 or self._down in weights
        count, inner, width = (
            config.experts.routed,
            config.experts.inner,
            config.experts.latent or config.hidden_size,
        )
        self._shapes = {
            self._first: (count, 2 * inner if self._has_gates else inner, width),
            self._down: (count, width, inner),
        }

    def part(self, index: int, role: str) -> StoredPart:
        name = self._down if role == "down" else self._first
        if not self._is_mxfp4:
            return StoredPart.of(self._outputs(self._floats(name), role)[index])
        count, outputs, inputs = self._shapes[name]
        blocks = (count, outputs, inputs // _MXFP4_WEIGHTS)
        codes = self._outputs(self._bytes(f"{name}_blocks", *blocks, _MXFP4_WEIGHTS // 2), role)[index]
        return _mxfp4(codes, self._outputs(self._bytes(f"{name}_scales", *blocks), role)[index])

    def biases(self, role: str) -> Tensor:
        name = self._down if role == "down" else self._first
        return self._outputs(self._weights.get(f"{name}_bias", *self._shapes[name][:2]), role)

    def _outputs(self, whole: Tensor, role: str) -> Tensor:
        if role == "down" or not self._has_gates:
            return whole
        side = int(role == "up")
        return whole[:, side::2] if self._alternates else whole.chunk(2, dim=1)[side]

    def _floats(self, name: str) -> Tensor:
        """As [experts, outputs, inputs]."""
        count, outputs, inputs = self._shapes[name]
        if self._is_transposed:
            return self._weights.get(name, count, inputs, outputs).mT
        return self._weights.get(name, count, outputs, inputs)

    @cached_property
    def _is_transposed(self) -> bool:
        found = {each: tuple(self._weights.stored(each).shape) for each in self._shapes}
        transposed = {
            each: (count, inputs, outputs) for each, (count, outputs, inputs) in self._shapes.items()
        }
        # With gates, one of the two may be square but never both, so together they tell the layout.
        if found not in (self._shapes, transposed):
            implied = list(self._shapes.values())
            raise StartupError(
                f"{' and '.join(found)} have shapes {list(found.values())}, but config.json implies {implied}"
            )
        return found != self._shapes

    def _bytes(self, name: str, *shape: int) -> Tensor:
        tensor = self._weights.stored(name)
        if (tensor.dtype, tensor.shape) != (torch.uint8, shape):
            raise StartupError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)}, but config.json implies bytes {shape}"
            )
        return tensor


def _mxfp4(codes: Tensor, exponents: Tensor) -> StoredPart:
    """As GGUF's blocks, whose bytes pair weight i with i + 16. Published ones pair neighbours."""
    first, second = codes.contiguous().chunk(2, dim=2)
    even, odd = first & 15 | second << 4, first >> 4 | second & 240
    pairs = torch.stack([even, odd], dim=3).flatten(2)
    return StoredPart(torch.cat([exponents[:, :, None], pairs], dim=2).flatten(1), "MXFP4")
