"""A model's shape, read from a GGUF file's metadata and put in transformers' words."""

import math
import struct
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

from trunkline.errors import StartupError
from trunkline.sources.config import FULL, SLIDING, ModelConfig, wired_config
from trunkline.sources.gguf.header import Header

_FAMILY_BY_ARCHITECTURE = {
    "llama": "llama",
    "mistral3": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "lfm2": "lfm2",
    "qwen35": "qwen3_5_text",
}
# Files that accompany a model, by their general.type or their architecture.
_COMPANIONS = {
    **dict.fromkeys(["clip", "mmproj", "projector"], "a vision or audio projector (mmproj)"),
    "adapter": "an adapter, which must first be merged into its model (llama-export-lora)",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
    "eagle3": "an EAGLE-3 head, and Trunkline loads those only from safetensors",
}
# Options that no family applies, and the values at which they do nothing. llama.cpp reads 0 as "not set".
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "hidden_activation": ("silu", "swiglu"),
    "expert_gating_func": (0, 1),  # 1 is softmax
    "expert_group_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_weights_scale": (0, 1),
    "rope.freq_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "ssm.v_head_reordered": (True,),
}
_GEMMA3_27B_LAYERS = 62


class _Options:
    """The metadata under the architecture's name, with its types checked."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.tensors, self._metadata = path, header.tensors, header.metadata
        self.architecture = read_architecture(path, header)

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None) -> int:
        """A count may be given for each layer, with 0 for the layers that it does not concern."""
        value = self.get(key, default)
        if isinstance(value, list) and len(counts := set(value) - {0}) == 1:
            (value,) = counts
        if type(value) is not int or not (0 < value < 2**31 or value == default):
            self.refuse(key)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key) or default
        if not isinstance(value, int | float) or not (0 < value < math.inf or value == default):
            self.refuse(key)
        return float(value)

    def require(self, key: str, *allowed: Any) -> None:
        """The option must be absent, or have one of these values in every layer."""
        value = self.get(key, [])
        if any(each not in allowed for each in (value if isinstance(value, list) else [value])):
            self.refuse(key)

    def layers_with(self, tensor: str, layers: int) -> list[bool]:
        return [f"blk.{index}.{tensor}" in self.tensors for index in range(layers)]

    def refuse(self, key: str) -> NoReturn:
        name, value = f"{self.architecture}.{key}", self.get(key)
        if value is None:
            raise StartupError(f"{self.path} lacks {name}")
        raise StartupError(f"{self.path} has {name} {value!r:.80}, which Trunkline does not support")


def read_architecture(path: Path, header: Header) -> str:
    """Refuses a file that is not a model of one of our families."""
    architecture = str(header.metadata.get("general.architecture"))
    for kind in (str(header.metadata.get("general.type")), architecture):
        if kind in _COMPANIONS:
            raise StartupError(f"{path} is not a language model. It is {_COMPANIONS[kind]}.")
    if architecture not in _FAMILY_BY_ARCHITECTURE:
        raise StartupError(
            f"{path} has the architecture {architecture!r:.80}. From GGUF files, Trunkline runs "
            f"{', '.join(_FAMILY_BY_ARCHITECTURE)}. Many other models run from their safetensors weights."
        )
    if "prism.hadamard.version" in header.metadata:
        raise StartupError(f"{path} has rotated weights (prism.hadamard), which Trunkline does not support")
    return architecture


def read_config(path: Path, header: Header) -> ModelConfig:
    given = _Options(path, header)
    family = _FAMILY_BY_ARCHITECTURE[given.architecture]
    for key, values in _NEUTRAL.items():
        given.require(key, *values)
    if family != "qwen3_moe":  # Mixtral's architecture is llama
        given.require("expert_count", 0)
    options = _common_options(given)
    options |= _FAMILY_OPTIONS[family](given, options)
    if family != "qwen3_5_text":
        given.require("rope.dimension_count", options["head_dim"])
    config = wired_config(path, options | {"model_type": family})
    if family not in ("llama", "gemma3_text") and 0 < options["sliding_window"] < config.max_positions:
        given.refuse("attention.sliding_window")
    if given.number("attention.temperature_scale", 0):
        # Ministral 3 scales up its queries past its original context, which our attention does not do.
        config = replace(config, max_positions=given.count("rope.scaling.original_context_length"))
    return config


def _common_options(given: _Options) -> dict[str, Any]:
    if (embedding := given.tensors.get("token_embd.weight")) is None:
        raise StartupError(f"{given.path} holds no model: it lacks the tensor token_embd.weight")
    blocks = given.count("block_count")
    layers = blocks - given.count("nextn_predict_layers", 0)
    if not 0 < layers < len(given.tensors):
        raise StartupError(f"{given.path} claims {layers:,} layers, and has {len(given.tensors)} tensors")
    hidden, heads = given.count("embedding_length"), given.count("attention.head_count")
    head_dim = given.count("attention.key_length", 0) or hidden // heads
    given.require("attention.value_length", head_dim, 0)
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": given.count("feed_forward_length", 0),
        "num_hidden_layers": layers,
        "multi_token_layers": blocks - layers,
        "layer_types": [FULL] * layers,
        "sliding_window": given.count("attention.sliding_window", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": given.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": given.count("context_length"),
        "rms_norm_eps": given.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(given, 1e6 if given.architecture == "gemma3" else 1e4),
        "tie_word_embeddings": "output.weight" not in given.tensors,
        "attention_bias": any(given.layers_with("attn_output.bias", layers)),
    }


def _rope(given: _Options, usual_base: float) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_theta": given.number("rope.freq_base", usual_base)}
    kind = given.get("rope.scaling.type") or "linear"
    factor = given.number("rope.scaling.factor", given.number("rope.scale_linear", 1))
    if kind not in ("none", "default", "linear", "yarn"):
        given.refuse("rope.scaling.type")
    if kind in ("none", "default") or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    return rope | _yarn(given, factor) if kind == "yarn" else rope


def _yarn(given: _Options, factor: float) -> dict[str, Any]:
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


def _sliding_layers(given: _Options, options: dict[str, Any], usual_period: int) -> list[str]:
    """The pattern is a flag for each layer, or a period whose last layer is full. A period of 0 has none."""
    key, layers = "attention.sliding_window_pattern", options["num_hidden_layers"]
    if not options["sliding_window"]:
        return [FULL] * layers
    if not isinstance(slides := given.get(key), list):
        period = 0 if slides == 0 else given.count(key, usual_period)
        slides = [not period or (index + 1) % period for index in range(layers)]
    if len(slides) < layers:
        given.refuse(key)
    return [SLIDING if each else FULL for each in slides[:layers]]


def _llama(given: _Options, options: dict[str, Any]) -> dict[str, Any]:
    rope = options["rope_parameters"]
    if "rope_freqs.weight" in given.tensors:
        rope = rope | {"frequency_divisors": _frequency_divisors(given, options["head_dim"] // 2)}
    given.require("rope.freq_base_swa", rope["rope_theta"])
    return {"rope_parameters": rope, "layer_types": _sliding_layers(given, options, 0)}


def _frequency_divisors(given: _Options, count: int) -> tuple[float, ...]:
    """Llama 3's scaling is in the file only as this tensor."""
    tensor = given.tensors["rope_freqs.weight"]
    if (tensor.format, tensor.shape) == ("float32", (count,)) and count <= 2**12:
        with tensor.path.open("rb") as file:
            file.seek(tensor.start)
            divisors = struct.unpack(f"<{count}f", file.read(tensor.size))
        if all(divisor > 0 for divisor in divisors):
            return divisors
    raise StartupError(f"{given.path} is damaged: rope_freqs.weight is not {count} positive 32-bit floats")


def _qwen3_moe(given: _Options, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "num_experts": given.count("expert_count"),
        "num_experts_per_tok": given.count("expert_used_count"),
        "moe_intermediate_size": given.count("expert_feed_forward_length"),
        "norm_topk_prob": bool(given.get("expert_weights_norm", True)),
        "mlp_only_layers": [],
        "decoder_sparse_step": 1,
    }


def _gemma3(given: _Options, options: dict[str, Any]) -> dict[str, Any]:
    # No file states the attention's scale, and the 27B model alone does not take it from its heads' size.
    is_27b = options["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    width_per_head = options["hidden_size"] / options["num_attention_heads"]
    local_rope = {"rope_theta": given.number("rope.freq_base_swa", 1e4)}
    return {
        "query_pre_attn_scalar": width_per_head if is_27b else options["head_dim"],
        "layer_types": _sliding_layers(given, options, 6),
        "rope_parameters": {FULL: options["rope_parameters"], SLIDING: local_rope},
    }


def _lfm2(given: _Options, options: dict[str, Any]) -> dict[str, Any]:
    convolves = given.layers_with("shortconv.conv.weight", options["num_hidden_layers"])
    gate = given.tensors.get("blk.0.ffn_gate.weight")  # some of Ollama's files misstate its width
    return {
        "layer_types": ["conv" if each else FULL for each in convolves],
        "conv_L_cache": given.count("shortconv.l_cache"),
        "norm_eps": options["rms_norm_eps"],
        "intermediate_size": gate.shape[0] if gate else options["intermediate_size"],
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3_5(given: _Options, options: dict[str, Any]) -> dict[str, Any]:
    head_dim, value_heads = options["head_dim"], given.count("ssm.time_step_rank")
    rotated = given.count("rope.dimension_count", head_dim)
    if rotated % 2 or not 0 < rotated <= head_dim:
        given.refuse("rope.dimension_count")
    is_linear = given.layers_with("ssm_a", options["num_hidden_layers"])
    return {
        "layer_types": ["linear_attention" if each else FULL for each in is_linear],
        "rope_parameters": options["rope_parameters"]
        | {"partial_rotary_factor": Fraction(rotated, head_dim)},
        "linear_conv_kernel_dim": given.count("ssm.conv_kernel"),
        "linear_num_key_heads": given.count("ssm.group_count"),
        "linear_key_head_dim": given.count("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": given.count("ssm.inner_size") // value_heads,
        # A head is narrower than a quantized block, so the output projection's columns cannot be reordered.
        "tiled_value_heads": True,
    }


def _no_options(given: _Options, options: dict[str, Any]) -> dict[str, Any]:
    return {}


_FAMILY_OPTIONS = {
    "llama": _llama,
    "qwen2": _no_options,
    "qwen3": _no_options,
    "qwen3_moe": _qwen3_moe,
    "gemma3_text": _gemma3,
    "lfm2": _lfm2,
    "qwen3_5_text": _qwen3_5,
}
