"""Sorts a reply into reasoning, text and tool calls as it arrives. How it is cut up makes no difference."""

import re
import secrets
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from trunkline.text.calls import BRACES_IN_HEAD, Call, CallFormat, Schemas, dump

THINK, END_THINK = "<think>", "</think>"

Kind: TypeAlias = Literal["reasoning", "text", "call"]
Thinking: TypeAlias = Literal["no", "maybe", "begun"]  # "begun" if the prompt ends with the opening marker
_Steps: TypeAlias = Generator[None, None, None]  # each yield waits for more text


class Part(NamedTuple):
    """A stretch of a reply. A call's text is its arguments, and all of its parts have one `id`."""

    kind: Kind
    text: str
    name: str = ""
    id: str = ""


@dataclass(frozen=True)
class Syntax:
    """What to look for in a reply."""

    thinking: Thinking = "no"
    calls: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    parallel: bool = True
    marker_tokens: Mapping[str, int] = field(default_factory=dict)  # the markers that are single tokens


def merge(parts: list[Part]) -> list[Part]:
    if len(parts) < 2:  # as for most streamed chunks
        return parts
    runs = groupby(parts, lambda part: (part.kind, part.name, part.id))
    return [Part(kind, "".join(part.text for part in run), name, id) for (kind, name, id), run in runs]


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def as_message(parts: list[Part]) -> dict[str, Any]:
    """The reply as the next turn will hold it."""
    optional = {
        "reasoning_content": text_of(parts, "reasoning"),
        "tool_calls": [Call(part.id, part.name, part.text) for part in merge(parts) if part.kind == "call"],
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": "assistant", "content": text_of(parts, "text"), **present}


class ReplyParser:
    """White space beside a marker is the template's, and is dropped. A call that cannot be read is text."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._text = ""  # not yet sorted
        self._ended = False
        self._parts: list[Part] = []
        self._steps = self._parse()
        self.is_thinking = False
        self.call_count = 0
        self.done = False  # also once the only call that is allowed is whole

    def add(self, text: str, *, last: bool = False) -> list[Part]:
        self._text += text
        self._ended = last
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _parse(self) -> _Steps:
        thinking, calls = self._syntax.thinking, self._syntax.calls
        if thinking == "begun" or (thinking == "maybe" and (yield from self._begins_with(THINK))):
            self.is_thinking = True
            self._text = self._text.lstrip().removeprefix(THINK)
            yield from self._skip_space()
            yield from self._pass_until(END_THINK, "reasoning")
            self.is_thinking = False
            yield from self._skip_space()
        if calls and not calls.opener and (yield from self._begins_with("{")):
            yield from self._read_calls(calls)
        while calls and calls.opener and self._may_go_on:
            if not (yield from self._pass_until(calls.opener, "text")):
                break
            yield from self._read_calls(calls)
        while self._may_go_on:
            self._emit("text", len(self._text))
            if self._ended:
                break
            yield
        self.done = True

    @property
    def _may_go_on(self) -> bool:
        return self._syntax.parallel or not self.call_count

    def _emit(self, kind: Kind, length: int, *call: str) -> None:
        if length:
            self._parts.append(Part(kind, self._text[:length], *call))
            self._text = self._text[length:]

    def _wait_for(self, is_news: Callable[[str], object]) -> _Steps:
        """Sets the text aside until a piece comes that matters, or each token would have it read again."""
        pieces = [self._text]
        while True:
            self._text = ""
            yield
            pieces.append(self._text)
            if self._ended or is_news(self._text):
                break
        self._text = "".join(pieces)

    def _begins_with(self, marker: str) -> Generator[None, None, bool]:
        while len(text := self._text.lstrip()) < len(marker) and marker.startswith(text) and not self._ended:
            yield from self._wait_for(str.strip)
        return text.startswith(marker)

    def _skip_space(self) -> _Steps:
        if not self._text.strip() and not self._ended:
            yield from self._wait_for(str.strip)
        self._text = self._text.lstrip()

    def _pass_until(self, marker: str, kind: Kind) -> Generator[None, None, bool]:
        """Emits what precedes `marker`, and takes the marker away. False if it never comes."""
        while (start := self._text.find(marker)) < 0:
            if self._ended:
                self._emit(kind, len(self._text))
                return False
            self._emit(kind, len(self._text[: _start_of_partial(self._text, marker)].rstrip()))
            yield from self._wait_for(str.strip if self._text.isspace() else bool)
        self._emit(kind, len(self._text[:start].rstrip()))
        self._text = self._text.lstrip().removeprefix(marker)
        return True

    def _read_calls(self, calls: CallFormat) -> _Steps:
        """From after the opener to after the closer."""
        before = self.call_count
        while True:
            if calls.head and self._may_go_on and (head := calls.head.match(self._text)):
                self._text = self._text[head.end() :]
                yield from self._pass_arguments(self._begin_call(head[1]), calls.closer)
            elif self._ended or (calls.closer and calls.closer in self._text):
                break
            else:
                yield from self._wait_in_call(calls)
        body, closer, rest = self._text.partition(calls.closer) if calls.closer else (self._text, "", "")
        streamed = self.call_count > before
        body = calls.leftover(body) if streamed else body
        found = calls.read(body, self._syntax.schemas)
        for name, arguments in found:
            if self._may_go_on:
                self._parts.append(Part("call", dump(arguments), *self._begin_call(name)))
        if not found and not streamed:
            self._parts.append(Part("text", calls.opener + body + closer))
        elif not found and self._may_go_on and not calls.closer.startswith(body):
            self._parts.append(Part("text", body))
        self._text = rest
        if self.call_count > before and self._may_go_on:
            yield from self._skip_space()

    def _wait_in_call(self, calls: CallFormat) -> _Steps:
        """For the closer, or a brace that may end a head."""
        may_be_head = calls.head is not None and self._text.count("{") < BRACES_IN_HEAD
        ending = self._text[-len(calls.closer) :] if calls.closer else ""

        def is_news(piece: str) -> bool:
            nonlocal ending
            if calls.closer:
                ending = ending[-len(calls.closer) :] + piece
                if calls.closer in ending:
                    return True
            return may_be_head and "{" in piece

        yield from self._wait_for(is_news)

    def _begin_call(self, name: str) -> tuple[str, str]:
        self.call_count += 1
        return name, f"call_{secrets.token_hex(12)}"

    def _pass_arguments(self, call: tuple[str, str], closer: str) -> _Steps:
        """Emits a JSON object as far as its closing brace, or a closer if the model forgets the brace."""
        significant = re.compile(r'\\.?|["{}<]', re.DOTALL)
        depth, quoted = 0, False
        while True:
            safe = len(self._text)
            for found in significant.finditer(self._text):
                piece, start = found[0], found.start()
                if piece == '"':
                    quoted = not quoted
                elif piece == "\\" and not self._ended:
                    safe = start
                elif not quoted:
                    depth += (piece == "{") - (piece == "}")
                    if depth == 0 or (closer and piece == "<"):
                        self._emit("call", start + (depth == 0), *call)
                        return
            self._emit("call", safe, *call)
            if self._ended:
                return
            yield


def _start_of_partial(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts; `len(text)` if there is none."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
