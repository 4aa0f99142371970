"""Reads an EAGLE-3 head's config.json: flat, as most exporters write it, or nested, as speculators does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources.config import (
    GENERIC,
    ModelConfig,
    check_rope,
    is_head,
    is_original_head,
    read_heads,
    read_rope,
    refuse_options,
    refuse_quantized,
)
from trunkline.sources.files import read_json
from trunkline.sources.shapes import SLIDING

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Options that would make it a different network, each with the only value that is supported.
_SUPPORTED = {
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "mlp_bias": False,
    "kv_lora_rank": None,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


@dataclass(frozen=True)
class HeadConfig:
    layer: ModelConfig  # its `window` is the head's
    rotary_dim: int  # how many of an attention head's elements RoPE rotates
    # The model's layers whose inputs the head reads. One past the last layer stands for that layer's output.
    aux_layers: tuple[int, ...]
    scored_tokens: int
    norm_before_fc: bool  # one norm over all the features
    fc_norm: bool  # a norm for each layer's features
    norm_before_residual: bool
    norm_output: bool  # the next draft step takes the normalized state


def read_head_config(folder: Path, model: ModelConfig) -> HeadConfig:
    path = folder / "config.json"
    raw = read_json(path)
    if not is_head(raw):
        raise StartupError(f"{path} is not an EAGLE-3 head's; for a whole model, use --speculate draft")
    try:
        refuse_quantized(folder, raw)
        return _parse(path, raw, model)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} has a missing or unusable value: {error}") from None


def _parse(path: Path, raw: dict[str, Any], model: ModelConfig) -> HeadConfig:
    speculators = "speculators_model_type" in raw
    nested = raw["transformer_layer_config"] if speculators else raw.get("eagle_config") or {}
    options = raw | {name: value for name, value in nested.items() if value is not None}
    if is_original_head(raw):  # their code builds one layer, and some configs keep the model's count
        options["num_hidden_layers"] = 1
    refuse_options(path, options, _SUPPORTED)
    layer, aux_layers = _layer(options), _aux_layers(raw, model.layers)
    width = int(options.get("target_hidden_size") or layer.hidden_size)
    same_shape = (width, layer.vocab_size) == (model.hidden_size, model.vocab_size)
    if not same_shape or not all(0 <= aux_layer <= model.layers for aux_layer in aux_layers):
        raise StartupError(
            f"the head in {path.parent} is for another model: one of hidden size {width} and vocabulary "
            f"{layer.vocab_size}, read at layers {list(aux_layers)}. This one has hidden size "
            f"{model.hidden_size}, vocabulary {model.vocab_size} and {model.layers} layers."
        )
    if model.family == GENERIC and model.layers in aux_layers:
        raise StartupError(f"{path} reads the last layer's output, which only the wired families give")
    # Whatever the config says, trainers rotate the whole attention head, except speculators with M-RoPE.
    is_partial = speculators and "mrope_section" in layer.rope
    turned = layer.rope.get("partial_rotary_factor") if is_partial else None
    rotary_dim = int(layer.heads.dim * (turned or 1))
    check_rope(layer.rope)
    return HeadConfig(
        layer=layer,
        rotary_dim=rotary_dim,
        aux_layers=aux_layers,
        scored_tokens=int(options.get("draft_vocab_size") or layer.vocab_size),
        norm_before_fc=bool(options.get("norm_before_fc")),
        fc_norm=bool(options.get("fc_norm") or options.get("use_aux_norm")),
        norm_before_residual=bool(options.get("norm_before_residual", speculators)),  # as vLLM assumes
        norm_output=bool(options.get("norm_output")),
    )


def _aux_layers(raw: dict[str, Any], layers: int) -> tuple[int, ...]:
    """Exporters number the same hidden state by the layer that it enters, or by the one that it leaves."""
    usual, nested = (2, layers // 2, layers - 3), raw.get("eagle_config") or {}
    if not (ids := tuple(map(int, nested.get(LAYER_IDS) or ()))):
        # speculators and vLLM name the layers that the states enter.
        return tuple(map(int, raw.get(LAYER_IDS) or nested.get("layer_ids") or usual))
    # SpecForge, ModelOpt and our own trainer name the layers that they leave. Some published configs have
    # the other numbering in the same place, and show it: by the usual three, or by a layer past the last.
    from_known_exporter = "trunkline_format" in raw or "next_layer_regular" in nested
    if max(ids) == layers or (ids == usual and not from_known_exporter):
        return ids
    return tuple(layer + 1 for layer in ids)


def _layer(options: dict[str, Any]) -> ModelConfig:
    rope = read_rope(options)
    if layer_types := options.get("layer_types"):
        sliding = layer_types[0] == SLIDING
    else:
        sliding = options.get("use_sliding_window") and not options.get("max_window_layers")
    window = int(options.get("sliding_window") or 0) if sliding else 0
    if window < 0:
        raise ValueError(f"sliding_window {window}")
    return ModelConfig(
        family="llama",
        vocab_size=int(options["vocab_size"]),
        hidden_size=int(options["hidden_size"]),
        intermediate_size=int(options["intermediate_size"]),
        layers=1,
        heads=read_heads(options),
        max_positions=0,  # the config gives the length that it was trained at, which is no limit
        norm_eps=float(options.get("rms_norm_eps") or 1e-6),
        rope=rope.get(SLIDING) or rope,  # speculators takes that one of a model's several
        tied_embeddings=False,
        attention_bias=bool(options.get("attention_bias")),
        dtype="bfloat16",
        eos_tokens=frozenset(),
        window=window or None,
    )
