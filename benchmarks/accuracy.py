"""The CPU kernels' error on a Llama model, as published and with outlier channels put into it.

python -m benchmarks.accuracy MODEL TEXT_FILE
"""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from trunkline.kernels.cpu.backend import VARIANTS, CpuKernels
from trunkline.kernels.interface import Read
from trunkline.models.interface import Batch, Model
from trunkline.runner.loading import load_model, read_model_config
from trunkline.settings import Settings
from trunkline.sources.folder import FolderSource

_TOKENS = 1024
_CHANNELS = [3, 11]


def _scale_mlp(layer: Any, scale: float) -> None:
    layer.mlp.up_proj.weight[_CHANNELS] *= scale
    layer.mlp.down_proj.weight[:, _CHANNELS] /= scale


def _scale_norms(layer: Any, scale: float) -> None:
    attention, mlp = layer.self_attn, layer.mlp
    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        norm.weight[_CHANNELS] *= scale
    for reader in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
        reader.weight[:, _CHANNELS] /= scale


def _scale_keys(layer: Any, scale: float) -> None:
    attention, dim = layer.self_attn, layer.self_attn.head_dim
    rotated_together = [_CHANNELS[0], _CHANNELS[0] + dim // 2]
    attention.k_proj.weight.unflatten(0, (-1, dim))[:, rotated_together] *= scale
    attention.q_proj.weight.unflatten(0, (-1, dim))[:, rotated_together] /= scale


def _scale_values(layer: Any, scale: float) -> None:
    attention, dim = layer.self_attn, layer.self_attn.head_dim
    attention.v_proj.weight.unflatten(0, (-1, dim))[:, _CHANNELS] *= scale
    attention.o_proj.weight.unflatten(1, (-1, dim))[:, :, _CHANNELS] /= scale


# Each multiplies two channels on one side of a product and divides them on the other: the same function.
OUTLIERS: dict[str, Callable[[Any, float], None]] = {
    "MLP": _scale_mlp,
    "norms": _scale_norms,
    "keys": _scale_keys,
    "values": _scale_values,
}


@torch.no_grad()
def with_outliers(model: Any, kind: str, scale: float) -> Any:
    """A copy of transformers' model."""
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        OUTLIERS[kind](layer, scale)
    return model


def _scores(logits: Tensor, tokens: list[int]) -> Tensor:
    return logits[:-1].float().log_softmax(dim=1)[range(len(tokens) - 1), tokens[1:]]


@torch.no_grad()
def _their_scores(folder: str, dtype: torch.dtype, tokens: list[int]) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return _scores(model(torch.tensor([tokens])).logits[0], tokens)


def _our_scores(folder: str, kernels: CpuKernels, int8: bool, tokens: list[int]) -> Tensor:
    source, settings = FolderSource(Path(folder)), Settings(model=folder, quantize="int8" if int8 else "off")
    model = load_model(settings, source, read_model_config(source), kernels)
    return _scores(logits_of(model, kernels, tokens), tokens)


def logits_of(model: Model, kernels: CpuKernels, tokens: list[int]) -> Tensor:
    model.bind(
        [kernels.empty_pool(planes, len(tokens), dim, dtype) for planes, dim, dtype in model.pool_shapes]
    )
    slots = np.arange(len(tokens), dtype=np.int32)
    plan = kernels.plan_attention([Read(0, len(tokens), slots, causal=True)], len(tokens), model.config.heads)
    positions = torch.from_numpy(slots)
    batch = Batch(torch.tensor(tokens, dtype=torch.int32), positions, positions, [plan], None)
    return model.logits(model.forward(batch).hidden)


def main(model: str, text_file: Path, scale: float = 8192) -> None:
    """Prints the mean and the largest error in a log-probability, against transformers in float32."""
    tokens = AutoTokenizer.from_pretrained(model).encode(text_file.read_text("utf-8-sig"))[:_TOKENS]
    published = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    threads = torch.get_num_threads()
    for kind in ("none", *OUTLIERS):
        with tempfile.TemporaryDirectory() as folder:
            (published if kind == "none" else with_outliers(published, kind, scale)).save_pretrained(folder)
            exact = _their_scores(folder, torch.float32, tokens)
            scores = {"transformers, bfloat16": _their_scores(folder, torch.bfloat16, tokens)}
            for variant in VARIANTS:
                for name in ("bfloat16", "int8"):
                    kernels = CpuKernels(torch.bfloat16, threads, variant)
                    scores[f"{variant}, {name}"] = _our_scores(folder, kernels, name == "int8", tokens)
        for name, found in scores.items():
            errors = (found - exact).abs()
            print(f"outliers: {kind:<8}{name:<24}{errors.mean():8.3f}{errors.max():8.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
