"""The architectures that we run, and each one's own metadata in transformers' words."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from trunkline.sources.family_options import Options
from trunkline.sources.gguf.metadata import Metadata
from trunkline.sources.gguf.rope import frequency_divisors
from trunkline.sources.shapes import (
    CONVOLUTION,
    EXPERTS_ONLY,
    FULL,
    LINEAR,
    MLP_ONLY,
    SLIDING,
    ExpertsShape,
    LatentShape,
    LayerShapes,
    MambaShape,
)

_GEMMA3_27B_LAYERS = 62
_DEEPSEEK_V3_LAYERS_AND_EXPERTS, _DEEPSEEK_V3_GROUPS = (61, 256), (8, 4)
_SIGMOID = 2  # as `expert_gating_func`


class Architecture(NamedTuple):
    family: str
    options: Callable[[Metadata, Options], Options] = lambda given, options: {}  # beyond the common ones
    shapes: Callable[[Metadata, Options], LayerShapes] = lambda given, options: LayerShapes()
    has_windows: bool = False
    has_uniform_layers: bool = True  # in the width of their MLPs and the number of their KV heads


def _sliding_layers(given: Metadata, options: Options, usual_period: int) -> list[str]:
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


def _llama(given: Metadata, options: Options) -> Options:
    rope = options["rope_parameters"]
    if "rope_freqs.weight" in given.tensors:
        rope = rope | {"frequency_divisors": frequency_divisors(given, options["head_dim"] // 2)}
    given.require("rope.freq_base_swa", rope["rope_theta"])
    return {"rope_parameters": rope, "layer_types": _sliding_layers(given, options, 0)}


def _gemma3(given: Metadata, options: Options) -> Options:
    # No file states the attention's scale, and the 27B model alone does not take it from its heads' size.
    is_27b = options["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    width_per_head = options["hidden_size"] / options["num_attention_heads"]
    local_rope = {"rope_theta": given.number("rope.freq_base_swa", 1e4)}
    return {
        "query_pre_attn_scalar": width_per_head if is_27b else options["head_dim"],
        "layer_types": _sliding_layers(given, options, 6),
        "rope_parameters": {FULL: options["rope_parameters"], SLIDING: local_rope},
    }


def _lfm2(given: Metadata, options: Options) -> Options:
    convolves = given.layers_with("shortconv.conv.weight", options["num_hidden_layers"])
    inner = given.outputs_of("blk.0.ffn_gate.weight")  # some of Ollama's files misstate it
    return {
        "layer_types": [CONVOLUTION if each else FULL for each in convolves],
        "conv_L_cache": given.count("shortconv.l_cache"),
        "norm_eps": options["rms_norm_eps"],
        "intermediate_size": inner or options["intermediate_size"],
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3_5(given: Metadata, options: Options) -> Options:
    head_dim, value_heads = options["head_dim"], given.count("ssm.time_step_rank")
    rotated = given.count("rope.dimension_count", head_dim)
    if rotated % 2 or not 0 < rotated <= head_dim:
        given.refuse("rope.dimension_count")
    is_linear = given.layers_with("ssm_a", options["num_hidden_layers"])
    return {
        "layer_types": [LINEAR if each else FULL for each in is_linear],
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


def _gemma4(given: Metadata, options: Options) -> Options:
    layers, full_dim = options["num_hidden_layers"], given.count("attention.key_length")
    given.count("attention.sliding_window")  # or every layer would pass for a full one
    kinds, sliding_dim = _sliding_layers(given, options, 6), given.count("attention.key_length_swa")
    for suffix, dim in (("", full_dim), ("_swa", sliding_dim)):
        given.require(f"attention.value_length{suffix}", dim)
        given.require(f"rope.dimension_count{suffix}", dim)
    full_rope = options["rope_parameters"] | {"frequency_divisors": frequency_divisors(given, full_dim // 2)}
    kv_heads, widths = (
        given.counts("attention.head_count_kv", layers),
        given.counts("feed_forward_length", layers),
    )
    shared = given.count("attention.shared_kv_layers", 0)
    has_keys, has_values = (given.layers_with(f"attn_{part}.weight", layers - shared) for part in "kv")
    return {
        "layer_types": kinds,
        "head_dim": sliding_dim,
        "num_key_value_heads": kv_heads[0],
        "heads_by_layer": {
            index: {
                "head_dim": full_dim if kind == FULL else sliding_dim,
                "num_key_value_heads": kv_heads[index],
            }
            for index, kind in enumerate(kinds)
        },
        "rope_parameters": {
            FULL: full_rope,
            SLIDING: {"rope_theta": given.number("rope.freq_base_swa", 1e4)},
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": has_keys != has_values,
        "hidden_size_per_layer_input": given.count("embedding_length_per_layer_input", 0),
        "logit_cap": given.number("final_logit_softcapping", 0),
    }


def _gpt_oss(given: Metadata, options: Options) -> Options:
    given.count("attention.sliding_window")
    rope = options["rope_parameters"] | {"truncate": bool(given.get("rope.scaling.yarn_truncate", False))}
    given.require("rope.freq_base_swa", rope["rope_theta"])
    return {"layer_types": _sliding_layers(given, options, 2), "rope_parameters": rope}


def _deepseek(given: Metadata, options: Options) -> Options:
    """A file has a tenth of `mscale_all_dim`, and no `mscale`, which in DeepSeek's configs is the same."""
    gain = 10 * given.number("rope.scaling.yarn_log_multiplier", 0)
    return {
        "rope_parameters": options["rope_parameters"] | {"mscale": gain, "mscale_all_dim": gain},
        "has_split_expansions": "blk.0.attn_k_b.weight" in given.tensors,  # early files have attn_kv_b
    }


def _granite(given: Metadata, options: Options) -> Options:
    is_mamba = given.layers_with("ssm_in.weight", options["num_hidden_layers"])
    has_rope = given.get("rope.scaling.finetuned", True)  # llama.cpp's converter borrows this key to say so
    return {
        "layer_types": [LINEAR if each else FULL for each in is_mamba],
        "position_embedding_type": "rope" if has_rope else None,
        "shared_intermediate_size": given.outputs_of("blk.0.ffn_gate.weight"),
        "attention_multiplier": given.number("attention.scale", options["head_dim"] ** -0.5),
        "embedding_multiplier": given.number("embedding_scale", 1),
        "residual_multiplier": given.number("residual_scale", 1),
        "logits_scaling": given.number("logit_scale", 1),
    }


def _nemotron(given: Metadata, options: Options) -> Options:
    given.get("rope.dimension_count")  # files have one, though no layer rotates anything
    signs = {"ssm_in": LINEAR, "attn_output": FULL, "ffn_gate_inp": EXPERTS_ONLY}

    def layer_type(index: int) -> str:
        return next(
            (kind for sign, kind in signs.items() if f"blk.{index}.{sign}.weight" in given.tensors), MLP_ONLY
        )

    return {"layer_types": list(map(layer_type, range(options["num_hidden_layers"])))}


def _softmax_experts(given: Metadata, options: Options) -> LayerShapes:
    count, top_k = given.count("expert_count"), given.count("expert_used_count")
    inner = given.count("expert_feed_forward_length", 0) or given.count("feed_forward_length")
    shared_inner = given.count("expert_shared_feed_forward_length", 0)
    rescale = bool(given.get("expert_weights_norm", True))
    return LayerShapes(ExpertsShape(count, top_k, inner, shared_inner=shared_inner, rescale=rescale))


def _qwen3_shapes(given: Metadata, options: Options) -> LayerShapes:
    """Some files state a shared expert's width, though the model has none."""
    experts = _softmax_experts(given, options).experts
    return LayerShapes(experts and experts._replace(shared_inner=0))


def _any_softmax_experts(given: Metadata, options: Options) -> LayerShapes:
    return _softmax_experts(given, options) if given.count("expert_count", 0) else LayerShapes()


def _sigmoid_experts(given: Metadata, options: Options) -> ExpertsShape:
    """Early files lack the keys for sigmoids and groups. Only a sigmoid router has the bias we require."""
    given.require("expert_gating_func", 0, _SIGMOID)
    count, inner = given.count("expert_count"), given.count("expert_feed_forward_length")
    is_v3 = (options["num_hidden_layers"], count) == _DEEPSEEK_V3_LAYERS_AND_EXPERTS
    usual_groups, usual_top_groups = _DEEPSEEK_V3_GROUPS if is_v3 else (1, 1)
    groups = given.count("expert_group_count", 0) or usual_groups
    top_groups = given.count("expert_group_used_count", 0) or (
        usual_top_groups if groups == usual_groups else 0
    )
    shared_inner = inner * given.count("expert_shared_count", 0)
    return ExpertsShape(
        count,
        given.count("expert_used_count"),
        inner,
        frozenset(range(min(given.count("leading_dense_block_count", 0), options["num_hidden_layers"]))),
        shared_inner=given.count("expert_shared_feed_forward_length", 0) or shared_inner,
        latent=given.count("moe_latent_size", 0),
        rescale=bool(given.get("expert_weights_norm")),
        scale=given.number("expert_weights_scale", 1),
        is_sigmoid=True,
        groups=groups,
        top_groups=top_groups,
    )


def _deepseek_shapes(given: Metadata, options: Options) -> LayerShapes:
    # Where a file has the `_mla` keys, the plain ones give the latent's size.
    key_dim, value_dim = (given.count(f"attention.{part}_length") for part in ("key", "value"))
    key_dim, value_dim = (
        given.count("attention.key_length_mla", key_dim),
        given.count("attention.value_length_mla", value_dim),
    )
    ranks = given.count("attention.kv_lora_rank"), given.count("attention.q_lora_rank", 0)
    rotary_dim = given.count("rope.dimension_count")
    latent = LatentShape(*ranks, key_dim - rotary_dim, rotary_dim, value_dim)
    return LayerShapes(_sigmoid_experts(given, options), latent)


def _mamba(given: Metadata, options: Options) -> MambaShape | None:
    if LINEAR not in options["layer_types"]:
        return None
    heads = given.count("ssm.time_step_rank")
    groups, state_dim, taps = (
        given.count(f"ssm.{key}") for key in ("group_count", "state_size", "conv_kernel")
    )
    has_bias = any(given.layers_with("ssm_conv1d.bias", options["num_hidden_layers"]))
    return MambaShape(heads, given.count("ssm.inner_size") // heads, groups, state_dim, taps, has_bias)


def _granite_shapes(given: Metadata, options: Options) -> LayerShapes:
    return _any_softmax_experts(given, options)._replace(mamba=_mamba(given, options))


def _nemotron_shapes(given: Metadata, options: Options) -> LayerShapes:
    experts = _sigmoid_experts(given, options) if EXPERTS_ONLY in options["layer_types"] else None
    return LayerShapes(experts, mamba=_mamba(given, options))


_GRANITE = Architecture("granitemoehybrid", _granite, _granite_shapes)
_NEMOTRON = Architecture("nemotron_h", _nemotron, _nemotron_shapes)
ARCHITECTURES = {
    "llama": Architecture("llama", _llama, has_windows=True),
    "mistral3": Architecture("llama", _llama, has_windows=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", shapes=_qwen3_shapes),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5, _softmax_experts),
    "gemma3": Architecture("gemma3_text", _gemma3, has_windows=True),
    "gemma4": Architecture(
        "gemma4_text", _gemma4, _any_softmax_experts, has_windows=True, has_uniform_layers=False
    ),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _softmax_experts, has_windows=True),
    "deepseek2": Architecture("deepseek_v3", _deepseek, _deepseek_shapes),
    "lfm2": Architecture("lfm2", _lfm2),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitehybrid": _GRANITE,
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
}
