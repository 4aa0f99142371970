"""Reads a GGUF file's header: its metadata, and where its tensors lie. Every count in it is distrusted."""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from trunkline.errors import StartupError
from trunkline.sources.gguf.types import TENSOR_TYPES

MAGIC = b"GGUF"
# Several times what the largest published models need.
_MAX_HEADER_BYTES = 128 * 2**20
_MAX_ITEMS = 2**22  # in all arrays together
_MAX_KEYS = _MAX_TENSORS = 2**15
_MAX_NAME_BYTES = 512
_MAX_DIMENSIONS = 4
_MAX_ALIGNMENT = 2**21

# The types of metadata by their numbers in the file. Scalars are given as `struct` codes.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    format: str  # a key of kernels.formats.FORMATS
    path: Path
    start: int  # bytes from the start of the file
    size: int  # in bytes


class _Encoded(NamedTuple):
    kind: int
    items: int | None  # None unless it is an array
    data: bytes


class Metadata(Mapping[str, Any]):
    """A value is decoded each time that it is asked for, so an unread vocabulary costs little.

    Values are numbers, bools, strings, or lists of one of these.
    """

    def __init__(self, path: Path, encoded: dict[str, _Encoded]) -> None:
        self._path, self._encoded = path, encoded

    def __getitem__(self, key: str) -> Any:
        kind, items, data = self._encoded[key]
        try:
            if kind == _STRING:
                values = _decode_strings(data)
            else:
                values = [value for (value,) in struct.iter_unpack("<" + _SCALARS[kind], data)]
        except UnicodeError:
            raise StartupError(f"{self._path} is damaged: {key!r} is not UTF-8 text") from None
        return values[0] if items is None else values

    def __contains__(self, key: object) -> bool:
        return key in self._encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)


class Header(NamedTuple):
    metadata: Mapping[str, Any]
    tensors: dict[str, TensorInfo]


def is_gguf(path: Path) -> bool:
    return _first_bytes(path).startswith(MAGIC)


def read_header(path: Path) -> Header:
    """Also checks that the file is long enough to hold its tensors."""
    if not is_gguf(path):
        raise StartupError(f"{path} is not a GGUF file: {_why_not_gguf(_first_bytes(path))}")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).header()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _why_not_gguf(start: bytes) -> str:
    """Names what a failed download usually leaves."""
    if not start:
        return "it is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` in its folder to get the file itself."
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page. Download the file itself, or name it as OWNER/REPOSITORY:TAG."
    return "it does not begin with the letters GGUF"


def _decode_strings(data: bytes) -> list[str]:
    strings, end, read_length = [], 0, _LENGTH.unpack_from
    while end < len(data):
        start = end + _LENGTH.size
        end = start + read_length(data, end)[0]
        strings.append(data[start:end].decode())
    return strings


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._position = len(MAGIC)
        self._items_left = _MAX_ITEMS

    def header(self) -> Header:
        self._check_version(self._number("I"))
        tensor_count, key_count = self._count("tensors", _MAX_TENSORS), self._count("keys", _MAX_KEYS)
        encoded: dict[str, _Encoded] = {}
        for _ in range(key_count):
            key = self._new_name(encoded)
            encoded[key] = self._value(key)
        metadata = Metadata(self._path, encoded)
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name)
        return Header(metadata, self._place(tensors, metadata.get("general.alignment", 32)))

    def _check_version(self, version: int) -> None:
        if version and not version & 0xFFFF:
            raise StartupError(f"{self._path} is a big-endian GGUF file: get the little-endian one")
        if version not in (2, 3):
            raise StartupError(f"{self._path} has GGUF version {version}; Trunkline reads versions 2 and 3")

    def _value(self, key: str) -> _Encoded:
        kind, items = self._number("I"), None
        if kind == _ARRAY:
            kind = self._number("I")
            items = self._count("array items", self._items_left)
            self._items_left -= items
        start, count = self._position, 1 if items is None else items
        if kind == _STRING:
            self._skip_strings(count)
        elif kind in _SCALARS:
            self._advance(count * struct.calcsize("<" + _SCALARS[kind]))
        else:
            self._damaged(f"{key!r} holds " + ("nested arrays" if kind == _ARRAY else f"unknown type {kind}"))
        return _Encoded(kind, items, self._data[start : self._position])

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has half a million strings, so this loop checks its bounds only once."""
        data, end, read_length = self._data, self._position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + read_length(data, end)[0]
        except (struct.error, OverflowError):  # the next length lies past the end of the file
            end += 8
        self._advance(end - self._position)

    def _tensor(self, name: str) -> TensorInfo:
        """Its `start` counts from the end of the header, for now."""
        if not 0 < (dimensions := self._number("I")) <= _MAX_DIMENSIONS:
            self._damaged(f"tensor {name!r} has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        kind, offset = self._number("I"), self._number("Q")
        if kind not in TENSOR_TYPES:
            raise StartupError(
                f"{self._path} has tensor {name!r} in type {kind}, which Trunkline does not know: "
                "get the model in another quantization, such as Q4_K_M"
            )
        format, block_weights, block_bytes = TENSOR_TYPES[kind]
        if not 0 < math.prod(shape) < 2**48 or shape[-1] % block_weights:
            self._damaged(f"tensor {name!r} of type {format} has shape {shape}")
        size = math.prod(shape) // block_weights * block_bytes
        return TensorInfo(shape, format, self._path, offset, size)

    def _place(self, tensors: dict[str, TensorInfo], alignment: Any) -> dict[str, TensorInfo]:
        if type(alignment) is not int or not 4 <= alignment <= _MAX_ALIGNMENT or alignment.bit_count() != 1:
            self._damaged(f"its alignment is {alignment!r:.40}")
        first, end = self._position + -self._position % alignment, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
            if tensor.start % alignment or tensor.start < end:
                self._damaged(f"tensor {name!r} is misaligned, or overlaps another")
            end = tensor.start + tensor.size
        if tensors and first + end > len(self._data):
            self._cut_off(f"its tensors need {first + end:,}")
        return {name: tensor._replace(start=first + tensor.start) for name, tensor in tensors.items()}

    def _new_name(self, seen: Mapping[str, Any]) -> str:
        start = self._advance(self._count("bytes in a name", _MAX_NAME_BYTES))
        try:
            name = self._data[start : self._position].decode()
        except UnicodeError:
            self._damaged("a name in it is not UTF-8 text")
        if name in seen:
            self._damaged(f"it has {name!r} twice")
        return name

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            self._damaged(f"it claims {count:,} {what}, where the limit is {most:,}")
        return count

    def _number(self, code: str) -> int:
        start = self._advance(struct.calcsize("<" + code))
        return int(struct.unpack_from("<" + code, self._data, start)[0])

    def _advance(self, size: int) -> int:
        """Returns the position from before."""
        start = self._position
        self._position += size
        if self._position > _MAX_HEADER_BYTES:
            self._damaged(f"its header claims to be over the limit of {_MAX_HEADER_BYTES // 2**20} MiB")
        if self._position > len(self._data):
            self._cut_off("its header is longer")
        return start

    def _damaged(self, reason: str) -> NoReturn:
        raise StartupError(f"{self._path} is damaged: {reason}") from None

    def _cut_off(self, reason: str) -> NoReturn:
        raise StartupError(
            f"{self._path} is cut off: it has {len(self._data):,} bytes, and {reason}. Download it again."
        )
