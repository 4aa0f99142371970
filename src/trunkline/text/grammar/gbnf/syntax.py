"""Parses GBNF into a tree for each rule."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

_LAST_CHARACTER = 0x10FFFF
_SURROGATES = range(0xD800, 0xE000)
_SPACE = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
# A rule ends where the next begins. So line breaks are free, as vLLM has them.
_RULE_HEAD = re.compile(rf"({_NAME.pattern})\s*::=")
_SEQUENCE_END = re.compile(rf"[|)]|\Z|{_RULE_HEAD.pattern}")
_CHARACTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt]|\W)|[^\\]")
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_RANGE_DASH = re.compile(r"-(?!\])")
_TOKEN = re.compile(r"(!?)(?:<\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]>|(<[^>]*>))", re.ASCII)
_REPETITION = re.compile(r"[*+?]|\{\s*(\d{1,9})\s*(?:(,)\s*(\d{1,9})?\s*)?\}", re.ASCII)
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(eq=False, slots=True)
class Characters:
    """One character, out of some ranges of code points. Each range includes its end."""

    ranges: list[tuple[int, int]]


@dataclass(eq=False, slots=True)
class Token:
    """One whole token, out of some ids such as "7,20-29", or out of all others if they begin with "^"."""

    ids: str


@dataclass(eq=False, slots=True)
class Reference:
    name: str


@dataclass(eq=False, slots=True)
class Concatenation:
    parts: "list[Node]"


@dataclass(eq=False, slots=True)
class Alternatives:
    parts: "list[Node]"


@dataclass(eq=False, slots=True)
class Repetition:
    part: "Node"
    fewest: int
    most: int | None


Node: TypeAlias = Characters | Token | Reference | Concatenation | Alternatives | Repetition
FindToken: TypeAlias = Callable[[str], int | None]  # the one token that has a spelling, if there is one


class GbnfError(Exception):
    """Says what is wrong with a grammar, and where."""


def parse_rules(text: str, find_token: FindToken) -> dict[str, Node]:
    """As in llama.cpp, a rule replaces an earlier one of the same name."""
    return _Parser(text, find_token).rules()


class _Parser:
    def __init__(self, text: str, find_token: FindToken) -> None:
        self._text = text
        self._find_token = find_token
        self._position = 0
        self._first_uses: dict[str, int] = {}

    def rules(self) -> dict[str, Node]:
        rules = {}
        self._take(_SPACE)
        while self._position < len(self._text):
            head = self._take(_RULE_HEAD) or self._fail("expected a rule, as in name ::= ...")
            rules[head[1]] = self._alternatives()
        for name, position in self._first_uses.items():
            if name not in rules:
                self._fail(f"there is no rule named {name!r}", position)
        if "root" not in rules:
            raise GbnfError("there is no rule named 'root'")
        return rules

    def _alternatives(self) -> Node:
        parts = [self._concatenation()]
        while self._skip("|"):
            parts.append(self._concatenation())
        return parts[0] if len(parts) == 1 else Alternatives(parts)

    def _concatenation(self) -> Node:
        parts = []
        self._take(_SPACE)
        while not _SEQUENCE_END.match(self._text, self._position):
            parts.append(self._with_repetitions(self._item()))
        return parts[0] if len(parts) == 1 else Concatenation(parts)

    def _item(self) -> Node:
        start = self._position
        if self._skip('"'):
            return self._literal(start)
        if self._skip("["):
            return self._character_class(start)
        if self._skip("."):
            return self._characters([(0, _LAST_CHARACTER)], start)
        if self._skip("("):
            group = self._alternatives()
            return group if self._skip(")") else self._fail("this parenthesis is not closed", start)
        if token := self._take(_TOKEN):
            is_negated, ids, spelling = token.groups()
            if spelling and (ids := self._find_token(spelling)) is None:
                self._fail("the model has no such token", start)
            return Token(f"^{ids}" if is_negated else str(ids))
        name = self._take(_NAME) or self._fail("expected a string, a class, a rule's name or a group")
        self._first_uses.setdefault(name[0], start)
        return Reference(name[0])

    def _with_repetitions(self, node: Node) -> Node:
        self._take(_SPACE)
        while found := self._take(_REPETITION):
            low, comma, high = found.groups()
            fewest, most = _COUNTS.get(found[0]) or (
                int(low),
                int(high or low) if high or not comma else None,
            )
            if most is not None and most < fewest:
                self._fail("the second count is less than the first", found.start())
            node = Concatenation([]) if most == 0 else Repetition(node, fewest, most)
            self._take(_SPACE)
        return node

    def _literal(self, start: int) -> Node:
        parts: list[Node] = []
        while not self._skip('"'):
            code = self._code_point(start)
            parts.append(self._characters([(code, code)], start))
        return parts[0] if len(parts) == 1 else Concatenation(parts)

    def _character_class(self, start: int) -> Characters:
        is_negated, ranges = self._skip("^"), []
        while not self._skip("]"):
            low = self._code_point(start)
            high = self._code_point(start) if self._take(_RANGE_DASH) else low
            if high < low:
                self._fail("a range of this class runs backwards", start)
            ranges.append((low, high))
        return self._characters(_complement(ranges) if is_negated else ranges, start)

    def _characters(self, ranges: list[tuple[int, int]], start: int) -> Characters:
        """Leaves out the code points that UTF-8 cannot encode."""
        below = [(low, min(high, _SURROGATES.start - 1)) for low, high in ranges]
        above = [(max(low, _SURROGATES.stop), min(high, _LAST_CHARACTER)) for low, high in ranges]
        encodable = [(low, high) for low, high in below + above if low <= high]
        return Characters(encodable) if encodable else self._fail("no text matches this", start)

    def _code_point(self, start: int) -> int:
        """`start` is where its string or class began."""
        if self._position == len(self._text):
            self._fail("this is not closed", start)
        found = self._take(_CHARACTER) or self._fail("GBNF has no such escape")
        if not (escaped := found[1]):
            return ord(found[0])
        return int(escaped[1:], 16) if len(escaped) > 1 else ord(_CONTROL_ESCAPES.get(escaped, escaped))

    def _skip(self, text: str) -> bool:
        if is_next := self._text.startswith(text, self._position):
            self._position += len(text)
        return is_next

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._position):
            self._position = found.end()
        return found

    def _fail(self, problem: str, position: int | None = None) -> NoReturn:
        position = self._position if position is None else position
        line = self._text.count("\n", 0, position) + 1
        excerpt = self._text[position : position + 24].partition("\n")[0]
        raise GbnfError(f"in line {line}, at {excerpt!r}: {problem}")


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, _LAST_CHARACTER)]
