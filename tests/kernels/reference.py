"""The kernel interface in plain torch: slow, and the definition that the other back ends are tested by."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.kernels.interface import (
    GELU,
    NOWHERE,
    SCALE_BYTES,
    SILU,
    TRIED_PEAKS,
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


class ReferenceExperts(NamedTuple):
    weights: list[tuple[Tensor, Tensor]]  # each expert's gate and up, and its down
    activation: Activation = SILU
    biases: ExpertBiases | None = None


class ReferenceKernels(TorchOps):
    name = "reference"
    keeps_blocks = True  # it decodes them, but must be given the same weights as the CPU

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def pack(self, parts: Sequence[StoredPart], gated: bool = False) -> Tensor:
        return torch.cat([part.decode().to(self.device, self.dtype) for part in parts])

    def pack_by_head(self, parts: Sequence[StoredPart]) -> Tensor:
        return torch.stack([self.pack([part]) for part in parts])

    def pack_experts(
        self,
        experts: Iterable[ExpertParts],
        activation: Activation = SILU,
        biases: ExpertBiases | None = None,
    ) -> "ReferenceExperts":
        weights = [(self.pack([gate, up] if gate else [up]), self.pack([down])) for gate, up, down in experts]
        return ReferenceExperts(weights, activation, biases)

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return table[tokens].float()

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def gated_linear(self, x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
        return self.activate(self.linear(x, weight), GELU if gelu else SILU)

    def linear_by_head(self, x: Tensor, weights: Tensor, keeps_rest: bool) -> Tensor:
        rest, inputs = x.float().unflatten(1, (len(weights), -1)).tensor_split([-weights.shape[2]], dim=2)
        products = torch.einsum("rhi,hoi->rho", inputs, weights.float())
        return (torch.cat([rest, products], dim=2) if keeps_rest else products).flatten(1)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        kind, sharpness, limit = activation
        if kind == "squared_relu":
            return gate_up.float().relu().square()
        gate, up = gate_up.float().chunk(2, dim=1)
        if kind == "clamped_silu":
            gate = gate.clamp(max=limit)
            return gate * (sharpness * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
        return (functional.gelu(gate, approximate="tanh") if kind == "gelu" else functional.silu(gate)) * up

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: "ReferenceExperts", routing: Routing
    ) -> Tensor:
        winners, shares = _route(router_logits.float(), routing)
        mixed, biases = torch.zeros_like(x, dtype=torch.float32), experts.biases
        for index, (gate_up, down) in enumerate(experts.weights):
            rows, ranks = torch.where(winners == index)
            first_bias = torch.cat([biases.gate[index], biases.up[index]]) if biases else 0
            hidden = self.activate(self.linear(x[rows], gate_up) + first_bias, experts.activation)
            result = self.linear(hidden, down) + (biases.down[index] if biases else 0)
            mixed[rows] += shares[rows, ranks, None] * result
        return mixed

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return functional.rms_norm(residual.float(), weight.shape, weight, eps)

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
        kv_heads, dim = len(keys), head_dim(keys)
        heads = qkv.float().reshape(len(qkv), -1, dim)
        query, key, value = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norms is not None:
            query = functional.rms_norm(query, [dim], norms.query, norms.eps)
            key = functional.rms_norm(key, [dim], norms.key, norms.eps)
            if norms.value is not None:
                value = functional.rms_norm(value, [dim], norms.value, norms.eps)
        if rotation is not None:
            query, key = _rotate(query, rotation), _rotate(key, rotation)
        key_scales, value_scales = channel_scales or (None, None)
        _store(key, write_slots, keys, key_scales)
        _store(value, write_slots, values, value_scales)
        return query

    def rotate(
        self, x: Tensor, rotation: Tensor, dim: int, norm: Tensor | None = None, eps: float = 0
    ) -> None:
        heads = x.float().unflatten(1, (-1, dim))
        heads = heads if norm is None else functional.rms_norm(heads, [dim], norm, eps)
        x.copy_(_rotate(heads, rotation).flatten(1))

    def store_keys(
        self, x: Tensor, write_slots: Tensor, keys: Tensor, channel_scales: ChannelScales | None = None
    ) -> None:
        _store(x[:, None], write_slots, keys, channel_scales.keys if channel_scales else None)

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> list[Tensor]:
        """The slots that each row sees."""
        seen: list[list[Tensor]] = [[] for _ in range(rows)]
        for read in reads:
            slots = torch.tensor(read.slots, device=self.device)
            for index in range(read.rows):
                hidden = read.rows - 1 - index if read.causal else 0
                visible = slots[: len(slots) - hidden]
                seen[read.first_row + index].append(visible[-read.window :] if read.window else visible)
        return [torch.cat(parts) for parts in seen]

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: list[Tensor],
        scale: float | None = None,
        sinks: Tensor | None = None,
        channel_scales: ChannelScales | None = None,
    ) -> Tensor:
        if channel_scales:
            keys, values = decode_int8(keys, channel_scales.keys), decode_int8(values, channel_scales.values)
        kv_heads, _, dim = keys.shape
        rows = []
        for query, slots in zip(queries.float(), plan, strict=True):
            scores = query.reshape(kv_heads, -1, dim) @ keys[:, slots].float().mT * (scale or dim**-0.5)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1)], dim=2)
            rows.append((scores.softmax(dim=2)[..., : len(slots)] @ values[:, slots].float()).flatten())
        return torch.stack(rows)

    def plan_state_updates(self, updates: Sequence[StateUpdate]) -> list[StateUpdate]:
        return list(updates)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        tails: Tensor,
        plan: list[StateUpdate],
        gated: bool,
        bias: Tensor | None = None,
    ) -> Tensor:
        inputs = x.float()
        if gated:
            in_gate, out_gate, inputs = inputs.chunk(3, dim=1)
            inputs = in_gate * inputs
        sums = torch.zeros_like(inputs)
        for rows, tail in _advancing(plan, tails):
            history = torch.cat([tail, inputs[rows]])
            sums[rows] = (history.unfold(0, len(weight), 1) * weight.T).sum(dim=2)
            tail.copy_(history[-len(tail) :])
        sums += 0 if bias is None else bias
        return out_gate * sums if gated else functional.silu(sums)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        z: Tensor,
        weights: DeltaWeights,
        states: Tensor,
        plan: list[StateUpdate],
    ) -> Tensor:
        _, heads, key_dim, value_dim = states.shape
        qk, v = qkv.float().tensor_split([-heads * value_dim], dim=1)
        qk, v = qk.reshape(len(qkv), 2, -1, 1, key_dim), v.reshape(len(qkv), heads, 1, value_dim)
        qk = qk * (qk.square().sum(dim=4, keepdim=True) + 1e-6).rsqrt()
        head, key_heads = torch.arange(heads), qk.shape[2]
        q, k = qk[:, :, head % key_heads if weights.tiled_heads else head // (heads // key_heads)].unbind(1)
        b, a = gates.float().chunk(2, dim=1)
        decay = (-weights.decay_rate * functional.softplus(a + weights.decay_bias)).exp()
        outputs = torch.zeros_like(v)
        for rows, state in _advancing(plan, states):
            for row in range(rows.start, rows.stop):
                state *= decay[row, :, None, None]
                state += k[row].mT * b[row, :, None, None].sigmoid() * (v[row] - k[row] @ state)
                outputs[row] = q[row] @ state * key_dim**-0.5
        normed = functional.rms_norm(outputs, [value_dim], weights.norm, weights.eps)
        return normed.flatten(1) * functional.silu(z.float())

    def mamba_scan(
        self,
        xbc: Tensor,
        steps: Tensor,
        z: Tensor,
        weights: MambaWeights,
        states: Tensor,
        plan: list[StateUpdate],
    ) -> Tensor:
        _, heads, state_dim, dim = states.shape
        x, bc = xbc.float().tensor_split([heads * dim], dim=1)
        x, bc = x.reshape(len(x), heads, 1, dim), bc.reshape(len(x), 2, -1, 1, state_dim)
        groups = bc.shape[2]
        b, c = bc.repeat_interleave(heads // groups, dim=2).unbind(1)
        sizes = functional.softplus(steps.float() + weights.step_bias)
        sizes = sizes.clamp(weights.least_step, weights.most_step)[..., None, None]
        outputs = x * weights.skip[:, None, None]
        for rows, state in _advancing(plan, states):
            for row in range(rows.start, rows.stop):
                state *= (-weights.decay_rate[:, None, None] * sizes[row]).exp()
                state += b[row].mT * sizes[row] * x[row]
                outputs[row] += c[row] @ state
        gated = (outputs.flatten(1) * functional.silu(z.float())).unflatten(1, (groups, -1))
        return functional.rms_norm(gated, gated.shape[2:], eps=weights.eps).flatten(1) * weights.norm

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        best, tokens = logits.max(dim=1)
        if filters is not None:
            tokens = torch.where(filters.temperature > 0, _sample(logits - best[:, None], filters), tokens)
        return torch.where(best.isfinite(), tokens, -1).int()

    def gather_slots(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        out.copy_(pool[:, slots].transpose(0, 1))

    def scatter_slots(self, pool: Tensor, slots: Tensor, packed: Tensor) -> None:
        pool[:, slots] = packed.transpose(0, 1)


def encode_int8(heads: Tensor, channel_scales: Tensor) -> Tensor:
    """From floats, [kv_heads, slots, dim], to a pool."""
    spread = _hadamard(heads.float() / channel_scales[:, None])
    tried = spread.abs().amax(dim=2, keepdim=True).clamp(min=2.0**-100) / spread.new_tensor(TRIED_PEAKS)
    exact = spread[:, :, None] / tried[..., None]
    errors = (exact.round() - exact).norm(dim=3) * tried
    scales = tried.gather(2, errors.argmin(dim=2, keepdim=True))
    scales = torch.where(scales.isfinite(), scales, torch.nan)
    return torch.cat([(spread / scales).round().to(torch.int8), scales.view(torch.int8)], dim=2)


def decode_int8(pool: Tensor, channel_scales: Tensor) -> Tensor:
    codes, scales = pool.tensor_split([-SCALE_BYTES], dim=2)
    return _hadamard(codes * scales.contiguous().view(torch.float32)) * channel_scales[:, None]


def _hadamard(heads: Tensor) -> Tensor:
    """It is its own inverse."""
    dim, matrix = heads.shape[-1], heads.new_ones(1, 1)
    while dim % (2 * len(matrix)) == 0:
        matrix = torch.kron(heads.new_tensor([[1, 1], [1, -1]]), matrix)
    return (heads.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2) * len(matrix) ** -0.5


def _store(rows: Tensor, write_slots: Tensor, pool: Tensor, channel_scales: Tensor | None) -> None:
    written = write_slots >= 0
    heads = rows[written].transpose(0, 1)
    stored = heads.to(pool.dtype) if channel_scales is None else encode_int8(heads, channel_scales)
    pool[:, write_slots[written]] = stored


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their shares."""
    shares, preferences = logits.softmax(dim=1), logits
    if routing.sigmoid_bias is not None:
        shares = logits.sigmoid()
        preferences = shares + routing.sigmoid_bias
    if routing.groups > 1:
        grouped = preferences.unflatten(1, (routing.groups, -1))
        ranked = grouped.topk(2).values.sum(dim=2).argsort(dim=1, descending=True, stable=True)
        grouped[torch.arange(len(logits))[:, None], ranked[:, routing.top_groups :]] = -torch.inf
    winners = preferences.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    shares = shares.gather(1, winners)
    if routing.rescale:
        shares /= shares.sum(dim=1, keepdim=True) + 1e-20
    return winners, shares if routing.scales is None else shares * routing.scales[winners]


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=2)
    low, high, rest = heads.tensor_split([cos.shape[2], rotation.shape[1]], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)


def _advancing(updates: list[StateUpdate], states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each update's rows, and a copy of its state that is stored once the caller has advanced it."""
    for update in updates:
        state = states[update.source].clone() if update.position else torch.zeros_like(states[0])
        yield slice(update.first_row, update.first_row + update.rows), state
        if update.target != NOWHERE:
            states[update.target] = state


def _sample(shifted_logits: Tensor, filters: Filters) -> Tensor:
    temperature, top_k, top_p, min_p, uniform = (column[:, None].double() for column in filters)
    vocabulary = shifted_logits.shape[1]
    weights = (shifted_logits / temperature.clamp(min=1e-30)).exp().nan_to_num()
    ranked = weights.sort(dim=1, descending=True).values
    floor = ranked.gather(1, torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long() - 1)
    mass = (ranked * (ranked >= floor)).cumsum(dim=1)
    floor = ranked.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:])).maximum(min_p)
    mass = (weights * (weights >= floor)).cumsum(dim=1)
    return torch.searchsorted(mass, uniform * mass[:, -1:], right=True)[:, 0]
