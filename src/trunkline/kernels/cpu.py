"""The kernel interface over the C++ kernels in csrc/. Activations are contiguous float32."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.interface import Filters, Heads, Read

_native: Any = import_module("trunkline.kernels._native")

# The instruction sets that this processor can run, best first.
VARIANTS: dict[str, Any] = {variant.name: variant for variant in _native.runnable_variants()}
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in _native.Dtype}
_ARENA_BYTES = 256 * 2**20


class Matrix(NamedTuple):
    native: Any
    outputs: int
    inputs: int
    memory: Tensor  # that `native` points into


class CpuKernels:
    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype, threads: int, variant: str | None = None) -> None:
        self.dtype = dtype
        self._dtype = _DTYPES[dtype]
        self._variant = VARIANTS[variant or next(iter(VARIANTS))]
        self.name = f"cpu ({self._variant.name}, {threads} thread{'s' * (threads > 1)})"
        self._arena = torch.empty(0, dtype=torch.uint8)
        _native.set_threads(threads)

    def empty_pool(self, planes: int, slots: int, dim: int) -> Tensor:
        memory = _huge_pages(planes * slots * dim * self.dtype.itemsize)
        return memory.view(self.dtype).view(planes, slots, dim)

    def pack(self, weight: Tensor) -> Matrix:
        return self._pack([weight])

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self._pack([gate, up])

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        rows = tokens.shape[0]
        output = torch.empty(rows, table.inputs)
        self._variant.embed(table.native, tokens.data_ptr(), rows, output.data_ptr())
        return output

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        rows = x.shape[0]
        output = torch.empty(rows, weight.outputs)
        self._variant.linear(weight.native, x.data_ptr(), rows, output.data_ptr())
        return output

    gated_linear = linear  # the matrix knows that it is gated

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        output = torch.empty(rows, width)
        added = 0 if update is None else update.data_ptr()
        self._variant.rms_norm(
            residual.data_ptr(), added, weight.data_ptr(), eps, rows, width, output.data_ptr()
        )
        return output

    def rotate_and_store(
        self, qkv: Tensor, rotation: Tensor, write_slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        rows, width = qkv.shape
        kv_heads, slots, dim = keys.shape
        heads = width // dim - 2 * kv_heads
        inputs = qkv.data_ptr(), rotation.data_ptr(), write_slots.data_ptr()
        pool = self._dtype, keys.data_ptr(), values.data_ptr(), slots
        self._variant.rotate_and_store(*inputs, rows, heads, kv_heads, dim, *pool)
        return qkv.as_strided((rows, heads, dim), (width, dim, 1))

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> Any:
        table = np.array(
            [(read.first_row, read.rows, len(read.slots), read.causal) for read in reads], np.int32
        )
        slots = np.concatenate([read.slots for read in reads], dtype=np.int32)
        return _native.AttentionPlan(
            table.ctypes.data, len(reads), slots.ctypes.data, rows, _native.Heads(*heads)
        )

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, plan: Any) -> Tensor:
        rows, heads, dim = queries.shape
        output = torch.empty(rows, heads * dim)
        pool = self._dtype, keys.data_ptr(), values.data_ptr(), keys.shape[1]
        self._variant.attend(plan, queries.data_ptr(), queries.stride(0), *pool, output.data_ptr())
        return output

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int32)
        by_row = None if filters is None else torch.stack(list(filters), dim=1)
        address = 0 if by_row is None else by_row.data_ptr()
        self._variant.sample(logits.data_ptr(), *logits.shape, address, tokens.data_ptr())
        return tokens

    def gather_rows(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        _move_rows(pool, slots, out, into_pool=False)

    def scatter_rows(self, pool: Tensor, slots: Tensor, rows: Tensor) -> None:
        _move_rows(pool, slots, rows.contiguous(), into_pool=True)

    def _pack(self, halves: list[Tensor]) -> Matrix:
        outputs, inputs = halves[0].shape
        native = _native.Matrix(self._dtype, outputs, inputs, len(halves) == 2)
        memory = self._zeros(self._variant.packed_bytes(native))
        native.place(memory.data_ptr())
        for half, weight in enumerate(halves):
            source = weight.cpu().contiguous()
            self._variant.pack(native, source.data_ptr(), _DTYPES[source.dtype], half)
        return Matrix(native, outputs, inputs, memory)

    def _zeros(self, size: int) -> Tensor:
        """Weights lie end to end, so that small matrices get huge pages too."""
        size += -size % 64
        if size > len(self._arena):
            self._arena = _huge_pages(max(size, _ARENA_BYTES))
        memory, self._arena = self._arena[:size], self._arena[size:]
        return memory


def _huge_pages(size: int) -> Tensor:
    """Zeroed memory that takes no room until it is written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _move_rows(pool: Tensor, slots: Tensor, rows: Tensor, *, into_pool: bool) -> None:
    planes, pool_slots, dim = pool.shape
    assert (rows.shape, rows.dtype, slots.dtype) == ((len(slots), planes, dim), pool.dtype, torch.int32)
    assert rows.is_contiguous()
    slots = slots.contiguous()
    layout = planes, pool_slots, dim * pool.itemsize
    _native.move_rows(pool.data_ptr(), *layout, slots.data_ptr(), len(slots), rows.data_ptr(), into_pool)
