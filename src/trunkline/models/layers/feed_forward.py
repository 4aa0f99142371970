"""The layers that treat each row alone: norms and MLPs."""

from torch import Tensor

from trunkline.kernels.interface import SILU, Activation
from trunkline.models.loader import LayerLoader


class RmsNorm:
    def __init__(
        self,
        load: LayerLoader,
        name: str,
        offset: float = 0,
        *,
        width: int | None = None,
        eps: float | None = None,
        gain: float = 1,
        weight: str = "weight",
    ) -> None:
        """`offset` is 1 where a checkpoint stores its weights less one. `gain` multiplies them."""
        self._kernels = load.kernels
        self._weight = (load.vector(f"{name}.{weight}", width or load.config.hidden_size) + offset) * gain
        self._eps = eps or load.config.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds `update` into `residual`, and returns the sum normalized."""
        return self._kernels.rms_norm(residual, update, self._weight, self._eps)


class Mlp:
    def __init__(
        self,
        load: LayerLoader,
        name: str,
        *,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        inner: int | None = None,
        activation: Activation = SILU,
    ) -> None:
        hidden, inner = load.config.hidden_size, inner or load.config.intermediate_size
        gate, up, down = (f"{name}.{part}" for part in parts)
        widths = {gate: inner, up: inner} if activation.has_gate else {up: inner}
        self._gate_up = load.projection(widths, hidden, split="columns", activation=activation)
        self._down = load.projection({down: hidden}, inner, split="rows")

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(x))
