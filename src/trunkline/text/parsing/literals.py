"""Reads values in JSON's, Python's or Gemma's syntax. Models mix them, so each is accepted anywhere."""

import re
import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple, TypeAlias

from trunkline.text.formats.description import PYTHON, Literals
from trunkline.text.formats.markers import GAP
from trunkline.text.parsing.cursor import Cursor, Parsing, Pattern, UnreadableError
from trunkline.text.surrogates import mend


class Unquoted(NamedTuple):
    """A number, a constant or a name, as it was written."""

    text: str


class TagText(NamedTuple):
    """A tag's text, which may stand for a value of any type."""

    text: str


Value: TypeAlias = "str | Unquoted | TagText | list[Value] | dict[str, Value]"

MAX_DEPTH = 100
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_BRACKET = Pattern(r"[{\[(]")
_SIGN = {sign: Pattern(re.escape(sign)) for sign in ",{}[]()"}
_LAST_BRACE = Pattern(rf",?{GAP}\}}")
_MORE_JSON = Pattern(r"[^<\]]")
_QUOTE = Pattern("\"{3}|'{3}|[\"']")
_IN_STRING = {quote: Pattern(rf"\\.|{quote}") for quote in ('"""', "'''", '"', "'")}
_WORD = Pattern(r"""[^\s,:(){}\[\]<>"'=]{1,512}""")
_BARE_KEY = Pattern(r"""[^\n,:(){}\[\]<>"'=]{1,128}""")
_ASSIGNMENT = Pattern("[:=]")
_AFTER_RAW_STRING = Pattern(rf"{GAP}[,:}}\]]")
_NEXT_NAME = Pattern(
    rf"{GAP}(?:,{GAP}(?P<name>[\w.-]{{1,128}}){GAP}=|,?{GAP}\){GAP}[,;]?{GAP}(?P<name>[\w.-]{{1,128}})\()"
)
_LAST_BRACKETS = Pattern(rf"{GAP},?{GAP}\){GAP}(?P<list>\])?{GAP}(?P<next>.)?")
# After a quote, these show that the model made a mistake, and not that the quote is part of the string.
_MISTAKE = Pattern(rf"""\s{{1,8}}["']|{GAP}[+,]{GAP}["']|\s{{0,8}}\w{{1,128}}=["']|,{GAP}\w{{1,128}}:""")
_KEY_BEFORE_QUOTE = re.compile(r"(?:^|[,{\s])\w+:[\s\[]*$")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_CONTROL_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\"}


class LiteralReader:
    def __init__(self, cursor: Cursor, style: Literals, names: Collection[str] = ()) -> None:
        """`names` has the names of all tools, and of this tool's parameters."""
        self._names = names
        self._cursor = cursor
        self._style = style
        self._raw_quote = _pattern_for(style.raw_quote) if style.raw_quote else None

    def arguments(self) -> Parsing[dict[str, Value]]:
        opener, closer = self._style.brackets
        yield from self._cursor.expect(_SIGN[opener])
        return (yield from self._members(closer, 0, are_keywords=self._style == PYTHON))

    def call_object(self, check: Callable[[str, Value, str], None]) -> Parsing[dict[str, Value]]:
        """Reads an object that may lack its last brace. `check` gets each member, and may raise."""
        cursor, members = self._cursor, dict[str, Value]()
        yield from cursor.expect(_SIGN["{"])
        while True:
            yield from cursor.skip_space()
            key = yield from self._key()
            start = cursor.mark()
            _add(members, key, (yield from self.value()))
            check(key, members[key], cursor.since(start).strip())
            yield from cursor.skip_space()
            if (yield from cursor.skip(_LAST_BRACE)) or not (yield from cursor.peek(_MORE_JSON)):
                return members
            yield from cursor.expect(_SIGN[","])

    def value(self, depth: int = 0, *, is_keyword: bool = False) -> Parsing[Value]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if depth > MAX_DEPTH:
            raise UnreadableError
        if bracket := (yield from cursor.skip(_BRACKET)):
            if bracket[0] == "{":
                return (yield from self._members("}", depth))
            return (yield from self._items(_CLOSERS[bracket[0]], depth))
        text = yield from self._string(is_keyword=is_keyword)
        return Unquoted((yield from cursor.expect(_WORD))[0]) if text is None else text

    def _members(self, closer: str, depth: int, *, are_keywords: bool = False) -> Parsing[dict[str, Value]]:
        members: dict[str, Value] = {}
        while (yield from self._has_more(closer, is_first=not members)):
            key = yield from self._key()
            _add(members, key, (yield from self.value(depth + 1, is_keyword=are_keywords)))
        return members

    def _items(self, closer: str, depth: int) -> Parsing[list[Value]]:
        items: list[Value] = []
        while (yield from self._has_more(closer, is_first=not items)):
            items.append((yield from self.value(depth + 1)))
        return items

    def _has_more(self, closer: str, *, is_first: bool) -> Parsing[bool]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if not (is_first or (yield from cursor.skip(_SIGN[","]))):
            yield from cursor.expect(_SIGN[closer])
            return False
        yield from cursor.skip_space()
        return not (yield from cursor.skip(_SIGN[closer]))

    def _key(self) -> Parsing[str]:
        key = yield from self._string()
        if key is None:
            key = (yield from self._cursor.expect(_BARE_KEY))[0].strip()
        yield from self._cursor.skip_space()
        yield from self._cursor.expect(_ASSIGNMENT)
        return key

    def _string(self, *, is_keyword: bool = False) -> Parsing[str | None]:
        cursor = self._cursor
        if self._raw_quote and (yield from cursor.skip(self._raw_quote)):
            return (yield from self._raw_string(self._raw_quote))
        if not (opening := (yield from cursor.skip(_QUOTE))):
            return None
        quote, start, has_inner_quotes = opening[0], cursor.mark(), False
        while True:
            yield from cursor.until(_IN_STRING[quote])
            is_quote = (yield from cursor.expect(_IN_STRING[quote]))[0] == quote
            if is_quote and (not is_keyword or (yield from self._ends_keyword(has_inner_quotes))):
                return _unescape(cursor.since(start)[: -len(quote)])
            has_inner_quotes |= is_quote

    def _ends_keyword(self, has_inner_quotes: bool) -> Parsing[bool]:
        """LFM2's templates do not escape a string's quotes, so what follows one tells whether it ends.

        A string with quotes in it may be code, which has keywords and brackets of its own.
        """
        cursor = self._cursor
        if following := (yield from cursor.peek(_NEXT_NAME)):
            return not has_inner_quotes or following["name"] in self._names
        if brackets := (yield from cursor.peek(_LAST_BRACKETS)):
            return brackets["next"] in (None, "<") or bool(brackets["list"] and not has_inner_quotes)
        if not has_inner_quotes and (yield from cursor.peek(_MISTAKE)):
            raise UnreadableError
        return False

    def _raw_string(self, quote: Pattern) -> Parsing[str]:
        cursor, pieces = self._cursor, []
        while True:
            start = cursor.mark()
            yield from cursor.until(quote)
            pieces.append(cursor.since(start))
            found = yield from cursor.expect(quote)
            if (yield from cursor.peek(_AFTER_RAW_STRING)):
                return "".join(pieces)
            if _KEY_BEFORE_QUOTE.search(pieces[-1][-160:]):  # this quote opens the next string
                raise UnreadableError
            pieces.append(found[0])


@cache
def _pattern_for(text: str) -> Pattern:
    return Pattern(re.escape(text))


def _add(members: dict[str, Value], key: str, value: Value) -> None:
    if members.setdefault(key, value) != value:
        raise UnreadableError


def _unescape(text: str) -> str:
    """A backslash that begins no escape is itself, as in `\\d`. Beside one, `\\n` is ambiguous."""
    escapes = set(_ESCAPE.findall(text))
    unknown = {each for each in escapes if len(each) == 1 and each not in "\"'/"} - _CONTROL_ESCAPES.keys()
    if unknown and not escapes.isdisjoint(_CONTROL_ESCAPES):
        raise UnreadableError

    def character(escape: re.Match[str]) -> str:
        if len(code := escape[1]) == 1:
            return escape[0] if code in unknown else _CONTROL_ESCAPES.get(code, code)
        if int(code[1:], 16) > sys.maxunicode:
            raise UnreadableError
        return chr(int(code[1:], 16))

    return mend(_ESCAPE.sub(character, text)) if escapes else text
