"""The output, which is also the only record of what has been done. One run at a time has it."""

import fcntl
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trunkline.batch.lines import BatchFileError, Line, explaining, open_regular_file, read_lines, trimmed
from trunkline.batch.results import RESULT_START, EarlierResult, parse_result

_MAX_RESULT_BYTES = 2**30
_SYNC_SECONDS = 5.0  # of results that a power cut can lose. A kill loses none.
_FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND


class OutputFile:
    """Call `results`, then `repair`, and then `append`. Nothing is changed before `repair`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with explaining("write", path):
            self._file = _open_locked(path)
        self._torn_at: int | None = None
        self._synced_at = time.monotonic()

    def results(self) -> Iterator[tuple[Line, EarlierResult]]:
        """Refuses a file that holds anything but results, the last of which may have been cut short."""
        with explaining("read", self.path):
            for line in read_lines(self._file, _MAX_RESULT_BYTES):
                if line.text and (result := parse_result(trimmed(line.text))):
                    yield line, result
                elif _is_torn(line):
                    self._torn_at = line.offset
                else:
                    raise BatchFileError(
                        f"{self.path} exists, and its line {line.number} is not a batch's result: "
                        "choose another --output. The file was not changed"
                    )

    def repair(self, without: Collection[int]) -> None:
        """Removes any torn last line and the lines of these numbers, and ends the file with a line break."""
        with explaining("write", self.path):
            if self._torn_at is not None:
                os.ftruncate(self._file.fileno(), self._torn_at)
            if (size := self._size()) and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self._write(b"\n")
            if without:
                self._rewrite(without)

    def append(self, result: bytes) -> None:
        with explaining("write", self.path):
            self._write(result + b"\n")
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with explaining("write", self.path):
            os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def close(self) -> None:
        self._file.close()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _write(self, data: bytes) -> None:
        """Writes all of it or none, so that a full disk leaves only whole lines."""
        size, rest = self._size(), memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        except BaseException:
            with suppress(OSError):  # the next run would remove the torn line
                os.ftruncate(self._file.fileno(), size)
            raise

    def _rewrite(self, without: Collection[int]) -> None:
        """Through a copy that is locked before it takes the file's place, so that a kill loses nothing."""
        target = self.path.resolve()
        copy_path = target.with_name(f".{target.name}.trunkline-copy")
        copy_path.unlink(missing_ok=True)
        copy = _open_locked(copy_path)
        try:
            shutil.copymode(target, copy_path)
            with open(copy.fileno(), "ab", closefd=False) as writer, target.open("rb") as reader:
                writer.writelines(text for number, text in enumerate(reader, 1) if number not in without)
            os.fsync(copy.fileno())
            copy_path.replace(target)
        except BaseException:
            copy.close()
            copy_path.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = copy


def _open_locked(path: Path) -> BinaryIO:
    file = open_regular_file(path, _FLAGS)
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or another run has just rewritten it
            return file
    file.close()
    raise BatchFileError(f"another run is writing {path}: wait for it, or choose another --output")


def _is_torn(line: Line) -> bool:
    """Whether it is the start of one of our results. After a power cut, zeros may stand for the rest."""
    if line.text is None or line.text.endswith(b"\n"):
        return False
    start = line.text.rstrip(b"\0")[: len(RESULT_START)]
    return RESULT_START.startswith(start) and bool(start or line.offset)
