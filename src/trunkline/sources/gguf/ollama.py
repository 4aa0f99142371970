"""Repairs for the files that Ollama's own converter wrote. Ollama makes most of them as it loads a file."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trunkline.sources.gguf.header import Header

# The keys that Ollama spells differently, after the architecture's name.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}
_TENSOR_ENDINGS = {
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ffn_latent_in.weight": "ffn_latent_down.weight",
    "ffn_latent_out.weight": "ffn_latent_up.weight",
}
_GPT_OSS_ENDINGS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}
_GEMMA3_SIGNS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_GEMMA3_1B_LAYERS, _LARGER_GEMMA3_LAYERS = 26, (34, 48, 62)
_LLAMA3_END_OF_TURN = 128009


def is_blob(path: Path) -> bool:
    return re.fullmatch(r"sha256[-:][0-9a-f]{64}", path.resolve().name) is not None


def repaired(header: Header) -> Header:
    """As llama.cpp's converter would have written it. Files from that converter need no repair."""
    metadata, tensors = header = _under_usual_architecture(header)
    architecture = metadata.get("general.architecture")
    changes = {
        f"{architecture}.{usual}": metadata[f"{architecture}.{key}"]
        for key, usual in _KEYS.items()
        if f"{architecture}.{key}" in metadata and f"{architecture}.{usual}" not in metadata
    }
    if architecture == "gemma3" and "tokenizer.ggml.add_space_prefix" not in metadata:
        changes["tokenizer.ggml.add_space_prefix"] = False  # unlike most SentencePiece models
    if architecture == "gemma3" and _is_ollamas_gemma3(header):
        changes |= _gemma3_repairs(metadata)
    if architecture == "gpt-oss" and metadata.get("gpt-oss.rope.scaling.type") is None:
        changes["gpt-oss.rope.scaling.type"] = "yarn"
    narrowing = next((tensors[name] for name in tensors if name.endswith(".ffn_latent_in.weight")), None)
    if narrowing:
        changes[f"{architecture}.moe_latent_size"] = narrowing.shape[0]
    if metadata.get("tokenizer.ggml.pre") in (None, "", "default") and (rule := _pre_tokenizer(metadata)):
        changes["tokenizer.ggml.pre"] = rule
    names = {name: _usual_name(name, str(architecture)) for name in tensors}
    if architecture == "lfm2":
        names["output_norm.weight"] = "token_embd_norm.weight"
    names = {name: usual for name, usual in names.items() if usual not in tensors}
    renamed = {names.get(name, name): tensor for name, tensor in tensors.items()}
    return Header(ChainMap(changes, metadata), renamed)  # type: ignore[arg-type]  # it is never written to


def _under_usual_architecture(header: Header) -> Header:
    metadata, tensors = header
    own = str(metadata.get("general.architecture"))
    if (usual := _ARCHITECTURES.get(own)) is None:
        return header
    changes = {usual + key.removeprefix(own): metadata[key] for key in metadata if key.startswith(f"{own}.")}
    if own == "glm4moelite":  # its plain keys hold what the `_mla` ones usually do
        for key in ("attention.key_length", "attention.value_length"):
            changes[f"{usual}.{key}_mla"] = metadata.get(f"{own}.{key}")
        changes["tokenizer.ggml.pre"] = "glm4"
    changes["general.architecture"] = usual
    return Header(ChainMap(changes, metadata), tensors)  # type: ignore[arg-type]  # it is never written to


def _usual_name(tensor: str, architecture: str) -> str:
    endings = _TENSOR_ENDINGS | (_GPT_OSS_ENDINGS if architecture == "gpt-oss" else {})
    own = next((ending for ending in endings if tensor.endswith(f".{ending}")), None)
    return tensor.removesuffix(own) + endings[own] if own else tensor


def _is_ollamas_gemma3(header: Header) -> bool:
    metadata, tensors = header
    lacks_epsilon = "gemma3.attention.layer_norm_rms_epsilon" not in metadata
    has_vision = any(name.startswith(("v.", "mm.")) for name in tensors)
    return lacks_epsilon or has_vision or any(key in metadata for key in _GEMMA3_SIGNS)


def _gemma3_repairs(metadata: Mapping[str, Any]) -> dict[str, Any]:
    epsilon = "gemma3.attention.layer_norm_rms_epsilon"
    changes: dict[str, Any] = {epsilon: metadata.get(epsilon, 1e-6)}
    layers = metadata.get("gemma3.block_count")
    if layers == _GEMMA3_1B_LAYERS:  # its file states a soft cap that the model does not have
        changes["gemma3.final_logit_softcapping"] = 0
    is_larger = layers in _LARGER_GEMMA3_LAYERS or metadata.get("gemma3.context_length") == 131072
    if is_larger and metadata.get("gemma3.rope.scaling.factor") in (None, 0, 1):
        changes |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    return changes


def _pre_tokenizer(metadata: Mapping[str, Any]) -> str | None:
    """For a file that names none."""
    architecture = metadata.get("general.architecture")
    if metadata.get("tokenizer.ggml.model") != "gpt2":
        return None
    if rule := {"mistral3": "tekken", "gpt-oss": "gpt-4o"}.get(str(architecture)):
        return rule
    tokens = metadata.get("tokenizer.ggml.tokens") if architecture == "llama" else None
    is_llama3 = isinstance(tokens, list) and tokens[_LLAMA3_END_OF_TURN:][:1] == ["<|eot_id|>"]
    return "llama-bpe" if is_llama3 else None
