"""The tensors that each kind of layer has in a GGUF file, with their shapes and transformers' names."""

from trunkline.sources.config import ModelConfig
from trunkline.sources.shapes import (
    CONVOLUTION,
    EXPERTS_ONLY,
    FULL,
    LINEAR,
    MLP_ONLY,
    ExpertsShape,
    LatentShape,
    MambaShape,
)

# By a tensor's name in the file: its name in transformers, and its shape.
Wanted = dict[str, tuple[str, tuple[int, ...]]]

_GATE_UP_DOWN = "gate_proj", "up_proj", "down_proj"


def outer_weights(config: ModelConfig) -> Wanted:
    table, hidden = (config.vocab_size, config.hidden_size), config.hidden_size
    wanted = _weights(token_embd=("model.embed_tokens", table))
    if not config.tied_embeddings:
        wanted |= _weights(output=("lm_head", table))
    if dim := config.options.get("hidden_size_per_layer_input"):
        wanted |= _weights(
            per_layer_token_embd=("model.embed_tokens_per_layer", (config.vocab_size, config.layers * dim)),
            per_layer_model_proj=("model.per_layer_model_projection", (config.layers * dim, hidden)),
            per_layer_proj_norm=("model.per_layer_projection_norm", (dim,)),
        )
    if config.family == "lfm2":
        return wanted | _norms(config, token_embd_norm="model.embedding_norm")
    return wanted | _norms(
        config, output_norm="model.norm_f" if config.family == "nemotron_h" else "model.norm"
    )


def layer_weights(config: ModelConfig, index: int, kind: str) -> Wanted:
    if config.family == "nemotron_h":
        return _norms(config, attn_norm="norm") | _nemotron_block(config, index, kind)
    return _layer_norms(config) | _mixer(config, index, kind) | _feed_forward(config, index)


def head_weights(config: ModelConfig) -> Wanted:
    hidden = config.hidden_size
    own = _norms(config, enorm="enorm", hnorm="hnorm", shared_head_norm="shared_head.norm")
    own |= _weights(eh_proj=("eh_proj", (hidden, 2 * hidden)))
    return layer_weights(config, config.layers, FULL) | {f"nextn.{stored}": own[stored] for stored in own}


def unused_tensors(config: ModelConfig, index: int) -> tuple[str, ...]:
    """Gemma 4 was published with weights for keys and values in the layers that make none."""
    return ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight") if _shares_kv(config, index) else ()


def _weights(**weights: tuple[str, tuple[int, ...]]) -> Wanted:
    return {f"{stored}.weight": (f"{name}.weight", shape) for stored, (name, shape) in weights.items()}


def _norms(config: ModelConfig, **names: str) -> Wanted:
    return _weights(**{stored: (name, (config.hidden_size,)) for stored, name in names.items()})


def _under(prefix: str, wanted: Wanted) -> Wanted:
    return {stored: (f"{prefix}.{name}", shape) for stored, (name, shape) in wanted.items()}


def _biases_of(weights: Wanted) -> Wanted:
    return {
        stored.replace(".weight", ".bias"): (name.replace(".weight", ".bias"), shape[:-1])
        for stored, (name, shape) in weights.items()
    }


def _shares_kv(config: ModelConfig, index: int) -> bool:
    return config.layers - int(config.options.get("num_kv_shared_layers", 0)) <= index < config.layers


def _layer_norms(config: ModelConfig) -> Wanted:
    if config.family == "lfm2":
        return _norms(config, attn_norm="operator_norm", ffn_norm="ffn_norm")
    wanted = _norms(config, attn_norm="input_layernorm")
    if not config.family.startswith(("qwen3_5", "gpt_oss", "gemma")):
        return wanted | _norms(config, ffn_norm="post_attention_layernorm")
    wanted |= _norms(config, post_attention_norm="post_attention_layernorm")
    if config.family.startswith("gemma"):
        wanted |= _norms(
            config, ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"
        )
    return wanted


def _mixer(config: ModelConfig, index: int, kind: str) -> Wanted:
    if kind == CONVOLUTION:
        return _under("conv", _convolution(config))
    if kind == LINEAR and config.mamba:
        return _under("mamba", _mamba(config, config.mamba))
    if kind == LINEAR:
        return _under("linear_attn", _delta_rule(config))
    return _under(
        "self_attn", _latent_attention(config, config.latent) if config.latent else _attention(config, index)
    )


def _feed_forward(config: ModelConfig, index: int) -> Wanted:
    family, experts, inner = config.family, config.experts, config.intermediate_size
    if family == "gemma4_text":
        return _gemma4_feed_forward(config, index)
    if family == "lfm2":
        return _under("feed_forward", _mlp(config, inner, ("w1", "w3", "w2")))
    if family == "granitemoehybrid" and not experts:
        return _under("shared_mlp", _mlp(config, config.options["shared_intermediate_size"]))
    if not (experts and config.has_experts(index)):
        return _under("mlp", _mlp(config, inner))
    if family == "granitemoehybrid":
        return _under("block_sparse_moe", _experts(config, experts, "router")) | _shared(
            config, experts, "shared_mlp"
        )
    if family == "gpt_oss":
        weights = _under("mlp", _experts(config, experts, "router"))
        return weights | _biases_of(weights)
    wanted = _experts(config, experts, "gate")
    if family == "qwen3_5_moe_text":
        wanted |= _weights(ffn_gate_inp_shexp=("shared_expert_gate", (1, config.hidden_size)))
    return _under(
        "mlp", wanted | _shared(config, experts, "shared_experts" if config.latent else "shared_expert")
    )


def _gemma4_feed_forward(config: ModelConfig, index: int) -> Wanted:
    hidden, is_wide = config.hidden_size, config.options["use_double_wide_mlp"] and _shares_kv(config, index)
    wanted = _under("mlp", _mlp(config, config.intermediate_size * (2 if is_wide else 1)))
    wanted["layer_output_scale.weight"] = ("layer_scalar", (1,))
    if dim := config.options["hidden_size_per_layer_input"]:
        wanted |= _weights(
            inp_gate=("per_layer_input_gate", (dim, hidden)), proj=("per_layer_projection", (hidden, dim))
        )
        wanted |= _norms(config, post_norm="post_per_layer_input_norm")
    if experts := config.experts:
        wanted |= _experts(config, experts, "router.proj") | _norms(
            config,
            pre_ffw_norm_2="pre_feedforward_layernorm_2",
            post_ffw_norm_1="post_feedforward_layernorm_1",
            post_ffw_norm_2="post_feedforward_layernorm_2",
        )
        wanted["ffn_gate_inp.scale"] = ("router.scale", (hidden,))
        wanted["ffn_down_exps.scale"] = ("router.per_expert_scale", (experts.routed,))
    return wanted


def _nemotron_block(config: ModelConfig, index: int, kind: str) -> Wanted:
    if kind == LINEAR and config.mamba:
        wanted = _mamba(config, config.mamba)
    elif kind == EXPERTS_ONLY and (experts := config.experts):
        wanted = _experts(config, experts, "gate") | _shared(config, experts, "shared_experts")
    else:
        wanted = _mlp(config, config.intermediate_size) if kind == MLP_ONLY else _attention(config, index)
    return _under("mixer", {stored: each for stored, each in wanted.items() if "gate_proj" not in each[0]})


def _attention(config: ModelConfig, index: int) -> Wanted:
    family, hidden, heads = config.family, config.hidden_size, config.heads_of(index)
    queries, keys = heads.query * heads.dim, heads.key_value * heads.dim
    gates = queries if family.startswith("qwen3_5") else 0
    output, norm = ("out_proj", "layernorm") if family == "lfm2" else ("o_proj", "norm")
    qkv = _weights(attn_q=("q_proj", (queries + gates, hidden)), attn_k=("k_proj", (keys, hidden)))
    if not (config.options.get("attention_k_eq_v") and config.options["layer_types"][index] == FULL):
        qkv |= _weights(attn_v=("v_proj", (keys, hidden)))
    wanted = qkv | _weights(attn_output=(output, (hidden, queries)))
    if config.attention_bias or family == "qwen2":
        wanted |= _biases_of(wanted if config.attention_bias else qkv)
    if family.startswith(("qwen3", "gemma", "lfm2")):
        wanted |= _weights(attn_q_norm=(f"q_{norm}", (heads.dim,)), attn_k_norm=(f"k_{norm}", (heads.dim,)))
    if family == "gpt_oss":
        wanted["attn_sinks.weight"] = ("sinks", (heads.query,))
    return {stored: each for stored, each in wanted.items() if stored not in unused_tensors(config, index)}


def _latent_attention(config: ModelConfig, shape: LatentShape) -> Wanted:
    hidden, heads, (rank, query_rank, plain_dim, rotary_dim, value_dim, _) = (
        config.hidden_size,
        config.heads.query,
        shape,
    )
    queries = heads * (plain_dim + rotary_dim)
    wanted = _weights(
        attn_kv_a_mqa=("kv_a_proj_with_mqa", (rank + rotary_dim, hidden)),
        attn_kv_a_norm=("kv_a_layernorm", (rank,)),
        attn_output=("o_proj", (hidden, heads * value_dim)),
    )
    if config.options["has_split_expansions"]:
        wanted |= _weights(
            attn_k_b=("k_b_proj", (heads, rank, plain_dim)), attn_v_b=("v_b_proj", (heads, value_dim, rank))
        )
    else:
        wanted |= _weights(attn_kv_b=("kv_b_proj", (heads * (plain_dim + value_dim), rank)))
    if not query_rank:
        return wanted | _weights(attn_q=("q_proj", (queries, hidden)))
    return wanted | _weights(
        attn_q_a=("q_a_proj", (query_rank, hidden)),
        attn_q_a_norm=("q_a_layernorm", (query_rank,)),
        attn_q_b=("q_b_proj", (queries, query_rank)),
    )


def _convolution(config: ModelConfig) -> Wanted:
    hidden = config.hidden_size
    return {
        "shortconv.in_proj.weight": ("in_proj.weight", (3 * hidden, hidden)),
        "shortconv.conv.weight": ("conv.weight", (hidden, config.options["conv_L_cache"])),
        "shortconv.out_proj.weight": ("out_proj.weight", (hidden, hidden)),
    }


def _decay(heads: int) -> Wanted:
    return {"ssm_a": ("A_log", (heads,)), "ssm_dt.bias": ("dt_bias", (heads,))}


def _delta_rule(config: ModelConfig) -> Wanted:
    hidden, options = config.hidden_size, config.options
    heads, value_dim = options["linear_num_value_heads"], options["linear_value_head_dim"]
    values = heads * value_dim
    channels = 2 * options["linear_num_key_heads"] * options["linear_key_head_dim"] + values
    return _decay(heads) | _weights(
        attn_qkv=("in_proj_qkv", (channels, hidden)),
        attn_gate=("in_proj_z", (values, hidden)),
        ssm_beta=("in_proj_b", (heads, hidden)),
        ssm_alpha=("in_proj_a", (heads, hidden)),
        ssm_conv1d=("conv1d", (channels, options["linear_conv_kernel_dim"])),
        ssm_norm=("norm", (value_dim,)),
        ssm_out=("out_proj", (hidden, values)),
    )


def _mamba(config: ModelConfig, shape: MambaShape) -> Wanted:
    hidden, convolution = config.hidden_size, _weights(ssm_conv1d=("conv1d", (shape.channels, shape.taps)))
    wanted = (
        _decay(shape.heads)
        | convolution
        | _weights(
            ssm_in=("in_proj", (shape.inner + shape.channels + shape.heads, hidden)),
            ssm_norm=("norm", (shape.groups, shape.inner // shape.groups)),
            ssm_out=("out_proj", (hidden, shape.inner)),
        )
    )
    wanted["ssm_d"] = ("D", (shape.heads,))
    return wanted | _biases_of(convolution) if shape.has_convolution_bias else wanted


def _mlp(config: ModelConfig, inner: int, parts: tuple[str, str, str] = _GATE_UP_DOWN) -> Wanted:
    hidden, (gate, up, down) = config.hidden_size, parts
    return _weights(
        ffn_gate=(gate, (inner, hidden)), ffn_up=(up, (inner, hidden)), ffn_down=(down, (hidden, inner))
    )


def _shared(config: ModelConfig, shape: ExpertsShape, name: str) -> Wanted:
    wanted = _under(name, _mlp(config, shape.shared_inner)) if shape.shared_inner else {}
    return {stored.replace(".", "_shexp."): each for stored, each in wanted.items()}


def _experts(config: ModelConfig, shape: ExpertsShape, router: str) -> Wanted:
    hidden, count, inner, width = (
        config.hidden_size,
        shape.routed,
        shape.inner,
        shape.latent or config.hidden_size,
    )
    wanted = _weights(
        ffn_gate_inp=(router, (count, hidden)),
        ffn_gate_exps=("experts.gate_proj", (count, inner, width)),
        ffn_up_exps=("experts.up_proj", (count, inner, width)),
        ffn_down_exps=("experts.down_proj", (count, width, inner)),
    )
    if shape.is_sigmoid:
        wanted["exp_probs_b.bias"] = (f"{router}.e_score_correction_bias", (count,))
    if shape.latent:
        wanted |= _weights(
            ffn_latent_down=("fc1_latent_proj", (width, hidden)),
            ffn_latent_up=("fc2_latent_proj", (hidden, width)),
        )
    return wanted
