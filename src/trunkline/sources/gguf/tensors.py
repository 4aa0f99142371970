"""Finds each weight that the wiring reads among a GGUF file's tensors, and refuses a file with any other."""

from pathlib import Path
from typing import NamedTuple

from trunkline.errors import StartupError
from trunkline.sources.config import ModelConfig
from trunkline.sources.gguf.header import TensorInfo

# Ollama keeps a vision tower, its projector and a multi-token head in the model's own file.
_OTHER_MODELS = ("v.", "mm.", "mtp.")
# Tensors that hold the outputs of several weights, one after another.
_FUSED = {
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
}

# By a tensor's name in the file: its name in transformers, and its shape.
_Wanted = dict[str, tuple[str, tuple[int, ...]]]


class WeightPlace(NamedTuple):
    tensor: TensorInfo
    first_output: int = 0  # in a fused tensor


def locate_weights(path: Path, tensors: dict[str, TensorInfo], config: ModelConfig) -> dict[str, WeightPlace]:
    """By transformers' names. Stacked experts have one entry, with no number in its name."""
    blocks = config.layers + config.options["multi_token_layers"]
    ignored = (
        *_OTHER_MODELS,
        *(f"blk.{index}." for index in range(config.layers, min(blocks, len(tensors)))),
    )
    unread = {name: tensor for name, tensor in tensors.items() if not name.startswith(ignored)}
    if "frequency_divisors" in config.rope:
        del unread["rope_freqs.weight"]
    places = _take(path, unread, "", _outer_weights(config))
    for index in range(config.layers):
        layer = _take(path, unread, f"blk.{index}.", _layer_weights(config, index))
        places |= {f"model.layers.{index}.{name}": place for name, place in layer.items()}
    if unread:
        raise StartupError(
            f"{path} has the tensor {min(unread)!r}, which Trunkline's {config.family} models would not apply"
        )
    return places


def _take(path: Path, unread: dict[str, TensorInfo], prefix: str, wanted: _Wanted) -> dict[str, WeightPlace]:
    def take(name: str, shape: tuple[int, ...]) -> TensorInfo:
        if (tensor := unread.pop(prefix + name, None)) is None:
            raise StartupError(f"{path} lacks the tensor {prefix}{name}")
        if tensor.shape != shape:
            raise StartupError(f"{path} has {prefix}{name} of shape {tensor.shape}, but implies {shape}")
        return tensor

    places: dict[str, WeightPlace] = {}
    for fused, parts in _FUSED.items():
        if prefix + fused in unread and all(part in wanted for part in parts):
            names, shapes = zip(*(wanted.pop(part) for part in parts), strict=True)
            axis = 1 if len(shapes[0]) == 3 else 0  # after the experts
            outputs = [shape[axis] for shape in shapes]
            tensor = take(fused, (*shapes[0][:axis], sum(outputs), *shapes[0][axis + 1 :]))
            places |= {name: WeightPlace(tensor, sum(outputs[:index])) for index, name in enumerate(names)}
    return places | {name: WeightPlace(take(stored, shape)) for stored, (name, shape) in wanted.items()}


def _weights(**weights: tuple[str, tuple[int, ...]]) -> _Wanted:
    return {f"{stored}.weight": (f"{name}.weight", shape) for stored, (name, shape) in weights.items()}


def _outer_weights(config: ModelConfig) -> _Wanted:
    table, norm = (config.vocab_size, config.hidden_size), (config.hidden_size,)
    wanted = _weights(token_embd=("model.embed_tokens", table))
    if not config.tied_embeddings:
        wanted |= _weights(output=("lm_head", table))
    if config.family == "lfm2":
        return wanted | _weights(token_embd_norm=("model.embedding_norm", norm))
    return wanted | _weights(output_norm=("model.norm", norm))


def _layer_weights(config: ModelConfig, index: int) -> _Wanted:
    mixer = {"conv": _convolution, "linear_attention": _delta_rule}.get(config.layer_types[index], _attention)
    mlp = _experts if config.family == "qwen3_moe" else _mlp
    return _norms(config) | mixer(config) | mlp(config)


def _norms(config: ModelConfig) -> _Wanted:
    names = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    if config.family == "lfm2":
        names = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
    elif config.family == "qwen3_5_text":
        names = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
    elif config.family == "gemma3_text":
        names = {
            "attn_norm": "input_layernorm",
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        }
    return _weights(**{stored: (name, (config.hidden_size,)) for stored, name in names.items()})


def _attention(config: ModelConfig) -> _Wanted:
    family, hidden, heads = config.family, config.hidden_size, config.heads
    queries, keys = heads.query * heads.dim, heads.key_value * heads.dim
    gates = queries if family == "qwen3_5_text" else 0
    output, norm = ("out_proj", "layernorm") if family == "lfm2" else ("o_proj", "norm")
    projections = {
        "attn_q": ("self_attn.q_proj", (queries + gates, hidden)),
        "attn_k": ("self_attn.k_proj", (keys, hidden)),
        "attn_v": ("self_attn.v_proj", (keys, hidden)),
        "attn_output": (f"self_attn.{output}", (hidden, queries)),
    }
    wanted = _weights(**projections)
    for stored, (name, (outputs, _)) in projections.items():
        if config.attention_bias or (family == "qwen2" and stored != "attn_output"):
            wanted[f"{stored}.bias"] = (f"{name}.bias", (outputs,))
    if family not in ("llama", "qwen2"):
        wanted |= _weights(
            attn_q_norm=(f"self_attn.q_{norm}", (heads.dim,)),
            attn_k_norm=(f"self_attn.k_{norm}", (heads.dim,)),
        )
    return wanted


def _convolution(config: ModelConfig) -> _Wanted:
    hidden = config.hidden_size
    return {
        "shortconv.in_proj.weight": ("conv.in_proj.weight", (3 * hidden, hidden)),
        "shortconv.conv.weight": ("conv.conv.weight", (hidden, config.options["conv_L_cache"])),
        "shortconv.out_proj.weight": ("conv.out_proj.weight", (hidden, hidden)),
    }


def _delta_rule(config: ModelConfig) -> _Wanted:
    hidden, options = config.hidden_size, config.options
    heads, value_dim = options["linear_num_value_heads"], options["linear_value_head_dim"]
    values = heads * value_dim
    channels = 2 * options["linear_num_key_heads"] * options["linear_key_head_dim"] + values
    decay: _Wanted = {
        "ssm_a": ("linear_attn.A_log", (heads,)),
        "ssm_dt.bias": ("linear_attn.dt_bias", (heads,)),
    }
    return decay | _weights(
        attn_qkv=("linear_attn.in_proj_qkv", (channels, hidden)),
        attn_gate=("linear_attn.in_proj_z", (values, hidden)),
        ssm_beta=("linear_attn.in_proj_b", (heads, hidden)),
        ssm_alpha=("linear_attn.in_proj_a", (heads, hidden)),
        ssm_conv1d=("linear_attn.conv1d", (channels, options["linear_conv_kernel_dim"])),
        ssm_norm=("linear_attn.norm", (value_dim,)),
        ssm_out=("linear_attn.out_proj", (hidden, values)),
    )


def _mlp(config: ModelConfig) -> _Wanted:
    hidden, inner = config.hidden_size, config.intermediate_size
    gate, up, down = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    if config.family == "lfm2":
        gate, up, down = "feed_forward.w1", "feed_forward.w3", "feed_forward.w2"
    return _weights(
        ffn_gate=(gate, (inner, hidden)), ffn_up=(up, (inner, hidden)), ffn_down=(down, (hidden, inner))
    )


def _experts(config: ModelConfig) -> _Wanted:
    hidden, options = config.hidden_size, config.options
    count, inner = options["num_experts"], options["moe_intermediate_size"]
    return _weights(
        ffn_gate_inp=("mlp.gate", (count, hidden)),
        ffn_gate_exps=("mlp.experts.gate_proj", (count, inner, hidden)),
        ffn_up_exps=("mlp.experts.up_proj", (count, inner, hidden)),
        ffn_down_exps=("mlp.experts.down_proj", (count, hidden, inner)),
    )
