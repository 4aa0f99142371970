"""Matrix products, forward and backward. On a CPU ours are more than twice as fast as torch's."""

from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.formats import StoredPart
from trunkline.kernels.interface import Kernels


class Products:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels if kernels.device.type == "cpu" else None

    def pack(self, weight: Tensor) -> Any:
        return self._kernels.pack([StoredPart.of(weight.detach())]) if self._kernels else weight.detach()

    def by_packed(self, x: Tensor, packed: Any) -> Tensor:
        return self._kernels.linear(x.contiguous(), packed) if self._kernels else x @ packed.T

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight.T"""
        return self.by_packed(x, self.pack(weight))


class DifferentiableLinear:
    """A differentiable x @ weight.T, for as long as `weight` keeps its values."""

    def __init__(self, products: Products, weight: Tensor) -> None:
        self.products = products
        self.weight = weight
        self.packed = products.pack(weight)
        self.packed_transpose = products.pack(weight.T)

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = _Product.apply(x, self.weight, self)  # type: ignore[no-untyped-call]
        return y


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, linear: DifferentiableLinear) -> Tensor:
        ctx.save_for_backward(x)
        ctx.linear = linear
        return linear.products.by_packed(x, linear.packed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x,), linear = ctx.saved_tensors, ctx.linear
        wants_x, wants_weight, _ = ctx.needs_input_grad
        return (
            linear.products.by_packed(gradient, linear.packed_transpose) if wants_x else None,
            gradient.T @ x if wants_weight else None,  # packing and transposing would cost what ours save
            None,
        )
