"""Reads a JSON Lines file one line at a time, and turns what goes wrong with a file into a message."""

import codecs
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trunkline.errors import TrunklineError

_SKIP_BYTES = 2**20


class BatchFileError(TrunklineError):
    """A fault of a whole file, which stops the run."""


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    offset: int
    text: bytes | None  # with its line break, if it has one. None if it is too long to read.


@contextmanager
def explaining(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchFileError(f"cannot {action} {path}: {error.strerror}") from None


def open_regular_file(path: Path, flags: int) -> BinaryIO:
    """Returns it for reading, whatever else `flags` allow on its descriptor."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)  # or a named pipe would wait for its other end
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise BatchFileError(f"{path} must be an ordinary file, and not a folder, a pipe or a device")
    return os.fdopen(descriptor, "rb")


def read_lines(file: BinaryIO, max_bytes: int) -> Iterator[Line]:
    """Only a line feed ends a line, since JSON's strings may hold U+2028. Blank lines are left out."""
    file.seek(0)
    for number in count(1):
        offset = file.tell()
        if not (text := file.readline(max_bytes + len(b"\r\n"))):
            return
        if len(text) > max_bytes and len(text.removesuffix(b"\n").removesuffix(b"\r")) > max_bytes:
            while text and not text.endswith(b"\n"):
                text = file.readline(_SKIP_BYTES)
            yield Line(number, offset, None)
        elif trimmed(text):
            yield Line(number, offset, text)


def trimmed(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8).strip()
