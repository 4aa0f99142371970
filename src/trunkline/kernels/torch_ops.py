"""The operations that the CUDA back end, like the tests' reference, leaves to torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline.kernels.interface import Recordable


class TorchOps:
    dtype: torch.dtype
    device: torch.device
    attention_block_keys = 1

    def empty_pool(self, planes: int, slots: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty((planes, slots, dim), dtype=dtype or self.dtype, device=self.device)

    def record(self, function: Recordable) -> Recordable:
        """Runs it anew each time. On a GPU it is the runner that captures steps, as graphs."""
        return function

    def add(self, x: Tensor, addend: Tensor) -> None:
        x.add_(addend)

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def gate(self, x: Tensor, gates: Tensor) -> None:
        x.mul_(gates.sigmoid())

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(x.float().div(cap).tanh_().mul_(cap))

    def select_columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float = 1) -> Tensor:
        angles = positions[:, None] * frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        return rotation if gain == 1 else rotation.mul_(gain)
