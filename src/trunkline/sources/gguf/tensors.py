"""Finds each weight that the wiring reads among a GGUF file's tensors, and refuses a file with any other."""

from pathlib import Path
from typing import NamedTuple

from trunkline.errors import StartupError
from trunkline.sources.config import ModelConfig
from trunkline.sources.gguf.header import TensorInfo
from trunkline.sources.gguf.tensor_names import (
    Wanted,
    head_weights,
    layer_weights,
    outer_weights,
    unused_tensors,
)
from trunkline.sources.shapes import FULL

# Ollama keeps vision and audio towers, their projectors and a multi-token head in the model's own file.
_OTHER_MODELS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
# Tensors that hold the outputs of several weights, one after another.
_FUSED = {
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
}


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
    if "frequency_divisors" in config.rope.get(FULL, config.rope):
        del unread["rope_freqs.weight"]
    places = _take(path, unread, "", outer_weights(config))
    for index, kind in enumerate(config.layer_types):
        for name in unused_tensors(config, index):
            unread.pop(f"blk.{index}.{name}", None)
        places |= _take_layer(path, unread, index, layer_weights(config, index, kind))
    _refuse_unread(path, unread, config)
    return places


def locate_head(path: Path, tensors: dict[str, TensorInfo], config: ModelConfig) -> dict[str, WeightPlace]:
    """The weights of the first multi-token layer, if there is one."""
    if not config.options["multi_token_layers"]:
        return {}
    prefix = f"blk.{config.layers}."
    copies = (
        f"{prefix}nextn.embed_tokens.weight",
        f"{prefix}nextn.shared_head_head.weight",
    )  # of the model's
    unread = {
        name: tensor for name, tensor in tensors.items() if name.startswith(prefix) and name not in copies
    }
    places = _take_layer(path, unread, config.layers, head_weights(config))
    _refuse_unread(path, unread, config)
    return places


def _refuse_unread(path: Path, unread: dict[str, TensorInfo], config: ModelConfig) -> None:
    if unread:
        raise StartupError(
            f"{path} has the tensor {min(unread)!r}, which Trunkline's {config.family} models would not apply"
        )


def _take_layer(
    path: Path, unread: dict[str, TensorInfo], index: int, wanted: Wanted
) -> dict[str, WeightPlace]:
    places = _take(path, unread, f"blk.{index}.", wanted)
    return {f"model.layers.{index}.{name}": place for name, place in places.items()}


def _take(path: Path, unread: dict[str, TensorInfo], prefix: str, wanted: Wanted) -> dict[str, WeightPlace]:
    def take(name: str, shape: tuple[int, ...]) -> TensorInfo:
        if (tensor := unread.pop(prefix + name, None)) is None:
            raise StartupError(f"{path} lacks the tensor {prefix}{name}")
        if _squeezed(tensor.shape) != _squeezed(shape):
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


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Tools differ in which dimensions of size 1 they keep."""
    return [size for size in shape if size != 1]
