"""Tiny random models, and transformers' answers for them."""

import copy
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 320
WINDOW = 16
LONG_ROPE_AFTER = 48

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "initializer_range": 0.12,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 2048}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": False,
}
_LATENT = _EXPERTS | {
    "head_dim": None,
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
# A common option of None is left out. `model_type` is the family's name unless it is given.
_OPTIONS = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "mistral_window": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": {},
    "qwen3": {"rope_parameters": _YARN},
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": WINDOW,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 48,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": False,  # tied, a random model only repeats its last token
    },
    "lfm2": {
        "full_attn_idxs": [1, 3],
        "block_multiple_of": 32,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    },
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5
    | _EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "intermediate_size": None,
        "num_experts": 8,
        "shared_expert_intermediate_size": 32,
    },
    "gemma4_small": _GEMMA4
    | {
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_moe": _GEMMA4
    | {
        "layer_types": [
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "sliding_attention",
            "full_attention",
        ],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": {
        "sliding_window": WINDOW,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 96,  # square, as published
        "swiglu_limit": 7.0,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "deepseek_v3": _LATENT
    | {
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "first_k_dense_replace": 2,
        "rope_parameters": _YARN | {"mscale": 0.8, "mscale_all_dim": 0.8},
    },
    "glm4_moe_lite": _LATENT | {"n_routed_experts": 8},
    "granite4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention", "mamba", "mamba", "attention"],
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 3,
        "mamba_d_state": 16,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.5,
    },
    "nemotron_h": _EXPERTS
    | {
        "num_hidden_layers": None,
        "hybrid_override_pattern": "M*EME",
        "mamba_num_heads": 4,
        "mamba_head_dim": 40,
        "n_groups": 2,
        "ssm_state_size": 16,
        "moe_shared_expert_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
    "gpt2": {"intermediate_size": None, "num_key_value_heads": None, "head_dim": None},
}
FAMILIES = list(_OPTIONS)
STATEFUL_FAMILIES = [
    "mistral_window",
    "gemma3",
    "lfm2",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma4_small",
    "gemma4_moe",
    "gpt_oss",
    "granite4",
    "nemotron_h",
]
# Not among FAMILIES, since its answers need a word on each sequence's length. Shaped as Phi-4-mini is.
_OPTIONS["phi3_longrope"] = {
    "model_type": "phi3",
    "head_dim": None,
    "pad_token_id": 0,
    "sliding_window": 16384,
    "original_max_position_embeddings": LONG_ROPE_AFTER,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}


def tiny_config(family, **overrides):
    """`family` is one of FAMILIES, or any other model_type."""
    options = {"model_type": family} | _COMMON | _OPTIONS.get(family, {}) | overrides
    options = copy.deepcopy(options)  # transformers fills in the RoPE settings that it is given
    left_out = [name for name in _COMMON if options[name] is None]
    return AutoConfig.for_model(**{name: options[name] for name in options if name not in left_out})


def save_tiny(family, folder, *, seed=0, max_shard_size="1GB", **overrides):
    """Writes config and weights, with no tokenizer. Weights are large enough that context matters."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **overrides))
    for name, weight in model.state_dict(keep_vars=True).items():
        if "norm" in name or name.endswith(("bias", "scale", "scalar", ".D")):
            weight.data += 0.2 * torch.randn_like(weight)
        if name.endswith("sinks"):  # from heads that hardly use theirs to one that does little else
            weight.data = torch.linspace(-2, 5, len(weight))
        if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's activation often meets its limit
            weight.data *= 20
        if re.search(r"[qk]_norm", name) and family.startswith("gemma4"):  # whose scores have no other scale
            weight.data *= 0.5
        if name.endswith("A_log"):  # from heads that remember hundreds of tokens to one that forgets at once
            weight.data = torch.linspace(-6, 1, len(weight))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def save_tiny_llama(folder, **options):
    return save_tiny("llama", folder, **{"num_hidden_layers": 2} | options)


class Oracle:
    """transformers' own forward pass, with no cache."""

    def __init__(self, folder, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    @torch.inference_mode()
    def logprobs(self, tokens):
        """[len(tokens), vocabulary]: row i scores what follows tokens[: i + 1]."""
        return self.model(torch.tensor([list(tokens)])).logits[0].float().log_softmax(dim=1)

    def scores(self, prompt, output):
        """The log-probability of each output token."""
        rows = self.logprobs([*prompt, *output])[len(prompt) - 1 : -1]
        return rows[range(len(output)), list(output)].tolist()
