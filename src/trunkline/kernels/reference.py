"""The kernel interface in plain torch: slow, and the definition that the other back ends are tested by."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.kernels.interface import Filters, Heads, Read


class ReferenceKernels:
    name = "reference"

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def empty_pool(self, planes: int, slots: int, dim: int) -> Tensor:
        return torch.empty((planes, slots, dim), dtype=self.dtype, device=self.device)

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.pack(torch.cat([gate, up]))

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return table[tokens].float()

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def gated_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        gate, up = self.linear(x, weight).chunk(2, dim=1)
        return functional.silu(gate) * up

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return functional.rms_norm(residual.float(), weight.shape, weight, eps)

    def rotate_and_store(
        self, qkv: Tensor, rotation: Tensor, write_slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        kv_heads, _, dim = keys.shape
        heads = qkv.float().reshape(len(qkv), -1, dim)
        cos, sin = rotation[:, None].chunk(2, dim=2)
        low, high = heads[:, :-kv_heads].chunk(2, dim=2)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)
        written = write_slots >= 0
        keys[:, write_slots[written]] = rotated[written, -kv_heads:].transpose(0, 1).to(keys.dtype)
        values[:, write_slots[written]] = heads[written, -kv_heads:].transpose(0, 1).to(values.dtype)
        return rotated[:, :-kv_heads]

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> list[Tensor]:
        """The slots that each row sees."""
        seen: list[list[Tensor]] = [[] for _ in range(rows)]
        for read in reads:
            slots = torch.tensor(read.slots, device=self.device)
            for index in range(read.rows):
                hidden = read.rows - 1 - index if read.causal else 0
                seen[read.first_row + index].append(slots[: len(slots) - hidden])
        return [torch.cat(parts) for parts in seen]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, plan: list[Tensor]) -> Tensor:
        kv_heads, _, dim = keys.shape
        rows = []
        for query, slots in zip(queries.float(), plan, strict=True):
            scores = query.reshape(kv_heads, -1, dim) @ keys[:, slots].float().mT * dim**-0.5
            rows.append((scores.softmax(dim=2) @ values[:, slots].float()).flatten())
        return torch.stack(rows)

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        best, tokens = logits.max(dim=1)
        if filters is not None:
            tokens = torch.where(filters.temperature > 0, _draw(logits - best[:, None], filters), tokens)
        return torch.where(best.isfinite(), tokens, -1).int()

    def gather_rows(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        out.copy_(pool[:, slots].transpose(0, 1))

    def scatter_rows(self, pool: Tensor, slots: Tensor, rows: Tensor) -> None:
        pool[:, slots] = rows.transpose(0, 1)


def _draw(shifted_logits: Tensor, filters: Filters) -> Tensor:
    temperature, top_k, top_p, min_p, uniform = (column[:, None].double() for column in filters)
    vocabulary = shifted_logits.shape[1]
    weights = (shifted_logits / temperature.clamp(min=1e-30)).exp().nan_to_num()
    ranked = weights.sort(dim=1, descending=True).values
    floor = ranked.gather(1, torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long() - 1)
    mass = (ranked * (ranked >= floor)).cumsum(dim=1)
    floor = ranked.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:])).maximum(min_p)
    mass = (weights * (weights >= floor)).cumsum(dim=1)
    return torch.searchsorted(mass, uniform * mass[:, -1:], right=True)[:, 0]
