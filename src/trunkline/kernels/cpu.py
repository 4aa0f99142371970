"""The kernel interface over the C++ kernels in csrc/. Activations are contiguous float32."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.interface import DeltaWeights, Filters, HeadNorms, Read, StateUpdate, chains
from trunkline.sources.config import Heads

_native: Any = import_module("trunkline.kernels._native")

# The instruction sets that this processor can run, best first.
VARIANTS: dict[str, Any] = {variant.name: variant for variant in _native.runnable_variants()}
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in _native.Dtype}
_ARENA_BYTES = 256 * 2**20
_NO_WINDOW = 2**30


class CpuMatrix(NamedTuple):
    native: Any
    outputs: int
    inputs: int
    memory: Tensor  # that `native` points into


class CpuExperts(NamedTuple):
    native: Any
    matrices: list[CpuMatrix]  # that `native` points into


class StateUpdatePlan(NamedTuple):
    updates: Tensor
    chain_starts: Tensor  # and then the last chain's end

    def over(self, states: Tensor) -> tuple[int, ...]:
        plan = self.updates.data_ptr(), self.chain_starts.data_ptr(), self.chain_starts.shape[0] - 1
        return *plan, states.data_ptr(), states.stride(0)


class CpuKernels:
    device = torch.device("cpu")

    def __init__(
        self, dtype: torch.dtype, threads: int, variant: str | None = None, *, int8: bool = False
    ) -> None:
        """With `int8`, weights are stored in 8 bits. Keys and values keep `dtype`."""
        self.dtype = dtype
        self._dtype = _DTYPES[dtype]
        self._int8 = int8
        self._variant = VARIANTS[variant or next(iter(VARIANTS))]
        self.name = f"cpu ({self._variant.name}, {threads} thread{'s' * (threads > 1)})"
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._last_packed: Any = None
        _native.set_threads(threads)

    def empty_pool(self, planes: int, slots: int, dim: int) -> Tensor:
        memory = _huge_pages(planes * slots * dim * self.dtype.itemsize)
        return memory.view(self.dtype).view(planes, slots, dim)

    def pack(self, weight: Tensor, exact: bool = False) -> CpuMatrix:
        return self._pack([weight], self._int8 and not exact)

    def pack_gated(self, gate: Tensor, up: Tensor) -> CpuMatrix:
        return self._pack([gate, up], self._int8)

    def pack_experts(self, gate: Tensor, up: Tensor, down: Tensor) -> CpuExperts:
        first, second = list(map(self.pack_gated, gate, up)), list(map(self.pack, down))
        native = _native.Experts([each.native for each in first], [each.native for each in second])
        return CpuExperts(native, first + second)

    def embed(self, table: CpuMatrix, tokens: Tensor) -> Tensor:
        rows = tokens.shape[0]
        output = torch.empty(rows, table.inputs)
        self._variant.embed(table.native, tokens.data_ptr(), rows, output.data_ptr())
        return output

    def linear(self, x: Tensor, weight: CpuMatrix, gelu: bool = False) -> Tensor:
        rows = x.shape[0]
        output = torch.empty(rows, weight.outputs)
        self._variant.linear(weight.native, x.data_ptr(), rows, gelu, output.data_ptr())
        return output

    gated_linear = linear  # the matrix knows that it is gated

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: CpuExperts, top_k: int, rescale: bool
    ) -> Tensor:
        rows, count = router_logits.shape
        output = torch.empty(x.shape)
        inputs = x.data_ptr(), router_logits.data_ptr()
        self._variant.mix_experts(
            experts.native, *inputs, rows, min(top_k, count), rescale, output.data_ptr()
        )
        return output

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        output = torch.empty(rows, width)
        added = 0 if update is None else update.data_ptr()
        self._variant.rms_norm(
            residual.data_ptr(), added, weight.data_ptr(), eps, rows, width, output.data_ptr()
        )
        return output

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        write_slots: Tensor,
        keys: Tensor,
        values: Tensor,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        rows, width = qkv.shape
        kv_heads, slots, dim = keys.shape
        heads = width // dim - 2 * kv_heads
        angles = (0, 0) if rotation is None else (rotation.data_ptr(), rotation.shape[1])
        norm = (0, 0, 0.0) if norms is None else (norms.query.data_ptr(), norms.key.data_ptr(), norms.eps)
        inputs = qkv.data_ptr(), *angles, *norm, write_slots.data_ptr()
        pool = self._dtype, keys.data_ptr(), values.data_ptr(), slots
        self._variant.rotate_and_store(*inputs, rows, heads, kv_heads, dim, *pool)
        return qkv.as_strided((rows, heads, dim), (width, dim, 1))

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> Any:
        table = np.array([_describe(read) for read in reads], np.int32)
        slots = np.concatenate([read.slots for read in reads], dtype=np.int32)
        return _native.AttentionPlan(
            table.ctypes.data, len(reads), slots.ctypes.data, rows, _native.Heads(*heads)
        )

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: Any,
        scale: float | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        rows, heads, dim = queries.shape
        output = torch.empty(rows, heads * dim)
        pool = self._dtype, keys.data_ptr(), values.data_ptr(), keys.shape[1]
        divisor = 1 / scale if scale else dim**0.5
        self._variant.attend(plan, queries.data_ptr(), queries.stride(0), divisor, *pool, output.data_ptr())
        if gate is not None:
            self._variant.gate(output.data_ptr(), gate.data_ptr(), rows, heads * dim)
        return output

    def plan_state_updates(self, updates: Sequence[StateUpdate]) -> StateUpdatePlan:
        starts = np.cumsum([0, *map(len, chains(updates))], dtype=np.int32)
        return StateUpdatePlan(torch.tensor(updates, dtype=torch.int32), torch.from_numpy(starts))

    def convolve(
        self, x: Tensor, weight: Tensor, tails: Tensor, plan: StateUpdatePlan, gated: bool
    ) -> Tensor:
        taps, channels = weight.shape
        output = torch.empty(x.shape[0], channels)
        inputs = x.data_ptr(), weight.data_ptr()
        self._variant.convolve(*plan.over(tails), *inputs, taps, channels, gated, output.data_ptr())
        return output

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        z: Tensor,
        weights: DeltaWeights,
        states: Tensor,
        plan: StateUpdatePlan,
    ) -> Tensor:
        _, value_heads, key_dim, value_dim = states.shape
        key_heads = (qkv.shape[1] - value_heads * value_dim) // (2 * key_dim)
        output = torch.empty(z.shape)
        inputs = map(Tensor.data_ptr, (qkv, gates, z, weights.decay_rate, weights.decay_bias, weights.norm))
        sizes = key_heads, key_dim, value_heads, value_dim
        self._variant.delta_rule(*plan.over(states), *inputs, weights.eps, *sizes, output.data_ptr())
        return output

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int32)
        by_row = None if filters is None else torch.stack(list(filters), dim=1)
        address = 0 if by_row is None else by_row.data_ptr()
        self._variant.sample(logits.data_ptr(), *logits.shape, address, tokens.data_ptr())
        return tokens

    def gather_slots(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        _move_slots(pool, slots, out, into_pool=False)

    def scatter_slots(self, pool: Tensor, slots: Tensor, rows: Tensor) -> None:
        _move_slots(pool, slots, rows.contiguous(), into_pool=True)

    def _pack(self, halves: list[Tensor], int8: bool) -> CpuMatrix:
        outputs, inputs = halves[0].shape
        native = _native.Matrix(self._dtype, int8, outputs, inputs, len(halves) == 2)
        memory = self._zeros(self._variant.packed_bytes(native))
        native.place(memory.data_ptr())
        dtype = torch.promote_types(halves[0].dtype, halves[-1].dtype)
        sources = [weight.to("cpu", dtype).contiguous() for weight in halves]
        up = sources[1].data_ptr() if len(halves) == 2 else 0
        self._variant.pack(native, sources[0].data_ptr(), up, _DTYPES[dtype])
        # A model loads its weights in the order of their use, and a wrong guess only wastes a prefetch.
        if self._last_packed:
            self._variant.link(self._last_packed, native)
        self._last_packed = native
        return CpuMatrix(native, outputs, inputs, memory)

    def _zeros(self, size: int) -> Tensor:
        """Weights lie end to end, so that small matrices get huge pages too."""
        size += -size % 64
        if size > len(self._arena):
            self._arena = _huge_pages(max(size, _ARENA_BYTES))
        memory, self._arena = self._arena[:size], self._arena[size:]
        return memory


def _describe(read: Read) -> tuple[int, ...]:
    window = min(read.window, _NO_WINDOW) if read.causal and read.window else _NO_WINDOW
    return read.first_row, read.rows, len(read.slots), read.causal, window


def _huge_pages(size: int) -> Tensor:
    """Zeroed memory that takes no room until it is written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _move_slots(pool: Tensor, slots: Tensor, rows: Tensor, *, into_pool: bool) -> None:
    planes, pool_slots, dim = pool.shape
    assert (rows.shape, rows.dtype, slots.dtype) == ((len(slots), planes, dim), pool.dtype, torch.int32)
    assert rows.is_contiguous()
    slots = slots.contiguous()
    layout = planes, pool_slots, dim * pool.itemsize
    _native.move_slots(pool.data_ptr(), *layout, slots.data_ptr(), len(slots), rows.data_ptr(), into_pool)
