"""Tiny GGUF files, made by the `gguf` package from transformers' models, as llama.cpp's converter does."""

import re
from functools import cache
from itertools import cycle
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers import pre_tokenizers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.text.vocabulary import BOS, EOS, SPECIAL_TOKENS, TEMPLATE
from tests.tiny import VOCAB_SIZE, Oracle, save_tiny

_ARCHITECTURES = {
    "mistral": "llama",
    "ministral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "qwen3_5_text": "qwen35",
}
# A file cannot state Gemma 3's scale, nor dense layers among experts, and its rows are whole blocks.
_OVERRIDES = {
    "gemma3": {"query_pre_attn_scalar": 32},
    "qwen3_moe": {"moe_intermediate_size": 64, "mlp_only_layers": []},
}
# For the types whose blocks have 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 2}


class TinyGguf:
    """A file's contents, which a test may edit before it saves them, and transformers' model of its values.

    The matrices take the given `types` in turn.
    """

    def __init__(self, family="llama", types=("Q8_0",), *, seed=0, **overrides):
        with TemporaryDirectory() as folder:
            self.oracle = Oracle(
                save_tiny(family, folder, seed=seed, **_OVERRIDES.get(family, {}) | overrides)
            )
        self._config = config = self.oracle.model.config
        self.architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
        self.metadata = _vocabulary() | {f"{self.architecture}.{key}": value for key, value in self._shape()}
        self.tensors = {}  # name to (array, type); an array of a quantized type holds bytes
        self._types, self._random = cycle(types), np.random.default_rng(seed)
        (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self._names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        for name, weight in self.oracle.model.named_parameters():
            weight.data = weight.data.clone()  # it may be mapped from its file
            self._add(name, weight.data)
        if config.rope_parameters.get("rope_type") == "llama3":
            plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, 32, 2) / 32)
            self.add("rope_freqs.weight", plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0])

    def add(self, name, values):
        self.tensors[name] = np.asarray(values, dtype=np.float32), Type.F32

    def fuse(self, fused, *parts):
        """In every layer that has all the parts, which must be of one type."""
        for layer in range(self._config.num_hidden_layers):
            names = [f"blk.{layer}.{part}" for part in parts]
            if all(name in self.tensors for name in names):
                arrays, (kind, *_) = zip(*map(self.tensors.pop, names), strict=True)
                self.tensors[f"blk.{layer}.{fused}"] = np.concatenate(arrays, int(arrays[0].ndim == 3)), kind

    def save(self, path, changes=None, *, tensors_per_shard=0):
        """Returns the first shard's path. A change to None removes the key."""
        metadata = {"general.architecture": self.architecture} | self.metadata | (changes or {})
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(
            path, metadata.pop("general.architecture"), split_max_tensors=tensors_per_shard
        )
        for key, value in metadata.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (array, kind) in self.tensors.items():
            writer.add_tensor(name, array, raw_dtype=kind)
        first = writer.format_shard_names(path)[0]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return first

    def _shape(self):
        config, architecture = self._config, self.architecture
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        kinds, kv_heads = getattr(config, "layer_types", None), config.num_key_value_heads
        yield "block_count", config.num_hidden_layers
        yield "context_length", config.max_position_embeddings
        yield "embedding_length", config.hidden_size
        yield "feed_forward_length", config.intermediate_size
        yield "attention.head_count", config.num_attention_heads
        yield "attention.head_count_kv", kv_heads
        yield "attention.key_length", config.head_dim
        yield "attention.layer_norm_rms_epsilon", getattr(config, "rms_norm_eps", None) or config.norm_eps
        yield "rope.freq_base", float(rope["rope_theta"])
        yield "rope.dimension_count", int(config.head_dim * rope.get("partial_rotary_factor", 1))
        if rope["rope_type"] in ("linear", "yarn"):
            yield "rope.scaling.type", rope["rope_type"]
            yield "rope.scaling.factor", rope["factor"]
            yield "rope.scaling.original_context_length", rope.get("original_max_position_embeddings")
            yield "rope.scaling.yarn_beta_fast", rope.get("beta_fast")
            yield "rope.scaling.yarn_attn_factor", rope.get("attention_factor")
            yield "rope.scaling.yarn_log_multiplier", rope.get("mscale_all_dim")
            yield "attention.temperature_scale", rope.get("llama_4_scaling_beta")
        if window := getattr(config, "sliding_window", None):
            yield "attention.sliding_window", window
            yield (
                "attention.sliding_window_pattern",
                kinds and [kind == "sliding_attention" for kind in kinds],
            )
        if architecture == "qwen3moe":
            yield "expert_count", config.num_experts
            yield "expert_used_count", config.num_experts_per_tok
            yield "expert_feed_forward_length", config.moe_intermediate_size
        if architecture == "lfm2":
            yield "attention.head_count_kv", [0 if kind == "conv" else kv_heads for kind in kinds]
            yield "shortconv.l_cache", config.conv_L_cache
        if architecture == "qwen35":
            yield "ssm.conv_kernel", config.linear_conv_kernel_dim
            yield "ssm.state_size", config.linear_key_head_dim
            yield "ssm.group_count", config.linear_num_key_heads
            yield "ssm.time_step_rank", config.linear_num_value_heads
            yield "ssm.inner_size", config.linear_num_value_heads * config.linear_value_head_dim

    def _add(self, name, weight):
        """Also puts the values that the file then holds back into `weight`."""
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), weight.chunk(2, dim=1), strict=True):
                self._add(name.replace("gate_up_proj", part), half)
            return
        stored = self._names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        if experts := re.search(r"(\d+)\.mlp\.experts\.(\w+)_proj", name):
            stored = f"blk.{experts[1]}.ffn_{experts[2]}_exps.weight"
        order = self._order(name, weight)
        values = weight[order]
        if name.endswith("A_log"):
            self.add(stored, -values.exp())
        elif "norm" in name:
            is_offset = self.architecture in ("gemma3", "qwen35") and "linear_attn" not in name
            self.add(stored, values + is_offset)
        elif values.ndim == 1 or re.search(r"conv(1d)?\.weight", name):
            self.add(stored, values.squeeze())
        else:
            kind = Type[next(self._types)]
            data = self._quantize(values.contiguous().numpy(), kind)
            self.tensors[stored] = data, kind
            weight[order] = torch.tensor(gguf.dequantize(data, kind))

    def _order(self, name, weight):
        """An index that puts the weight's rows, or its columns, in the file's order."""
        config, rows = self._config, torch.arange(len(weight))
        if self.architecture in ("llama", "mistral3") and re.search(r"\.[qk]_proj", name):
            return rows.view(-1, 2, config.head_dim // 2).mT.flatten()
        if "linear_attn" not in name or "norm" in name:
            return rows
        heads = config.linear_num_value_heads
        width = heads if len(weight) == heads else heads * config.linear_value_head_dim
        by_key_head = torch.arange(width).view(config.linear_num_key_heads, -1, width // heads)
        tiled = by_key_head.transpose(0, 1).flatten()
        if "out_proj" in name:
            return slice(None), tiled
        return torch.cat([rows[:-width], rows[-width:][tiled]])

    def _quantize(self, values, kind):
        try:
            return gguf.quantize(values, kind)
        except NotImplementedError:
            blocks = usual_blocks(kind)
            count = values.size // gguf.GGML_QUANT_SIZES[kind][0]
            return blocks[self._random.integers(len(blocks), size=count)].reshape(*values.shape[:-1], -1)


@cache
def usual_blocks(kind):
    """Of blocks of random bytes, those whose weights have a usual size."""
    blocks = np.random.default_rng(0).integers(
        256, size=(4096, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8
    )
    if kind == Type.NVFP4:  # its four scales would seldom all be small
        blocks[:, :4] = blocks[:, :4] % 20 + 4
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(gguf.dequantize(blocks, kind)).mean(axis=1))
    return blocks[(sizes > 0.01) & (sizes < 0.2)]


def _vocabulary():
    """That of `save_byte_tokenizer`, padded to the model's size."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "hi"]
    padding = [f"[PAD{token}]" for token in range(len(tokens), VOCAB_SIZE)]
    kinds = [gguf.TokenType.CONTROL if text in SPECIAL_TOKENS else gguf.TokenType.NORMAL for text in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds + [gguf.TokenType.UNUSED] * len(padding)],
        "tokenizer.ggml.merges": ["h i"],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    }
