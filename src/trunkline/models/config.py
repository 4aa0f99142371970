"""A model's shape, read from its config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.hub import read_json
from trunkline.kernels.interface import Heads


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: Heads
    max_positions: int
    norm_eps: float
    rope: dict[str, Any]
    tied_embeddings: bool
    attention_bias: bool
    dtype: str  # that the weights were published in
    eos_tokens: frozenset[int]


def read_config(folder: Path, families: list[str]) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path)
    if (family := raw.get("model_type")) not in families:
        raise StartupError(f"{path} has model_type {family!r}; Trunkline runs: {', '.join(families)}")
    if raw.get("quantization_config"):
        raise StartupError(f"{path} describes quantized weights; Trunkline loads 16- and 32-bit floats")
    for option, supported in (("hidden_act", "silu"), ("mlp_bias", False)):
        if raw.get(option, supported) != supported:
            raise StartupError(f"{path} has {option} {raw[option]!r}, which Trunkline does not support")
    generation = folder / "generation_config.json"
    try:
        return _parse(raw, read_json(generation) if generation.is_file() else {})
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} has a missing or unusable value: {error}") from None


def _parse(raw: dict[str, Any], generation: dict[str, Any]) -> ModelConfig:
    query_heads = int(raw["num_attention_heads"])
    heads = Heads(
        query_heads,
        int(raw.get("num_key_value_heads") or query_heads),
        int(raw.get("head_dim") or raw["hidden_size"] // query_heads),
    )
    if heads.query % heads.key_value or heads.dim % 2:
        raise ValueError(heads)
    # transformers 5 keeps in rope_parameters what earlier versions spread over two keys.
    scaling = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    return ModelConfig(
        family=raw["model_type"],
        vocab_size=int(raw["vocab_size"]),
        hidden_size=int(raw["hidden_size"]),
        intermediate_size=int(raw["intermediate_size"]),
        layers=int(raw["num_hidden_layers"]),
        heads=heads,
        max_positions=int(raw.get("max_position_embeddings", 2048)),
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope={"rope_theta": raw.get("rope_theta", 10000.0), **scaling},
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        attention_bias=bool(raw.get("attention_bias")),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "bfloat16",
        eos_tokens=_eos_tokens(raw) | _eos_tokens(generation),
    )


def _eos_tokens(config: dict[str, Any]) -> frozenset[int]:
    ids = config.get("eos_token_id")
    return frozenset([ids] if isinstance(ids, int) else ids or [])
