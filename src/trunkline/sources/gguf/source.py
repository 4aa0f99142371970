"""A model in a GGUF file, or in the shards of one."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trunkline.sources.config import ModelConfig
from trunkline.sources.gguf import ollama, vocabulary
from trunkline.sources.gguf.config import read_config
from trunkline.sources.gguf.shards import read_shards
from trunkline.sources.gguf.tensors import WeightPlace, locate_head, locate_weights
from trunkline.sources.gguf.types import BLOCK_SIZES
from trunkline.sources.source import ModelSource, TokenizerJson

logger = logging.getLogger(__name__)

# The keys under general.sampling, and transformers' names for them.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}
_HOW_TO_CHAT = "To chat, name the original model with --tokenizer, or give a Jinja --chat-template."


class GgufSource(ModelSource):
    """Opening it refuses all that the header can show to be wrong.

    What it has worked out is pickled with it, so the engine's process need not rebuild the tokenizer.
    """

    def __init__(self, path: Path, tokenizer: ModelSource | None = None) -> None:
        self._shards, header = read_shards(path)
        self.path, self.tokenizer = self._shards[0], tokenizer
        header = ollama.repaired(header)
        self._metadata, self._tensors = header.metadata, header.tensors
        self._shape = read_config(self.path, header)
        self.weight_places = locate_weights(self.path, header.tensors, self._shape)

    def config(self, families: list[str]) -> ModelConfig:
        return replace(self._shape, eos_tokens=self._end_tokens)

    def head_places(self) -> dict[str, WeightPlace]:
        """As `weight_places`, for the multi-token head. A head that we cannot run is refused only here."""
        return locate_head(self.path, self._tensors, self._shape)

    def block_formats(self, with_head: bool = False) -> set[str]:
        places = self.weight_places | (self.head_places() if with_head else {})
        return {place.tensor.format for place in places.values()}.intersection(BLOCK_SIZES)

    def is_eagle_head(self) -> bool:
        return False

    def missing_weights(self) -> list[str]:
        return []  # the header is in the same file, so they came with it

    def download(self, names: list[str]) -> None:
        pass

    def tokenizer_json(self) -> TokenizerJson | None:
        return self.tokenizer.tokenizer_json() if self.tokenizer else self._own_tokenizer

    def spellings(self) -> dict[int, str]:
        return vocabulary.spellings(self._metadata)

    def special_tokens(self) -> dict[str, str]:
        return (self.tokenizer.special_tokens() if self.tokenizer else {}) | self._own_special_tokens

    def chat_start(self) -> str:
        # llama.cpp and Ollama add it themselves, so some exporters cut it out of the template.
        return self.special_tokens().get("bos_token", "") if vocabulary.adds_bos(self._metadata) else ""

    def chat_templates(self) -> dict[str, str]:
        stored = vocabulary.chat_templates(self._metadata)
        # Some files hold only the name of a template that llama.cpp has built in, such as mistral-v7-tekken.
        templates = {name: source for name, source in stored.items() if "{" in source}
        if not templates and self.tokenizer:
            templates = self.tokenizer.chat_templates()
        if not templates and (name := stored.get("default")):
            logger.warning("%s only names its chat template, as %.40r. %s", self.path, name, _HOW_TO_CHAT)
        elif not templates and ollama.is_blob(self.path):
            cause = "Ollama keeps a Go template beside it, which Trunkline cannot run."
            logger.warning("%s has no chat template. %s %s", self.path, cause, _HOW_TO_CHAT)
        return templates

    def generation_config(self) -> tuple[dict[str, Any], Path]:
        config = {}
        for key, name in _SAMPLING.items():
            if (value := self._metadata.get(f"general.sampling.{key}")) is not None:
                # As its author wrote it, before it was rounded to 32 bits.
                config[name] = float(f"{value:.7g}") if isinstance(value, float) else value
        return config, self.path

    def fingerprinted_files(self) -> dict[str, Path]:
        return {f"gguf shard {number}": path for number, path in enumerate(self._shards, 1)}

    @cached_property
    def _own_tokenizer(self) -> TokenizerJson:
        return vocabulary.tokenizer_json(self._metadata, self.path)

    @cached_property
    def _own_special_tokens(self) -> dict[str, str]:
        return vocabulary.special_tokens(self._metadata)

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        tokens = vocabulary.end_tokens(self._metadata)
        return frozenset(token for token in tokens if token < self._shape.vocab_size)
