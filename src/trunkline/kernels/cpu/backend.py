"""The CPU back end. Activations are contiguous float32."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.cpu import handles
from trunkline.kernels.cpu.handles import buffer, check, indices, native, vector
from trunkline.kernels.cpu.packing import CpuExperts, CpuMatrix, Packer, huge_pages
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
)
from trunkline.sources.config import Heads

# The instruction sets that this processor can run, best first.
VARIANTS: dict[str, Any] = {variant.name: variant for variant in native.runnable_variants()}


class CpuKernels:
    device = torch.device("cpu")
    keeps_blocks = True
    attention_block_keys: int = native.ATTENTION_BLOCK_KEYS

    def __init__(self, dtype: torch.dtype, threads: int, variant: str | None = None) -> None:
        self.dtype = dtype
        self._variant = VARIANTS[variant or next(iter(VARIANTS))]
        self.name = f"cpu ({self._variant.name}, {threads} thread{'s' * (threads > 1)})"
        self._recorder = Recorder(self._variant)
        self._call = self._recorder.call
        self._packer = Packer(self._variant, dtype)
        native.set_threads(threads)

    def empty_pool(self, planes: int, slots: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return huge_pages(planes * slots * dim * dtype.itemsize).view(dtype).view(planes, slots, dim)

    def pack(self, parts: Sequence[StoredPart], gated: bool = False) -> CpuMatrix:
        return self._packer.pack(parts, gated)

    def pack_experts(self, experts: Iterable[ExpertParts]) -> CpuExperts:
        return self._packer.pack_experts(experts)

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


def _move_slots(pool: Tensor, slots: Tensor, packed: Tensor, *, into_pool: bool) -> None:
    (planes, pool_slots, dim), slots = pool.shape, slots.contiguous()
    check(slots, torch.int32)
    check(pool, packed.dtype)
    check(packed, pool.dtype, packed.shape == (len(slots), planes, dim))
    layout = planes, pool_slots, dim * pool.itemsize
    native.move_slots(pool.data_ptr(), *layout, slots.data_ptr(), len(slots), packed.data_ptr(), into_pool)
