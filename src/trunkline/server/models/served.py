"""All of a server's models, and which of them a request's `model` means."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from trunkline.errors import ModelLoadError, RequestError
from trunkline.frontend.startup import Frontend
from trunkline.runner.machine import available_memory_bytes
from trunkline.server.models.extras import ExtraModel, Model
from trunkline.server.models.language import LanguageModel
from trunkline.server.models.pool import ModelPool
from trunkline.server.models.retrieval import RetrievalModel
from trunkline.sources.kinds import RetrievalKind

_EXAMPLES = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_ROUTES = {"language": "/v1/chat/completions", "embedding": "/v1/embeddings", "rerank": "/v1/rerank"}


class ServedModels:
    def __init__(self, first: Frontend) -> None:
        settings = first.settings
        self.first = LanguageModel(settings)
        self.first.adopt(first)
        if settings.extra_model:  # a lone model is never loaded again
            self.first.note_tokenizer(first)
        self.extras = [
            ExtraModel(settings, name, source, self._is_generating)
            for name, source in settings.extra_models().items()
        ]
        self.pool = ModelPool(self.first, settings.most_loaded_models, available_memory_bytes)
        entries: list[LanguageModel | ExtraModel] = [self.first, *self.extras]
        # A client may send MODEL in place of NAME, and should then not be answered by the first model.
        self._entries = {entry.settings.model.casefold(): entry for entry in reversed(entries)}
        self._entries |= {entry.settings.model_name.casefold(): entry for entry in entries}

    def start(self) -> None:
        """On the event loop, before any request. A mistyped extra model is logged now, and not at its use."""
        self.first.read_reports()
        self._first_identification = asyncio.create_task(self._identify_extras())

    def by_name(self) -> dict[str, Model | None]:
        """The first model comes first. None stands for one whose kind is not known yet."""
        extras = {extra.settings.model_name: extra.model for extra in self.extras}
        return {self.first.settings.model_name: self.first} | extras

    @property
    def identified(self) -> list[Model]:
        return [model for model in self.by_name().values() if model]

    @property
    def language_models(self) -> list[LanguageModel]:
        return [model for model in self.identified if isinstance(model, LanguageModel)]

    @property
    def engines(self) -> list[Frontend]:
        return [model.frontend for model in self.language_models if model.is_running]

    def named(self, name: str | None) -> LanguageModel | ExtraModel | None:
        return self._entries.get(name.casefold()) if name else None

    async def language_model(self, name: str | None) -> LanguageModel:
        """A name that names nothing means the first model."""
        model = await self._identify(name) or self.first
        if not isinstance(model, LanguageModel):
            raise _wrong_kind(model)
        return model

    async def retrieval_model(self, name: str | None, kind: RetrievalKind) -> RetrievalModel:
        """A name that names nothing means the only model of the kind: two models' vectors do not mix."""
        model = await self._identify(name)
        if isinstance(model, RetrievalModel) and model.kind == kind:
            return model
        await asyncio.shield(self._first_identification)
        # Only as a last resort, or a model whose hub is silent would hold up the requests of the others.
        failures = [] if self._of_kind(kind) else await self._identify_extras()
        of_kind = self._of_kind(kind)
        if not of_kind and failures and model is None:
            raise failures[0]
        if not of_kind:
            advice = f"start it with one, such as --extra-model {kind}={_EXAMPLES[kind]}"
            raise RequestError(f"this server has no {kind} model: {advice}", "model")
        names = ", ".join(repr(each.settings.model_name) for each in of_kind)
        if model is not None:
            raise RequestError(f"{_wrong_kind(model)}, or set model to {names}", "model")
        if len(of_kind) > 1:
            raise RequestError(f"model must name one of this server's {kind} models: {names}", "model")
        return of_kind[0]

    @asynccontextmanager
    async def every_engine(self) -> AsyncIterator[list[Frontend]]:
        """For a change to all models' state. An engine also makes it to what unloaded models have stored."""
        if not self.extras:
            yield [self.first.frontend]
            return
        async with self.pool.standing_still():
            if self.engines or not self.first.settings.has_storage:
                yield self.engines
                return
        release = await self.pool.hold(self.first)
        try:
            async with self.pool.standing_still():
                yield self.engines or [self.first.frontend]  # if it has died meanwhile, asking it says so
        finally:
            release()

    def refuse_requests(self, reason: str) -> None:
        """Fails those that are open, and all that come later."""
        self.pool.close(reason)
        for model in self.identified:
            model.refuse_requests(reason)

    def close(self) -> None:
        """Waits until each process has ended, and each disk tier is written."""
        with ThreadPoolExecutor(len(self.identified)) as threads:
            for model in self.identified:
                threads.submit(model.close)

    def kill(self) -> None:
        for model in self.language_models:
            model.kill()

    async def _identify(self, name: str | None) -> Model | None:
        entry = self.named(name)
        return await entry.identify() if isinstance(entry, ExtraModel) else entry

    async def _identify_extras(self) -> list[ModelLoadError]:
        """Returns why some models' kinds are still unknown."""
        outcomes = await asyncio.gather(*(extra.identify() for extra in self.extras), return_exceptions=True)
        return [each for each in outcomes if isinstance(each, ModelLoadError)]

    def _of_kind(self, kind: RetrievalKind) -> list[RetrievalModel]:
        return [each for each in self.identified if isinstance(each, RetrievalModel) and each.kind == kind]

    def _is_generating(self) -> bool:
        """Called from other threads."""
        return any(model.is_generating for model in self.language_models)


def _wrong_kind(model: Model) -> RequestError:
    article = "an" if model.kind == "embedding" else "a"
    name, route = model.settings.model_name, _ROUTES[model.kind]
    return RequestError(f"{name!r} is {article} {model.kind} model: use it with {route}", "model")
