"""Rotary position embedding: the angles, which the kernels then apply."""

import math
from typing import Any

import torch
from torch import Tensor

from trunkline.errors import StartupError


class Rope:
    def __init__(self, options: dict[str, Any], dim: int, device: torch.device) -> None:
        try:
            self._frequencies = _frequencies(options, dim).to(device)
        except KeyError as missing:
            raise StartupError(f"the RoPE settings in config.json lack {missing}") from None

    def rotation(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)


def _frequencies(options: dict[str, Any], dim: int) -> Tensor:
    plain: Tensor = 1.0 / options["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    kind = options.get("rope_type") or options.get("type") or "default"
    if kind == "default":
        return plain
    slowed = plain / float(options["factor"])
    if kind == "linear":
        return slowed
    if kind == "llama3":
        # Frequencies that turn rarely within the original context are slowed, and fast ones are kept.
        turns = plain * options["original_max_position_embeddings"] / (2 * math.pi)
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))
    raise StartupError(f"RoPE scaling {kind!r} is not supported; default, linear and llama3 are")
