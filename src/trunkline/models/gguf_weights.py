"""A GGUF file's tensors, under transformers' names and conventions. Quantized weights stay as they are."""

import math
import mmap
import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.formats import FORMATS, StoredPart
from trunkline.models.weights import Weights
from trunkline.sources.config import ModelConfig
from trunkline.sources.gguf.header import TensorInfo
from trunkline.sources.gguf.tensors import WeightPlace

_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.(\d+)")


class GgufWeights(Weights):
    """`locate_weights` has checked every shape."""

    def __init__(self, places: Mapping[str, WeightPlace], config: ModelConfig) -> None:
        self._places, self._config = places, config

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def get(self, name: str, *shape: int) -> Tensor:
        tensor, first_output = self._places[name]
        values = _map_rows(tensor, 0, math.prod(tensor.shape[:-1])).decode().float()
        values = values.reshape(-1, *shape[1:])[first_output : first_output + shape[0]]
        if name.endswith(".A_log"):
            values = (-values).log()
        elif self._has_one_added(name):
            values = values - 1
        return self._in_rope_halves(name, values).reshape(shape)

    def part(self, name: str, outputs: int, inputs: int) -> StoredPart:
        tensor, first_row = self._places[_EXPERT_NUMBER.sub("", name)]
        if expert := _EXPERT_NUMBER.search(name):
            first_row += int(expert[1]) * tensor.shape[1]
        part = _map_rows(tensor, first_row, outputs)
        data = self._in_rope_halves(name, part.data)
        return part if data is part.data else StoredPart(data, part.format)

    def _has_one_added(self, name: str) -> bool:
        """These families scale by one plus a norm's weight, and their files hold that sum."""
        is_offset = self._config.family in ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
        return is_offset and name.endswith("norm.weight") and not name.endswith(".linear_attn.norm.weight")

    def _in_rope_halves(self, name: str, rows: Tensor) -> Tensor:
        """Rows that RoPE turns together are neighbours in these files, and half a head apart here."""
        if self._config.family not in ("llama", "granitemoehybrid") or not (
            ".q_proj." in name or ".k_proj." in name
        ):
            return rows
        pairs = rows.view(-1, self._config.heads.dim // 2, 2, *rows.shape[1:])
        return pairs.transpose(1, 2).reshape(rows.shape)


def _map_rows(tensor: TensorInfo, first: int, count: int) -> StoredPart:
    """Each part has a mapping of its own, so its pages leave memory when the part is dropped."""
    block_weights, block_bytes = FORMATS[tensor.format][:2]
    row_bytes = tensor.shape[-1] // block_weights * block_bytes
    start, size = tensor.start + first * row_bytes, count * row_bytes
    skipped = start % mmap.ALLOCATIONGRANULARITY
    try:
        with tensor.path.open("rb") as file:
            # Never written to. It is copy-on-write only because torch has no read-only tensors.
            mapping = mmap.mmap(
                file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=start - skipped
            )
    except (OSError, ValueError) as error:  # ValueError: the file has shrunk
        raise StartupError(f"cannot read {tensor.path}: {error}") from None
    data = torch.frombuffer(mapping, dtype=torch.uint8, offset=skipped).view(count, row_bytes)
    return StoredPart(data, tensor.format, drop_pages=partial(mapping.madvise, mmap.MADV_DONTNEED))
