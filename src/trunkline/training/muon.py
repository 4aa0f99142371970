"""Muon (Jordan et al., 2024): momentum, orthogonalized. Torch's does that in bfloat16, which CPUs lack."""

import torch
from torch import Tensor

_MOMENTUM = 0.8
_DECAY = 0.05
_ITERATIONS = 4


@torch.no_grad()
def muon_step(weight: Tensor, momentum: Tensor, rate: float, block_rows: int) -> None:
    """Takes one step, and clears the gradient."""
    assert weight.grad is not None
    momentum.lerp_(weight.grad, 1 - _MOMENTUM)
    direction, weight.grad = weight.grad.lerp_(momentum, _MOMENTUM), None
    weight.mul_(1 - rate * _DECAY)
    # The cost grows with a block's height. Whole, it would match that of the gradient itself.
    blocks = -(-len(weight) // block_rows)
    for block, step in zip(weight.chunk(blocks), direction.chunk(blocks), strict=True):
        block.sub_(orthogonalized(step), alpha=rate)


def orthogonalized(x: Tensor) -> Tensor:
    """Brings a wide matrix's singular values near 1 by Newton-Schulz iteration, and keeps its vectors."""
    gram = x @ x.T
    bound = gram.norm() + 1e-20
    gram, x = gram / bound, x / bound.sqrt()
    for iteration in range(_ITERATIONS):
        gram = x @ x.T if iteration else gram
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
