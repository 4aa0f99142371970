"""The models of `--extra-model`: their settings, and their kind, which their small files tell."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from trunkline.background import in_daemon_thread
from trunkline.server.models.backoff import LoadBackoff
from trunkline.server.models.language import LanguageModel
from trunkline.server.models.retrieval import RetrievalModel
from trunkline.settings import FLAGS, Settings
from trunkline.sources.kinds import model_kind
from trunkline.tiers.model_folders import model_folder

Model: TypeAlias = LanguageModel | RetrievalModel

# These name files or sizes that fit one model alone.
_FIRST_MODEL_ONLY = ("revision", "tokenizer", "chat_template", "max_model_len", "pin", "extra_model")
_SPECULATION = ("speculate", "draft_model", "draft_steps", "draft_topk", "draft_tokens")


class ExtraModel:
    def __init__(self, server: Settings, name: str, source: str, is_generating: Callable[[], bool]) -> None:
        left_out = _FIRST_MODEL_ONLY if server.speculate == "lookup" else _FIRST_MODEL_ONLY + _SPECULATION
        self.settings = replace(
            server,
            **{flag: FLAGS[flag].default for flag in left_out},
            model=source,
            served_model_name=name,
            disk_cache=server.disk_cache and model_folder(server.disk_cache, name),
        )
        self.model: Model | None = None  # until it has been identified
        self._is_generating = is_generating
        self._identifying = asyncio.Lock()
        self._backoff = LoadBackoff(name)

    async def identify(self) -> Model:
        """Reads its small files, and loads nothing. Raises `ModelLoadError` if they cannot be had."""
        async with self._identifying:
            if self.model is None:
                with self._backoff.attempt():
                    kind = await in_daemon_thread(lambda: model_kind(self.settings.model))
                if kind == "language":
                    self.model = LanguageModel(self.settings)
                else:
                    self.model = RetrievalModel(self.settings, kind, self._is_generating)
        return self.model
