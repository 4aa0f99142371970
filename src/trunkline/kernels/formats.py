"""Weights as a checkpoint stores them, and the table of their formats."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from trunkline.sources.gguf.types import BLOCK_SIZES

Quantization = Literal["int8"]


class WeightFormat(NamedTuple):
    """A weight's row is a run of blocks.

    `decode` is all that a format needs in order to run on every back end. The CPU's own packed formats, each
    with its matmul, are listed in csrc/matmul/formats.h.
    """

    block_weights: int
    block_bytes: int
    decode: Callable[[Tensor], Tensor]  # from uint8 [rows, bytes] to floats [rows, weights]


def _floats(dtype: torch.dtype) -> WeightFormat:
    return WeightFormat(1, dtype.itemsize, lambda data: data.view(dtype))


def _ggml(name: str, block_weights: int, block_bytes: int) -> WeightFormat:
    def decode(data: Tensor) -> Tensor:
        import gguf

        return torch.from_numpy(gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[name]))

    return WeightFormat(block_weights, block_bytes, decode)


FORMATS = {
    "float32": _floats(torch.float32),
    "bfloat16": _floats(torch.bfloat16),
    "float16": _floats(torch.float16),
} | {name: _ggml(name, *BLOCK_SIZES[name]) for name in BLOCK_SIZES}


class StoredPart(NamedTuple):
    """One weight of a projection, [outputs, inputs]."""

    data: Tensor  # uint8 [outputs, bytes in a row], on any device
    format: str  # a key of FORMATS
    quantize: Quantization | None = None  # what to round it to when it is packed
    drop_pages: Callable[[], None] | None = None  # lets go of what reading `data` mapped from its file

    @classmethod
    def of(cls, weight: Tensor, quantize: Quantization | None = None) -> "StoredPart":
        data = weight.contiguous().flatten().view(torch.uint8).view(len(weight), -1)
        return cls(data, str(weight.dtype).removeprefix("torch."), quantize)

    @property
    def shape(self) -> tuple[int, int]:
        block_weights, block_bytes, _ = FORMATS[self.format]
        return self.data.shape[0], self.data.shape[1] // block_bytes * block_weights

    def decode(self) -> Tensor:
        return FORMATS[self.format].decode(self.data.contiguous())

    def select_outputs(self, outputs: Tensor | slice) -> "StoredPart":
        return self._replace(data=self.data[outputs])

    def select_inputs(self, inputs: slice) -> "StoredPart":
        block_weights, block_bytes, _ = FORMATS[self.format]
        if inputs.start % block_weights or inputs.stop % block_weights:
            raise ValueError(f"a {self.format} weight can be cut only between blocks of {block_weights}")
        start, stop = (bound // block_weights * block_bytes for bound in (inputs.start, inputs.stop))
        return self._replace(data=self.data[:, start:stop])


class ExpertParts(NamedTuple):
    gate: StoredPart
    up: StoredPart
    down: StoredPart
