"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.hub import read_json


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def get(self, name: str, *shape: int) -> Tensor: ...


class SafetensorsWeights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            # Beside a vision tower, the text model's names have this before or after their "model.".
            self._places |= {key.replace("language_model.", ""): (path, key) for key in keys}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored(self, name: str) -> Tensor:
        """Of whatever shape and type."""
        if name not in self:
            raise StartupError(f"the weights in {self.folder} lack {name}")
        path, key = self._places[name]
        # Mapped anew for each tensor: one lasting map would keep a second copy of the model resident.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = self.stored(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise StartupError(f"{name} is {tensor.dtype}; Trunkline loads 16- and 32-bit floats")
        return tensor

    def everything(self) -> dict[str, Tensor]:
        files = {path: load_file(path) for path in _weight_files(self.folder)}
        return {name: files[path][key] for name, (path, key) in self._places.items()}


def _weight_files(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").is_file():
        return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(
        f"{folder} has no safetensors weights. Pickled (.bin, .pt) and GGUF files are never loaded."
    )


class DummyWeights:
    """Random, but the same at every start on one kind of device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return False

    def get(self, name: str, *shape: int) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return weight.normal_(std=0.02, generator=generator)
