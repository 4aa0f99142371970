"""A language model's engine on the event loop, and what the server remembers of it while it is unloaded."""

import asyncio
import ctypes
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Literal

import psutil

from trunkline.background import in_daemon_thread
from trunkline.child_process import ChildProcess
from trunkline.engine.client import EngineClient
from trunkline.errors import EngineError
from trunkline.frontend.journal import Journal
from trunkline.frontend.pins.directory import PinDirectory
from trunkline.frontend.startup import Frontend, start_frontend
from trunkline.messages import EngineInfo
from trunkline.records import MemoryShare, NamedPin
from trunkline.server.models.loadable import PROCESS_BYTES
from trunkline.settings import Settings
from trunkline.sources.opening import open_source
from trunkline.sources.source import ModelSource

logger = logging.getLogger(__name__)


class LanguageModel:
    """Implements `Loadable`."""

    kind: Literal["language"] = "language"

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.on_death: Callable[[EngineError], None] = self._log_death
        # These four outlast an engine.
        self.info: EngineInfo | None = None
        self.pins = PinDirectory()
        self.journals: defaultdict[str, Journal] = defaultdict(Journal)
        self._earlier_stats: Counter[str] = Counter()
        self._frontend: Frontend | None = None
        self._next_start = settings
        self._flag_pins: list[NamedPin] = []
        self._tokenizer_hash = 0
        self._has_same_tokenizer = True  # False if its folder has been written over since its last start
        self._resident_at_start = 0

    @property
    def frontend(self) -> Frontend:
        if self._frontend is None:
            raise EngineError(f"the model {self.settings.model_name!r} is not loaded")
        return self._frontend

    @property
    def is_running(self) -> bool:
        return self._frontend is not None and self._frontend.dispatcher.closed_because is None

    @property
    def is_generating(self) -> bool:
        """Any thread may ask."""
        return (frontend := self._frontend) is not None and frontend.dispatcher.stats.running > 0

    def total(self, counter: str) -> int:
        """A field of `Stats` that counts since start-up, summed over all of this model's engines."""
        current: int = getattr(self._frontend.dispatcher.stats, counter) if self._frontend else 0
        return self._earlier_stats[counter] + current

    async def fetch(self) -> int:
        return await in_daemon_thread(self._fetch)

    async def start(self, share: MemoryShare) -> None:
        engine, settings, carried = EngineClient(), self._next_start, self._unstored_pins()
        share = share._replace(wanted_tokens=self._wanted_tokens())
        try:
            frontend = await in_daemon_thread(lambda: start_frontend(settings, engine, share, carried))
            await in_daemon_thread(lambda: self.note_tokenizer(frontend))
        except asyncio.CancelledError:
            engine.process.kill()
            raise
        self.adopt(frontend)
        self.read_reports()

    def adopt(self, frontend: Frontend) -> None:
        """Takes an engine that has just started. `read_reports` must follow."""
        self._frontend, self.info, self.pins = frontend, frontend.info, frontend.dispatcher.pins
        frontend.dispatcher.journals = self.journals
        self._flag_pins += frontend.flag_pins
        self._resident_at_start = _resident_bytes(frontend.engine)
        # Later starts read the same files, whatever the hub has by then, and no pin's file.
        name, path = self.settings.model_name, str(frontend.source.path)
        self._next_start = replace(self.settings, model=path, served_model_name=name, revision=None, pin=())

    def note_tokenizer(self, frontend: Frontend) -> None:
        """Reads its whole file, so that the next start can tell whether the pins' tokens still hold."""
        self._tokenizer_hash = _hash_of_tokenizer(frontend.source)

    def read_reports(self) -> None:
        descriptor = self.frontend.engine.fileno()
        asyncio.get_running_loop().add_reader(descriptor, self._read_report)
        # uvloop has just made it non-blocking, and a message may be larger than the socket's buffer.
        os.set_blocking(descriptor, True)

    async def stop(self) -> None:
        frontend = self.frontend
        asyncio.get_running_loop().remove_reader(frontend.engine.fileno())
        frontend.dispatcher.close(f"the model {self.settings.model_name!r} has been unloaded")
        frontend.dispatcher.on_flush.clear()  # a reference cycle, which would keep the tokenizer in memory
        self._earlier_stats.update(frontend.dispatcher.stats._asdict())
        self._frontend = None
        await asyncio.to_thread(frontend.engine.close)  # an exit waits for this, which writes the disk tier
        del frontend
        await asyncio.to_thread(_return_freed_memory)

    def refuse_requests(self, reason: str) -> None:
        if self._frontend:
            self._frontend.dispatcher.close(reason)

    def close(self) -> None:
        if self._frontend:
            self._frontend.engine.close()

    def kill(self) -> None:
        if self._frontend:
            self._frontend.engine.process.kill()

    def promised_bytes(self) -> int:
        if not self.is_running:
            return 0
        claimed = _resident_bytes(self.frontend.engine) - self._resident_at_start
        return max(0, self.frontend.info.unclaimed_bytes - max(0, claimed))

    def _read_report(self) -> None:
        engine, dispatcher = self.frontend.engine, self.frontend.dispatcher
        try:
            dispatcher.dispatch(engine.receive())
        except EngineError as error:
            asyncio.get_running_loop().remove_reader(engine.fileno())
            dispatcher.close(str(error))
            self.on_death(error)

    def _log_death(self, error: EngineError) -> None:
        logger.error("%s; the next request for %r loads it again", error, self.settings.model_name)

    def _fetch(self) -> int:
        settings = self._next_start
        source = open_source(settings.model, settings.tokenizer, revision=settings.revision)
        if settings.load_format != "dummy" and source.missing_weights():
            _download_weights(settings, source)
        self._has_same_tokenizer = _hash_of_tokenizer(source) == self._tokenizer_hash
        weight_bytes = sum(path.stat().st_size for path in source.fingerprinted_files().values())
        if settings.dtype == "float32":
            weight_bytes *= 2  # from the 16 bits of most files
        return PROCESS_BYTES + weight_bytes + (settings.cache_size or 0)

    def _unstored_pins(self) -> list[NamedPin]:
        """The pins that no tier would bring back."""
        pins = [pin for tenant in self.settings.tenants() for pin in self.pins.of(tenant)]
        if self.settings.has_storage:
            pins = [pin for pin in pins if pin in self._flag_pins]
        if pins and not self._has_same_tokenizer:
            logger.warning("%r has another tokenizer now, so its pins are dropped", self.settings.model_name)
            return []
        return pins

    def _wanted_tokens(self) -> int:
        """So that neither its context nor its pins' budget is smaller than last time."""
        if self.info is None:
            return 0
        tenants = self.settings.tenants()
        has_pins = any(pin.keep == "device" for tenant in tenants for pin in self.pins.of(tenant))
        return self.info.cache_tokens if has_pins else self.info.max_model_len


def _download_weights(settings: Settings, source: ModelSource) -> None:
    """In a process of its own, since it takes torch to refuse a model before its weights arrive."""
    child = ChildProcess("trunkline.engine.fetching", "the process that downloads the model")
    with child.process, closing(child.connection):
        child.connection.send((settings, source))
        child.receive_first()


def _return_freed_memory() -> None:
    """Each tokenizer is built on a new thread, and glibc would keep the freed ones' pages in its arenas."""
    ctypes.CDLL(None).malloc_trim(0)


def _hash_of_tokenizer(source: ModelSource) -> int:
    tokenizer = source.tokenizer_json()
    return hash(tokenizer.text) if tokenizer else 0


def _resident_bytes(engine: EngineClient) -> int:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(engine.process.pid).memory_info().rss
    return 0
