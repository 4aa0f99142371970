"""A GGUF file's RoPE settings, in transformers' words."""

import math
import struct
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources.gguf.metadata import Metadata

_NEVER_TURNS = 1e29  # a divisor beyond this stands for infinity


def read_rope(given: Metadata, usual_base: float) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_theta": given.number("rope.freq_base", usual_base)}
    kind = given.get("rope.scaling.type") or "linear"
    factor = given.number("rope.scaling.factor", given.number("rope.scale_linear", 1))
    if kind not in ("none", "default", "linear", "yarn"):
        given.refuse("rope.scaling.type")
    if kind in ("none", "default") or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    return rope | _yarn(given, factor) if kind == "yarn" else rope


def _yarn(given: Metadata, factor: float) -> dict[str, Any]:
    if given.get("rope.freq_base") == 1:  # its logarithm divides
        given.refuse("rope.freq_base")
    given.require("rope.scaling.mscale", 1)
    gain = given.number("rope.scaling.yarn_attn_factor", 0)
    # The converter also puts `attn_factor` here, with which DeepSeek's Qwen3 means to cancel YaRN's own gain.
    # transformers and llama.cpp both leave that unread.
    cancels = math.isclose(gain * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-5)
    context = given.count("context_length")
    return {
        "original_max_position_embeddings": given.count("rope.scaling.original_context_length", context),
        "beta_fast": given.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": given.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": bool(given.get("rope.scaling.yarn_truncate", True)),
        "attention_factor": gain if gain and not cancels else None,
        "mscale": 1,
        "mscale_all_dim": given.number("rope.scaling.yarn_log_multiplier", 0),
    }


def frequency_divisors(given: Metadata, count: int) -> tuple[float, ...]:
    """Llama 3's scaling, and which of Gemma 4's pairs turn, are in the file only as this tensor."""
    tensor = given.tensors.get("rope_freqs.weight")
    if tensor and (tensor.format, tensor.shape) == ("float32", (count,)) and count <= 2**12:
        with tensor.path.open("rb") as file:
            file.seek(tensor.start)
            divisors = struct.unpack(f"<{count}f", file.read(tensor.size))
        if all(divisor > 0 for divisor in divisors):
            return tuple(math.inf if divisor > _NEVER_TURNS else divisor for divisor in divisors)
    raise StartupError(f"{given.path} is damaged: rope_freqs.weight is not {count} positive 32-bit floats")
