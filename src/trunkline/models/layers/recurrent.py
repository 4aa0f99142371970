"""Layers that keep a recurrent state of fixed size for each sequence."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from trunkline.kernels.interface import DeltaWeights, Kernels
from trunkline.models.caches import RecurrentCache
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.projection import Projection
from trunkline.models.loader import LayerLoader


class Recurrent(ABC):
    """Input projections, a recurrence, and an output projection.

    To accept draft tokens, only the recurrence is run again, on inputs that the step has saved.
    """

    cache: RecurrentCache
    inputs: list[Projection]
    output: Projection
    _kernels: Kernels

    @abstractmethod
    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        """`updates` is from Kernels.plan_state_updates."""

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        """Returns the input of `output`."""
        inputs = [project(x) for project in self.inputs]
        if step.draft_rows is not None:
            step.draft_inputs += [self._kernels.select_rows(each, step.draft_rows) for each in inputs]
        return self.advance(inputs, step.state_updates)

    update_cache = __call__


class ShortConvolution(Recurrent):
    """A convolution between two gates."""

    def __init__(self, load: LayerLoader, name: str, taps: int) -> None:
        hidden = load.config.hidden_size
        self.cache = RecurrentCache([(taps - 1, hidden)])
        self._kernels = load.kernels
        self.inputs = [load.projection({f"{name}.in_proj": 3 * hidden}, hidden)]
        self._taps = _convolution_weight(load, f"{name}.conv", hidden, taps)
        self.output = load.projection({f"{name}.out_proj": hidden}, hidden)

    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        return self._kernels.convolve(inputs[0], self._taps, self.cache.states[0], updates, gated=True)


class GatedDelta(Recurrent):
    """A convolution, then the gated delta rule. `keys` and `values` are each (heads, dim)."""

    def __init__(
        self, load: LayerLoader, name: str, keys: tuple[int, int], values: tuple[int, int], taps: int
    ) -> None:
        (key_heads, key_dim), (heads, value_dim) = keys, values
        hidden, width = load.config.hidden_size, heads * value_dim
        channels = 2 * key_heads * key_dim + width
        self.cache = RecurrentCache([(taps - 1, channels), (heads, key_dim, value_dim)])
        self._kernels = load.kernels
        self.inputs = [
            load.projection({f"{name}.in_proj_qkv": channels}, hidden),
            load.projection({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, hidden, exact=True),
            load.projection({f"{name}.in_proj_z": width}, hidden),
        ]
        self._taps = _convolution_weight(load, f"{name}.conv1d", channels, taps)
        self._weights = DeltaWeights(
            decay_rate=load.vector(f"{name}.A_log", heads).exp(),
            decay_bias=load.vector(f"{name}.dt_bias", heads),
            norm=load.vector(f"{name}.norm.weight", value_dim),
            eps=load.config.norm_eps,
            tiled_heads=load.config.options.get("tiled_value_heads", False),
        )
        self.output = load.projection({f"{name}.out_proj": hidden}, width)

    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        (qkv, gates, z), (tails, matrices) = inputs, self.cache.states
        qkv = self._kernels.convolve(qkv, self._taps, tails, updates, gated=False)
        return self._kernels.delta_rule(qkv, gates, z, self._weights, matrices, updates)


def _convolution_weight(load: LayerLoader, name: str, channels: int, taps: int) -> Tensor:
    return load.vector(f"{name}.weight", channels, 1, taps)[:, 0].T.contiguous()
