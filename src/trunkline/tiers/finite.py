"""Checks that state has no NaN or infinity, before any logits computed from it can show that.

It computes with numpy. Torch would start a second pool of threads for the caller's, which slows the model's.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.kernels.interface import SCALE_BYTES
from trunkline.runner.runner import Runner
from trunkline.runner.state_manager import packing_order

# With every bit of the exponent set, a value is infinite or NaN.
_EXPONENTS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


class FiniteCheck:
    def __init__(self, runner: Runner) -> None:
        state = runner.model.state
        self._pool_shapes = len(runner.model.pool_shapes)  # later pools have no say in an answer
        self._parts = packing_order(state, 0) if state else []

    def kv(self, state: list[Tensor]) -> bool:
        return all(_is_finite(_bytes(pool), pool) for pool in state[: self._pool_shapes])

    def checkpoint(self, state: list[Tensor]) -> bool:
        """A checkpoint is stored as raw bytes, which may look like anything in a pool's own dtype."""
        rest = np.concatenate([_bytes(pool) for pool in state])
        for view in self._parts:
            part, rest = rest[: view.nbytes], rest[view.nbytes :]
            if not _is_finite(part, view):
                return False
        return True


def _bytes(pool: Tensor) -> NDArray[np.uint8]:
    return pool.view(torch.uint8).numpy().reshape(-1)


def _is_finite(values: NDArray[np.uint8], like: Tensor) -> bool:
    dtype = like.dtype
    if dtype == torch.int8:  # only each head's scale can be NaN
        values, dtype = values.reshape(-1, like.shape[-1])[:, -SCALE_BYTES:], torch.float32
    exponent = _EXPONENTS[dtype]
    return bool((values.view(f"u{dtype.itemsize}") & exponent).max(initial=0) < exponent)
