"""The input: one request on each line, as `{"custom_id", "method", "url", "body"}`."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from trunkline.batch.endpoints import ENDPOINTS
from trunkline.batch.lines import BatchFileError, Line, explaining, open_regular_file, read_lines, trimmed
from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.server.http.body import MAX_BODY_BYTES
from trunkline.server.http.json_reader import JsonDocument, check_mended
from trunkline.text.surrogates import mend_escapes

DIGEST_DIGITS = 24  # OpenAI's own ids have 32, so that its results are not taken for ours
_PEEK_BYTES = 4096
_NAMED = ft.record({"custom_id": ft.string(1, 1024)}, ["custom_id"])
_POST = ft.satisfying(lambda method: isinstance(method, str) and method.upper() == "POST", "'POST'")
_ROUTED = ft.record({"method": _POST, "url": ft.one_of(*ENDPOINTS), "body": ft.OBJECT}, ["url", "body"])


class LineError(RequestError):
    """A line that holds no request to run. `code` is for programs."""

    def __init__(self, code: str, message: str, field: str | None = None, custom_id: str | None = None):
        super().__init__(message, field)
        self.code = code
        self.custom_id = custom_id


class LineRequest(NamedTuple):
    custom_id: str
    url: str
    body: dict[str, Any]

    def digest(self) -> str:
        """The same however the line is spaced, escaped or ordered."""
        return xxhash.xxh3_128_hexdigest(json.dumps(self, sort_keys=True).encode())[:DIGEST_DIGITS]


class Place(NamedTuple):
    """Where to read a request again, so that it need not be kept in memory."""

    number: int
    offset: int
    size: int
    checksum: bytes
    digest: str

    @classmethod
    def of(cls, line: Line, request: LineRequest) -> "Place":
        assert line.text is not None
        return cls(
            line.number, line.offset, len(line.text), xxhash.xxh3_64_digest(line.text), request.digest()
        )


def parse_request(text: bytes | None) -> LineRequest:
    """Raises `LineError`. The body's own fields are checked later, by its protocol."""
    if text is None:
        raise LineError("request_too_large", f"the line is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    mended = mend_escapes(content := bytearray(trimmed(text)))
    document, custom_id = _parse_object(content), None
    try:
        custom_id = _NAMED.check(document, "")["custom_id"]
        routed = _ROUTED.check(document, "")
        if mended:
            check_mended(routed["body"])
    except RequestError as error:
        code = "invalid_url" if error.field == "url" else "invalid_request"
        raise LineError(code, str(error), error.field, custom_id) from None
    return LineRequest(custom_id, routed["url"], routed["body"])


def _parse_object(content: bytearray) -> dict[str, Any]:
    document = JsonDocument(content)
    try:
        content.decode()
        value = document.parse()
    except UnicodeError as error:
        raise LineError("invalid_json_line", f"the line is not UTF-8 text ({error})") from None
    except RequestError as error:
        message = str(error).replace("the body", "the line", 1).replace("at line 1 column", "at column")
        raise LineError("invalid_json_line", message) from None
    finally:
        document.free()
    if not isinstance(value, dict):
        raise LineError("invalid_json_line", "the line is not a JSON object")
    return value


class InputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self.size = os.fstat(file.fileno()).st_size

    def lines(self) -> Iterator[Line]:
        with explaining("read", self.path):
            yield from read_lines(self._file, MAX_BODY_BYTES)

    def read(self, place: Place) -> LineRequest:
        """Safe from any thread."""
        with explaining("read", self.path):
            text = os.pread(self._file.fileno(), place.size, place.offset)
        if xxhash.xxh3_64_digest(text) != place.checksum:
            raise BatchFileError(f"{self.path} was changed during the run, at or before line {place.number}")
        return parse_request(text)

    def check_format(self) -> None:
        """Refuses a file of which every line would fail for one reason."""
        head = os.pread(self._file.fileno(), _PEEK_BYTES, 0)
        tail = os.pread(self._file.fileno(), _PEEK_BYTES, max(0, self.size - _PEEK_BYTES))
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:2]:
            raise BatchFileError(f"{self.path} is UTF-16 text: save it as UTF-8")
        first_line, _, rest = trimmed(head).partition(b"\n")
        if b"}\r{" in first_line:
            raise BatchFileError(f"{self.path} ends its lines with CR alone: save it with LF or CRLF")
        is_one_bad_line = rest and first_line.rstrip().endswith(b"]")
        if first_line.startswith(b"[") and tail.rstrip().endswith(b"]") and not is_one_bad_line:
            raise BatchFileError(
                f"{self.path} is a JSON array, where JSON Lines has one object on each line: "
                "jq -c '.[]' converts it"
            )


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    with explaining("read", path):
        file = open_regular_file(path, os.O_RDONLY)
    with closing(file):
        source = InputFile(path, file)
        source.check_format()
        yield source
