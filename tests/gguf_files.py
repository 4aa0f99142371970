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

from tests.gguf_metadata import metadata_of
from tests.text.vocabulary import BOS, EOS, SPECIAL_TOKENS, TEMPLATE
from tests.tiny import VOCAB_SIZE, Oracle, save_tiny

_ARCHITECTURES = {
    "mistral": "llama",
    "ministral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "granitemoehybrid": "granitehybrid",
}
# The ends of the names that the converter treats by hand, or that transformers changes as it loads them.
_STORED_NAMES = {
    r"experts\.(\w+)_proj": r"ffn_\2_exps.weight",
    r"experts\.(\w+)_proj_bias": r"ffn_\2_exps.bias",
    r"shared_mlp\.(\w+)_proj\.weight": r"ffn_\2SHARED.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_downSHARED.weight",
    r"block_sparse_moe\.router\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
}
# A file cannot state Gemma 3's scale, nor dense layers among experts, and its rows are whole blocks.
_OVERRIDES = {
    "gemma3": {"query_pre_attn_scalar": 32},
    "qwen3_moe": {"moe_intermediate_size": 64, "mlp_only_layers": []},
}
# For the types whose blocks have 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 2}


def architecture_of(config):
    if config.model_type == "nemotron_h" and "moe" in config.layer_types:
        return "nemotron_h_moe"
    return _ARCHITECTURES.get(config.model_type, config.model_type)


class TinyGguf:
    """A file's contents, which a test may edit before it saves them, and transformers' model of its values.

    The matrices take the given `types` in turn.
    """

    def __init__(self, family="llama", types=("Q8_0",), *, seed=0, splits_expansions=True, **overrides):
        with TemporaryDirectory() as folder:
            self.oracle = Oracle(
                save_tiny(family, folder, seed=seed, **_OVERRIDES.get(family, {}) | overrides)
            )
        self._config = config = self.oracle.model.config
        self._splits_expansions = splits_expansions
        self.architecture = architecture_of(config)
        self.metadata = _vocabulary() | {
            f"{self.architecture}.{key}": value
            for key, value in metadata_of(config, self.architecture).items()
        }
        self.tensors = {}  # name to (array, type); an array of a quantized type holds bytes
        self._types, self._random = cycle(types), np.random.default_rng(seed)
        (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self._names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        for name, weight in self.oracle.model.state_dict(keep_vars=True).items():
            if not (config.tie_word_embeddings and name == "lm_head.weight"):
                weight.data = weight.data.clone()  # it may be mapped from its file
                self._add_all(name, weight.data)
        if self.architecture == "gemma4":
            turns = self.oracle.model.model.rotary_emb.full_attention_inv_freq > 0
            self.add("rope_freqs.weight", torch.where(turns, 1, 1e30))
        elif getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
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

    def _add_all(self, name, weight):
        """A file holds some weights in several tensors. Each gets a view, so the model follows the file."""
        config, is_gpt_oss = self._config, self.architecture == "gpt-oss"
        if is_gpt_oss and re.search(r"experts\.\w+_proj$", name):
            weight = weight.mT
        if "gate_up_proj" in name:
            halves = (weight[:, 0::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, dim=1)
            parts = {
                name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)
            }
        elif "shared_mlp.input_linear" in name:
            parts = {
                name.replace("input_linear", f"{part}_proj"): half
                for part, half in zip(("gate", "up"), weight.chunk(2), strict=True)
            }
        elif "kv_b_proj" in name and self._splits_expansions:
            by_head = weight.unflatten(0, (config.num_attention_heads, -1))
            keys, values = by_head.tensor_split([config.qk_nope_head_dim], dim=1)
            parts = {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
        else:
            parts = {name: weight}
        for part in parts.items():
            self._add(*part)

    def _stored_name(self, name):
        shared = "_shexp" if getattr(self._config, "num_local_experts", 0) else ""
        for pattern, stored in _STORED_NAMES.items():
            if found := re.fullmatch(rf"model\.layers\.(\d+)\..*{pattern}", name):
                return f"blk.{found[1]}.{found.expand(stored).replace('SHARED', shared)}"
        if self.architecture.startswith("nemotron"):
            name = name.replace("model.", "backbone.")
        return self._names.get_name(name, (".weight", ".bias"))

    def _add(self, name, weight):
        """Also puts the values that the file then holds back into `weight`."""
        stored = self._stored_name(name)
        order = self._order(name, weight)
        values = weight[order]
        if name.endswith("A_log"):
            self.add(stored, -values.exp())
        elif "norm" in name:
            if "ssm_norm" in stored and self.architecture.startswith("nemotron"):
                values = values.view(self._config.n_groups, -1)
            is_offset = self.architecture in ("gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name
            self.add(stored, values + is_offset)
        elif values.ndim == 1 or name.endswith("bias"):
            self.add(stored, values)
        elif re.search(r"(conv|conv1d|shared_expert_gate)\.weight", name):
            self.add(stored, values.squeeze())
        else:
            kind = Type[next(self._types)]
            data = self._quantize(values.contiguous().numpy(), kind)
            self.tensors[stored] = data, kind
            weight[order] = torch.tensor(gguf.dequantize(data, kind))

    def _order(self, name, weight):
        """An index that puts the weight's rows, or its columns, in the file's order."""
        config, rows = self._config, torch.arange(len(weight))
        if self.architecture in ("llama", "mistral3", "granitehybrid") and re.search(r"\.[qk]_proj", name):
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
