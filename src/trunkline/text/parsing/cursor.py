"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator, which yields to wait for more text. The cursor gives no answer while more text could
change it, so chunk boundaries make no difference. Every pattern has a bounded length, so time is linear.
"""

from collections import deque
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

_T = TypeVar("_T")
Parsing: TypeAlias = Generator[None, None, _T]
Match: TypeAlias = "regex.Match[str]"

_SLICE_CHARS = 256


class UnreadableError(Exception):
    """The model's output is malformed or ambiguous, so it stays plain text."""


class Pattern:
    def __init__(self, source: str) -> None:
        self.whole = regex.compile(source, regex.DOTALL)
        # It never matches, so it tries every path, and matches partially if any of them runs out of text.
        self.undecided = regex.compile(f"(?:{source})(*FAIL)", regex.DOTALL)


_ANY = Pattern(".")
_NOT_SPACE = Pattern(r"\S")


class Cursor:
    def __init__(self) -> None:
        self._text = ""  # the next few hundred characters at most
        self._queue: deque[str] = deque()  # what follows them
        self._taken: list[str] = []  # since the last release
        self._closed = False
        self.is_cut = False  # whether the text was ended by a limit, and not by the model

    def feed(self, text: str) -> None:
        self._queue += _slices(text)

    def close(self, *, is_cut: bool) -> None:
        self._closed, self.is_cut = True, is_cut

    def peek(self, pattern: Pattern) -> Parsing["Match | None"]:
        while not self._has_all and pattern.undecided.match(self._text, partial=True):
            yield from self._read_more()
        return pattern.whole.match(self._text)

    def skip(self, pattern: Pattern) -> Parsing["Match | None"]:
        if found := (yield from self.peek(pattern)):
            self.take(found.end())
        return found

    def expect(self, pattern: Pattern) -> Parsing[Match]:
        if not (found := (yield from self.skip(pattern))):
            raise UnreadableError
        return found

    def until(self, pattern: Pattern, emit: Callable[[str], None] | None = None) -> Parsing["Match | None"]:
        """Consumes the text before the first match, or all if there is none. `emit` gets it as it arrives."""
        while True:
            found = pattern.whole.search(self._text)
            undecided = None if self._has_all else pattern.undecided.search(self._text, partial=True)
            if found and undecided and undecided.start() <= found.start():
                found = None
            first = found or undecided
            self.take(first.start() if first else len(self._text))
            if emit and self._taken:
                emit(self.release())
            if found or self._has_all:
                return found
            yield from self._read_more()

    def skip_space(self) -> Parsing[None]:
        yield from self.until(_NOT_SPACE)

    def at_end(self) -> Parsing[bool]:
        return not (yield from self.peek(_ANY))

    def take(self, length: int) -> None:
        """Consumes `length` characters that have already been matched."""
        while len(self._text) < length:  # after a rewind
            self._text += self._queue.popleft()
        if length:
            self._taken.append(self._text[:length])
            self._text = self._text[length:]

    def mark(self) -> int:
        """Returns a position to come back to, which is valid until the next `release`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        self._queue.extendleft(reversed(_slices(self.since(mark) + self._text)))
        self._text = ""
        del self._taken[mark:]

    def release(self) -> str:
        """Returns all that has been consumed since the last call, and forgets it."""
        taken, self._taken = "".join(self._taken), []
        return taken

    @property
    def _has_all(self) -> bool:
        return self._closed and not self._queue

    def _read_more(self) -> Parsing[None]:
        while not (self._queue or self._closed):
            yield
        if self._queue:
            self._text += self._queue.popleft()


def read_whole(text: str, read: Callable[[Cursor], Parsing[_T]]) -> _T:
    """Runs a parser on a complete text, all of which it must consume."""
    cursor = Cursor()
    cursor.feed(text)
    cursor.close(is_cut=False)
    try:
        next(read(cursor))
    except StopIteration as finished:
        if cursor._text or cursor._queue:
            raise UnreadableError from None
        result: _T = finished.value
        return result
    raise AssertionError("a closed cursor never waits")


def _slices(text: str) -> list[str]:
    return [text[start : start + _SLICE_CHARS] for start in range(0, len(text), _SLICE_CHARS)]
