"""The layers that families are wired from. Each loads its own weights by name."""

from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.interface import Kernels
from trunkline.models.config import ModelConfig
from trunkline.models.interface import Batch
from trunkline.models.weights import Weights


class Loader:
    """Makes layers from one checkpoint, for one back end."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels[Any, Any]) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.get(name, size).to(self.kernels.device, torch.float32, copy=True)


class Linear:
    """One matmul for all the projections in `outputs` (name to width), which share an input."""

    def __init__(self, load: Loader, outputs: dict[str, int], inputs: int, *, bias: bool = False) -> None:
        self._kernels = load.kernels
        parts = [load.weights.get(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        self.weight = load.kernels.pack(torch.cat(parts) if len(parts) > 1 else parts[0])
        biases = [load.vector(f"{name}.bias", width) for name, width in outputs.items() if bias]
        self._bias = torch.cat(biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernels.linear(x, self.weight)
        return y if self._bias is None else y.add_(self._bias)


class RmsNorm:
    def __init__(self, load: Loader, name: str) -> None:
        self._kernels = load.kernels
        self._weight = load.vector(f"{name}.weight", load.config.hidden_size)
        self._eps = load.config.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Adds `update` into `residual`, and returns the sum normalized."""
        return self._kernels.rms_norm(residual, update, self._weight, self._eps)


class GatedMlp:
    def __init__(self, load: Loader, name: str) -> None:
        hidden, inner = load.config.hidden_size, load.config.intermediate_size
        self._kernels = load.kernels
        gate, up = (load.weights.get(f"{name}.{part}_proj.weight", inner, hidden) for part in ("gate", "up"))
        self._gate_up = load.kernels.pack_gated(gate, up)
        self._down = Linear(load, {f"{name}.down_proj": hidden}, inner)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.gated_linear(x, self._gate_up))


class Attention:
    keys: Tensor
    values: Tensor

    def __init__(self, load: Loader, name: str) -> None:
        hidden, heads, bias = load.config.hidden_size, load.config.heads, load.config.attention_bias
        query_width, kv_width = heads.query * heads.dim, heads.key_value * heads.dim
        widths = {f"{name}.q_proj": query_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self._kernels = load.kernels
        self._qkv = Linear(load, widths, hidden, bias=bias)
        self._output = Linear(load, {f"{name}.o_proj": hidden}, query_width, bias=bias)

    def __call__(self, x: Tensor, rotation: Tensor, batch: Batch, wanted_rows: Tensor | None) -> Tensor:
        # Every row is stored before any is read, so a span may follow its parent in the same step.
        queries = self._kernels.rotate_and_store(
            self._qkv(x), rotation, batch.write_slots, self.keys, self.values
        )
        if wanted_rows is not None and not len(wanted_rows):
            return x[:0]
        attended = self._kernels.attend(queries, self.keys, self.values, batch.attention)
        return self._output(attended if wanted_rows is None else attended[wanted_rows])
