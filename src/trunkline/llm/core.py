"""What `LLM` and `AsyncLLM` both own: an engine, and the thread that reads its reports."""

import os
import sys
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from trunkline.engine.client import EngineClient
from trunkline.errors import EngineError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.fields import TOKEN_IDS
from trunkline.frontend.pins.names import ANY_PIN_NAME
from trunkline.frontend.prepare import PreparedRequest, new_request_id
from trunkline.frontend.startup import Frontend, start_frontend
from trunkline.llm.arguments import read_one
from trunkline.messages import Abort, Done, Pins, Stop, Unpin
from trunkline.settings import Settings

CLOSED = "this LLM is closed"


class Core:
    """Safe from any thread. Making one blocks until the engine is ready."""

    def __init__(self, settings: Settings, engine: EngineClient) -> None:
        self._started = frontend = start_frontend(settings, engine)
        self.owner_pid = os.getpid()
        self._aborted: SimpleQueue[PreparedRequest] = SimpleQueue()
        # Neither the thread nor the finalizer refers to self, so a forgotten LLM still stops its engine.
        reader = threading.Thread(
            target=_read_reports, args=[frontend, self._aborted], name="trunkline", daemon=True
        )
        reader.start()
        self.close = weakref.finalize(self, _stop, frontend, reader, self.owner_pid)

    @property
    def frontend(self) -> Frontend:
        check_owner(self.owner_pid)
        return self._started

    def abort(self, job: PreparedRequest) -> None:
        """Takes no lock: the garbage collector may call it on a thread that holds the dispatcher's."""
        self._started.engine.send(Abort(job.submit.request_id))
        self._aborted.put(job)

    def tokenize(self, given: Any, options: Mapping[str, Any]) -> list[int]:
        frontend, request = self.frontend, read_one(given, options).request
        # Unlike the routes that count, this follows the engine's own truncation, as `chat` would.
        if isinstance(prompt := request.prompt, Conversation) and prompt.truncation is None:
            request = replace(request, prompt=replace(prompt, truncation=frontend.settings.truncation))
        return frontend.preparer.tokenize(request, sys.maxsize).tolist()

    def detokenize(self, token_ids: Any, skip_special_tokens: bool) -> str:
        tokens = TOKEN_IDS.check(token_ids, "token_ids")
        return self.frontend.detokenize(tokens, "token_ids", skip_special_tokens=skip_special_tokens)

    def unpin(self, name: str, all_models: bool) -> Future[Pins]:
        command = Unpin(new_request_id(), "", ANY_PIN_NAME.check(name, "name"), all_models)
        return self.frontend.dispatcher.ask(command, Pins)

    def unpin_all(self, all_models: bool) -> Future[Pins]:
        return self.frontend.dispatcher.ask(Unpin(new_request_id(), "", None, all_models), Pins)

    def flush(self) -> Future[Done]:
        return self.frontend.dispatcher.flush("")

    def pins(self) -> dict[str, int]:
        dispatcher = self.frontend.dispatcher
        dispatcher.check_open()
        return {pin.name: len(pin.tokens) for pin in dispatcher.pins.of("")}


def check_owner(pid: int) -> None:
    """A fork copies no threads, so nobody would send a child's requests or read their answers."""
    if os.getpid() != pid:
        raise EngineError(
            f"this LLM belongs to process {pid} and cannot be used in a forked child: "
            "call it from threads, or make an LLM in the child"
        )


def _read_reports(frontend: Frontend, aborted: SimpleQueue[PreparedRequest]) -> None:
    try:
        while True:
            report = frontend.engine.receive()
            while not aborted.empty():
                frontend.dispatcher.abort(aborted.get())
            frontend.dispatcher.dispatch(report)
    except EngineError as error:
        frontend.dispatcher.close(str(error))
    finally:
        frontend.dispatcher.close("the thread that reads the engine's reports has failed")
        frontend.engine.close()


def _stop(frontend: Frontend, reader: threading.Thread, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child is exiting; the engine is its parent's
        return
    frontend.engine.send(Stop())
    if threading.current_thread() is not reader:  # the garbage collector can run on any thread
        frontend.dispatcher.close(CLOSED)
        reader.join()
