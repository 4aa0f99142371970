"""A model's shape, read from its config.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources.family_options import options_of
from trunkline.sources.files import read_json
from trunkline.sources.shapes import (
    FULL,
    SLIDING,
    ExpertsShape,
    Heads,
    LatentShape,
    LayerShapes,
    MambaShape,
)

GENERIC = "generic"  # the family of every decoder that has no wiring of its own

# Checkpoints that hold a vision tower too, and the model_type of their text part unless it names one.
_TEXT_PARTS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
}
# Options that no family implements, and the values at which they do nothing.
_NEUTRAL = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "alibi": False,
    "attention_chunk_size": None,
    "configuration_files": None,
}
_NEUTRAL_IF_WIRED = {"hidden_act": "silu", "mlp_bias": False, "conv_bias": False, "per_layer_config": None}
# The kinds of RoPE scaling that wired families run, and the options that each requires.
_ROPE_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    "proportional": (),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
# How exporters say that weights are quantized: by a key of config.json, or by a file beside it.
_QUANTIZED_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZED_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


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
    dtype: str  # of the published weights
    eos_tokens: frozenset[int]
    layer_types: tuple[str, ...] = ()  # as transformers names them
    window: int | None = None  # of SLIDING layers; None if it would hide nothing
    options: dict[str, Any] = field(default_factory=dict)  # all of the text model's, with defaults filled in
    long_rope_after: int | None = None  # LongRoPE: all of a sequence of more tokens takes the long factors
    experts: ExpertsShape | None = None
    latent: LatentShape | None = None
    mamba: MambaShape | None = None

    def heads_of(self, layer: int) -> Heads:
        return read_heads(self.options | self.options.get("heads_by_layer", {}).get(layer, {}))

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers


def read_config(folder: Path, families: list[str]) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path)
    generation = folder / "generation_config.json"
    try:
        refuse_quantized(folder, raw)
        options = _text_options(raw, path)
        family = options["model_type"] if options["model_type"] in families else GENERIC
        if family not in families:
            raise StartupError(f"{path} has model_type {raw['model_type']!r}, not {' or '.join(families)}")
        rules = options_of(family)
        options |= dict.fromkeys(rules.unread) | rules.standardize(options)
        refuse_options(path, options, _NEUTRAL)
        defaults = read_json(generation) if generation.is_file() else {}
        config = _parse(family, options, rules.shapes(options), raw, defaults)
        if family != GENERIC:
            _check_wired(path, config)
        return config
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} has a missing or unusable value: {error}") from None


def wired_config(path: Path, options: dict[str, Any], shapes: LayerShapes) -> ModelConfig:
    """From options that have transformers' names and lack none of its defaults, but are from another file."""
    try:
        config = _parse(options["model_type"], options, shapes, {}, {})
        _check_wired(path, config)
    except (ValueError, OverflowError) as error:
        raise StartupError(f"{path} has an unusable value: {error}") from None
    return config


def is_head(raw: dict[str, Any]) -> bool:
    """Whether a config.json is that of an EAGLE-3 head."""
    named = "eagle3" in f"{raw.get('architectures')} {raw.get('speculators_model_type')}".lower()
    return named or is_original_head(raw)


def is_original_head(raw: dict[str, Any]) -> bool:
    """The EAGLE authors' own heads differ from a whole model's config by one key."""
    return raw.get("architectures") == ["LlamaForCausalLM"] and "draft_vocab_size" in raw


def check_context(config: ModelConfig, max_model_len: int | None) -> None:
    if (max_model_len or 0) > config.max_positions:
        raise StartupError(
            f"--max-model-len {max_model_len} is past the model's context of {config.max_positions}"
        )


def has_mxfp4_experts(raw: dict[str, Any]) -> bool:
    """Whether a config.json is that of gpt-oss as it was published."""
    method = (raw.get("quantization_config") or {}).get("quant_method")
    return (raw.get("model_type"), method) == ("gpt_oss", "mxfp4")


def refuse_quantized(folder: Path, raw: dict[str, Any]) -> None:
    signs = [key for key in _QUANTIZED_KEYS if raw.get(key) or (raw.get("text_config") or {}).get(key)]
    signs += [name for name in _QUANTIZED_FILES if (folder / name).is_file()]
    if signs and not (signs == ["quantization_config"] and has_mxfp4_experts(raw)):
        raise StartupError(
            f"{folder} holds quantized weights ({signs[0]}); Trunkline loads 16- and 32-bit floats"
        )


def _check_wired(path: Path, config: ModelConfig) -> None:
    """All that the wiring cannot run is refused here, where no weight has been downloaded yet."""
    family, rules = config.family, options_of(config.family)
    refuse_options(path, config.options, _NEUTRAL_IF_WIRED | rules.required)
    if unknown := set(config.layer_types).difference(rules.layer_types):
        raise StartupError(f"{path} has {min(unknown)} layers, which {family} models lack")
    for rope in [config.rope[FULL], config.rope[SLIDING]] if rules.has_rope_by_layer_type else [config.rope]:
        check_rope(rope)
    for layer in range(config.layers) if config.options.get("heads_by_layer") else ():
        config.heads_of(layer)
    faults = [shape.fault() for shape in (config.experts, config.latent, config.mamba) if shape]
    for fault in filter(None, [*faults, *rules.faults(config.options)]):
        raise StartupError(f"{path} {fault}")


def check_rope(options: dict[str, Any]) -> None:
    if (kind := rope_type(options)) not in _ROPE_OPTIONS:
        raise StartupError(
            f"RoPE scaling {kind!r} is not supported; default, linear, llama3, proportional and yarn are"
        )
    for name in ("rope_theta", *_ROPE_OPTIONS[kind]):
        if name not in options:
            raise StartupError(f"the RoPE settings in config.json lack {name!r}")
        if not options[name] > 0:
            raise ValueError(f"{name} is {options[name]}")


def refuse_options(path: Path, options: dict[str, Any], neutral: dict[str, Any]) -> None:
    """Each option in `neutral` must be absent, or have the value given there."""
    for name, only in neutral.items():
        if options.get(name) not in (None, only):
            raise StartupError(f"{path} has {name} {options[name]!r}, which Trunkline does not support")


def _text_options(raw: dict[str, Any], path: Path) -> dict[str, Any]:
    """transformers parses the config, since published ones rely on its defaults and old spellings."""
    kind: Any = raw.get("model_type")
    if kind == "llama":  # needs neither, and starts seconds sooner without the import
        return raw | {"rope_parameters": _llama_rope(raw)}
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if kind in _TEXT_PARTS:
        tied = raw.get("tie_word_embeddings", getattr(CONFIG_MAPPING[kind], "tie_word_embeddings", False))
        raw = {"model_type": _TEXT_PARTS[kind]} | raw["text_config"]
        raw |= {"tie_word_embeddings": True} if tied else {}
        kind = raw["model_type"]
    if kind == "mistral" and raw.get("layer_types"):  # as Ministral 8B was first published
        kind, raw = "ministral", raw | {"model_type": "ministral"}
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or CONFIG_MAPPING[kind].sub_configs.get("text_config"):
        raise StartupError(
            f"{path} has model_type {kind!r}, which is not a text decoder that transformers knows. "
            "Code from a model's folder is never run."
        )
    try:
        # These options can name code on the hub.
        config = CONFIG_MAPPING[kind](**{name: raw[name] for name in raw if "_implementation" not in name})
    except Exception as error:  # its validators raise classes of their own
        raise ValueError(" ".join(str(error).split())) from None
    aliases = {name: getattr(config, name, None) for name in config.attribute_map}
    return config.to_dict() | aliases | {"model_type": kind}


def _llama_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """With the precedence and the defaults that transformers gives every other family's."""
    rope = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    context = raw.get("max_position_embeddings", 2048)
    original = rope.get("original_max_position_embeddings", context)
    return rope | {"original_max_position_embeddings": raw.get("original_max_position_embeddings", original)}


def _parse(
    family: str, options: dict[str, Any], shapes: LayerShapes, raw: dict[str, Any], generation: dict[str, Any]
) -> ModelConfig:
    if family == GENERIC:  # its heads are found by running the model
        heads, inner = Heads(0, 0, 0), 0
    else:
        heads, inner = read_heads(options), int(options["intermediate_size"])
    rope, context = read_rope(options), int(options.get("max_position_embeddings") or 2048)
    if rope_type(rope) == "yarn" and rope["factor"] is None:
        rope["factor"] = context / rope["original_max_position_embeddings"]
    max_positions = max(context, _yarn_positions(rope))
    layers, window = int(options["num_hidden_layers"]), options.get("sliding_window")
    if not 0 < (window or 0) < max_positions:
        window = None
    layer_types = options.get("layer_types") or [SLIDING] * layers
    return ModelConfig(
        family=family,
        vocab_size=int(options["vocab_size"]),
        hidden_size=int(options["hidden_size"]),
        intermediate_size=inner,
        layers=layers,
        heads=heads,
        max_positions=max_positions,
        norm_eps=float(options.get("norm_eps" if family == "lfm2" else "rms_norm_eps") or 1e-6),
        rope=rope,
        tied_embeddings=bool(options.get("tie_word_embeddings") or raw.get("tie_word_embeddings")),
        attention_bias=bool(options.get("attention_bias")),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "bfloat16",
        eos_tokens=_eos_tokens(raw) | _eos_tokens(options) | _eos_tokens(generation),
        layer_types=tuple(FULL if kind == SLIDING and not window else kind for kind in layer_types),
        window=window,
        options=options,
        long_rope_after=_long_rope_after(rope, max_positions),
        **shapes._asdict(),
    )


def read_heads(options: dict[str, Any]) -> Heads:
    query_heads = int(options["num_attention_heads"])
    heads = Heads(
        query_heads,
        int(options.get("num_key_value_heads") or query_heads),
        int(options.get("head_dim") or options["hidden_size"] // query_heads),
    )
    if heads.query % heads.key_value or heads.dim % 2:
        raise ValueError(heads)
    return heads


def read_rope(options: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps in rope_parameters what earlier versions spread over two keys."""
    scaling = options.get("rope_parameters") or options.get("rope_scaling") or {}
    return {**scaling, "rope_theta": scaling.get("rope_theta") or options.get("rope_theta") or 10000.0}


def rope_type(options: dict[str, Any]) -> str:
    kind = options.get("rope_type") or options.get("type")
    # M-RoPE has three axes for images. In text they all hold the position, which is plain RoPE.
    return "default" if kind in (None, "mrope") else str(kind)


def _yarn_positions(rope: dict[str, Any]) -> int:
    """Qwen's instructions for a longer context add YaRN and leave max_position_embeddings as it was."""
    if rope_type(rope) != "yarn":
        return 0
    return int(rope["factor"] * rope["original_max_position_embeddings"])


def _long_rope_after(rope: dict[str, Any], max_positions: int) -> int | None:
    if rope_type(rope) != "longrope":
        return None
    original = int(rope["original_max_position_embeddings"])
    return original if original < max_positions else None


def _eos_tokens(config: dict[str, Any]) -> frozenset[int]:
    ids = config.get("eos_token_id")
    return frozenset([ids] if isinstance(ids, int) else ids or [])
