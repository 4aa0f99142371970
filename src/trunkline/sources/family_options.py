"""What each wired family calls its options in config.json, and which values of them we run."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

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
    taps_fault,
)

Options = dict[str, Any]
_OLD_LAYER_TYPES = {"mamba": LINEAR, "attention": FULL}


class FamilyOptions(NamedTuple):
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    # Published configs hold options that transformers' layers of their family never read. Nor do ours.
    unread: tuple[str, ...] = ()
    required: Options = {}  # noqa: RUF012  # the only value that each may have, if it is given
    standardize: Callable[[Options], Options] = lambda options: {}  # gives options their usual names
    shapes: Callable[[Options], LayerShapes] = lambda options: LayerShapes()
    faults: Callable[[Options], Iterable[str | None]] = lambda options: ()  # beyond those of its shapes
    has_rope_by_layer_type: bool = False
    alternates_gates: bool = (
        False  # whether fused experts have a gate in every other row, and not in one half
    )


def _qwen3_experts(options: Options) -> LayerShapes:
    layers, period = range(options["num_hidden_layers"]), options["decoder_sparse_step"]
    dense = frozenset(
        index for index in layers if index in options["mlp_only_layers"] or (index + 1) % period
    )
    sizes = options["num_experts"], options["num_experts_per_tok"], options["moe_intermediate_size"]
    return LayerShapes(ExpertsShape(*sizes, dense, rescale=options["norm_topk_prob"]) if sizes[0] else None)


def _qwen3_5_experts(options: Options) -> LayerShapes:
    sizes = options["num_experts"], options["num_experts_per_tok"], options["moe_intermediate_size"]
    return LayerShapes(ExpertsShape(*sizes, shared_inner=options["shared_expert_intermediate_size"]))


def _delta_rule_faults(options: Options) -> Iterator[str | None]:
    yield taps_fault(options["linear_conv_kernel_dim"])
    keys, values = options["linear_num_key_heads"], options["linear_num_value_heads"]
    if values % keys:
        yield f"has {values} linear value heads for {keys} key heads"


def _gemma4_faults(options: Options) -> Iterator[str]:
    kinds, shared = options["layer_types"], options["num_kv_shared_layers"]
    if shared < 0 or set(kinds[: max(0, len(kinds) - shared)]) != set(kinds):
        yield f"has {shared} layers that share KV, and not for each a layer of its type to share it with"
    for overrides in options["heads_by_layer"].values():
        for name in sorted(overrides.keys() - {"head_dim", "num_key_value_heads"}):
            yield f"sets {name} for single layers, which Trunkline does not support"


def _gemma4_options(options: Options) -> Options:
    by_layer = options.get("per_layer_config")
    if by_layer is None:  # as transformers first had it
        full = {"head_dim": options["global_head_dim"]}
        if options["attention_k_eq_v"] and (heads := options.get("num_global_key_value_heads")):
            full["num_key_value_heads"] = heads
        by_layer = {index: full for index, kind in enumerate(options["layer_types"]) if kind == FULL}
    if (
        options.get("hidden_size_per_layer_input")
        and options["vocab_size_per_layer_input"] < options["vocab_size"]
    ):
        raise ValueError("vocab_size_per_layer_input is less than vocab_size")
    sees_ahead = options.get("use_bidirectional_attention")
    return {
        "per_layer_config": None,
        "heads_by_layer": {int(index): overrides for index, overrides in by_layer.items()},
        "final_logit_softcapping": None,
        "logit_cap": options["final_logit_softcapping"],
        "use_bidirectional_attention": None if sees_ahead == "vision" else sees_ahead,
    }


def _gemma4_experts(options: Options) -> LayerShapes:
    if not options.get("enable_moe_block"):
        return LayerShapes()
    inner = options.get("moe_intermediate_size") or options["expert_intermediate_size"]
    return LayerShapes(ExpertsShape(options["num_experts"], options["top_k_experts"], inner))


def _gpt_oss_experts(options: Options) -> LayerShapes:
    sizes = options["num_local_experts"], options["num_experts_per_tok"], options["intermediate_size"]
    return LayerShapes(ExpertsShape(*sizes))


def _sigmoid_experts(options: Options) -> ExpertsShape:
    groups = options["n_group"] or 1
    return ExpertsShape(
        options["n_routed_experts"],
        options["num_experts_per_tok"],
        options["moe_intermediate_size"],
        rescale=bool(options["norm_topk_prob"]),
        scale=float(options["routed_scaling_factor"]),
        is_sigmoid=True,
        groups=groups,
        top_groups=options["topk_group"] or groups,
    )


def _deepseek_shapes(options: Options) -> LayerShapes:
    if kinds := options.get("mlp_layer_types"):
        dense = frozenset(index for index, kind in enumerate(kinds) if kind != "sparse")
    else:
        dense = frozenset(range(options["first_k_dense_replace"]))
    shared_inner = options["moe_intermediate_size"] * options["n_shared_experts"]
    ranks = options["kv_lora_rank"], options["q_lora_rank"] or 0
    dims = options["qk_nope_head_dim"], options["qk_rope_head_dim"], options["v_head_dim"]
    return LayerShapes(
        _sigmoid_experts(options)._replace(dense_layers=dense, shared_inner=shared_inner),
        LatentShape(*ranks, *dims, interleaved=bool(options["rope_interleave"])),
    )


def _layer_types(options: Options) -> list[str]:
    return [_OLD_LAYER_TYPES.get(kind, kind) for kind in options["layer_types"]]


def _step_limits(options: Options) -> tuple[float, float]:
    least, most = options.get("time_step_limit") or (0, math.inf)
    return float(least), float(most)


def _granite_shapes(options: Options) -> LayerShapes:
    sizes = options["num_local_experts"], options["num_experts_per_tok"], options["intermediate_size"]
    names = "n_heads", "d_head", "n_groups", "d_state", "d_conv", "conv_bias"
    mamba = MambaShape(*(options[f"mamba_{name}"] for name in names))._replace(
        step_limits=_step_limits(options)
    )
    return LayerShapes(
        ExpertsShape(*sizes, shared_inner=options["shared_intermediate_size"]) if sizes[0] else None,
        mamba=mamba if LINEAR in options["layer_types"] else None,
    )


def _granite_faults(options: Options) -> Iterator[str]:
    for name in ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"):
        if not options[name] > 0:
            yield f"has {name} {options[name]}, which is not positive"


def _nemotron_options(options: Options) -> Options:
    kinds = _layer_types(options)
    return {
        "layer_types": kinds,
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": options["layer_norm_epsilon"],
    }


def _nemotron_shapes(options: Options) -> LayerShapes:
    names = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel", "use_conv_bias"
    mamba = MambaShape(*(options[name] for name in names))._replace(step_limits=_step_limits(options))
    if EXPERTS_ONLY not in options["layer_types"]:
        return LayerShapes(mamba=mamba)
    shared_inner, latent = options["moe_shared_expert_intermediate_size"], options.get("moe_latent_size") or 0
    return LayerShapes(
        _sigmoid_experts(options)._replace(shared_inner=shared_inner, latent=latent), mamba=mamba
    )


_GELU = {"hidden_activation": "gelu_pytorch_tanh"}
_GEMMA4 = FamilyOptions(
    unread=("hidden_act",),
    required=_GELU,
    standardize=_gemma4_options,
    shapes=_gemma4_experts,
    faults=_gemma4_faults,
    has_rope_by_layer_type=True,
)
_DEEPSEEK = FamilyOptions(
    layer_types=(FULL,),
    unread=("sliding_window", "layer_types"),
    required={
        "attention_bias": False,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    },
    shapes=_deepseek_shapes,
)
_BY_FAMILY = {
    "llama": FamilyOptions(unread=("sliding_window", "layer_types")),
    "mistral": FamilyOptions(unread=("attention_bias", "mlp_bias", "layer_types")),
    "ministral": FamilyOptions(unread=("attention_bias", "mlp_bias")),
    "qwen2": FamilyOptions(unread=("attention_bias", "mlp_bias")),
    "qwen3_moe": FamilyOptions(unread=("layer_types",), shapes=_qwen3_experts),
    "gemma3_text": FamilyOptions(unread=("hidden_act",), required=_GELU, has_rope_by_layer_type=True),
    "lfm2": FamilyOptions(
        (FULL, CONVOLUTION),
        unread=("attention_bias", "hidden_act", "sliding_window"),
        faults=lambda options: [taps_fault(options["conv_L_cache"])],
    ),
    "qwen3_5_text": FamilyOptions((FULL, LINEAR), faults=_delta_rule_faults),
    "qwen3_5_moe_text": FamilyOptions(
        (FULL, LINEAR),
        standardize=lambda options: {"intermediate_size": 0},
        shapes=_qwen3_5_experts,
        faults=_delta_rule_faults,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": FamilyOptions(unread=("hidden_act",), shapes=_gpt_oss_experts, alternates_gates=True),
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "granitemoehybrid": FamilyOptions(
        (FULL, LINEAR),
        required={"mamba_proj_bias": False, "normalization_function": "rmsnorm"},
        standardize=lambda options: {"layer_types": _layer_types(options)},
        shapes=_granite_shapes,
        faults=_granite_faults,
    ),
    "nemotron_h": FamilyOptions(
        (FULL, LINEAR, MLP_ONLY, EXPERTS_ONLY),
        unread=("attention_bias", "hidden_act", "sliding_window"),
        required={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_bias": False},
        standardize=_nemotron_options,
        shapes=_nemotron_shapes,
    ),
}


def options_of(family: str) -> FamilyOptions:
    return _BY_FAMILY.get(family, FamilyOptions())
