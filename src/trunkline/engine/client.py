"""Starts the engine's process, and exchanges messages with it.

The engine runs apart because any busy Python thread beside it would stall each kernel launch.
This module imports no torch.
"""

import contextlib
import pickle
import queue
import threading

from trunkline.child_process import ChildProcess
from trunkline.engine.launch import Launch
from trunkline.messages import Command, EngineInfo, Report, Stop


class EngineClient:
    """Starts the engine's process at once; `load` and `wait_until_ready` precede any call but `close`."""

    def __init__(self) -> None:
        self._child = ChildProcess("trunkline.engine.worker", "the engine process")
        self.process, self._connection = self._child.process, self._child.connection
        self._ready = False
        self._outbox: queue.SimpleQueue[Command] = queue.SimpleQueue()

    def load(self, launch: Launch) -> None:
        """Never blocks. The engine only imports until then, so an error found earlier costs no download."""
        first = pickle.dumps(launch)
        threading.Thread(target=self._forward, args=[first], name="trunkline-send", daemon=True).start()

    def wait_until_ready(self) -> EngineInfo:
        info: EngineInfo = self._child.receive_first()
        self._ready = True
        return info

    def send(self, command: Command) -> None:
        """Never blocks, and is safe from any thread."""
        self._outbox.put(command)

    def fileno(self) -> int:
        """Readable when `receive` has a report, or an error, to give."""
        return self._connection.fileno()

    def receive(self) -> Report:
        report: Report = self._child.receive()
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
