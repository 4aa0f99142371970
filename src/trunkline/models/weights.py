"""Where a model's tensors come from: files, or a seeded generator."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from trunkline.errors import StartupError
from trunkline.kernels.formats import StoredPart
from trunkline.sources.hub import weight_files

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Weights(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def get(self, name: str, *shape: int) -> Tensor:
        """A tensor as floats, for the small ones that no matmul reads."""

    def part(self, name: str, outputs: int, inputs: int) -> StoredPart:
        """A projection's weight, in the format in which it is stored."""
        return StoredPart.of(self.get(name, outputs, inputs))


class StoredWeights(Weights):
    folder: Path
    names: Collection[str]

    @abstractmethod
    def _read(self, name: str) -> Tensor: ...

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def stored(self, name: str) -> Tensor:
        """Of whatever shape and type."""
        if name not in self:
            raise StartupError(f"the weights in {self.folder} lack {name}")
        return self._read(name)

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = self.stored(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        _check_type(name, tensor)
        return tensor


def _check_type(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _FLOATS:
        raise StartupError(f"{name} is {tensor.dtype}; Trunkline loads 16- and 32-bit floats")


class SafetensorsWeights(StoredWeights):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            # Beside a vision tower, the text model's names have this before or after their "model.".
            self._places |= {key.replace("language_model.", ""): (path, key) for key in keys}
        self.names = self._places.keys()

    def _read(self, name: str) -> Tensor:
        path, key = self._places[name]
        # Mapped anew for each tensor: one lasting map would keep a second copy of the model resident.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def everything(self) -> dict[str, Tensor]:
        files = {path: load_file(path) for path in weight_files(self.folder)}
        tensors = {name: files[path][key] for name, (path, key) in self._places.items()}
        for name, tensor in tensors.items():
            if name.endswith(".weight"):  # transformers would cast a quantized one, without its scales
                _check_type(name, tensor)
        return tensors


class PickledWeights(StoredWeights):
    """torch's own format, read by its unpickler that builds tensors and nothing else. Only for heads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors: dict[str, Tensor] = {}
        for path in weight_files(folder, pickles=True):
            try:
                content = torch.load(path, map_location="cpu", weights_only=True)
                self._tensors |= {str(name): tensor.detach() for name, tensor in content.items()}
            except OSError as error:
                raise StartupError(f"cannot read {path}: {error.strerror}") from None
            except Exception:  # a damaged pickle can raise anything, and torch's advice is to run its code
                raise StartupError(f"{path} is damaged, or holds more than named tensors") from None
        self.names = self._tensors.keys()

    def _read(self, name: str) -> Tensor:
        return self._tensors[name]


class DummyWeights(Weights):
    """Random, but the same at every start on one kind of device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return False

    def get(self, name: str, *shape: int) -> Tensor:
        if re.search(r"(norm(_\w)?\.weight|scale|scalar)$", name):
            return torch.ones(shape, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return weight.normal_(std=0.02, generator=generator)
