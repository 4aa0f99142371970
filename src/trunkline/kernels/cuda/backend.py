"""The CUDA back end: launches the Triton kernels, and leaves large matmuls to cuBLAS."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.kernels.cuda import (
    attention,
    convolution,
    delta,
    dense,
    elementwise,
    int8_pools,
    mamba,
    matrices,
    sampling,
    tuning,
)
from trunkline.kernels.cuda.experts import StackedExperts, mix
from trunkline.kernels.cuda.planning import ITEM_WORDS, Extent, TileShape, divide
from trunkline.kernels.cuda.quantization import CudaMatrix, quantize
from trunkline.kernels.cuda.state_updates import CHUNK_ROWS, TILE_ROWS, StateUpdateTables, tabulate
from trunkline.kernels.cuda.tuning import cdiv, next_power_of_2
from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.kernels.interface import (
    GELU,
    SILU,
    Activation,
    ChannelScales,
    DeltaWeights,
    ExpertBiases,
    Filters,
    HeadNorms,
    MambaWeights,
    Read,
    Routing,
    StateUpdate,
    head_dim,
)
from trunkline.kernels.torch_ops import TorchOps
from trunkline.sources.shapes import Heads

_DECODING_THREADS = 4
_BLOCK_CHANNELS = 128  # of the convolution
_BLOCK_VALUES = 32  # of the recurrences' scans
_BLOCK_STEPPED = 64  # of a head in Mamba-2's step
_BLOCK_MERGED = 256  # of a head in attention's merge
_MOST_TILE_ELEMENTS = 4096  # of the kernels that take several heads at once, so that they stay in registers
_NO_CACHE = None, None, None, 0  # for `_rotate`


class CudaAttentionPlan(NamedTuple):
    table: Tensor
    extent: Extent
    rectangles: Sequence[tuple[list[tuple[int, int]], Tensor]] = ()  # as in `dense`, with slots uploaded
    windowed: bool = False  # whether any read has a window


class CudaKernels(TorchOps):
    """Under Triton's interpreter, `device` is the CPU and `card` is made up."""

    keeps_blocks = False

    def __init__(self, dtype: torch.dtype, device: torch.device, card: tuning.Card) -> None:
        self.name = f"cuda ({card.name})"
        self.dtype = dtype
        self.device = device
        self._card = card
        self._chained = {"CHAINED": card.hopper, "launch_pdl": card.hopper}

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Goes through pinned memory, from which a copy does not wait for the stream."""
        return self.stage([values.ravel()]).to(self.device, non_blocking=True).view(values.shape)

    def stage(self, pieces: Sequence[NDArray[Any]]) -> Tensor:
        """Joins flat arrays in pinned memory, which torch reuses only once the copies from it are done."""
        dtype = torch.from_numpy(np.empty(0, pieces[0].dtype)).dtype
        staged = torch.empty(sum(map(len, pieces)), dtype=dtype, pin_memory=self.device.type == "cuda")
        np.concatenate(pieces, out=staged.numpy())
        return staged

    def pack(self, parts: Sequence[StoredPart], gated: bool = False) -> CudaMatrix:
        return self._pack(self._stack(parts)[None], parts[0], center=not gated)

    def pack_by_head(self, parts: Sequence[StoredPart]) -> matrices.StackedHeads:
        weights = self._stack(parts).view(len(parts), *parts[0].shape)
        return matrices.StackedHeads(self._pack(weights, parts[0]), len(parts))

    def pack_experts(
        self,
        experts: Iterable[ExpertParts],
        activation: Activation = SILU,
        biases: ExpertBiases | None = None,
    ) -> StackedExperts:
        gate_ups, downs = [], []
        for gate, up, down in experts:
            gate_ups.append(self._stack([gate, up] if gate else [up]))
            downs.append(self._stack([down]))
        packed = self._pack(torch.stack(gate_ups), up), self._pack(torch.stack(downs), down)
        if biases is None:
            return StackedExperts(*packed, activation)
        first = torch.cat([biases.gate, biases.up], dim=1) if activation.has_gate else biases.up
        return StackedExperts(*packed, activation, first.to(self.device), biases.down.to(self.device))

    def _stack(self, parts: Sequence[StoredPart]) -> Tensor:
        floats = (
            part.as_floats(self.dtype, _DECODING_THREADS) if part.is_quantized else part for part in parts
        )
        weights = [part.decode().to(self.device) for part in floats]
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def _pack(self, weights: Tensor, like: StoredPart, *, center: bool = False) -> CudaMatrix:
        if like.quantize:
            return quantize(weights, self.dtype, center=center)
        return CudaMatrix(weights.flatten(0, 1).to(self.dtype).contiguous())

    def embed(self, table: CudaMatrix, tokens: Tensor) -> Tensor:
        if table.scales is None:
            rows = table.values.index_select(0, tokens)
        else:
            rows = matrices.widen(table, tokens, self.dtype)
        if mean := table.mean:
            rows.addcmul_(mean.times.index_select(0, tokens)[:, None], mean.direction)
        return rows

    def linear(self, x: Tensor, weight: CudaMatrix) -> Tensor:
        if tile := tuning.matmul_tile(self._card, x, weight.values):
            out = matrices.stream(x, weight, tile, None, self._chained)
        else:
            out = matrices.multiply(x, weight)
        if mean := weight.mean:
            out.addcmul_((x * mean.direction).sum(dim=1, keepdim=True), mean.times)
        return out

    def gated_linear(self, x: Tensor, weight: CudaMatrix, gelu: bool = False) -> Tensor:
        if tile := tuning.matmul_tile(self._card, x, weight.values):
            return matrices.stream(x, weight, tile, "gelu" if gelu else "silu", self._chained)
        return self.activate(matrices.multiply(x, weight), GELU if gelu else SILU)

    def linear_by_head(self, x: Tensor, weights: matrices.StackedHeads, keeps_rest: bool) -> Tensor:
        return matrices.multiply_by_head(x, weights, keeps_rest, self._chained)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, width, block = len(gate_up), gate_up.shape[1] // (2 if activation.has_gate else 1), 2048
        out = gate_up.new_empty(rows, width)
        launch = elementwise.activate[rows, cdiv(width, block)]
        launch(gate_up, out, width, activation.has_gate, *activation, block, **self._chained)
        return out

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: StackedExperts, routing: Routing
    ) -> Tensor:
        return mix(x, router_logits, experts, routing, self._chained)

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        out = torch.empty_like(residual)
        elementwise.add_and_normalize[(rows,)](
            residual, update, weight, out, eps, width, next_power_of_2(width), num_warps=8, **self._chained
        )
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        write_slots: Tensor,
        keys: Tensor,
        values: Tensor,
        norms: HeadNorms | None = None,
        channel_scales: ChannelScales | None = None,
    ) -> Tensor:
        (kv_heads, pool_slots, _), dim = keys.shape, head_dim(keys)
        heads = Heads(qkv.shape[1] // dim - 2 * kv_heads, kv_heads, dim)
        if channel_scales:
            self._rotate(qkv, rotation, heads, norms, _NO_CACHE)
            parts = qkv.view(len(qkv), -1, dim)[:, heads.query :].chunk(2, dim=1)
            for part, pool, scales in zip(parts, (keys, values), channel_scales, strict=True):
                int8_pools.store(part, write_slots, pool, scales, self._chained)
        else:
            self._rotate(qkv, rotation, heads, norms, (write_slots, keys, values, pool_slots))
        return qkv.view(len(qkv), -1, dim)[:, : heads.query]

    def rotate(
        self, x: Tensor, rotation: Tensor, dim: int, norm: Tensor | None = None, eps: float = 0
    ) -> None:
        norms = None if norm is None else HeadNorms(norm, norm, eps)
        self._rotate(x, rotation, Heads(x.shape[1] // dim, 0, dim), norms, _NO_CACHE)

    def _rotate(
        self,
        x: Tensor,
        rotation: Tensor | None,
        heads: Heads,
        norms: HeadNorms | None,
        cache: tuple[Any, ...],
    ) -> None:
        """`cache` is the write slots, the keys, the values, and how many slots those have."""
        block_half = next_power_of_2(heads.dim // 2)
        block_heads = min(16, cdiv(_MOST_TILE_ELEMENTS, 2 * block_half))
        weights = (norms.query, norms.key, norms.value, float(norms.eps)) if norms else (None,) * 4
        sizes = 0 if rotation is None else rotation.shape[1], *heads, block_heads, block_half
        elementwise.rotate_and_store[len(x), cdiv(x.shape[1] // heads.dim, block_heads)](
            x, rotation, *cache, *weights, *sizes, **self._chained
        )

    def store_keys(
        self, x: Tensor, write_slots: Tensor, keys: Tensor, channel_scales: ChannelScales | None = None
    ) -> None:
        rows, dim = x.shape
        if channel_scales:
            int8_pools.store(x[:, None], write_slots, keys, channel_scales.keys, self._chained)
        else:
            elementwise.store_keys[(rows,)](x, write_slots, keys, dim, next_power_of_2(dim), **self._chained)

    def tile_shapes(self, heads: Heads) -> list[TileShape]:
        tiles = tuning.attention_tiles(self._card, heads, self.dtype)
        return [tile.shape(self._card, heads) for tile in tiles]

    def uses_cudnn(self, heads: Heads) -> bool:
        return self._card.hopper and self.dtype.itemsize == 2 and heads.dim in dense.HEAD_DIMS

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> CudaAttentionPlan:
        rectangles, reads = dense.carve(reads) if self.uses_cudnn(heads) else ([], reads)
        work = divide(reads, rows, self.tile_shapes(heads))
        gathered = [rectangle.slots for rectangle in rectangles]
        words = self.stage([*work.table(work.extent), *gathered]).to(self.device, non_blocking=True)
        table, *slots = words.split_with_sizes([len(words) - sum(map(len, gathered)), *map(len, gathered)])
        uploaded = [(blocks, slots[at]) for at, (blocks, _) in enumerate(rectangles)]
        return CudaAttentionPlan(table, work.extent, uploaded, any(read.window for read in reads))

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: CudaAttentionPlan,
        scale: float | None = None,
        sinks: Tensor | None = None,
        channel_scales: ChannelScales | None = None,
    ) -> Tensor:
        if queries.ndim == 2:  # a view of the others would give a lone row a new stride, and so a new variant
            queries = queries.view(len(queries), -1, head_dim(keys))
        if channel_scales is None:
            return self._attend(queries, keys, values, plan, scale, sinks)
        queries = int8_pools.change_basis(queries, channel_scales.keys, self._chained, to_stored=True)
        out = self._attend(queries, keys, values, plan, scale, sinks).view(queries.shape)
        return int8_pools.change_basis(out, channel_scales.values, self._chained, to_stored=False).flatten(1)

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: CudaAttentionPlan,
        scale: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        rows, query_heads, dim = queries.shape
        heads = Heads(query_heads, len(keys), dim)
        out = queries.new_empty(rows, query_heads * dim)
        out_sums = queries.new_empty(rows, query_heads, dtype=torch.float32)
        partial_sums = out_sums.new_empty(plan.extent.partials + 1, query_heads)
        partials = out_sums.new_empty(*partial_sums.shape, dim)
        inputs = queries, keys, None if values is keys else values, sinks
        tensors = *inputs, out, out_sums, partials, partial_sums, plan.table
        sizes, lead = {"HEADS": query_heads, "DIM": dim, **self._chained}, tuning.lead_dim(dim)
        at = 0
        tiles = tuning.attention_tiles(self._card, heads, self.dtype)
        for tile, items in zip(tiles, plan.extent.items, strict=True):
            if items:
                attention.attend[tile.programs(heads), items](
                    *tensors,
                    items_at=at,
                    pool_slots=keys.shape[1],
                    SCALE=float(scale or dim**-0.5),
                    WINDOWED=plan.windowed,
                    QUERY_STRIDE=queries.stride(0),
                    GROUP=query_heads // heads.key_value,
                    TILE_HEADS=tile.tile_heads(heads),
                    SLOT_WIDTH=keys.shape[2],
                    LEAD=lead,
                    BLOCK_DIM=tuning.block_dim(dim - lead),
                    LANES=tile.lanes,
                    BLOCK_KEYS=tile.block_keys,
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    **sizes,
                )
            at += items * ITEM_WORDS
        if plan.extent.merges:
            block = min(_BLOCK_MERGED, tuning.block_dim(dim))
            attention.merge[plan.extent.merges, query_heads, cdiv(dim, block)](
                partials,
                partial_sums,
                sinks,
                out,
                out_sums,
                plan.table,
                at,
                BLOCK_DIM=block,
                BLOCK_PARTS=32,
                **sizes,
            )
        for blocks, slots in plan.rectangles:
            self._fold_rectangle(queries, keys, values, blocks, slots, scale, out, out_sums)
        return out

    def _fold_rectangle(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        blocks: list[tuple[int, int]],
        slots: Tensor,
        scale: float | None,
        out: Tensor,
        out_sums: Tensor,
    ) -> None:
        _, heads, dim = queries.shape
        dense_keys, dense_values = queries.new_empty(2, len(slots), len(keys), dim)
        gather = int8_pools.gather_decoded if keys.dtype == torch.int8 else self.gather_slots
        gather(keys, slots, dense_keys)
        gather(values, slots, dense_values)
        for first_row, rows in blocks:
            extra = dense.attend(queries[first_row : first_row + rows], dense_keys, dense_values, scale)
            attention.fold[(rows,)](
                *extra, out, out_sums, first_row, rows, heads, dim, next_power_of_2(heads)
            )

    def plan_state_updates(self, updates: Sequence[StateUpdate]) -> StateUpdateTables[Tensor]:
        tables = [np.array(table, np.int32) for table in tabulate(updates)]
        words = self.stage([table.ravel() for table in tables]).to(self.device, non_blocking=True)
        parts = words.split_with_sizes([table.size for table in tables])
        return StateUpdateTables(*(part.view(table.shape) for part, table in zip(parts, tables, strict=True)))

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        tails: Tensor,
        plan: StateUpdateTables[Tensor],
        gated: bool,
        bias: Tensor | None = None,
    ) -> Tensor:
        _, tail, channels = tails.shape
        out = x.new_empty(len(x), channels)
        sizes = tails.stride(0), tail, channels, gated, TILE_ROWS, _BLOCK_CHANNELS
        convolution.convolve[len(plan.tiles), cdiv(channels, _BLOCK_CHANNELS)](
            x, weight, bias, tails, out, plan.updates, plan.tiles, *sizes, **self._chained
        )
        return out

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        z: Tensor,
        weights: DeltaWeights,
        states: Tensor,
        plan: StateUpdateTables[Tensor],
    ) -> Tensor:
        _, heads, key_dim, value_dim = states.shape
        key_heads = (qkv.shape[1] - z.shape[1]) // (2 * key_dim)
        blocks = tuning.block_dim(key_dim), tuning.block_dim(value_dim)
        *parameters, tiled_heads = weights
        shape = delta.DeltaShape(heads, key_heads, key_dim, value_dim, *blocks, states.stride(0), tiled_heads)
        out = torch.empty_like(z)
        if len(plan.stepped):
            arguments = qkv, gates, z, *parameters, states, out, plan.updates, plan.stepped
            delta.step[len(plan.stepped), heads](*arguments, shape, num_warps=8, **self._chained)
        if len(plan.chunked):
            scratch = states.new_empty(len(plan.chunks), heads, 2 * CHUNK_ROWS + 4, CHUNK_ROWS)
            mixed, block = states.new_empty(z.shape), min(_BLOCK_VALUES, shape.block_value)
            sizes = shape, CHUNK_ROWS, _scan_precision(qkv)
            each_chunk = len(plan.chunks), heads
            delta.prepare[each_chunk](
                qkv, gates, weights.decay_rate, weights.decay_bias, scratch, plan.chunks, *sizes
            )
            delta.scan[len(plan.chunked), heads, cdiv(value_dim, block)](
                qkv, scratch, states, mixed, plan.updates, plan.chunked, *sizes, block, num_stages=2
            )
            delta.finish[each_chunk](mixed, z, weights.norm, weights.eps, out, plan.chunks, shape, CHUNK_ROWS)
        return out

    def mamba_scan(
        self,
        xbc: Tensor,
        steps: Tensor,
        z: Tensor,
        weights: MambaWeights,
        states: Tensor,
        plan: StateUpdateTables[Tensor],
    ) -> Tensor:
        (rows, inner), (_, heads, state_dim, dim) = z.shape, states.shape
        groups = (xbc.shape[1] - inner) // (2 * state_dim)
        shape = mamba.ScanShape(heads, groups, state_dim, dim, tuning.block_dim(state_dim), states.stride(0))
        limits = float(weights.least_step), float(weights.most_step)
        head_weights = mamba.HeadWeights(weights.decay_rate, weights.step_bias, weights.skip, *limits)
        mixed, out = states.new_empty(z.shape), torch.empty_like(z)
        arguments = xbc, steps, head_weights, states, mixed, plan.updates
        if len(plan.stepped):
            block = min(_BLOCK_STEPPED, tuning.block_dim(dim))
            mamba.step[len(plan.stepped), heads, cdiv(dim, block)](
                *arguments, plan.stepped, shape, block, num_warps=8, **self._chained
            )
        if len(plan.chunked):
            block = min(_BLOCK_VALUES, tuning.block_dim(dim))
            mamba.scan[len(plan.chunked), heads, cdiv(dim, block)](
                *arguments,
                plan.chunked,
                shape,
                block,
                CHUNK_ROWS,
                _scan_precision(xbc),
                num_warps=8,
                num_stages=2,
            )
        sizes = groups, inner // groups, next_power_of_2(inner // groups)
        mamba.finish[rows, groups](
            mixed, z, weights.norm, weights.eps, out, *sizes, num_warps=8, **self._chained
        )
        return out

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        rows, vocabulary = logits.shape
        out = logits.new_empty(rows, dtype=torch.int32)
        columns = filters or [None] * len(Filters._fields)
        block = min(8192, next_power_of_2(vocabulary))
        sampling.sample[(rows,)](logits, out, *columns, vocabulary, block, num_warps=16)
        return out

    def gather_slots(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        self._move_slots(pool, slots, out, to_pool=False)

    def scatter_slots(self, pool: Tensor, slots: Tensor, packed: Tensor) -> None:
        self._move_slots(pool, slots, packed, to_pool=True)

    def _move_slots(self, pool: Tensor, slots: Tensor, rows: Tensor, *, to_pool: bool) -> None:
        planes, pool_slots, dim = pool.shape
        block_planes = min(32, next_power_of_2(planes), cdiv(_MOST_TILE_ELEMENTS, next_power_of_2(dim)))
        elementwise.move_slots[len(slots), cdiv(planes, block_planes)](
            pool, slots, rows, pool_slots, planes, to_pool, dim, block_planes, next_power_of_2(dim)
        )


def _scan_precision(activations: Tensor) -> str:
    return "tf32" if activations.itemsize == 2 else "tf32x3"
