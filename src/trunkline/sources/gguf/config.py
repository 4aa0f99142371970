"""A model's shape, read from a GGUF file's metadata and put in transformers' words."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources.config import ModelConfig, wired_config
from trunkline.sources.gguf.families import ARCHITECTURES
from trunkline.sources.gguf.header import Header
from trunkline.sources.gguf.metadata import Metadata
from trunkline.sources.gguf.rope import read_rope
from trunkline.sources.shapes import FULL

# Files that accompany a model, by their general.type or their architecture.
_COMPANIONS = {
    **dict.fromkeys(["clip", "mmproj", "projector"], "a vision or audio projector (mmproj)"),
    "adapter": "an adapter, which must first be merged into its model (llama-export-lora)",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
    "eagle3": "an EAGLE-3 head, and Trunkline loads those only from safetensors",
}
# Options that few families read or none, and the values at which they do nothing. 0 means "not set".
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
    "expert_count": (0,),  # Mixtral's architecture is llama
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


def read_architecture(path: Path, header: Header) -> str:
    """Refuses a file that is not a model of one of our families."""
    architecture = str(header.metadata.get("general.architecture"))
    for kind in (str(header.metadata.get("general.type")), architecture):
        if kind in _COMPANIONS:
            raise StartupError(f"{path} is not a language model. It is {_COMPANIONS[kind]}.")
    if architecture not in ARCHITECTURES:
        raise StartupError(
            f"{path} has the architecture {architecture!r:.80}. From GGUF files, Trunkline runs "
            f"{', '.join(ARCHITECTURES)}. Many other models run from their safetensors weights."
        )
    if "prism.hadamard.version" in header.metadata:
        raise StartupError(f"{path} has rotated weights (prism.hadamard), which Trunkline does not support")
    return architecture


def read_config(path: Path, header: Header) -> ModelConfig:
    given = Metadata(path, header, read_architecture(path, header))
    architecture, options = ARCHITECTURES[given.architecture], _common_options(given)
    if architecture.has_uniform_layers:
        options["intermediate_size"] = given.count("feed_forward_length", 0)
        options["num_key_value_heads"] = given.count(
            "attention.head_count_kv", options["num_attention_heads"]
        )
    options |= architecture.options(given, options)
    shapes = architecture.shapes(given, options)
    head_dim = options["head_dim"]
    neutral = _NEUTRAL | {"attention.value_length": (head_dim, 0), "rope.dimension_count": (head_dim,)}
    for key, values in neutral.items():
        if key not in given.read_keys:
            given.require(key, *values)
    config = wired_config(path, options | {"model_type": architecture.family}, shapes)
    if not architecture.has_windows and 0 < options["sliding_window"] < config.max_positions:
        given.refuse("attention.sliding_window")
    if given.number("attention.temperature_scale", 0):
        # Ministral 3 scales up its queries past its original context, which our attention does not do.
        config = replace(config, max_positions=given.count("rope.scaling.original_context_length"))
    return config


def _common_options(given: Metadata) -> dict[str, Any]:
    if (embedding := given.tensors.get("token_embd.weight")) is None:
        raise StartupError(f"{given.path} holds no model: it lacks the tensor token_embd.weight")
    blocks = given.count("block_count")
    layers = blocks - given.count("nextn_predict_layers", 0)
    if not 0 < layers < len(given.tensors):
        raise StartupError(f"{given.path} claims {layers:,} layers, and has {len(given.tensors)} tensors")
    hidden, heads = given.count("embedding_length"), given.count("attention.head_count")
    head_dim = given.count("attention.key_length", 0) or hidden // heads
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "multi_token_layers": blocks - layers,
        "layer_types": [FULL] * layers,
        "sliding_window": given.count("attention.sliding_window", 0),
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": given.count("context_length"),
        "rms_norm_eps": given.number(
            "attention.layer_norm_rms_epsilon", given.number("attention.layer_norm_epsilon", 0) or None
        ),
        "rope_parameters": read_rope(given, 1e6 if given.architecture.startswith("gemma") else 1e4),
        "tie_word_embeddings": "output.weight" not in given.tensors,
        "attention_bias": any(given.layers_with("attn_output.bias", layers)),
    }
