"""Parses a large JSON document, and frees it, in pieces.

One call of a parser holds the GIL, and so does freeing one list: for the largest body, every stream would
stand still for a second. So the document is cut at its commas, and the parser gets one short run of items at
a time. It still validates every byte but those commas and the colons and brackets beside them, so the result
is the same.
"""

import codecs
import contextlib
import gc
import sys
from collections import deque
from typing import Any, ClassVar, NoReturn

import numpy as np
import pydantic_core

from trunkline.errors import RequestError
from trunkline.text.surrogates import mend_escapes

PIECE_BYTES = 2**17  # a few milliseconds' worth
WHOLE_BYTES = 2**20  # a document up to this size is one piece
_MAX_CONTAINERS = 2**20  # parsed, a body of empty lists takes twenty times its size
_MAX_KEYS = 2**20  # an object grows in one step
_MAX_DEPTH = 200  # the parser's own limit
_COLON = 255  # marks a colon in `_separators`
_LONGEST_ESCAPE = len(rb"\ud83d\ude00")
_SPACE = b" \t\r\n"
_DEPTH_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))  # as int8


class JsonDocument:
    """Call `free` after the last use of what `parse` returned."""

    # Large documents not yet freed. The collector walks their integers, though they take no memory blocks.
    large: ClassVar[set["JsonDocument"]] = set()

    def __init__(self, text: bytearray) -> None:
        self._text = text
        self._separators = bytearray()  # for each byte: a comma's depth, `_COLON`, or else 0
        # Containers that were parsed in several pieces, outermost first, with each piece's number of items.
        self._containers: deque[tuple[list[Any] | dict[str, Any], list[int]]] = deque()

    def parse(self) -> Any:
        mended = mend_escapes(self._text)
        body = self._parse()
        if mended:
            check_mended(body)
        return body

    def _parse(self) -> Any:
        start, end = len(codecs.BOM_UTF8) * self._text.startswith(codecs.BOM_UTF8), len(self._text)
        if end <= WHOLE_BYTES:
            return self._piece(start, end)
        self.large.add(self)
        self._find_separators()
        return self._value(start, end, depth=1)

    def free(self) -> None:
        while self._containers:
            container, lengths = self._containers.popleft()
            if sys.getrefcount(container) > 2:  # more than this variable and the argument: a request uses it
                continue
            if isinstance(container, dict):
                while container:
                    container.popitem()
            else:
                for length in reversed(lengths):
                    del container[-length:]
        self.large.discard(self)

    def _find_separators(self) -> None:
        start = depth = containers = keys = 0
        in_string = False
        while start < len(self._text):
            block = self._text[start : start + PIECE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
            if block.endswith(b"\\") and len(block) > 1:  # it goes with the byte that it escapes
                del block[-1]
            start += len(block)
            if in_string and b'"' not in block:
                self._separators += bytes(len(block))
                continue
            codes = np.frombuffer(block, np.uint8)
            outside = np.logical_xor.accumulate(codes == ord('"')) == in_string
            steps = np.frombuffer(block.translate(_DEPTH_STEPS), np.int8) * outside
            depths = depth + np.cumsum(steps, dtype=np.int32)
            commas, colons = ((codes == ord(sign)) & outside for sign in ",:")
            self._separators += (depths.astype(np.uint8) * commas + np.uint8(_COLON) * colons).tobytes()
            depth, in_string = int(depths[-1]), not outside[-1]
            containers += int(np.count_nonzero(steps == 1))
            keys += int(np.count_nonzero(colons))
            if depths.max() > _MAX_DEPTH:
                raise RequestError(f"the body is nested more than {_MAX_DEPTH} levels deep")
            if containers > _MAX_CONTAINERS:
                raise RequestError(f"the body has more than {_MAX_CONTAINERS} opening brackets")
            if keys > _MAX_KEYS:
                raise RequestError(f"the body has more than {_MAX_KEYS} keys")

    def _value(self, start: int, end: int, depth: int) -> Any:
        """`depth` is the nesting depth of the value's own commas, if it has any."""
        start, end = self._without_space(start, end)
        if end - start <= PIECE_BYTES:
            return self._piece(start, end)
        delimiters = bytes([self._text[start], self._text[end - 1]])
        if delimiters == b'""':
            return self._string(start + 1, end - 1)
        if delimiters not in (b"[]", b"{}"):
            _refuse("a value is not closed, or something follows it", start)
        return self._container(*self._without_space(start + 1, end - 1), depth, delimiters)

    def _container(self, start: int, end: int, depth: int, brackets: bytes) -> Any:
        is_list = brackets == b"[]"
        container: Any = [] if is_list else {}
        if start == end:
            return container
        add = container.extend if is_list else container.update
        lengths: list[int] = []
        self._containers.append((container, lengths))
        while start <= end:
            reach = start + PIECE_BYTES
            cut = end if end <= reach else self._separators.rfind(depth, start, reach)
            if cut >= 0:
                items = self._piece(start, cut, brackets)
            else:  # one long item
                cut = self._separators.find(depth, reach, end)
                cut = end if cut < 0 else cut
                items = [self._value(start, cut, depth + 1)] if is_list else self._member(start, cut, depth)
            if not items:
                _refuse("a comma has no item beside it", start)
            add(items)
            lengths.append(len(items))
            start = cut + 1
            gc.collect(1)  # ages the container while it is short, since young ones are walked repeatedly
        return container

    def _member(self, start: int, end: int, depth: int) -> dict[str, Any]:
        colon = self._separators.find(_COLON, start, end)
        if colon < 0 or not isinstance(key := self._value(start, colon, depth + 1), str):
            _refuse("a key and a colon are missing", start)
        return {key: self._value(colon + 1, end, depth + 1)}

    def _string(self, start: int, end: int) -> str:
        pieces = []
        while end - start > PIECE_BYTES:
            piece, start = self._string_piece(start)
            pieces.append(piece)
        return "".join([*pieces, self._piece(start, end, b'""')])

    def _string_piece(self, start: int) -> tuple[str, int]:
        """The parser refuses a piece that ends inside a character or an escape, so we try a byte less."""
        earliest = start + PIECE_BYTES - _LONGEST_ESCAPE
        for cut in range(start + PIECE_BYTES, earliest, -1):
            with contextlib.suppress(RequestError):
                return self._piece(start, cut, b'""'), cut
        return self._piece(start, earliest, b'""'), earliest

    def _piece(self, start: int, end: int, delimiters: bytes = b"") -> Any:
        try:
            # Unlike the standard parser, this one refuses lone surrogates, and nesting that would overflow.
            return pydantic_core.from_json(delimiters[:1] + self._text[start:end] + delimiters[1:])
        except ValueError as error:
            _refuse(str(error), start)

    def _without_space(self, start: int, end: int) -> tuple[int, int]:
        while start < end and self._text[start] in _SPACE:
            head = self._text[start : min(start + 4096, end)]
            start += len(head) - len(head.lstrip(_SPACE))
        while start < end and self._text[end - 1] in _SPACE:
            tail = self._text[max(start, end - 4096) : end]
            end -= len(tail) - len(tail.rstrip(_SPACE))
        return start, end


def check_mended(body: Any) -> None:
    """For a body in which `mend_escapes` has replaced lone surrogates."""
    if not _may_be_mended(body):
        raise RequestError("the body has a lone surrogate outside a chat's text, which is not valid Unicode")


def _may_be_mended(body: Any) -> bool:
    """Only a chat may be mended, since its client cannot fix its history. Two salts must never become one."""
    if not isinstance(body, dict) or not (body.get("messages") or body.get("input")):
        return False
    return not (isinstance(salt := body.get("cache_salt"), str) and "\ufffd" in salt)


def _refuse(problem: str, start: int) -> NoReturn:
    where = f", counted from byte {start}" if start else ""
    raise RequestError(f"the body is not valid JSON: {problem}{where}") from None
