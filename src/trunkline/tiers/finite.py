"""Tells whether state is all numbers, where no token has yet been drawn from it to show that."""

import torch
from torch import Tensor

from trunkline.runner.runner import Runner


class FiniteCheck:
    def __init__(self, runner: Runner) -> None:
        state = runner.model.state
        self._row_groups = len(runner.model.row_groups)  # later pools may have slots that nothing writes
        views = sorted(state.views(0), key=lambda view: -view.itemsize) if state else []
        self._parts = [(view.dtype, view.nbytes) for view in views]  # in the order that `Carrier` packs them

    def rows(self, state: list[Tensor]) -> bool:
        return all(map(_is_finite, state[: self._row_groups]))

    def checkpoint(self, state: list[Tensor]) -> bool:
        """Its rows are only bytes, which may look like anything in a pool's own dtype."""
        packed = torch.cat([pool.reshape(-1).view(torch.uint8) for pool in state])
        sizes = [size for _, size in self._parts]
        parts = zip(packed[: sum(sizes)].split(sizes), self._parts, strict=True)
        return all(_is_finite(part.view(dtype)) for part, (dtype, _) in parts)


def _is_finite(values: Tensor) -> bool:
    return not values.numel() or all(bound.isfinite() for bound in values.aminmax())
