"""A model in Hugging Face's layout: a folder with config.json, a tokenizer and safetensors weights."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError
from trunkline.sources import hub
from trunkline.sources.config import ModelConfig, has_mxfp4_experts, is_head, read_config
from trunkline.sources.files import read_json, read_text
from trunkline.sources.revisions import folder_revisions
from trunkline.sources.source import ModelSource, TokenizerJson

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class FolderSource(ModelSource):
    path: Path
    repository: str | None = None  # on the hub, if `path` is a snapshot of one
    pickles: bool = False  # whether pytorch_model.bin will do, as it does for an EAGLE-3 head
    tokenizer: ModelSource | None = None

    def config(self, families: list[str]) -> ModelConfig:
        return read_config(self.path, families)

    def is_eagle_head(self) -> bool:
        return is_head(self._json("config.json"))

    def block_formats(self, with_head: bool = False) -> set[str]:
        return {"MXFP4"} if has_mxfp4_experts(self._json("config.json")) else set()

    def missing_weights(self) -> list[str]:
        return hub.missing_weights(self.repository or str(self.path), self.path, pickles=self.pickles)

    def download(self, names: list[str]) -> None:
        if self.repository:
            hub.download_weights(self.repository, self.path, names)

    def tokenizer_json(self) -> TokenizerJson | None:
        if self.tokenizer:
            return self.tokenizer.tokenizer_json()
        path = self.path / "tokenizer.json"
        return TokenizerJson(read_text(path), path) if path.is_file() else None

    def spellings(self) -> dict[int, str]:
        try:
            pieces = self._json("tokenizer.json").get("model", {}).get("vocab", {})
            if isinstance(pieces, dict):
                return {token: text for text, token in pieces.items()}
            return {token: text for token, (text, _) in enumerate(pieces)}  # Unigram's, with their scores
        except (AttributeError, TypeError, ValueError):
            raise StartupError(f"{self.path / 'tokenizer.json'} is not a tokenizer") from None

    def special_tokens(self) -> dict[str, str]:
        tokens = self.tokenizer.special_tokens() if self.tokenizer else {}
        for name, value in self._tokenizer_config().items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                tokens[name] = spelling
        return tokens

    def chat_templates(self) -> dict[str, str]:
        return self._own_templates() or (self.tokenizer.chat_templates() if self.tokenizer else {})

    def _own_templates(self) -> dict[str, str]:
        """The order of preference is transformers' own."""
        files = {"default": self.path / "chat_template.jinja"}
        files |= {path.stem: path for path in self.path.glob("additional_chat_templates/*.jinja")}
        templates = {name: read_text(path) for name, path in files.items() if path.is_file()}
        if not templates:
            templates = _templates_in(self._tokenizer_config(), self.path / "tokenizer_config.json")
        # Only transformers' processors read this file, and they put it first.
        legacy = self.path / "chat_template.json"
        if not templates or any((self.path / name).is_file() for name in _PROCESSOR_FILES):
            return _templates_in(self._json(legacy.name), legacy) or templates
        return templates

    def generation_config(self) -> tuple[dict[str, Any], Path]:
        path = self.path / "generation_config.json"
        if not path.is_file():
            path = self.path / "config.json"  # where older models keep these
        return self._json(path.name), path

    def fingerprinted_files(self) -> dict[str, Path]:
        # Safetensors files that are not loaded count too, since stored fingerprints include them.
        files = [self.path / "config.json", *self.path.glob("*.safetensors")]
        loaded = [self.path / hub.SHARD_INDEX]
        with suppress(StartupError):  # random weights need no files
            loaded += hub.weight_files(self.path, pickles=self.pickles)
        files += filter(Path.is_file, loaded)
        names = {os.path.relpath(path, self.path) for path in files}
        return {name: self.path / name for name in names}

    def revisions(self) -> list[str]:
        return folder_revisions(self.path)

    def _tokenizer_config(self) -> dict[str, Any]:
        return self._json("special_tokens_map.json") | self._json("tokenizer_config.json")

    def _json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json(self.path / name) if (self.path / name).is_file() else {}


def _templates_in(config: dict[str, Any], path: Path) -> dict[str, str]:
    entry = config.get("chat_template")
    if entry is None or isinstance(entry, str):
        return {} if entry is None else {"default": entry}
    if isinstance(entry, list) and all(isinstance(each, dict) for each in entry):
        entry = {str(each.get("name")): each.get("template") for each in entry}
    if not isinstance(entry, dict) or not all(isinstance(source, str) for source in entry.values()):
        raise StartupError(f"{path}: chat_template must be a string, or a list of names with templates")
    return entry
