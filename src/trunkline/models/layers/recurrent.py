"""Layers that carry a state of fixed size along a sequence."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from trunkline.kernels.interface import DeltaWeights
from trunkline.models.layers.attention import ForwardContext
from trunkline.models.layers.dense import LayerLoader, Linear


class Recurrent(ABC):
    """Projections in, a recurrence, and a projection out. Only the recurrence is rerun to keep drafts."""

    shapes: list[tuple[int, ...]]  # of the parts of one slot's state
    states: list[Tensor]  # each [slots, *shape]
    _inputs: list[Linear]
    _output: Linear

    @abstractmethod
    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        """`updates` is from Kernels.plan_state_updates."""

    def __call__(self, x: Tensor, step: ForwardContext, wanted_rows: Tensor | None) -> Tensor:
        plan = step.batch.state.recurrence
        inputs = [project(x) for project in self._inputs]
        plan.remember(self, inputs)
        mixed = self.advance(inputs, plan.updates)
        if wanted_rows is None:
            return self._output(mixed)
        return self._output(mixed[wanted_rows]) if len(wanted_rows) else x[:0]


class ShortConvolution(Recurrent):
    """A convolution between two gates."""

    def __init__(self, load: LayerLoader, name: str, taps: int) -> None:
        hidden = load.config.hidden_size
        self.shapes = [(taps - 1, hidden)]
        self._kernels = load.kernels
        self._inputs = [Linear(load, {f"{name}.in_proj": 3 * hidden}, hidden)]
        self._taps = _convolution_weight(load, f"{name}.conv", hidden, taps)
        self._output = Linear(load, {f"{name}.out_proj": hidden}, hidden)

    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        return self._kernels.convolve(inputs[0], self._taps, self.states[0], updates, gated=True)


class GatedDelta(Recurrent):
    """A convolution, then the gated delta rule. `keys` and `values` are each (heads, dim)."""

    def __init__(
        self, load: LayerLoader, name: str, keys: tuple[int, int], values: tuple[int, int], taps: int
    ) -> None:
        (key_heads, key_dim), (heads, value_dim) = keys, values
        hidden, width = load.config.hidden_size, heads * value_dim
        channels = 2 * key_heads * key_dim + width
        self.shapes = [(taps - 1, channels), (heads, key_dim, value_dim)]
        self._kernels = load.kernels
        self._inputs = [
            Linear(load, {f"{name}.in_proj_qkv": channels}, hidden),
            Linear(load, {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, hidden, exact=True),
            Linear(load, {f"{name}.in_proj_z": width}, hidden),
        ]
        self._taps = _convolution_weight(load, f"{name}.conv1d", channels, taps)
        self._weights = DeltaWeights(
            decay_rate=load.vector(f"{name}.A_log", heads).exp(),
            decay_bias=load.vector(f"{name}.dt_bias", heads),
            norm=load.vector(f"{name}.norm.weight", value_dim),
            eps=load.config.norm_eps,
        )
        self._output = Linear(load, {f"{name}.out_proj": hidden}, width)

    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        (qkv, gates, z), (tails, matrices) = inputs, self.states
        qkv = self._kernels.convolve(qkv, self._taps, tails, updates, gated=False)
        return self._kernels.delta_rule(qkv, gates, z, self._weights, matrices, updates)


def _convolution_weight(load: LayerLoader, name: str, channels: int, taps: int) -> Tensor:
    return load.vector(f"{name}.weight", channels, 1, taps)[:, 0].T.contiguous()
