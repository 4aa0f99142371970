"""The layers that treat each row alone. Each loads its own weights by name."""

from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.interface import Kernels
from trunkline.models.weights import Weights
from trunkline.sources.config import ModelConfig


class LayerLoader:
    """Makes layers from one checkpoint, for one back end."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels[Any, Any]) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.weights.get(name, *shape).to(self.kernels.device, torch.float32, copy=True)


class Projection:
    def __init__(
        self, kernels: Kernels[Any, Any], weight: Tensor, bias: Tensor | None, exact: bool = False
    ) -> None:
        self._kernels = kernels
        self.weight = kernels.pack(weight, exact=exact)
        self._bias = None if bias is None else bias.to(kernels.device, torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernels.linear(x, self.weight)
        return y if self._bias is None else y.add_(self._bias)


class Linear(Projection):
    """One matmul for all the projections in `outputs` (name to width), which share an input."""

    def __init__(
        self,
        load: LayerLoader,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        exact: bool = False,
    ) -> None:
        def joined(suffix: str, *columns: int) -> Tensor:
            parts = [load.weights.get(f"{name}.{suffix}", width, *columns) for name, width in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        super().__init__(load.kernels, joined("weight", inputs), joined("bias") if bias else None, exact)


class RmsNorm:
    def __init__(self, load: LayerLoader, name: str, offset: float = 0) -> None:
        """`offset` is 1 where a checkpoint stores its weights less one."""
        self._kernels = load.kernels
        self._weight = load.vector(f"{name}.weight", load.config.hidden_size) + offset
        self._eps = load.config.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Adds `update` into `residual`, and returns the sum normalized."""
        return self._kernels.rms_norm(residual, update, self._weight, self._eps)


class GatedMlp:
    def __init__(
        self,
        load: LayerLoader,
        name: str,
        *,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        inner: int | None = None,
        gelu: bool = False,
    ) -> None:
        hidden, inner = load.config.hidden_size, inner or load.config.intermediate_size
        self._kernels = load.kernels
        gate, up = (load.weights.get(f"{name}.{part}.weight", inner, hidden) for part in parts[:2])
        self._gate_up = load.kernels.pack_gated(gate, up)
        self._down = Linear(load, {f"{name}.{parts[2]}": hidden}, inner)
        self._gelu = gelu

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.gated_linear(x, self._gate_up, gelu=self._gelu))


class MixtureOfExperts:
    """A router, and gated MLPs of which each row uses `top_k`."""

    def __init__(
        self, load: LayerLoader, name: str, *, count: int, inner: int, top_k: int, rescale: bool
    ) -> None:
        hidden = load.config.hidden_size
        self._kernels = load.kernels
        self._router = Linear(load, {f"{name}.gate": count}, hidden, exact=True)

        def stacked(part: str, *shape: int) -> Tensor:
            names = (f"{name}.experts.{index}.{part}_proj.weight" for index in range(count))
            # Each is copied at once, or it would hold a map of its whole file until the last was read.
            return torch.stack([load.weights.get(each, *shape).clone() for each in names])

        gate, up = stacked("gate", inner, hidden), stacked("up", inner, hidden)
        self._experts = load.kernels.pack_experts(gate, up, stacked("down", hidden, inner))
        self._top_k, self._rescale = top_k, rescale

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.mix_experts(x, self._router(x), self._experts, self._top_k, self._rescale)
