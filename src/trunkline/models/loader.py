"""Makes a layer's pieces from a checkpoint's tensors. Quantization and sharding are applied here."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from trunkline.kernels.formats import Quantization, StoredPart
from trunkline.kernels.interface import Kernels
from trunkline.models.layers.projection import Projection, Shard
from trunkline.models.weights import Weights
from trunkline.sources.config import ModelConfig


@dataclass(frozen=True)
class LayerLoader:
    config: ModelConfig
    weights: Weights
    kernels: Kernels
    quantize: Quantization | None = None
    shard: tuple[int, int] = (0, 1)  # this device's rank, and the number of devices

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.weights.get(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def part(self, name: str, outputs: int, inputs: int, *, exact: bool = False) -> StoredPart:
        """An `exact` weight, such as a router's, is never quantized."""
        part = self.weights.part(f"{name}.weight", outputs, inputs)
        return part if exact else part._replace(quantize=self.quantize)

    def projection(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        split: Literal["columns", "rows"] | None = None,
        bias: bool = False,
        exact: bool = False,
        activation: Literal["silu", "gelu"] | None = None,
    ) -> Projection:
        """`outputs` maps each part's name to its width. Without a `split`, every device has all of it."""
        shard = Shard(split, *self.shard) if split else Shard()
        parts = [shard.of(self.part(name, width, inputs, exact=exact)) for name, width in outputs.items()]
        biases = [
            shard.of_bias(self.vector(f"{name}.bias", width)) for name, width in outputs.items() if bias
        ]
        return Projection(
            self.kernels, parts, bias=torch.cat(biases) if bias else None, activation=activation
        )
