"""A mixture of experts: a router, and MLPs of which each row uses a few."""

import torch
from torch import Tensor

from trunkline.kernels.formats import ExpertParts
from trunkline.kernels.interface import SILU, Activation, ExpertBiases, Routing
from trunkline.models.layers.feed_forward import Mlp
from trunkline.models.loader import LayerLoader
from trunkline.sources.shapes import ExpertsShape


class MixtureOfExperts:
    def __init__(
        self,
        load: LayerLoader,
        name: str,
        *,
        router: str = "gate",
        shared: str | None = None,
        shared_gate: str | None = None,
        scales: str | None = None,
        activation: Activation = SILU,
        has_biases: bool = False,
    ) -> None:
        """The config gives the sizes. Strings name weights: `shared` in full, and others under `name`.

        `shared_gate` scales the shared expert's result by a sigmoid, and `scales` each routed expert's share.
        """
        shape, hidden = load.config.experts, load.config.hidden_size
        assert shape is not None
        self._kernels = load.kernels
        # Weights are loaded in the order of their use, which lets each matmul prefetch for the next.
        self._shared, self._shared_gate = None, None
        if shared and shape.shared_inner:
            self._shared = Mlp(load, shared, inner=shape.shared_inner, activation=activation)
        if shared_gate:
            self._shared_gate = load.projection({f"{name}.{shared_gate}": 1}, hidden, exact=True)
        self._router = load.projection(
            {f"{name}.{router}": shape.routed}, hidden, bias=has_biases, exact=True
        )
        self._routing = _routing(load, shape, f"{name}.{router}", scales and f"{name}.{scales}")
        width = shape.latent or hidden
        self._narrow = load.projection({f"{name}.fc1_latent_proj": width}, hidden) if shape.latent else None

        def expert(index: int) -> ExpertParts:
            prefix = f"{name}.experts.{index}"
            gate = load.part(f"{prefix}.gate_proj", shape.inner, width) if activation.has_gate else None
            up = load.part(f"{prefix}.up_proj", shape.inner, width)
            return ExpertParts(gate, up, load.part(f"{prefix}.down_proj", width, shape.inner))

        biases = _biases(load, shape, f"{name}.experts") if has_biases else None
        # One at a time, since each part keeps its whole file mapped until it is packed.
        self._experts = load.kernels.pack_experts(map(expert, range(shape.routed)), activation, biases)
        self._widen = load.projection({f"{name}.fc2_latent_proj": hidden}, width) if shape.latent else None

    def __call__(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        kernels = self._kernels
        shared = self._shared(x) if self._shared else None
        if shared is not None and self._shared_gate:
            kernels.gate(shared, self._shared_gate(x))
        logits = self._router(x if router_input is None else router_input)
        mixed = kernels.mix_experts(
            self._narrow(x) if self._narrow else x, logits, self._experts, self._routing
        )
        if self._widen:
            mixed = self._widen(mixed)
        if shared is not None:
            kernels.add(mixed, shared)
        return mixed


def _routing(load: LayerLoader, shape: ExpertsShape, router: str, scales_name: str | None) -> Routing:
    scales = load.vector(scales_name, shape.routed) if scales_name else None
    if shape.scale != 1:
        scales = torch.full([shape.routed], shape.scale, device=load.kernels.device)
    bias = load.vector(f"{router}.e_score_correction_bias", shape.routed) if shape.is_sigmoid else None
    return Routing(
        shape.top_k, shape.rescale, scales, bias, shape.groups, min(shape.groups, shape.top_groups)
    )


def _biases(load: LayerLoader, shape: ExpertsShape, name: str) -> ExpertBiases:
    widths = {"gate": shape.inner, "up": shape.inner, "down": load.config.hidden_size}
    biases = (load.vector(f"{name}.{part}_proj.bias", shape.routed, width) for part, width in widths.items())
    return ExpertBiases(*(bias.contiguous() for bias in biases))
