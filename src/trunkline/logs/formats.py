"""Writes a log record as text or as JSON. No value can start a line of its own, or reach a terminal raw.

A record's named values are given as `extra={"fields": {...}}`.
"""

import json
import logging
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

_NEEDS_NO_QUOTES = re.compile(r"[\w./:{}\[\]@+-]+", re.ASCII)


class LineFormatter(logging.Formatter, ABC):
    """`fields` go on every line. `handles_prompts` says that an exception's message might quote a prompt."""

    def __init__(self, fields: Mapping[str, Any], *, handles_prompts: bool) -> None:
        super().__init__()
        self._fields = fields
        self._handles_prompts = handles_prompts

    def format(self, record: logging.LogRecord) -> str:
        second, fraction = divmod(record.created, 1)
        time = f"{_date_and_time(second)}.{int(1000 * fraction):03}Z"
        fields = {**self._fields, **record.__dict__.get("fields", {})}
        return self._line(time, record, fields, self._traceback(record))

    @abstractmethod
    def _line(self, time: str, record: logging.LogRecord, fields: dict[str, Any], trace: str) -> str: ...

    def _traceback(self, record: logging.LogRecord) -> str:
        if not record.exc_info or (error := record.exc_info[1]) is None:
            return ""
        if not self._handles_prompts or record.levelno == logging.CRITICAL:  # the process has crashed
            return "".join(traceback.format_exception(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"


class TextFormatter(LineFormatter):
    """The time, the level, the message and then `name=value` pairs. A traceback follows, indented."""

    def _line(self, time: str, record: logging.LogRecord, fields: dict[str, Any], trace: str) -> str:
        pairs = [f"{name}={_quoted(value)}" for name, value in fields.items()]
        line = " ".join([time, record.levelname, _printable(record.getMessage()), *pairs])
        return "\n    ".join([line, *map(_printable, trace.splitlines())])


class JsonFormatter(LineFormatter):
    def _line(self, time: str, record: logging.LogRecord, fields: dict[str, Any], trace: str) -> str:
        level, message = record.levelname.lower(), record.getMessage()
        line = {"time": time, "level": level, "logger": record.name, "message": message, **fields}
        return json.dumps(line | {"traceback": trace} if trace else line)


FORMATTERS: dict[str, type[TextFormatter | JsonFormatter]] = {"text": TextFormatter, "json": JsonFormatter}


@lru_cache(maxsize=1)
def _date_and_time(second: float) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%S}"


def _quoted(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, str) and not _NEEDS_NO_QUOTES.fullmatch(value) else value


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
