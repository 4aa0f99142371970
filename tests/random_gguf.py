"""Writes a GGUF file of a published shape with random weights, for races where real ones cannot be had.

    python -m tests.random_gguf FOLDER OUTPUT --vocabulary FILE --llama-quantize PROGRAM [--layers N]

FOLDER holds a config.json. Each tensor gets the type that llama-quantize chooses for it under Q4_K_M. The
tokenizer and the chat template are another GGUF file's, with made-up words to fill the model's vocabulary.
"""

import argparse
import json
import math
import re
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig

from tests.gguf_files import architecture_of
from tests.gguf_metadata import metadata_of
from trunkline.kernels.formats import StoredPart
from trunkline.kernels.quantizing import quantized
from trunkline.runner.loading import read_model_config
from trunkline.sources.folder import FolderSource
from trunkline.sources.gguf.header import read_header
from trunkline.sources.gguf.tensor_names import layer_weights, outer_weights

WEIGHT_SIZE = 0.02
POOL_WEIGHTS = 256 * 4099  # a prime number of blocks, so that rows differ


def first_layers(folder, layers, scratch):
    """transformers' config and ours."""
    raw = json.loads((folder / "config.json").read_text())
    text = raw.get("text_config", raw)
    if layers:
        by_layer = ("layer_types", "hybrid_override_pattern")
        text |= {key: text[key][:layers] for key in by_layer if key in text} | {"num_hidden_layers": layers}
    (scratch / "config.json").write_text(json.dumps(raw))
    return AutoConfig.from_pretrained(scratch, trust_remote_code=False).get_text_config(), read_model_config(
        FolderSource(scratch)
    )


def tensor_shapes(config):
    config.options["has_split_expansions"] = True
    shapes = {name: shape for name, (_, shape) in outer_weights(config).items()}
    for index, kind in enumerate(config.layer_types):
        shapes |= {
            f"blk.{index}.{name}": shape for name, (_, shape) in layer_weights(config, index, kind).items()
        }
    if config.mamba:
        shapes |= {name: (*shape, 1) for name, shape in shapes.items() if name.endswith(("ssm_a", "ssm_d"))}
    if config.family == "gemma4_text":
        shapes["rope_freqs.weight"] = (config.heads_of(config.layers - 1).dim // 2,)
    return shapes


def vocabulary(path, size):
    found = read_header(path).metadata
    metadata = {key: found[key] for key in found if key.startswith("tokenizer.")}
    tokens, kinds = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
    words = [f"Ġword{token}" for token in range(len(metadata[tokens]), size)]
    return metadata | {tokens: metadata[tokens] + words, kinds: metadata[kinds] + [1] * len(words)}


def start_file(path, architecture, metadata, shapes, types):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, *value_types(value))
    for name, shape in shapes.items():
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
        size = math.prod(shape) // block_weights * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def value_types(value):
    """llama.cpp wants its counts unsigned."""
    return [gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)]


def chosen_types(program, path, architecture, metadata, shapes):
    """A dry run reads no weight, so a file with a hole in their place will do."""
    types = dict.fromkeys(shapes, Type.F32)
    start_file(path, architecture, metadata, shapes, types).close()
    with path.open("ab") as file:
        file.truncate(file.tell() + sum(4 * math.prod(shape) + 64 for shape in shapes.values()))
    report = subprocess.run([program, "--dry-run", path, "Q4_K_M"], capture_output=True, text=True)
    if report.returncode:
        raise SystemExit(report.stderr[-500:])
    for name, kind in re.findall(r"\] +(\S+) +- \[.*-> .*\((\w+)\)", report.stdout + report.stderr):
        types[name] = Type[kind.upper()]
    if architecture == "gpt-oss":  # whose experts every published file keeps as they are
        types |= {name: Type.MXFP4 for name in shapes if name.endswith("_exps.weight")}
    return types


@cache
def random_blocks(kind):
    weights = WEIGHT_SIZE * torch.randn(1, POOL_WEIGHTS)
    if kind.name.endswith("_K"):
        return quantized(StoredPart.of(weights), kind.name).data.numpy().ravel()
    return gguf.quantize(weights.numpy(), kind).view(np.uint8).ravel()


def random_tensor(name, shape, kind):
    if name == "rope_freqs.weight":
        return np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30).astype(np.float32)
    if name.endswith("ssm_a"):
        return -np.geomspace(0.01, 10, shape[0], dtype=np.float32)
    if re.search(r"(?<!_k)_norm|post_|scale|ssm_d$", name):
        return np.ones(shape, np.float32)
    if "k_norm" in name:  # Gemma 4 has no other scale for its scores
        return np.full(shape, 0.1, np.float32)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    pool = np.roll(random_blocks(kind), block_bytes * int(torch.randint(4099, ())))
    return np.resize(pool, math.prod(shape) // block_weights * block_bytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("folder", "output"):
        parser.add_argument(name, type=Path)
    for name in ("--vocabulary", "--llama-quantize"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with TemporaryDirectory() as scratch:
        theirs, ours = first_layers(arguments.folder, arguments.layers, Path(scratch))
        architecture, shapes = architecture_of(theirs), tensor_shapes(ours)
        metadata = {
            f"{architecture}.{key}": value for key, value in metadata_of(theirs, architecture).items()
        }
        metadata |= vocabulary(arguments.vocabulary, ours.vocab_size)
        types = chosen_types(
            arguments.llama_quantize, Path(scratch, "hole.gguf"), architecture, metadata, shapes
        )
    writer = start_file(arguments.output, architecture, metadata, shapes, types)
    for name, shape in shapes.items():
        writer.write_tensor_data(random_tensor(name, shape, types[name]))
    writer.close()


if __name__ == "__main__":
    main()
