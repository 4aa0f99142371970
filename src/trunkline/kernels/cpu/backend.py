"""The CPU back end. Activations are contiguous float32."""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.kernels.cpu import handles
from trunkline.kernels.cpu.handles import DTYPES, buffer, check, indices, native, vector
from trunkline.kernels.cpu.recording import Recorder
from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.kernels.interface import (
    DeltaWeights,
    Filters,
    HeadNorms,
    Read,
    Recordable,
    StateUpdate,
    chains,
    stacked_shape,
)
from trunkline.sources.config import Heads

# The instruction sets that this processor can run, best first.
VARIANTS: dict[str, Any] = {variant.name: variant for variant in native.runnable_variants()}
_ARENA_BYTES = 256 * 2**20


class CpuMatrix(NamedTuple):
    native: Any
    outputs: int
    inputs: int
    memory: Tensor  # that `native` points into


class CpuExperts(NamedTuple):
    native: Any
    gate_ups: Sequence[CpuMatrix]  # that `native` points into
    downs: Sequence[CpuMatrix]


class CpuKernels:
    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype, threads: int, variant: str | None = None) -> None:
        self.dtype = dtype
        self._variant = VARIANTS[variant or next(iter(VARIANTS))]
        self.name = f"cpu ({self._variant.name}, {threads} thread{'s' * (threads > 1)})"
        self._recorder = Recorder(self._variant)
        self._call = self._recorder.call
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._last_packed: Any = None
        native.set_threads(threads)

    def empty_pool(self, planes: int, slots: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return _huge_pages(planes * slots * dim * dtype.itemsize).view(dtype).view(planes, slots, dim)

    def pack(self, parts: Sequence[StoredPart], gated: bool = False) -> CpuMatrix:
        outputs, inputs = stacked_shape(parts, gated)
        packed_as = parts[0].quantize or "float"
        matrix = native.Matrix(self._variant, packed_as, DTYPES[self.dtype], outputs, inputs, gated)
        memory = self._allocate_weight(matrix.packed_bytes())
        weights = [part.decode() for part in parts]
        dtype = reduce(torch.promote_types, [weight.dtype for weight in weights])
        weights = [weight.to("cpu", dtype).contiguous() for weight in weights]
        sources = [(weight.data_ptr(), len(weight)) for weight in weights]
        matrix.pack(memory.data_ptr(), sources, inputs * dtype.itemsize, DTYPES[dtype])
        # A model loads its weights in the order of their use. Where it does not, only a prefetch is wasted.
        if self._last_packed:
            self._last_packed.set_next(matrix)
        self._last_packed = matrix
        return CpuMatrix(matrix, outputs, inputs, memory)

    def pack_experts(self, experts: Iterable[ExpertParts]) -> CpuExperts:
        packed = [(self.pack([gate, up], gated=True), self.pack([down])) for gate, up, down in experts]
        inner, hidden = packed[0][0].outputs, packed[0][0].inputs
        if any(
            (up.outputs, up.inputs, down.inputs, down.outputs) != (inner, hidden) * 2 for up, down in packed
        ):
            raise ValueError("the experts' weights differ in shape")
        gate_ups, downs = zip(*packed, strict=True)
        handle = native.Experts([each.native for each in gate_ups], [each.native for each in downs])
        return CpuExperts(handle, gate_ups, downs)

    def record(self, function: Recordable) -> Recordable:
        return self._recorder.replayed(function)

    def embed(self, table: CpuMatrix, tokens: Tensor, scale: float = 1) -> Any:
        return self._call("embed", table.native, indices(tokens), scale, result=(table.inputs,))

    def linear(self, x: Tensor, weight: CpuMatrix, gelu: bool = False) -> Any:
        return self._call("linear", weight.native, buffer(x, weight.inputs), gelu, result=(weight.outputs,))

    def gated_linear(self, x: Tensor, weight: CpuMatrix, gelu: bool = False) -> Any:
        return self.linear(x, weight, gelu)  # the matrix knows that it is gated

    def activate(self, gate_up: Tensor, gelu: bool = False) -> Any:
        width = gate_up.shape[1] // 2
        return self._call("activate", buffer(gate_up, 2 * width), gelu, result=(width,))

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: CpuExperts, top_k: int, rescale: bool
    ) -> Any:
        hidden, count = experts.downs[0].outputs, len(experts.downs)
        inputs = buffer(x, hidden), buffer(router_logits, count)
        return self._call(
            "mix_experts", experts.native, *inputs, min(top_k, count), rescale, result=(hidden,)
        )

    def add(self, x: Tensor, addend: Tensor) -> None:
        width, is_vector = x.shape[1], len(addend.shape) == 1
        self._call("add", buffer(x, width), (vector if is_vector else buffer)(addend, width), is_vector)

    def select_rows(self, x: Tensor, rows: Tensor) -> Any:
        width = x.shape[1]
        return self._call("select_rows", buffer(x, width), indices(rows), result=(width,))

    def concatenate(self, parts: Sequence[Tensor]) -> Any:
        widths = [part.shape[1] for part in parts]
        return self._call("concatenate", list(map(buffer, parts, widths)), result=(sum(widths),))

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Any:
        width = weight.shape[0]
        inputs = buffer(residual, width), buffer(update, width), vector(weight, width)
        return self._call("rms_norm", *inputs, eps, result=(width,))

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float = 1) -> Any:
        pairs = frequencies.shape[0]
        return self._call(
            "rotation", indices(positions), vector(frequencies, pairs), gain, result=(2 * pairs,)
        )

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        write_slots: Tensor,
        keys: Tensor,
        values: Tensor,
        norms: HeadNorms | None = None,
    ) -> Any:
        kv_heads, _, dim = keys.shape
        query_heads = max(1, qkv.shape[1] // dim - 2 * kv_heads)
        angles = None if rotation is None else buffer(rotation, min(rotation.shape[1], dim))
        norm = (vector(norms.query, dim), vector(norms.key, dim), norms.eps) if norms else (None, None, 0)
        inputs = buffer(qkv, (query_heads + 2 * kv_heads) * dim), angles, *norm, indices(write_slots)
        return self._call("rotate_and_store", *inputs, handles.pool(keys, values), result=(query_heads, dim))

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> Any:
        return native.AttentionPlan(reads, rows, *heads)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: Any,
        scale: float | None = None,
        gate: Tensor | None = None,
    ) -> Any:
        _, query_heads, dim = queries.shape
        width, divisor = query_heads * dim, 1 / scale if scale else dim**0.5
        inputs = buffer(queries, width), handles.pool(keys, values), plan, divisor, buffer(gate, width)
        return self._call("attend", *inputs, result=(width,))

    def plan_state_updates(self, updates: Sequence[StateUpdate]) -> Any:
        plan = native.StateUpdatePlan()
        for chain in chains(updates):
            plan.add_chain(chain)
        return plan

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, plan: Any, gated: bool) -> Any:
        taps, channels = weight.shape
        check(weight, torch.float32, 2 <= taps <= 4)
        inputs = buffer(x, channels * (3 if gated else 1)), buffer(weight, channels)
        states = handles.states(tails, taps - 1, channels)
        return self._call("convolve", *inputs, states, plan, gated, result=(channels,))

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, z: Tensor, weights: DeltaWeights, states: Tensor, plan: Any
    ) -> Any:
        _, heads, key_dim, value_dim = states.shape
        width = heads * value_dim
        key_heads = max(1, (qkv.shape[1] - width) // (2 * key_dim))
        check(states[0], torch.float32, heads % key_heads == 0)
        inputs = buffer(qkv, 2 * key_heads * key_dim + width), buffer(gates, 2 * heads), buffer(z, width)
        decay = vector(weights.decay_rate, heads), vector(weights.decay_bias, heads)
        norm = vector(weights.norm, value_dim), weights.eps
        state = (
            key_heads,
            key_dim,
            weights.tiled_heads,
            handles.states(states, heads, key_dim, value_dim),
            plan,
        )
        return self._call("delta_rule", *inputs, *decay, *norm, *state, result=(width,))

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        rows, vocabulary = logits.shape
        check(logits, torch.float32)
        tokens, address = torch.empty(rows, dtype=torch.int32), 0
        if filters is not None:
            by_row = torch.stack(filters, dim=1)
            check(by_row, torch.float32, by_row.shape[0] == rows)
            address = by_row.data_ptr()
        self._variant.sample(logits.data_ptr(), rows, vocabulary, address, tokens.data_ptr())
        return tokens

    def gather_slots(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        _move_slots(pool, slots, out, into_pool=False)

    def scatter_slots(self, pool: Tensor, slots: Tensor, packed: Tensor) -> None:
        _move_slots(pool, slots, packed.contiguous(), into_pool=True)

    def _allocate_weight(self, size: int) -> Tensor:
        """Zeroed bytes. Weights lie end to end, so that small matrices get huge pages too."""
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


def _move_slots(pool: Tensor, slots: Tensor, packed: Tensor, *, into_pool: bool) -> None:
    (planes, pool_slots, dim), slots = pool.shape, slots.contiguous()
    check(slots, torch.int32)
    check(pool, packed.dtype)
    check(packed, pool.dtype, packed.shape == (len(slots), planes, dim))
    layout = planes, pool_slots, dim * pool.itemsize
    native.move_slots(pool.data_ptr(), *layout, slots.data_ptr(), len(slots), packed.data_ptr(), into_pool)
