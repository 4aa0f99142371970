"""Reads an EAGLE-3 head's config.json, in SpecForge's layout or in speculators'."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.hub import read_json
from trunkline.models.config import ModelConfig, read_heads, read_rope, refuse_options

_FEATURE_LAYERS = "eagle_aux_hidden_state_layer_ids"
# Options that make another network of it, each with the value that this one has.
_ONLY = {
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "mlp_bias": False,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_sliding_window": False,
}


@dataclass(frozen=True)
class HeadConfig:
    layer: ModelConfig
    layer_name: str  # with which the layer's tensors begin
    taps: tuple[int, ...]
    draft_vocab_size: int | None  # None if it scores the model's whole vocabulary
    norm_before_residual: bool

    @property
    def scored_tokens(self) -> int:
        return self.draft_vocab_size or self.layer.vocab_size


def is_head(raw: dict[str, Any]) -> bool:
    return "eagle3" in f"{raw.get('architectures')} {raw.get('speculators_model_type')}".lower()


def read_head_config(folder: Path, model: ModelConfig) -> HeadConfig:
    path = folder / "config.json"
    raw = read_json(path)
    if not is_head(raw):
        raise StartupError(f"{path} is not an EAGLE-3 head's; for a whole model, use --speculate draft")
    try:
        return _parse(path, raw, model)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} has a missing or unusable value: {error}") from None


def _parse(path: Path, raw: dict[str, Any], model: ModelConfig) -> HeadConfig:
    if speculators := "speculators_model_type" in raw:
        options = raw | raw["transformer_layer_config"]
        taps = tuple(options.get(_FEATURE_LAYERS) or ())
    else:
        options = raw | (raw.get("eagle_config") or {})
        taps = tuple(layer + 1 for layer in options.get(_FEATURE_LAYERS) or ())  # it names layers' outputs
    refuse_options(path, options, _ONLY)
    taps = taps or (2, model.layers // 2, model.layers - 3)
    layer = _layer(options)
    width = int(options.get("target_hidden_size") or layer.hidden_size)
    same_shape = (width, layer.vocab_size) == (model.hidden_size, model.vocab_size)
    if not same_shape or not all(0 <= tap < model.layers for tap in taps):
        raise StartupError(
            f"the head in {path.parent} is for another model: one of hidden size {width} and vocabulary "
            f"{layer.vocab_size}, read at layers {list(taps)}. This one has hidden size {model.hidden_size}, "
            f"vocabulary {model.vocab_size} and {model.layers} layers."
        )
    return HeadConfig(
        layer=layer,
        layer_name="layers.0" if speculators else "midlayer",
        taps=taps,
        draft_vocab_size=int(options.get("draft_vocab_size") or 0) or None,
        norm_before_residual=bool(options.get("norm_before_residual", speculators)),  # as vLLM assumes
    )


def _layer(raw: dict[str, Any]) -> ModelConfig:
    return ModelConfig(
        family="llama",
        vocab_size=int(raw["vocab_size"]),
        hidden_size=int(raw["hidden_size"]),
        intermediate_size=int(raw["intermediate_size"]),
        layers=1,
        heads=read_heads(raw),
        max_positions=0,
        norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope=read_rope(raw),
        tied_embeddings=False,
        attention_bias=bool(raw.get("attention_bias")),
        dtype="bfloat16",
        eos_tokens=frozenset(),
    )
