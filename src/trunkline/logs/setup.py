"""Sets up the log of a server's process, an engine's process, or a program that uses the library."""

import io
import logging
import os
import sys
import threading
from logging.handlers import MemoryHandler

from trunkline.logs.formats import FORMATTERS, JsonFormatter, LineFormatter
from trunkline.logs.writer import BackgroundHandler
from trunkline.settings import Settings

_root, _ours = logging.getLogger(), logging.getLogger("trunkline")


def log_as_server(settings: Settings) -> None:
    _take_over_process(settings, FORMATTERS[settings.log_format]({}, handles_prompts=True))


def hold_log() -> None:
    """Keeps what an engine's imports warn of, until `log_as_engine` knows the format."""
    _root.addHandler(MemoryHandler(capacity=0))  # with no target, it keeps everything
    logging.captureWarnings(True)


def log_as_engine(settings: Settings) -> None:
    fields = {"model": settings.model_name}
    held = [record for each in _root.handlers if isinstance(each, MemoryHandler) for record in each.buffer]
    _take_over_process(settings, FORMATTERS[settings.log_format](fields, handles_prompts=False))
    for record in held:
        if _root.isEnabledFor(record.levelno):
            _root.handle(record)
    if settings.log_level is None:  # even a quiet library says why a call takes hours
        logging.getLogger("trunkline.engine.pin_progress").setLevel(logging.INFO)


def log_as_library(settings: Settings) -> None:
    """Touches only the logger `trunkline`, and only if the program has asked for a level or a format."""
    if _handler_of(_root) or (settings.log_level is None and settings.log_format == "text"):
        return
    formatter = FORMATTERS[settings.log_format]({}, handles_prompts=True)
    handler = _handler_of(_ours) or BackgroundHandler(_stderr_descriptor(), formatter)
    handler.setFormatter(formatter)
    _ours.addHandler(handler)
    _ours.setLevel(_level(settings))
    _ours.propagate = False


def flush_log() -> None:
    """For a process that may end without Python's usual exit."""
    if handler := _handler_of(_root):
        handler.flush()


def report_fatal(message: str) -> None:
    """The last line of a command that has failed."""
    if (handler := _handler_of(_root)) is None:
        print(f"trunkline: error: {message}", file=sys.stderr)
    elif isinstance(handler.formatter, JsonFormatter):
        _ours.error("%s", message)
    else:
        handler.put(f"trunkline: error: {message}")


def _take_over_process(settings: Settings, formatter: LineFormatter) -> None:
    descriptor = _stderr_descriptor()
    _root.handlers = [BackgroundHandler(descriptor, formatter)]
    _root.setLevel(max(_level(settings), logging.WARNING))  # other libraries' details may hold secrets
    _ours.setLevel(_level(settings))
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own
    logging.captureWarnings(True)
    logging.logProcesses = logging.logMultiprocessing = logging.logThreads = False  # no line shows them
    sys.excepthook = lambda *error: _ours.critical("the process has crashed", exc_info=error)
    threading.excepthook = lambda failure: _ours.error("a thread has failed", exc_info=failure.exc_value)
    if settings.log_format == "json" or not os.isatty(descriptor):  # a terminal keeps its progress bars
        _redirect_stderr()


def _redirect_stderr() -> None:
    """Some libraries print, and others have log handlers of their own."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    original, sys.stderr = sys.stderr, _LoggedStream()
    for logger in _root.manager.loggerDict.values():
        for handler in logger.handlers if isinstance(logger, logging.Logger) else ():
            if type(handler) is logging.StreamHandler and handler.stream is original:
                handler.setStream(sys.stderr)


class _LoggedStream(io.TextIOBase):
    """Logs each line that is written to it."""

    encoding = "utf-8"
    _unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            if shown := line.rstrip().rpartition("\r")[2]:  # of a progress bar, only its last state
                logging.getLogger("stderr").warning("%s", shown)
        return len(text)

    def fileno(self) -> int:
        return _stderr_descriptor()


def _stderr_descriptor() -> int:
    # If the process started without one, descriptor 2 may be some socket's by now.
    return sys.__stderr__.fileno() if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY)


def _level(settings: Settings) -> int:
    return logging.getLevelNamesMapping()[(settings.log_level or "warning").upper()]


def _handler_of(logger: logging.Logger) -> BackgroundHandler | None:
    return next((each for each in logger.handlers if isinstance(each, BackgroundHandler)), None)
