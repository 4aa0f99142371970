"""An embedding or rerank model's process, as the pool sees it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from trunkline.background import in_daemon_thread
from trunkline.errors import EngineError
from trunkline.records import MemoryShare
from trunkline.retrieval.client import RetrievalClient, fetch
from trunkline.server.models.loadable import PROCESS_BYTES
from trunkline.settings import Settings
from trunkline.sources.kinds import RetrievalKind


class RetrievalModel:
    """Implements `Loadable`."""

    def __init__(self, settings: Settings, kind: RetrievalKind, is_generating: Callable[[], bool]) -> None:
        self.settings = settings
        self.kind = kind
        self._is_generating = is_generating
        self._client: RetrievalClient | None = None
        self._source = settings.model
        self._next_start = settings

    @property
    def client(self) -> RetrievalClient:
        if self._client is None:
            raise EngineError(f"the model {self.settings.model_name!r} is not loaded")
        return self._client

    @property
    def is_running(self) -> bool:
        return self._client is not None and self._client.process.poll() is None

    async def fetch(self) -> int:
        folder, weight_bytes = await in_daemon_thread(lambda: fetch(self._source))
        self._next_start = replace(self.settings, model=str(folder))
        return PROCESS_BYTES + 2 * weight_bytes  # a CPU holds 16-bit weights in float32

    async def start(self, share: MemoryShare) -> None:
        client = RetrievalClient(self._next_start, self.kind, self._is_generating)
        try:
            await in_daemon_thread(client.wait_until_ready)
        except BaseException:
            await asyncio.to_thread(client.close)
            raise
        self._client = client
        # Later starts read the same files, since a newer commit's vectors would not mix with the stored ones.
        self._source = self._next_start.model

    async def stop(self) -> None:
        client, self._client = self.client, None
        await asyncio.to_thread(client.close)

    def refuse_requests(self, reason: str) -> None:
        if self._client:
            self._client.refuse_requests(reason)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def promised_bytes(self) -> int:
        return 0
