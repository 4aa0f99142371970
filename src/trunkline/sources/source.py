"""`ModelSource`: all that the rest of the code may ask about a model, however its files are laid out."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash

from trunkline.sources.config import ModelConfig
from trunkline.sources.hashes import hash_files


class TokenizerJson(NamedTuple):
    """A tokenizer in the format of the `tokenizers` library."""

    text: str
    origin: Path  # for error messages


class ModelSource(Protocol):
    """A source is pickled for the engine's process, so it holds paths and reads files on demand."""

    path: Path
    tokenizer: "ModelSource | None"  # what --tokenizer names, which takes the place of the model's own

    def config(self, families: list[str]) -> ModelConfig:
        """Refuses a model that none of `families` can run."""

    def is_eagle_head(self) -> bool: ...

    def block_formats(self, with_head: bool = False) -> set[str]:
        """The quantized types among the weights, and `with_head` among those of the multi-token head."""

    def missing_weights(self) -> list[str]:
        """The weight files that are still to be downloaded."""

    def download(self, names: list[str]) -> None: ...

    def tokenizer_json(self) -> TokenizerJson | None: ...

    def spellings(self) -> dict[int, str]:
        """The model's own ordinary tokens by id, whatever --tokenizer says. Empty if they are unknown."""

    def special_tokens(self) -> dict[str, str]:
        """Spellings by role, such as `eos_token`."""

    def chat_start(self) -> str:
        """The token that must begin a chat even if the template does not write it. Empty if none must."""
        return ""

    def chat_templates(self) -> dict[str, str]:
        """By name. A lone template is named "default"."""

    def generation_config(self) -> tuple[dict[str, Any], Path]:
        """The sampling defaults under transformers' names, and the file that they come from."""

    def fingerprinted_files(self) -> dict[str, Path]:
        """The files that decide what the model computes, under the names by which they are fingerprinted."""

    def revisions(self) -> list[str]:
        """The fixes that changed how these particular files are read. See `revisions.py`."""
        return []

    def fingerprint(self, settings: Mapping[str, str]) -> bytes:
        """A hash of the model's contents and of `settings`. The model's name and location do not count."""
        files = self.fingerprinted_files()
        hashes = dict(zip(files, hash_files(files.values()), strict=True))
        return xxhash.xxh3_128_digest(json.dumps([hashes, dict(settings)], sort_keys=True).encode())
