"""The metadata that llama.cpp's converter writes for a config, without the architecture's prefix."""


def metadata_of(config, architecture):
    gemma4 = architecture == "gemma4"
    own = _OWN_KEYS.get(architecture, [])
    metadata = _common(config.per_layer_config[-1] if gemma4 else config) | _rope(config, architecture)
    for keys in own:
        metadata |= keys(config)
    return metadata


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _common(config):
    head_dim = _head_dim(config)
    eps = (getattr(config, name, None) for name in ("rms_norm_eps", "norm_eps", "layer_norm_epsilon"))
    metadata = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": next(filter(None, eps)),
    }
    if window := getattr(config, "sliding_window", None):
        kinds = getattr(config, "layer_types", None)
        metadata["attention.sliding_window"] = window
        metadata["attention.sliding_window_pattern"] = kinds and [
            kind == "sliding_attention" for kind in kinds
        ]
    return metadata


def _rope(config, architecture):
    if architecture.startswith("nemotron"):
        return {"rope.dimension_count": 84}  # as meaningless as in published files
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    metadata = {"rope.freq_base": float(rope["rope_theta"])}
    if architecture != "gemma4":
        metadata["rope.dimension_count"] = int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] in ("linear", "yarn"):
        gain = rope.get("mscale_all_dim")
        metadata |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": float(rope["factor"]),
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast") and float(rope["beta_fast"]),
            "rope.scaling.yarn_attn_factor": rope.get("attention_factor"),
            "rope.scaling.yarn_log_multiplier": gain and (gain / 10 if architecture == "deepseek2" else gain),
            "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        }
    return metadata


def _experts(config):
    def first(*names):
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    shared = (
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
    )
    return {
        "expert_count": first("num_experts", "num_local_experts"),
        "expert_used_count": first("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": first("moe_intermediate_size"),
        "expert_shared_feed_forward_length": first(*shared),
    }


def _sigmoid_routing(config):
    return {
        "expert_gating_func": 2,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": config.norm_topk_prob,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "moe_latent_size": getattr(config, "moe_latent_size", None),
    }


def _kv_heads_by_layer(config):
    heads = [config.num_key_value_heads * (kind == "full_attention") for kind in config.layer_types]
    return {"attention.head_count_kv": heads}


def _ssm(taps, state_dim, groups, heads, head_dim):
    keys = "conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size"
    return {
        f"ssm.{key}": value
        for key, value in zip(keys, (taps, state_dim, groups, heads, heads * head_dim), strict=True)
    }


def _delta_rule(config):
    keys = config.linear_key_head_dim, config.linear_num_key_heads
    values = config.linear_num_value_heads, config.linear_value_head_dim
    return {"rope.dimension_sections": [11, 11, 10, 0]} | _ssm(config.linear_conv_kernel_dim, *keys, *values)


def _gemma4(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    sliding = layers[config.layer_types.index("sliding_attention")]
    is_wide = [config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes]
    return {
        "feed_forward_length": [config.intermediate_size * (1 + each) for each in is_wide],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length_swa": sliding.head_dim,
        "attention.value_length_swa": sliding.head_dim,
        "rope.dimension_count_swa": sliding.head_dim,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.dimension_count": layers[-1].head_dim,
        "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
    }


def _latent(config):
    dense = getattr(config, "first_k_dense_replace", None)
    return {
        "leading_dense_block_count": config.mlp_layer_types.count("dense") if dense is None else dense,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }


def _granite(config):
    mamba = (
        getattr(config, f"mamba_{name}") for name in ("d_conv", "d_state", "n_groups", "n_heads", "d_head")
    )
    return _ssm(*mamba) | {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": config.residual_multiplier,
        "logit_scale": float(config.logits_scaling),
        "rope.scaling.finetuned": config.position_embedding_type == "rope",
    }


def _nemotron(config):
    heads = config.mamba_num_heads, config.mamba_head_dim
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    return _ssm(config.conv_kernel, config.ssm_state_size, config.n_groups, *heads) | {
        "feed_forward_length": [widths.get(kind, 0) for kind in config.layer_types],
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": config.layer_norm_epsilon,
    }


_OWN_KEYS = {
    "qwen3moe": [_experts],
    "lfm2": [_kv_heads_by_layer, lambda config: {"shortconv.l_cache": config.conv_L_cache}],
    "qwen35": [_delta_rule],
    "qwen35moe": [_delta_rule, _experts],
    "gemma4": [_gemma4, _experts],
    "gpt-oss": [_experts, lambda config: {"expert_feed_forward_length": config.intermediate_size}],
    "deepseek2": [_latent, _experts, _sigmoid_routing],
    "granitehybrid": [_granite, _kv_heads_by_layer, _experts],
    "nemotron_h": [_nemotron, _kv_heads_by_layer],
    "nemotron_h_moe": [_nemotron, _kv_heads_by_layer, _experts, _sigmoid_routing],
}
