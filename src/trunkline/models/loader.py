"""Makes a layer's pieces from a checkpoint's tensors. Quantization and sharding are applied here."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from trunkline.kernels.formats import StoredPart
from trunkline.kernels.interface import Activation, Kernels
from trunkline.kernels.quantizing import quantized
from trunkline.kernels.widening import WIDENED_FORMATS, widened
from trunkline.models.layers.projection import Projection, Shard
from trunkline.models.weights import Weights
from trunkline.sources.config import ModelConfig

# The weights that int4 gives more bits, since their errors cost the most: their type where the width divides
# by 256, and where it does not. A change here needs a new ROUNDING_REVISION.
_INT4_FORMATS = {
    "lm_head": ("Q6_K", "Q8_0"),
    "v_proj": ("Q6_K", "Q8_0"),
    "down_proj": ("Q5_K", "Q5_0"),  # in some layers it reads activations a thousand times the usual size
    "w2": ("Q5_K", "Q5_0"),  # LFM2's name for it
}


@dataclass(frozen=True)
class LayerLoader:
    config: ModelConfig
    weights: Weights
    kernels: Kernels
    quantize: Literal["int8", "int4"] | None = None
    shard: tuple[int, int] = (0, 1)  # this device's rank, and the number of devices
    int8_kv: bool = False
    # The bytes that widening has added so far, by the stored format and the one that it became.
    widened_bytes: Counter[tuple[str, str]] = field(default_factory=Counter)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.weights.get(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def part(self, name: str, outputs: int, inputs: int, *, exact: bool = False) -> StoredPart:
        return self.prepare(name, self.weights.part(f"{name}.weight", outputs, inputs), exact=exact)

    def prepare(self, name: str, part: StoredPart, *, exact: bool = False) -> StoredPart:
        """The part as the back end is to pack it. An `exact` weight, such as a router's, is never rounded."""
        if exact:
            return StoredPart.of(part.decode()) if part.is_quantized else part
        if part.is_quantized and self.kernels.keeps_blocks:
            return self._widen(part) if part.format in WIDENED_FORMATS else part
        if not self.quantize:
            return part
        if self.quantize == "int8":
            return part._replace(quantize="int8")
        format = self._int4_format(name, part.shape[1])
        return quantized(part, format) if format else part

    def _int4_format(self, name: str, inputs: int) -> str | None:
        if inputs % 32:
            return None
        is_head = name == "model.embed_tokens" and self.config.tied_embeddings
        role = "lm_head" if is_head else name.rpartition(".")[2]
        wide, narrow = _INT4_FORMATS.get(role, ("Q4_K", "Q5_0"))
        return narrow if inputs % 256 else wide

    def _widen(self, part: StoredPart) -> StoredPart:
        wider = widened(part, exact=self.kernels.dtype == torch.float32)
        self.widened_bytes[part.format, wider.format] += wider.data.nbytes - part.data.nbytes
        return wider

    def projection(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        split: Literal["columns", "rows"] | None = None,
        bias: bool = False,
        exact: bool = False,
        activation: Activation | None = None,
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
