"""Finds the tool calls in one section of a reply.

A call is emitted only once it is complete, so that one that turns out malformed can still be emitted as text.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from trunkline.text.calls import dump
from trunkline.text.formats.description import JSON, CallFormat, Tags
from trunkline.text.formats.markers import GAP, any_of, fill, is_distinctive, literal_start, pattern_of
from trunkline.text.parsing.cursor import Cursor, Parsing, Pattern, UnreadableError, read_whole
from trunkline.text.parsing.literals import LiteralReader, Unquoted, Value
from trunkline.text.parsing.tags import TagReader
from trunkline.text.parsing.types import conform
from trunkline.text.schema import Schema
from trunkline.text.surrogates import mend

# In any format, a call may be one JSON object: models write that when a prompt shows it.
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_OTHER_KEYS = ("id", "tool_call_id", "type", "function")
_OBJECT_START = rf"""\{{{GAP}["'](?:{"|".join(_NAME_KEYS + _ARGUMENT_KEYS + _OTHER_KEYS)})["']"""
_OBJECT = Pattern(rf"{GAP}(?:\[{GAP})?{_OBJECT_START}")
# Where no opener has come first, a string that is never closed must not swallow the rest of a reply.
_NAMED_OBJECT = rf"""\{{{GAP}["']name["']{GAP}:{GAP}["'][\w.-]{{1,128}}["']"""
_MORE_MEMBERS = Pattern(rf"""{GAP},{GAP}["'](?P<key>[^\n"']{{1,128}})["']{GAP}:""")
_BRACE = Pattern(r"\{")
_AFTER_OBJECT = Pattern(rf"(?:{GAP}[}}\]]){{1,3}}")
_SEPARATOR = Pattern(rf"{GAP}[,;]")
_MORE_TEXT = Pattern(rf"{GAP}[^\s<]")


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    text: str  # all of the call, as it was written


class _CallPatterns:
    def __init__(self, form: CallFormat) -> None:
        named = form.head[form.name_index].strip()
        before, after = [*form.opening], list[str]()
        for head in form.heads:
            index = [marker.strip() for marker in head].index(named)
            before += head[:index]
            after += head[index + 1 :]
        starts = [re.escape(start) for start in map(literal_start, [*before, named]) if is_distinctive(start)]
        endings = [*form.tail, *form.closing]
        if named.startswith('{"') and any(is_distinctive(marker.strip()) for marker in endings):
            starts.append(_NAMED_OBJECT)
        elif named == "{name}":  # only what follows a bare name distinguishes it from a word
            following = [*after, *(form.arguments.opener[:1] if isinstance(form.arguments, Tags) else ())]
            if distinctive := list(filter(is_distinctive, map(literal_start, following))):
                starts.append(f"[A-Za-z0-9_-]{{1,64}}\n?{any_of(distinctive)}")
        self.start = Pattern("|".join(starts) or "(?!)")
        self.openers = Pattern(f"(?:{GAP}{any_of(before)}){{0,4}}")
        self.name = Pattern(f"{GAP}{pattern_of(named)}(?:{GAP}{any_of(after)}){{0,5}}")
        self.endings = Pattern(f"(?:{GAP}{any_of(endings)}){{0,4}}")
        # The outermost closing marker. Calls in a list have it only at the list's end.
        outer = [marker.strip() for marker in (form.closing if form.opening else form.tail)]
        self.last_ending = next((marker for marker in reversed(outer) if len(marker) > 1), "")


call_patterns = cache(_CallPatterns)


@dataclass
class CallFinder:
    """Emits a cursor's text, with each call in it as a `ParsedCall`."""

    cursor: Cursor
    form: CallFormat
    schemas: Mapping[str, Schema]
    enforced: Collection[str]  # tools whose calls are accepted only where the grammar has constrained them
    emit: Callable[[str | ParsedCall], None]

    def __post_init__(self) -> None:
        self._patterns = call_patterns(self.form)
        self._is_at_start = True
        self.is_in_call = False

    def run(self) -> Parsing[None]:
        cursor = self.cursor
        yield from cursor.skip_space()
        self.emit(cursor.release())
        yield from self._read_calls(is_open=not self.form.opener)
        while start := (yield from cursor.until(self._patterns.start, self.emit)):
            if not (yield from self._read_calls(is_open=False)):
                cursor.take(len(start[0]))

    def _read_calls(self, *, is_open: bool) -> Parsing[bool]:
        """Reads consecutive calls, and returns whether it consumed anything.

        What fails to parse is emitted as text and not read again, so a call that is quoted in it does not
        count.
        """
        cursor, has_read = self.cursor, False
        with contextlib.suppress(UnreadableError):
            while True:
                is_open = yield from self._read_call(is_open=is_open)
                has_read, self._is_at_start = True, False
                if not is_open:
                    break
                yield from cursor.skip(_SEPARATOR)
        self.is_in_call = self._is_at_start = False
        if failed := cursor.release():
            self.emit(failed)
        return has_read or bool(failed)

    def _read_call(self, *, is_open: bool) -> Parsing[bool]:
        """`is_open` says whether an earlier opener still applies. Returns the same for the next call."""
        cursor, patterns, opener = self.cursor, self._patterns, self.form.opener
        head = (yield from cursor.expect(patterns.openers))[0]
        has_opener = bool(opener) and (is_open or opener in head)
        if (yield from cursor.peek(_OBJECT)):
            name, given, text = yield from self._read_object(has_opener=has_opener)
        else:
            if not (named := (yield from cursor.peek(patterns.name))):
                raise UnreadableError
            name, head = named["name"], head + named[0]
            has_opener = has_opener or (bool(opener) and opener in head)
            if name not in self.schemas and not has_opener:
                raise UnreadableError
            cursor.take(len(named[0]))
            start = cursor.mark()
            given = yield from self._read_arguments(name)
            text = cursor.since(start).strip()
        self.is_in_call = False
        if (more := (yield from cursor.peek(_MORE_MEMBERS))) and more["key"] != "id":  # closed too soon
            raise UnreadableError
        endings = (yield from cursor.expect(patterns.endings))[0]
        is_open = is_open or has_opener
        is_closed = bool(patterns.last_ending) and patterns.last_ending in endings
        if not (is_open or is_closed or (yield from self._is_real_call(head.strip() != name, endings))):
            raise UnreadableError
        written = cursor.release()
        is_trusted = name not in self.enforced or has_opener or self._was_constrained(name, written)
        try:
            if name not in self.schemas or not is_trusted:
                raise UnreadableError
            self.emit(ParsedCall(name, _as_json(conform(given, self.schemas[name]), text), written))
        except UnreadableError:  # the calls beside it still count
            self.emit(written)
        return is_open and not is_closed

    def _was_constrained(self, name: str, written: str) -> bool:
        """In a format without an opener, the grammar applies only if the message starts with a call."""
        heads = tuple(fill("".join(head), name=name).lstrip() for head in self.form.heads)
        return self._is_at_start and not self.form.opener and written.startswith(heads)

    def _is_real_call(self, has_markers: bool, endings: str) -> Parsing[bool]:
        """Whether a call that lacks its outer markers is meant as one, and not just mentioned."""
        if not self._patterns.last_ending:
            return has_markers
        return bool(endings) and not (yield from self.cursor.peek(_MORE_TEXT))

    def _read_arguments(self, name: str) -> Parsing[dict[str, Value]]:
        self.is_in_call = True
        style, keys = self.form.arguments, self.schemas[name].keys if name in self.schemas else ()
        if isinstance(style, Tags):
            reader = TagReader(self.cursor, self.form, keys, is_exact=name in self.enforced)
            return (yield from reader.arguments())
        yield from self.cursor.skip_space()
        return (yield from LiteralReader(self.cursor, style, {*keys, *self.schemas}).arguments())

    def _read_object(self, *, has_opener: bool) -> Parsing[tuple[str, dict[str, Value], str]]:
        """Reads a call that is one JSON object. Returns its name, its arguments and their text."""
        cursor, text, self.is_in_call = self.cursor, "", True
        yield from cursor.until(_BRACE)

        def check(key: str, value: Value, value_text: str) -> None:
            """Gives up at the first sign that this is an ordinary JSON answer, so that it can stream."""
            nonlocal text
            if key in _ARGUMENT_KEYS:
                text = value_text
            elif key in _NAME_KEYS:
                if not (isinstance(value, str) and (has_opener or value in self.schemas)):
                    raise UnreadableError
            elif key not in _OTHER_KEYS or (key == "type" and value != "function"):
                raise UnreadableError

        members = yield from LiteralReader(cursor, JSON).call_object(check)
        if isinstance(function := members.get("function"), dict):
            members = function
        yield from cursor.skip(_AFTER_OBJECT)
        names = [members[key] for key in _NAME_KEYS if key in members]
        given = [members[key] for key in _ARGUMENT_KEYS if key in members]
        if len(names) != 1 or len(given) > 1 or not isinstance(names[0], str):
            raise UnreadableError
        is_bare_name = has_opener and not cursor.is_cut and members.keys() <= {*_NAME_KEYS, *_OTHER_KEYS}
        if not (given or is_bare_name):
            raise UnreadableError
        return names[0], _as_members(given[0]) if given else {}, text


def _as_members(arguments: Value) -> dict[str, Value]:
    if isinstance(arguments, str):  # as OpenAI's API has them
        return read_whole(arguments.strip() or "{}", lambda cursor: LiteralReader(cursor, JSON).arguments())
    if isinstance(arguments, Unquoted) and arguments.text in ("null", "None"):
        return {}
    if not isinstance(arguments, dict):
        raise UnreadableError
    return arguments


def _as_json(arguments: object, written: str) -> str:
    """Keeps the model's own text if it has the same value, so that the next turn hits the cache."""
    text = mend(dump(arguments))
    with contextlib.suppress(ValueError, RecursionError):
        if dump(json.loads(written)) == text:
            return written
    return text
