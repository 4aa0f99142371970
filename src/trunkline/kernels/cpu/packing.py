"""Copies weights into the layouts that the C++ matmuls read."""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.cpu import handles
from trunkline.kernels.cpu.handles import DTYPES, check, native
from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.kernels.interface import Activation, ExpertBiases, stacked_shape

_ARENA_BYTES = 256 * 2**20
_PIECE_BYTES = 16 * 2**20  # of a file that are resident at once


class CpuMatrix(NamedTuple):
    native: Any
    outputs: int
    inputs: int
    memory: Tensor  # that `native` points into


class CpuHeadMatrices(NamedTuple):
    native: Any
    matrices: Sequence[CpuMatrix]  # that `native` points into


class CpuExperts(NamedTuple):
    native: Any
    gates: Sequence[CpuMatrix]  # these four are what `native` points into
    ups: Sequence[CpuMatrix]
    downs: Sequence[CpuMatrix]
    biases: ExpertBiases | None


class Packer:
    def __init__(self, variant: Any, dtype: torch.dtype) -> None:
        self._variant, self._dtype = variant, DTYPES[dtype]
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._last_packed: Any = None

    def pack(self, parts: Sequence[StoredPart], gated: bool = False) -> CpuMatrix:
        outputs, inputs = stacked_shape(parts, gated)
        keeps_blocks = self._variant.has_format(parts[0].format, self._dtype)
        packed_as = parts[0].format if keeps_blocks else parts[0].quantize or "float"
        matrix = native.Matrix(self._variant, packed_as, self._dtype, outputs, inputs, gated)
        memory = self._allocate(matrix.packed_bytes())
        (_pack_blocks if keeps_blocks else _pack_floats)(matrix, memory, parts)
        # A model loads its weights in the order of their use. Where it does not, only a prefetch is wasted.
        if self._last_packed:
            self._last_packed.set_next(matrix)
        self._last_packed = matrix
        return CpuMatrix(matrix, outputs, inputs, memory)

    def pack_by_head(self, parts: Sequence[StoredPart]) -> CpuHeadMatrices:
        if len({(part.format, part.shape) for part in parts}) != 1:
            raise ValueError("the heads' weights differ in shape or format")
        matrices = [self.pack([part]) for part in parts]
        return CpuHeadMatrices(native.HeadMatrices([matrix.native for matrix in matrices]), matrices)

    def pack_experts(
        self, experts: Iterable[ExpertParts], activation: Activation, biases: ExpertBiases | None
    ) -> CpuExperts:
        gates, ups, downs, kinds = [], [], [], set()
        for gate, up, down in experts:
            kinds.add(tuple((part.format, part.shape) for part in (gate, up, down) if part))
            if len(kinds) > 1 or not (gate or up).shape == up.shape == down.shape[::-1]:
                raise ValueError("the experts' weights differ in shape or format")
            if gate and gate.format == up.format and activation.can_fuse and not biases:
                ups.append(self.pack([gate, up], gated=True))
            else:
                ups.append(self.pack([up]))
                gates += [self.pack([gate])] if gate else []
            downs.append(self.pack([down]))
        addresses = [0, 0, 0]
        if biases:
            for bias, matrices in zip(biases, (ups, ups, downs), strict=True):
                check(bias, torch.float32, bias.shape == (len(matrices), matrices[0].outputs))
            addresses = [bias.data_ptr() for bias in biases]
        natives = ([matrix.native for matrix in matrices] for matrices in (gates, ups, downs))
        handle = native.Experts(*natives, handles.activation(activation), *addresses)
        return CpuExperts(handle, gates, ups, downs, biases)

    def _allocate(self, size: int) -> Tensor:
        """Zeroed bytes. Weights lie end to end, so that small matrices get huge pages too."""
        size += -size % 64
        if size > len(self._arena):
            self._arena = huge_pages(max(size, _ARENA_BYTES))
        memory, self._arena = self._arena[:size], self._arena[size:]
        return memory


def huge_pages(size: int) -> Tensor:
    """Zeroed memory that takes no room until it is written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _pack_floats(matrix: Any, memory: Tensor, parts: Sequence[StoredPart]) -> None:
    weights = [part.decode() for part in parts]
    dtype = reduce(torch.promote_types, [weight.dtype for weight in weights])
    weights = [weight.to("cpu", dtype).contiguous() for weight in weights]
    rows = _row_addresses(weights)
    matrix.pack(memory.data_ptr(), rows.data_ptr(), DTYPES[dtype])
    _drop_pages(parts)


def _pack_blocks(matrix: Any, memory: Tensor, parts: Sequence[StoredPart]) -> None:
    """A piece at a time, so that a large weight is never in memory twice."""
    for part in parts:
        check(part.data[0], torch.uint8, part.format == parts[0].format)
    rows = _row_addresses([part.data for part in parts])
    piece_rows = max(1, _PIECE_BYTES // parts[0].data.shape[1])
    for first in range(0, len(rows), piece_rows):
        piece = torch.zeros_like(rows)
        piece[first : first + piece_rows] = rows[first : first + piece_rows]
        matrix.pack(memory.data_ptr(), piece.data_ptr(), native.Dtype.float32)
        _drop_pages(parts)


def _row_addresses(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [each.data_ptr() + torch.arange(len(each)) * each.stride(0) * each.itemsize for each in weights]
    )


def _drop_pages(parts: Sequence[StoredPart]) -> None:
    for part in parts:
        if part.drop_pages:
            part.drop_pages()
