"""Layers that keep a recurrent state of fixed size for each sequence."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from trunkline.kernels.interface import DeltaWeights, Kernels, MambaWeights
from trunkline.models.caches import RecurrentCache
from trunkline.models.layers.context import ForwardContext
from trunkline.models.layers.mixer import Mixer
from trunkline.models.layers.projection import Projection
from trunkline.models.loader import LayerLoader


class Recurrent(Mixer):
    """Input projections, a recurrence, and an output projection.

    To accept draft tokens, only the recurrence is run again, on inputs that the step has saved.
    """

    cache: RecurrentCache
    inputs: list[Projection]
    _kernels: Kernels

    @abstractmethod
    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        """`updates` is from Kernels.plan_state_updates."""

    def mix(self, x: Tensor, step: ForwardContext) -> Tensor:
        inputs = [project(x) for project in self.inputs]
        if step.draft_rows is not None:
            step.draft_inputs += [self._kernels.select_rows(each, step.draft_rows) for each in inputs]
        return self.advance(inputs, step.state_updates)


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


class Mamba2(Recurrent):
    """A convolution, then a state that decays and is written to by steps whose size depends on the token."""

    def __init__(self, load: LayerLoader, name: str) -> None:
        shape, hidden = load.config.mamba, load.config.hidden_size
        assert shape is not None
        heads, inner, channels = shape.heads, shape.inner, shape.channels
        self.cache = RecurrentCache([(shape.taps - 1, channels), (heads, shape.state_dim, shape.head_dim)])
        self._kernels = load.kernels
        whole = load.part(f"{name}.in_proj", inner + channels + heads, hidden)
        z_xbc_steps = slice(inner), slice(inner, inner + channels), slice(inner + channels, None)
        self.inputs = [Projection(load.kernels, [whole.select_outputs(outputs)]) for outputs in z_xbc_steps]
        self._taps = _convolution_weight(load, f"{name}.conv1d", channels, shape.taps)
        self._bias = load.vector(f"{name}.conv1d.bias", channels) if shape.has_convolution_bias else None
        self._weights = MambaWeights(
            decay_rate=load.vector(f"{name}.A_log", heads).exp(),
            step_bias=load.vector(f"{name}.dt_bias", heads),
            skip=load.vector(f"{name}.D", heads),
            norm=load.vector(f"{name}.norm.weight", inner),
            eps=load.config.norm_eps,
            least_step=shape.step_limits[0],
            most_step=shape.step_limits[1],
        )
        self.output = load.projection({f"{name}.out_proj": hidden}, inner)

    def advance(self, inputs: list[Tensor], updates: Any) -> Tensor:
        (z, xbc, steps), (tails, matrices) = inputs, self.cache.states
        xbc = self._kernels.convolve(xbc, self._taps, tails, updates, gated=False, bias=self._bias)
        return self._kernels.mamba_scan(xbc, steps, z, self._weights, matrices, updates)


def _convolution_weight(load: LayerLoader, name: str, channels: int, taps: int) -> Tensor:
    return load.vector(f"{name}.weight", channels, 1, taps)[:, 0].T.contiguous()
