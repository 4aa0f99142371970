"""A GGUF file's metadata under its architecture's name, with its types checked."""

import math
from pathlib import Path
from typing import Any, NoReturn

from trunkline.errors import StartupError
from trunkline.sources.gguf.header import Header


class Metadata:
    def __init__(self, path: Path, header: Header, architecture: str) -> None:
        self.path, self.tensors, self._metadata = path, header.tensors, header.metadata
        self.architecture = architecture
        self.read_keys: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read_keys.add(key)
        return self._metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None) -> int:
        """A count may be given for each layer, with 0 for the layers that it does not concern."""
        value = self.get(key, default)
        if isinstance(value, list) and len(counts := set(value) - {0}) == 1:
            (value,) = counts
        if type(value) is not int or not (0 < value < 2**31 or value == default):
            self.refuse(key)
        return value

    def counts(self, key: str, layers: int) -> list[int]:
        """One for each layer, whether or not the file gives them one by one."""
        if not isinstance(values := self.get(key), list):
            return [self.count(key)] * layers
        if len(values) < layers or any(type(value) is not int or not 0 < value < 2**31 for value in values):
            self.refuse(key)
        return values[:layers]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key) or default
        if not isinstance(value, int | float) or not (0 < value < math.inf or value == default):
            self.refuse(key)
        return float(value)

    def require(self, key: str, *allowed: Any) -> None:
        """The option must be absent, or have one of these values in every layer."""
        value = self.get(key, [])
        if any(each not in allowed for each in (value if isinstance(value, list) else [value])):
            self.refuse(key)

    def layers_with(self, tensor: str, layers: int) -> list[bool]:
        return [f"blk.{index}.{tensor}" in self.tensors for index in range(layers)]

    def outputs_of(self, tensor: str) -> int:
        """0 if there is no such tensor."""
        return self.tensors[tensor].shape[0] if tensor in self.tensors else 0

    def refuse(self, key: str) -> NoReturn:
        name, value = f"{self.architecture}.{key}", self.get(key)
        if value is None:
            raise StartupError(f"{self.path} lacks {name}")
        raise StartupError(f"{self.path} has {name} {value!r:.80}, which Trunkline does not support")
