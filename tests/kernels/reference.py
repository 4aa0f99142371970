"""The kernel interface in plain torch: slow, and the definition that the other back ends are tested by."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.kernels.interface import NOWHERE, DeltaWeights, Filters, HeadNorms, Read, StateUpdate
from trunkline.kernels.torch_ops import TorchOps
from trunkline.sources.config import Heads


class ReferenceKernels(TorchOps):
    name = "reference"
    keeps_blocks = True  # it decodes them, but must be given the same weights as the CPU

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def pack(self, parts: Sequence[StoredPart], gated: bool = False) -> Tensor:
        return torch.cat([part.decode().to(self.device, self.dtype) for part in parts])

    def pack_experts(self, experts: Iterable[ExpertParts]) -> list[tuple[Tensor, Tensor]]:
        return [(self.pack([gate, up]), self.pack([down])) for gate, up, down in experts]

    def embed(self, table: Tensor, tokens: Tensor, scale: float = 1) -> Tensor:
        return table[tokens].float() * scale

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def gated_linear(self, x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
        return self.activate(self.linear(x, weight), gelu)

    def activate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up

    def mix_experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: list[tuple[Tensor, Tensor]],
        top_k: int,
        rescale: bool,
    ) -> Tensor:
        winners = router_logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        shares = router_logits.float().softmax(dim=1).gather(1, winners)
        if rescale:
            shares /= shares.sum(dim=1, keepdim=True)
        mixed = torch.zeros_like(x, dtype=torch.float32)
        for index, (gate_up, down) in enumerate(experts):
            rows, ranks = torch.where(winners == index)
            mixed[rows] += shares[rows, ranks, None] * self.linear(self.gated_linear(x[rows], gate_up), down)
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
    ) -> Tensor:
        kv_heads, _, dim = keys.shape
        heads = qkv.float().reshape(len(qkv), -1, dim)
        query, key, value = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norms is not None:
            query = functional.rms_norm(query, [dim], norms.query, norms.eps)
            key = functional.rms_norm(key, [dim], norms.key, norms.eps)
        if rotation is not None:
            query, key = _rotate(query, rotation), _rotate(key, rotation)
        written = write_slots >= 0
        keys[:, write_slots[written]] = key[written].transpose(0, 1).to(keys.dtype)
        values[:, write_slots[written]] = value[written].transpose(0, 1).to(values.dtype)
        return query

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
        gate: Tensor | None = None,
    ) -> Tensor:
        kv_heads, _, dim = keys.shape
        rows = []
        for query, slots in zip(queries.float(), plan, strict=True):
            scores = query.reshape(kv_heads, -1, dim) @ keys[:, slots].float().mT * (scale or dim**-0.5)
            rows.append((scores.softmax(dim=2) @ values[:, slots].float()).flatten())
        return torch.stack(rows) if gate is None else torch.stack(rows) * gate.float().sigmoid()

    def plan_state_updates(self, updates: Sequence[StateUpdate]) -> list[StateUpdate]:
        return list(updates)

    def convolve(
        self, x: Tensor, weight: Tensor, tails: Tensor, plan: list[StateUpdate], gated: bool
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

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        best, tokens = logits.max(dim=1)
        if filters is not None:
            tokens = torch.where(filters.temperature > 0, _sample(logits - best[:, None], filters), tokens)
        return torch.where(best.isfinite(), tokens, -1).int()

    def gather_slots(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        out.copy_(pool[:, slots].transpose(0, 1))

    def scatter_slots(self, pool: Tensor, slots: Tensor, packed: Tensor) -> None:
        pool[:, slots] = packed.transpose(0, 1)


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
