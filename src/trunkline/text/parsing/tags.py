"""Reads a call's arguments in formats that put each between tags.

Nothing is escaped there, and models leave markers out. So a marker counts as markup only if what follows it
confirms that, and is otherwise part of the value.
"""

import re
from collections.abc import Collection
from functools import cache

from trunkline.text.formats.description import CallFormat, Tags
from trunkline.text.formats.markers import GAP, any_of, fill, is_distinctive, literal_start, pattern_of
from trunkline.text.parsing.cursor import Cursor, Match, Parsing, Pattern, UnreadableError
from trunkline.text.parsing.literals import MAX_DEPTH, TagText, Value

_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
_LINE_START = re.compile(r"\r?\n[ \t]*\Z")
_DAMAGED_CLOSER_CHARS = 6  # a value that ends with this much of a closer has a damaged one
_EMPTY_LINE = Pattern(r"\n\n")
# What is left of an opener that has lost a piece, such as `path</arg_key>` or `<parameter path>`.
_DAMAGED_OPENER = Pattern(
    rf'{GAP}(?:[^\w\n]{{0,2}}(?:\w{{1,16}}[ =:"]{{1,2}}){{0,2}})(?P<key>\w{{1,128}})"?[<>]'
)


class _TagPatterns:
    def __init__(self, form: CallFormat, tags: Tags) -> None:
        first, *rest = tags.opener
        opener = pattern_of(first) + (f"(?:{GAP}{any_of(rest)}){{1,{len(rest)}}}" if rest else "")
        closer, ending = pattern_of(tags.closer), any_of([*form.tail, *form.closing])
        named = form.head[: form.name_index + 1]
        named = named[-1:] if is_distinctive(literal_start(named[-1])) else named[-2:]
        call = GAP.join(map(pattern_of, named))
        before_call = any_of([*form.opening, *form.head[: form.name_index + 1 - len(named)]])
        self.opener, self.next_opener = Pattern(opener), Pattern(GAP + opener)
        self.closer, self.exact_closer = Pattern(closer), Pattern(re.escape(tags.padding[1]) + closer)
        self.rest_of_opener = Pattern(f"(?:{GAP}{any_of(rest)}){{{len(rest) or 1}}}")
        self.padding = Pattern(rf"\r?{re.escape(tags.padding[0])}" if tags.padding[0] else "")
        self.endings = Pattern(f"(?:{GAP}{ending}){{1,4}}")
        self.next_call = Pattern(f"(?:{GAP}{before_call}){{0,3}}{GAP}{call}")
        self.marker = Pattern(f"(?P<call>{call})|(?P<ending>{ending})|(?P<closer>{closer})|{opener}")


tag_patterns = cache(_TagPatterns)


class TagReader:
    """Reads from after a call's head to before its tail."""

    def __init__(self, cursor: Cursor, form: CallFormat, keys: Collection[str], *, is_exact: bool) -> None:
        """`keys` are the tool's parameters. `is_exact` says that a grammar constrained the call."""
        assert isinstance(form.arguments, Tags)
        self._cursor = cursor
        self._tags = form.arguments
        self._patterns = tag_patterns(form, self._tags)
        self._keys = keys
        self._is_exact = is_exact
        self._seen: set[str] = set()
        self._padding = ""  # the white space that the model put after the last opener

    def arguments(self) -> Parsing[dict[str, Value]]:
        cursor, patterns, arguments = self._cursor, self._patterns, dict[str, Value]()
        while not (yield from cursor.peek(patterns.next_call)) and (opener := (yield from self._open())):
            if (key := _key_of(opener)) in self._seen:
                raise UnreadableError
            self._seen.add(key)
            arguments[key] = yield from self._value(opener, 0)
        if not ((yield from cursor.peek(patterns.endings)) or (yield from cursor.peek(patterns.next_call))):
            yield from cursor.skip_space()
            if cursor.is_cut or not arguments or not (yield from cursor.at_end()):
                raise UnreadableError
        return arguments

    def _open(self) -> Parsing["Match | None"]:
        if opener := (yield from self._cursor.skip(self._patterns.next_opener)):
            padding = yield from self._cursor.skip(self._patterns.padding)
            self._padding = padding[0] if padding else ""
        return opener

    def _value(self, opener: Match, depth: int) -> Parsing[Value]:
        key = _key_of(opener)
        if self._tags.nested and (yield from self._cursor.peek(self._patterns.opener)):
            return (yield from self._children(key, depth))
        text = yield from (self._exact_text(key) if self._is_exact or depth else self._text(key))
        if self._tags.cdata and (wrapped := _CDATA.fullmatch(text)):
            return wrapped[1]
        attributes = opener.groupdict()
        is_string = attributes.get("is_string") == "true" or attributes.get("type") == "string"
        return text if is_string else TagText(text)

    def _children(self, key: str, depth: int) -> Parsing[Value]:
        children = []
        while depth < MAX_DEPTH and (opener := (yield from self._open())):
            children.append((_key_of(opener), (yield from self._value(opener, depth + 1))))
        if _key_of((yield from self._cursor.expect(self._patterns.closer))) != key:
            raise UnreadableError
        if all(name == "item" for name, _ in children):
            return [value for _, value in children]
        if len(members := dict(children)) < len(children):
            raise UnreadableError
        return members

    def _exact_text(self, key: str) -> Parsing[str]:
        cursor, start = self._cursor, self._cursor.mark()
        while True:
            yield from cursor.until(self._patterns.exact_closer)
            closer = yield from cursor.expect(self._patterns.exact_closer)
            if _key_of(closer) in ("", key):
                return cursor.since(start)[: -len(closer[0])]

    def _text(self, key: str) -> Parsing[str]:
        """Reads a value's text, and its closer if it has one."""
        cursor, patterns, pieces = self._cursor, self._patterns, list[str]()
        # Calls and tags that the value itself has opened, as when it describes this format.
        open_calls = 0
        open_tags: list[bool] = []  # for each, whether it stands where an argument's own opener would
        while True:
            start = cursor.mark()
            if not (marker := (yield from cursor.until(patterns.marker))):
                raise UnreadableError
            pieces.append(cursor.since(start))
            start = cursor.mark()
            if marker["ending"] and not open_calls and (yield from self._call_ends(has_closer=False)):
                return self._without_closer(pieces, key)
            cursor.take(len(marker[0]))
            if marker["call"]:
                open_calls += bool((yield from cursor.peek(patterns.next_opener)))
            elif marker["ending"] and open_calls:
                yield from cursor.skip(patterns.endings)
                open_calls -= 1
            elif marker["ending"] or open_calls or (marker["closer"] and _key_of(marker) not in ("", key)):
                pass
            elif marker["closer"] and (yield from self._value_ends(is_nested=bool(open_tags))):
                if any(open_tags):  # that was either an argument after a missing closer, or the value's
                    raise UnreadableError
                return self._unpadded("".join(pieces))
            elif marker["closer"]:
                del open_tags[-1:]
            elif self._is_expected(_key_of(marker)) and (
                not self._padding or _LINE_START.search(pieces[-1][-65:])
            ):
                cursor.rewind(start)
                return self._without_closer(pieces, key)
            else:
                open_tags.append((yield from self._looks_like_an_argument(pieces[-1])))
            pieces.append(cursor.since(start))

    def _unpadded(self, text: str) -> str:
        """A model may indent its tags, and the value between them alike."""
        line_end = _LINE_START.search(text[-65:]) if self._padding else None
        if line_end and (indent := line_end[0].lstrip("\r\n")):
            return "\n".join(line.removeprefix(indent) for line in text[: -len(line_end[0])].split("\n"))
        return text.removesuffix(self._padding or self._tags.padding[1])

    def _without_closer(self, pieces: list[str], key: str) -> str:
        """Accepts a value that lacks its closer, unless it contains markup, whole or damaged."""
        text, *more = pieces
        closer = fill(self._tags.closer, key=key).strip()
        remains = [closer[:length] for length in range(_DAMAGED_CLOSER_CHARS, len(closer))]
        remains += [closer[-length:] for length in range(_DAMAGED_CLOSER_CHARS, len(closer))]
        remains += [f"</{key}>", *(marker.strip() for marker in self._tags.opener)]
        if more or text.rstrip().endswith(tuple(remains)):
            raise UnreadableError
        if "\n" not in self._tags.closer:
            return text
        line_end = _LINE_START.search(text[-65:])
        text = text[: -len(line_end[0])] if line_end else text
        # After a value of one line, an empty one is more likely the closer's.
        return text if "\n" in text[:-1] else text.removesuffix("\n")

    def _is_expected(self, key: str) -> bool:
        return key not in self._seen and (key in self._keys or not self._keys)

    def _looks_like_an_argument(self, before: str) -> Parsing[bool]:
        """Whether the opener just read has several markers, or a line of its own as arguments have."""
        if len(self._tags.opener) > 1:
            return True
        has_own_line = "\n" in self._tags.closer and _LINE_START.search(before[-65:])
        return bool(has_own_line and (yield from self._cursor.peek(self._patterns.padding)))

    def _value_ends(self, *, is_nested: bool) -> Parsing[bool]:
        """Whether the closer just read is the value's own."""
        cursor = self._cursor
        if (yield from cursor.peek(self._patterns.next_call)):
            return True
        if opener := (yield from cursor.peek(self._patterns.next_opener)):
            return self._is_expected(_key_of(opener)) or not is_nested
        damaged = yield from cursor.peek(_DAMAGED_OPENER)
        is_damaged = damaged and damaged["key"] in self._keys and damaged["key"] not in self._seen
        if not is_nested and (is_damaged or (yield from cursor.peek(self._patterns.rest_of_opener))):
            raise UnreadableError
        if (yield from self._call_ends(has_closer=True)):
            return True
        if self._padding and not is_nested and (yield from cursor.peek(_EMPTY_LINE)):
            raise UnreadableError  # an opener is missing there
        return False

    def _call_ends(self, *, has_closer: bool) -> Parsing[bool]:
        """Looks ahead. Text may follow a call, but a stray closer in it shows that it was still the value."""
        cursor, patterns, start = self._cursor, self._patterns, self._cursor.mark()
        endings = yield from cursor.skip(patterns.endings)
        yield from cursor.skip_space()
        if (yield from cursor.at_end()):
            ends = has_closer or not cursor.is_cut
        elif (yield from cursor.peek(patterns.next_call)):
            ends = True
        elif endings and has_closer:
            while (marker := (yield from cursor.until(patterns.marker))) and marker["ending"]:
                cursor.take(len(marker[0]))
            ends = not (marker and marker["closer"])
        else:
            ends = False
        cursor.rewind(start)
        return ends


def _key_of(marker: Match) -> str:
    return (marker.groupdict().get("key") or "").strip()
