"""Starts the engine's process, and exchanges messages with it.

The engine runs apart because any busy Python thread beside it would stall each kernel launch.
This module imports no torch.
"""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from trunkline.errors import EngineError, StartupError
from trunkline.messages import Command, EngineInfo, Report, Stop
from trunkline.settings import Settings
from trunkline.sources.source import ModelSource

_WORKER = (sys.executable, "-P", "-m", "trunkline.engine.worker")


class EngineClient:
    """Starts the engine's process at once; `load` and `wait_until_ready` precede any call but `close`."""

    def __init__(self) -> None:
        our_end, engine_end = socket.socketpair()
        # Not multiprocessing.Process, which would import the user's main script again.
        command = [*_WORKER, str(engine_end.fileno()), str(os.getpid())]
        # The engine inherits this mask. Ctrl-C would reach it too, and only the front end may stop it.
        usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self.process = subprocess.Popen(command, pass_fds=[engine_end.fileno()], stdin=subprocess.DEVNULL)
        finally:
            engine_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
        self._connection = Connection(our_end.detach())
        self._ready = False
        self._outbox: queue.SimpleQueue[Command] = queue.SimpleQueue()

    def load(self, settings: Settings, model: ModelSource) -> None:
        """Never blocks. The engine only imports until then, so an error found earlier costs no download."""
        first = pickle.dumps((settings, model))
        threading.Thread(target=self._forward, args=[first], name="trunkline-send", daemon=True).start()

    def wait_until_ready(self) -> EngineInfo:
        try:
            answer: EngineInfo | StartupError = self._connection.recv()
        except (EOFError, OSError):
            raise StartupError(f"{self._how_it_ended()} while starting") from None
        if isinstance(answer, StartupError):
            raise answer
        self._ready = True
        return answer

    def send(self, command: Command) -> None:
        """Never blocks, and is safe from any thread."""
        self._outbox.put(command)

    def fileno(self) -> int:
        """Readable when `receive` has a report, or an error, to give."""
        return self._connection.fileno()

    def receive(self) -> Report:
        try:
            report: Report = self._connection.recv()
        except (EOFError, OSError):
            raise EngineError(self._how_it_ended()) from None
        return report

    def close(self) -> None:
        """Waits for a clean stop. Safe to call twice, though not while another thread is in `receive`."""
        self.send(Stop())
        if not self._ready:
            self.process.kill()
        with contextlib.suppress(EOFError, OSError):
            while True:  # the engine would block on reports that nobody reads
                self._connection.recv_bytes()
        self.process.wait()
        self._connection.close()

    def _forward(self, first: bytes) -> None:
        # A long prompt fills the socket while the engine is inside a step, so a thread does the waiting.
        command = None
        with contextlib.suppress(OSError):
            self._connection.send_bytes(first)
            while not isinstance(command, Stop):
                command = self._outbox.get()
                self._connection.send(command)

    def _how_it_ended(self) -> str:
        code = self.process.wait()
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"the engine process {ending}"
