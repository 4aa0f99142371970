"""A log handler that never makes its caller wait, even if nobody reads the log.

The standard `QueueListener` will not do. It joins its thread at exit, and that thread would be stuck in a
write, holding the lock of `sys.stderr`.
"""

import logging
import os
import select
import threading
import time
from collections import deque

MAX_QUEUED_BYTES = 2**20  # some 4,000 requests
_GATHER_SECONDS = 0.1  # between writes, so that a busy server does not wake the thread for each line
_FLUSH_SECONDS = 1.0


class BackgroundHandler(logging.Handler):
    """Queues lines for a thread to write. It drops those that do not fit, and later says how many."""

    def __init__(self, descriptor: int, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._descriptor = descriptor
        self._changed = threading.Condition()  # guards the next three
        self._lines: deque[bytes] = deque()
        self._unwritten_bytes = 0
        self._dropped_lines = 0
        self._writing_since: float | None = None
        self._hurry = threading.Event()
        threading.Thread(target=self._keep_writing, name="trunkline-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.put(self.format(record))
        except Exception:
            self.handleError(record)

    def put(self, line: str) -> None:
        data = _encoded(line)
        with self._changed:
            if self._unwritten_bytes >= MAX_QUEUED_BYTES:
                self._dropped_lines += 1
            else:
                self._queue(data)

    def flush(self) -> None:
        """Waits a moment for the queue to be written, unless a write is stuck. Also called at exit."""
        deadline = (self._writing_since or time.monotonic()) + _FLUSH_SECONDS
        self._hurry.set()
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten_bytes, deadline - time.monotonic())
        self._hurry.clear()

    def _queue(self, data: bytes) -> None:
        self._lines.append(data)
        self._unwritten_bytes += len(data)
        self._changed.notify_all()

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            while block := self._take_block():
                self._writing_since = time.monotonic()
                self._write(block)
                self._writing_since = None
                self._note_written(len(block))
            self._hurry.wait(_GATHER_SECONDS)

    def _take_block(self) -> bytes:
        """Whole lines. Other processes share the pipe, which keeps a write together only up to a size."""
        block = b""
        with self._changed:
            while self._lines and (not block or len(block) + len(self._lines[0]) <= select.PIPE_BUF):
                block += self._lines.popleft()
        return block

    def _write(self, block: bytes) -> None:
        while block:
            try:
                block = block[os.write(self._descriptor, block) :]
            except BlockingIOError:  # the program that made the pipe chose that
                select.select([], [self._descriptor], [])
            except OSError:  # the reader has gone, or the disk is full
                return

    def _note_written(self, size_bytes: int) -> None:
        with self._changed:
            self._unwritten_bytes -= size_bytes
            if self._dropped_lines and self._unwritten_bytes < MAX_QUEUED_BYTES // 2:
                message = "log lines were dropped, because stderr was not being read"
                record = logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)
                record.fields = {"dropped": self._dropped_lines}
                self._dropped_lines = 0
                self._queue(_encoded(self.format(record)))
            self._changed.notify_all()


def _encoded(line: str) -> bytes:
    return line.encode(errors="backslashreplace") + b"\n"
