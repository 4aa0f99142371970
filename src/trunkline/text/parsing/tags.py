"""Reads arguments that lie between tags.

Nothing is escaped there, and models leave markers out. So a marker is taken for markup only where what
follows it bears that out, and is otherwise part of the value.
"""

import re
from collections.abc import Collection
from functools import cache

from trunkline.text.formats.description import (
    GAP,
    CallFormat,
    Tags,
    any_of,
    is_distinctive,
    literal_start,
    pattern_of,
)
from trunkline.text.parsing.cursor import Cursor, Match, Pattern, Reading, UnreadableError
from trunkline.text.parsing.literals import MAX_DEPTH, Bare, Value

_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
# What is left of an opener that has lost a piece, such as `path</arg_key>` or `<parameter path>`.
_DAMAGED_OPENER = Pattern(
    rf'{GAP}(?:[^\w\n]{{0,2}}(?:\w{{1,16}}[ =:"]{{1,2}}){{0,2}})(?P<key>\w{{1,128}})"?[<>]'
)


class _Patterns:
    def __init__(self, form: CallFormat, tags: Tags) -> None:
        first, *rest = tags.opener
        opener = pattern_of(first) + (f"(?:{GAP}{any_of(rest)}){{1,{len(rest)}}}" if rest else "")
        closer, ending = pattern_of(tags.closer), any_of([*form.tail, *form.closing])
        named = form.head[: form.name_place + 1]
        named = named[-1:] if is_distinctive(literal_start(named[-1])) else named[-2:]
        call = GAP.join(map(pattern_of, named))
        before_call = any_of([*form.opening, *form.head[: form.name_place + 1 - len(named)]])
        self.opener, self.next_opener = Pattern(opener), Pattern(GAP + opener)
        self.closer, self.exact_closer = Pattern(closer), Pattern(re.escape(tags.padding[1]) + closer)
        self.rest_of_opener = Pattern(f"(?:{GAP}{any_of(rest)}){{{len(rest) or 1}}}")
        self.padding = Pattern(re.escape(tags.padding[0]))
        self.endings = Pattern(f"(?:{GAP}{ending}){{1,4}}")
        self.next_call = Pattern(f"(?:{GAP}{before_call}){{0,3}}{GAP}{call}")
        self.marker = Pattern(f"(?P<call>{call})|(?P<ending>{ending})|(?P<closer>{closer})|{opener}")


tag_patterns = cache(_Patterns)


class TagReader:
    """Reads from after a call's head to before its tail."""

    def __init__(
        self,
        cursor: Cursor,
        form: CallFormat,
        keys: Collection[str],
        names: Collection[str],
        *,
        is_exact: bool,
    ) -> None:
        """`keys` are the tool's parameters, and `names` the tools. An exact call was held to a grammar."""
        assert isinstance(form.arguments, Tags)
        self._cursor = cursor
        self._tags = form.arguments
        self._patterns = tag_patterns(form, self._tags)
        self._last_ending = [*form.tail, *form.closing][-1].strip()
        self._keys, self._names = keys, names
        self._is_exact = is_exact
        self._seen: set[str] = set()

    def arguments(self) -> Reading[dict[str, Value]]:
        cursor, arguments = self._cursor, dict[str, Value]()
        while not (yield from self._call_follows()) and (opener := (yield from self._open())):
            if opener["key"] in self._seen:
                raise UnreadableError
            self._seen.add(opener["key"])
            arguments[opener["key"]] = yield from self._value(opener, 0)
        if not (yield from cursor.peek(self._patterns.endings)) and not (yield from self._call_follows()):
            yield from cursor.skip_space()
            if cursor.is_cut or not arguments or not (yield from cursor.at_end()):
                raise UnreadableError
        return arguments

    def _open(self) -> Reading["Match | None"]:
        if opener := (yield from self._cursor.skip(self._patterns.next_opener)):
            yield from self._cursor.skip(self._patterns.padding)
        return opener

    def _value(self, opener: Match, depth: int) -> Reading[Value]:
        if self._tags.nested and (yield from self._cursor.peek(self._patterns.opener)):
            return (yield from self._children(opener["key"], depth))
        exact = self._is_exact or depth
        text = yield from (self._exact_text(opener["key"]) if exact else self._text(opener["key"]))
        if self._tags.cdata and (wrapped := _CDATA.fullmatch(text)):
            return wrapped[1]
        said = opener.groupdict()
        return text if said.get("is_string") == "true" or said.get("type") == "string" else Bare(text)

    def _children(self, key: str, depth: int) -> Reading[Value]:
        children = []
        while depth < MAX_DEPTH and (opener := (yield from self._open())):
            children.append((opener["key"], (yield from self._value(opener, depth + 1))))
        if (yield from self._cursor.expect(self._patterns.closer))["key"] != key:
            raise UnreadableError
        if all(name == "item" for name, _ in children):
            return [value for _, value in children]
        if len(members := dict(children)) < len(children):
            raise UnreadableError
        return members

    def _exact_text(self, key: str) -> Reading[str]:
        cursor, start = self._cursor, self._cursor.mark()
        while True:
            yield from cursor.until(self._patterns.exact_closer)
            closer = yield from cursor.expect(self._patterns.exact_closer)
            if closer.groupdict().get("key", key) == key:
                return cursor.since(start)[: -len(closer[0])]

    def _text(self, key: str) -> Reading[str]:
        """Takes the value's closer too, if it has one."""
        cursor, patterns, pieces = self._cursor, self._patterns, list[str]()
        open_tags = open_calls = 0  # that the value itself holds, as when it describes this format
        while True:
            start = cursor.mark()
            marker = yield from cursor.until(patterns.marker)
            pieces.append(cursor.since(start))
            if marker is None:
                break
            start = cursor.mark()
            if marker["ending"] and not open_calls and (yield from self._call_ends(has_closer=False)):
                break
            cursor.take(len(marker[0]))
            if marker["call"]:
                open_calls += bool((yield from cursor.peek(patterns.next_opener)))
            elif marker["ending"]:
                if open_calls:
                    yield from cursor.skip(patterns.endings)
                    open_calls -= 1
            elif open_calls or (marker["closer"] and marker["key"] not in (None, key)):
                pass
            elif marker["closer"]:
                if (yield from self._value_ends(open_tags)):
                    break
                open_tags = max(open_tags - 1, 0)
            elif self._is_due(marker["key"]) and pieces[-1].endswith(self._tags.padding[1]):
                cursor.rewind(start)
                break
            else:
                open_tags += 1
            pieces.append(cursor.since(start))
        text = "".join(pieces)
        if marker and marker["closer"]:
            return text.removesuffix(self._tags.padding[1])
        if (
            len(pieces) > 1
        ):  # with its closer missing, one of the markers in it may have been markup after all
            raise UnreadableError
        gap = self._tags.closer[len(self._tags.closer.rstrip()) :]  # that follows the closer which is missing
        return text.removesuffix(self._tags.padding[1] or gap)

    def _is_due(self, key: str) -> bool:
        return key not in self._seen and (key in self._keys or not self._keys)

    def _value_ends(self, open_tags: int) -> Reading[bool]:
        """Whether the closer just taken is the value's own."""
        cursor = self._cursor
        if (yield from self._call_follows()):
            return True
        if opener := (yield from cursor.peek(self._patterns.next_opener)):
            return self._is_due(opener["key"]) or not open_tags
        if not open_tags and (yield from cursor.peek(self._patterns.rest_of_opener)):
            raise UnreadableError
        damaged = yield from cursor.peek(_DAMAGED_OPENER)
        if damaged and not open_tags and damaged["key"] in self._keys and damaged["key"] not in self._seen:
            raise UnreadableError
        return (yield from self._call_ends(has_closer=True))

    def _call_ends(self, *, has_closer: bool) -> Reading[bool]:
        """Looks ahead. Text may follow a call, but if that has a marker which closes, it was the value's."""
        cursor, patterns, start = self._cursor, self._patterns, self._cursor.mark()
        endings = yield from cursor.skip(patterns.endings)
        yield from cursor.skip_space()
        if (yield from cursor.at_end()):
            ends = has_closer or not cursor.is_cut
        elif (yield from self._call_follows()):
            ends = True
        elif endings and (has_closer or endings[0].endswith(self._last_ending)):
            marker = yield from cursor.until(patterns.marker)
            ends = marker["name"] in self._names if marker else has_closer or not cursor.is_cut
        else:
            ends = False
        cursor.rewind(start)
        return ends

    def _call_follows(self) -> Reading[bool]:
        call = yield from self._cursor.peek(self._patterns.next_call)
        return bool(call and call["name"] in self._names)
