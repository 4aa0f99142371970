"""Rotary position embedding: the angles, which the kernels then apply."""

import math
from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.interface import Kernels
from trunkline.sources.config import check_rope, rope_type


class Rope:
    def __init__(self, options: dict[str, Any], dim: int, kernels: Kernels) -> None:
        """`dim` is how many of a head's elements are rotated."""
        check_rope(options)
        kind, self._kernels, self.dim = rope_type(options), kernels, dim
        divisors = torch.tensor(options.get("frequency_divisors", 1))  # a GGUF file's form of llama3 scaling
        self._frequencies = (_frequencies(kind, options, dim) / divisors).to(kernels.device)
        self._gain = _yarn_gain(options) if kind == "yarn" else 1

    def rotation(self, positions: Tensor) -> Tensor:
        return self._kernels.rotation(positions, self._frequencies, self._gain)


def yarn_score_gain(options: dict[str, Any]) -> float:
    """DeepSeek lengthens the elements that do not turn as well, by scaling whole scores."""
    if rope_type(options) == "default" or not options.get("mscale_all_dim"):
        return 1
    return float(1 + 0.1 * options["mscale_all_dim"] * math.log(max(options["factor"], 1))) ** 2


def _frequencies(kind: str, options: dict[str, Any], dim: int) -> Tensor:
    plain: Tensor = 1.0 / options["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    if kind == "default":
        return plain
    if kind == "proportional":  # only the fastest pairs turn
        plain[int(options.get("partial_rotary_factor", 1) * dim // 2) :] = 0
        return plain / float(options.get("factor", 1))
    slowed = plain / float(options["factor"])
    if kind == "linear":
        return slowed
    # Both of these slow the frequencies that turn rarely within the original context, and keep fast ones.
    if kind == "llama3":
        turns = plain * options["original_max_position_embeddings"] / (2 * math.pi)
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))
    return torch.lerp(plain, slowed, _yarn_ramp(options, dim))


def _yarn_ramp(options: dict[str, Any], dim: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        radians = options["original_max_position_embeddings"] / (2 * math.pi * turns)
        return dim / 2 * math.log(radians, options["rope_theta"])

    first = pair_that_makes(options.get("beta_fast") or 32)
    last = pair_that_makes(options.get("beta_slow") or 1)
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return ((torch.arange(dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_gain(options: dict[str, Any]) -> float:
    """Lengthens queries and keys, since slower turns flatten the scores."""
    if (given := options.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(options["factor"], 1))
    if options.get("mscale") and options.get("mscale_all_dim"):
        return float((1 + growth * options["mscale"]) / (1 + growth * options["mscale_all_dim"]))
    return 1 + growth
