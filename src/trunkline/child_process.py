"""A process that runs a model for the front end: how it is started, and how it ends with its parent.

This module imports no torch.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from trunkline.errors import EngineError, StartupError
from trunkline.logs.setup import flush_log, hold_log

_PARENT_POLL_SECONDS = 0.5


class ChildProcess:
    """Runs the `main` of `module` in a new process, and gives it one end of a private socket pair."""

    def __init__(self, module: str, description: str) -> None:
        our_end, child_end = socket.socketpair()
        # Not multiprocessing.Process, which would import the user's main script again.
        command = [sys.executable, "-P", "-m", __name__, module, str(child_end.fileno()), str(os.getpid())]
        # The child inherits this mask. Ctrl-C would reach it too, and only the front end may stop it.
        usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self.process = subprocess.Popen(command, pass_fds=[child_end.fileno()], stdin=subprocess.DEVNULL)
        finally:
            child_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
        self.connection = Connection(our_end.detach())
        self._description = description

    def receive_first(self) -> Any:
        """What the child sends once it is ready. Raises its `StartupError`, if it sends that."""
        try:
            answer = self.receive()
        except EngineError as error:
            raise StartupError(f"{error} while starting") from None
        if isinstance(answer, StartupError):
            raise answer
        return answer

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            code = self.process.wait()
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        raise EngineError(f"{self._description} {ending}")


def _run_child(module: str, descriptor: int, parent_pid: int) -> None:
    """The child's side. A `StartupError` from `main` goes to the parent."""
    hold_log()
    threading.Thread(target=_end_with, args=[parent_pid], daemon=True).start()
    connection = Connection(_renumber(descriptor))
    try:
        try:
            _import_main(module)(connection)
        except StartupError as error:
            flush_log()  # the parent will kill this process
            connection.send(error)
    except (EOFError, ConnectionError):
        # The front end was killed. Its successor needs the memory and the disk tier's lock at once.
        os._exit(1)


def _import_main(module: str) -> Any:
    try:
        return import_module(module).main
    except Exception:  # only the parent knows the log's format so far
        raise StartupError(f"cannot import {module}: {traceback.format_exc().strip()}") from None


def _renumber(descriptor: int) -> int:
    """Moves the descriptor to the lowest free number, since `select` takes none above 1,023.

    `poll` takes any, but cannot wait for less than a millisecond.
    """
    lowest = os.dup(descriptor)
    os.close(descriptor)
    return lowest


def _end_with(parent_pid: int) -> None:
    """The socket does not tell of the parent's death while a child that it forked holds its end open."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    _run_child(sys.argv[1], *map(int, sys.argv[2:]))
