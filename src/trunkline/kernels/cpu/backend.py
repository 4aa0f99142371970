"""The CPU back end. Activations are contiguous float32."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.cpu import handles
from trunkline.kernels.cpu.handles import buffer, check, indices, native, vector
from trunkline.kernels.cpu.packing import CpuExperts, CpuHeadMatrices, CpuMatrix, Packer, huge_pages
from trunkline.kernels.cpu.recording import Recorder
from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.kernels.interface import (
    SILU,
    Activation,
    ChannelScales,
    DeltaWeights,
    ExpertBiases,
    Filters,
    HeadNorms,
    MambaWeights,
    Read,
    Recordable,
    Routing,
    StateUpdate,
    chains,
    head_dim,
)
from trunkline.sources.shapes import Heads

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

    def pack_by_head(self, parts: Sequence[StoredPart]) -> CpuHeadMatrices:
        return self._packer.pack_by_head(parts)

    def pack_experts(
        self,
        experts: Iterable[ExpertParts],
        activation: Activation = SILU,
        biases: ExpertBiases | None = None,
    ) -> CpuExperts:
        return self._packer.pack_experts(experts, activation, biases)

    def record(self, function: Recordable) -> Recordable:
        return self._recorder.replayed(function)

    def embed(self, table: CpuMatrix, tokens: Tensor) -> Any:
        return self._call("embed", table.native, indices(tokens), result=(table.inputs,))

    def linear(self, x: Tensor, weight: CpuMatrix, gelu: bool = False) -> Any:
        return self._call("linear", weight.native, buffer(x, weight.inputs), gelu, result=(weight.outputs,))

    def gated_linear(self, x: Tensor, weight: CpuMatrix, gelu: bool = False) -> Any:
        return self.linear(x, weight, gelu)  # the matrix knows that it is gated

    def linear_by_head(self, x: Tensor, weights: CpuHeadMatrices, keeps_rest: bool) -> Any:
        heads, first = len(weights.matrices), weights.matrices[0]
        rest = max(0, x.shape[1] // heads - first.inputs)
        inputs, kept = buffer(x, heads * (rest + first.inputs)), rest if keeps_rest else 0
        width = heads * (kept + first.outputs)
        return self._call("linear_by_head", weights.native, inputs, kept, result=(width,))

    def activate(self, gate_up: Tensor, activation: Activation) -> Any:
        halves = 2 if activation.has_gate else 1
        width = gate_up.shape[1] // halves
        inputs = buffer(gate_up, halves * width), handles.activation(activation)
        return self._call("activate", *inputs, result=(width,))

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: CpuExperts, routing: Routing) -> Any:
        hidden, count = experts.downs[0].outputs, len(experts.downs)
        top_k, rescale, scales, bias, groups, top_groups = routing
        if not 0 < top_groups <= groups or (groups > 1 and (count % groups or count < 2 * groups)):
            raise ValueError(f"{count} experts cannot form {groups} groups, of which {top_groups} are chosen")
        inputs = buffer(x, hidden), buffer(router_logits, count), min(top_k, count), rescale
        rest = vector(scales, count), vector(bias, count), groups, top_groups
        return self._call("mix_experts", experts.native, *inputs, *rest, result=(hidden,))

    def add(self, x: Tensor, addend: Tensor) -> None:
        width, is_vector = x.shape[1], len(addend.shape) == 1
        self._call("add", buffer(x, width), (vector if is_vector else buffer)(addend, width), is_vector)

    def scale(self, x: Tensor, factor: float) -> None:
        self._call("scale", buffer(x, x.shape[1]), factor)

    def gate(self, x: Tensor, gates: Tensor) -> None:
        width = x.shape[1]
        self._call("gate", buffer(x, width), buffer(gates, 1 if gates.shape[1] == 1 else width))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._call("soft_cap", buffer(x, x.shape[1]), cap)

    def select_columns(self, x: Tensor, start: int, stop: int) -> Any:
        columns = range(x.shape[1])[start:stop]
        return self._call("select_columns", buffer(x, x.shape[1]), columns.start, result=(len(columns),))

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
        channel_scales: ChannelScales | None = None,
    ) -> Any:
        kv_heads, dim = len(keys), head_dim(keys)
        query_heads = max(0, qkv.shape[1] // dim - 2 * kv_heads)
        angles = None if rotation is None else buffer(rotation, min(rotation.shape[1], dim))
        weights = (norms.query, norms.key, norms.value) if norms else (None, None, None)
        norm = *(vector(weight, dim) for weight in weights), norms.eps if norms else 0
        inputs = buffer(qkv, (query_heads + 2 * kv_heads) * dim), angles, *norm, indices(write_slots)
        pool = handles.pool(keys, values, channel_scales)
        return self._call("rotate_and_store", *inputs, pool, result=(query_heads, dim))

    def rotate(
        self, x: Tensor, rotation: Tensor, dim: int, norm: Tensor | None = None, eps: float = 0
    ) -> None:
        heads, angles = buffer(x, x.shape[1] // dim * dim), buffer(rotation, min(rotation.shape[1], dim))
        self._call("rotate", heads, angles, dim, vector(norm, dim), eps)

    def store_keys(
        self, x: Tensor, write_slots: Tensor, keys: Tensor, channel_scales: ChannelScales | None = None
    ) -> None:
        check(keys, keys.dtype, len(keys) == 1)
        pool = handles.pool(keys, keys, channel_scales)
        self._call("store_keys", buffer(x, head_dim(keys)), indices(write_slots), pool)

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> Any:
        return native.AttentionPlan(reads, rows, *heads)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: Any,
        scale: float | None = None,
        sinks: Tensor | None = None,
        channel_scales: ChannelScales | None = None,
    ) -> Any:
        width, dim = math.prod(queries.shape[1:]), head_dim(keys)
        divisor = 1 / scale if scale else dim**0.5
        inputs = (
            buffer(queries, width),
            handles.pool(keys, values, channel_scales),
            plan,
            divisor,
            vector(sinks, width // dim),
        )
        return self._call("attend", *inputs, result=(width,))

    def plan_state_updates(self, updates: Sequence[StateUpdate]) -> Any:
        plan = native.StateUpdatePlan()
        for chain in chains(updates):
            plan.add_chain(chain)
        return plan

    def convolve(
        self, x: Tensor, weight: Tensor, tails: Tensor, plan: Any, gated: bool, bias: Tensor | None = None
    ) -> Any:
        taps, channels = weight.shape
        check(weight, torch.float32, 2 <= taps <= 4)
        inputs = buffer(x, channels * (3 if gated else 1)), buffer(weight, channels), vector(bias, channels)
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

    def mamba_scan(
        self, xbc: Tensor, steps: Tensor, z: Tensor, weights: MambaWeights, states: Tensor, plan: Any
    ) -> Any:
        _, heads, state_dim, dim = states.shape
        width = heads * dim
        groups = max(1, (xbc.shape[1] - width) // (2 * state_dim))
        check(states[0], torch.float32, heads % groups == 0)
        inputs = buffer(xbc, width + 2 * groups * state_dim), buffer(steps, heads), buffer(z, width)
        by_head = (vector(each, heads) for each in (weights.decay_rate, weights.step_bias, weights.skip))
        rest = vector(weights.norm, width), weights.eps, weights.least_step, weights.most_step
        state = groups, state_dim, handles.states(states, heads, state_dim, dim), plan
        return self._call("mamba_scan", *inputs, *by_head, *rest, *state, result=(width,))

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
