"""Collects the rules of one grammar in llguidance's Lark syntax. Methods return expressions."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.formats.markers import PLACEHOLDER

MAX_GRAMMAR_CHARS = 2**18
ANYTHING = "/(?s:.*)/"
# Where only one text is allowed, llguidance forces the tokenizer's own tokens, so the next turn hits the
# cache. But it tokenizes all of that text again at every step, so large grammars turn forcing off.
NO_FORCING = '%llguidance {"no_forcing": true}\n'

# White space is fixed: a small model cannot get stuck writing it, and templates write the same.
_JSON_STYLE = {"whitespace_flexible": False}
_SPACED = {"item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_SMALL_GRAMMAR_CHARS = 2**14
# With these, a short schema can stand for a huge grammar, or leave no choice for megabytes of text.
_MAY_EXPAND = re.compile(r'"(\$ref|\w+Of|pattern\w*|minItems|minProperties)": |"additionalProperties": \{')
_PLACEHOLDER_PATTERNS = {"id": "/[A-Za-z0-9]{9}/", "index": "/[0-9]{1,4}/"}


class GrammarRules:
    def __init__(self, marker_tokens: Mapping[str, int], field: str) -> None:
        """`field` is the request field that errors name."""
        self._tokens = marker_tokens
        spellings = sorted(marker_tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._field = field
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._name_count = 0
        self._chars = 0
        self.may_expand = False  # set by callers, as `_MAY_EXPAND` detects it in JSON schemas

    def finish(self, start: str) -> str:
        grammar = "\n".join([f"start: {start}", *self._lines])
        may_be_large = len(grammar) > _SMALL_GRAMMAR_CHARS or self.may_expand or _MAY_EXPAND.search(grammar)
        return NO_FORCING + grammar if may_be_large else grammar

    def new_name(self) -> str:
        self._name_count += 1
        return f"rule_{self._name_count}"

    def define(self, head: str, body: str) -> None:
        self._chars += len(body)
        if self._chars > MAX_GRAMMAR_CHARS:
            message = f"{self._field} has over {MAX_GRAMMAR_CHARS} characters of schema to enforce"
            raise RequestError(message, self._field)
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str) -> str:
        return self._named(body, str.lower)

    def terminal(self, body: str) -> str:
        """One lexeme, in which `&` and `~` are allowed."""
        return self._named(body, str.upper)

    def _named(self, body: str, case: Callable[[str], str], attributes: str = "") -> str:
        key = body, case("name") + attributes
        if key not in self._names:
            self._names[key] = case(self.new_name())
            self.define(self._names[key] + attributes, body)
        return self._names[key]

    def json(self, schema: Any, *, strict: bool = True, compact: bool = False) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        style = _JSON_STYLE | ({} if compact else _SPACED) | ({} if strict else _LENIENT)
        # Piece by piece, since `json.dumps` would hold the GIL for all of a huge schema.
        text, room = "%json ", MAX_GRAMMAR_CHARS - self._chars
        try:
            for piece in json.JSONEncoder().iterencode({**schema, "x-guidance": style}):
                text += piece
                if len(text) > room:
                    break
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{self._field} has a schema that is not JSON: {error}", self._field) from None
        return self.rule(text)

    def marker(self, marker: str) -> str:
        """The model fills in ids and indices. Special tokens go by id, as llguidance ignores their text."""
        pieces = PLACEHOLDER.split(marker)
        pieces[::2] = map(self._literal, pieces[::2])
        pieces[1::2] = [_PLACEHOLDER_PATTERNS.get(name) or quote(f"{{{name}}}") for name in pieces[1::2]]
        return " ".join(filter(None, pieces)) or '""'

    def text_through(self, marker: str) -> str:
        """Any text up to and including the first `marker`, whether written as its token or spelled out."""
        spelled = self._named(f"{ANYTHING} {quote(marker)}", str.lower, "[lazy]")
        before, *others = self._token.split(marker, maxsplit=1)
        if not others:
            return spelled
        text = self.terminal(f"{ANYTHING} {quote(before)}")
        return self.rule(f"{spelled} | {text} {self._literal(''.join(others))}")

    def matching_through(self, pattern: str, marker: str) -> str:
        """Text that matches a terminal's `pattern` and does not contain `marker`, followed by `marker`."""
        before, *others = self._token.split(marker, maxsplit=1)
        # One lexeme, since the lexer would not give back the start of the marker.
        has_marker = f"{ANYTHING} {quote(marker.strip())} {ANYTHING}"
        text = self.terminal(f"({pattern} & ~({has_marker})) {quote(before)}")
        return f"{text} {self._literal(''.join(others))}"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._token.split(text))
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in self._tokens else quote(piece) for piece in pieces
        )


def unenforceable(field: str, problem: str, *, is_schema: bool = True) -> RequestError:
    subject = f"{field} has a schema that" if is_schema else field
    return RequestError(f"{subject} cannot be enforced: {problem}", field)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark has no bare DEL


def either(*expressions: str) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"
