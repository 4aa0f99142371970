"""Weights as a checkpoint stores them, and the table of their formats."""

import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from trunkline.kernels import codebooks
from trunkline.sources.gguf.types import BLOCK_SIZES

Quantization = Literal["int8"]
_SLICE_WEIGHTS = 2**18  # few enough that what is made of them stays in the processor's cache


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

        blocks = data.cpu().numpy().reshape(-1, block_bytes)
        if name in codebooks.DECODERS:
            weights = codebooks.DECODERS[name](blocks)
        else:  # as one row, or the package would go through it in pieces too small for NumPy
            weights = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name])
        return torch.from_numpy(weights).view(len(data), -1)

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

    @property
    def is_quantized(self) -> bool:
        return self.format in BLOCK_SIZES

    def decode(self) -> Tensor:
        return FORMATS[self.format].decode(self.data.contiguous())

    def converted(self, format: str, convert: Callable[["StoredPart"], Tensor], threads: int) -> "StoredPart":
        """A copy on the host in another format. `convert` gives the bytes for a slice of a few rows."""
        (outputs, inputs), (block_weights, block_bytes, _) = self.shape, FORMATS[format]
        # Mapped, since the heap would not give this memory back once the part is packed.
        memory = mmap.mmap(-1, outputs * inputs // block_weights * block_bytes, flags=mmap.MAP_PRIVATE)
        data = torch.frombuffer(memory, dtype=torch.uint8).view(outputs, -1)
        count = max(1, _SLICE_WEIGHTS // inputs)

        def convert_from(start: int) -> None:
            rows = slice(start, start + count)
            data.numpy()[rows] = convert(self.select_outputs(rows)).numpy()

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(convert_from, range(0, outputs, count)))
        if self.drop_pages:
            self.drop_pages()
        return StoredPart(data, format, self.quantize)

    def as_floats(self, dtype: torch.dtype, threads: int) -> "StoredPart":
        """Takes little more memory than its result, which `decode` on a large quantized part does not."""
        format = str(dtype).removeprefix("torch.")
        return self.converted(format, lambda rows: rows.decode().to(dtype).view(torch.uint8), threads)

    def select_outputs(self, outputs: Tensor | slice) -> "StoredPart":
        return self._replace(data=self.data[outputs])

    def split_outputs(self, parts: int) -> list["StoredPart"]:
        return [self._replace(data=rows) for rows in self.data.tensor_split(parts)]

    def select_inputs(self, inputs: slice) -> "StoredPart":
        block_weights, block_bytes, _ = FORMATS[self.format]
        if inputs.start % block_weights or inputs.stop % block_weights:
            raise ValueError(f"a {self.format} weight can be cut only between blocks of {block_weights}")
        start, stop = (bound // block_weights * block_bytes for bound in (inputs.start, inputs.stop))
        return self._replace(data=self.data[:, start:stop])


class ExpertParts(NamedTuple):
    gate: StoredPart | None  # None if the activation has none
    up: StoredPart
    down: StoredPart
