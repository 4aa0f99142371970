"""The layers that treat each row alone: norms, MLPs and experts."""

from torch import Tensor

from trunkline.kernels.formats import ExpertParts
from trunkline.models.loader import LayerLoader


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
        gate, up, down = (f"{name}.{part}" for part in parts)
        self._gate_up = load.projection(
            {gate: inner, up: inner}, hidden, split="columns", activation="gelu" if gelu else "silu"
        )
        self._down = load.projection({down: hidden}, inner, split="rows")

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(x))


class MixtureOfExperts:
    """A router, and gated MLPs of which each row uses `top_k`."""

    def __init__(
        self, load: LayerLoader, name: str, *, count: int, inner: int, top_k: int, rescale: bool
    ) -> None:
        hidden = load.config.hidden_size
        self._kernels, self._top_k, self._rescale = load.kernels, top_k, rescale
        self._router = load.projection({f"{name}.gate": count}, hidden, exact=True)

        def expert(index: int) -> ExpertParts:
            prefix = f"{name}.experts.{index}"
            gate, up = (load.part(f"{prefix}.{part}_proj", inner, hidden) for part in ("gate", "up"))
            return ExpertParts(gate, up, load.part(f"{prefix}.down_proj", hidden, inner))

        # One at a time, since each part keeps its whole file mapped until it is packed.
        self._experts = load.kernels.pack_experts(map(expert, range(count)))

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.mix_experts(x, self._router(x), self._experts, self._top_k, self._rescale)
