"""Writes the llguidance grammar that holds a reply to a JSON schema, or to calls of its tools."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.calls import CallFormat, PythonFormat, XmlFormat, types_of
from trunkline.text.rehearsal import rehearse, rehearse_apart
from trunkline.text.reply import END_THINK, THINK, Syntax

MAX_GRAMMAR_CHARS = 2**18
# No choice of white space: a small model cannot lose itself in it, and templates write the same.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_ANYTHING = r"(?s:.*)"
_MODEST_CHARS = 2**14
# With these, a short schema can stand for a huge grammar, or leave no choice for megabytes of text.
_MULTIPLIES = re.compile(r'"(\$ref|\w+Of|pattern\w*|minItems|minProperties)": |"additionalProperties": \{')
# Where there is no choice, llguidance holds a model to the tokenizer's own tokens, which the next turn will
# hit. But it tokenizes all of that text again at every step, and without a limit.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def find_problem(grammar: str) -> str:
    """Empty if a grammar without marker tokens can be enforced."""
    problem = rehearse_apart(grammar) if grammar.startswith(_NO_FORCING) else rehearse(grammar)
    return re.sub(r"^at \d+\(\d+\): ", "", problem)[:250]


class GrammarWriter:
    """Methods return Lark expressions. Errors blame `field`."""

    def __init__(self, syntax: Syntax, field: str) -> None:
        self._syntax = syntax
        self._field = field
        self._rules: list[str] = []
        self._chars = 0

    def finish(self, answer: str) -> str:
        """The grammar of a reply that may reason freely, and then gives `answer`."""
        if self._syntax.thinking != "no":
            thought = rf"{self._text_through(END_THINK)} /\n{{1,2}}/?"
            begun = self._syntax.thinking == "begun"
            answer = f"{thought} ({answer})" if begun else f"({self._literal(THINK)} {thought})? ({answer})"
        grammar = "\n".join([f"start: {answer}", *self._rules])
        is_modest = len(grammar) <= _MODEST_CHARS and not _MULTIPLIES.search(grammar)
        return grammar if is_modest else _NO_FORCING + grammar

    def json(self, schema: Any, *, strict: bool = True) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        style = _JSON_STYLE if strict else _JSON_STYLE | _LENIENT
        given = schema if isinstance(schema, Mapping) else {}
        # Piece by piece: `json.dumps` would write all of a huge schema, while no other thread runs.
        text, room = "%json ", MAX_GRAMMAR_CHARS - self._chars
        try:
            for piece in json.JSONEncoder().iterencode({**given, "x-guidance": style}):
                text += piece
                if len(text) > room:
                    break
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{self._field} has a schema that is not JSON: {error}", self._field) from None
        return self._rule(text)

    def calls(self, names: Collection[str], strict: Collection[str], *, optional: bool = False) -> str:
        """Calls of the named tools. If `optional`, any text may come before them or instead."""
        calls = self._syntax.calls
        assert calls is not None
        before, between, after = calls.call
        named = self._rule(
            " | ".join(
                f"{self._literal(name + between)} {self._arguments(calls, name, name in strict)}"
                for name in names
            )
        )
        others = ""
        if self._syntax.parallel and calls.separator is not None:
            others = f"({self._literal(calls.separator + before)} {named} {self._literal(after)})*"
        rest = f"{named} {self._literal(after)} {others} {self._literal(calls.around[1])}"
        opening = calls.around[0] + before
        if not optional:
            return f"{self._literal(opening)} {rest}"
        if not calls.opener:
            return rf"{self._literal(opening)} {rest} | /\s{{0,8}}[^{{\s]{_ANYTHING}/"
        opened = self._literal(opening.removeprefix(calls.opener))
        return f"{self._text_through(calls.opener)} {opened} {rest} | /{_ANYTHING}/"

    def _arguments(self, calls: CallFormat, name: str, strict: bool) -> str:
        schema = self._syntax.schemas[name]
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        if not isinstance(calls, XmlFormat | PythonFormat):
            # JSON Schema allows any other key by default, which no tool means.
            closed = {"additionalProperties": False} if schema.keys() <= {"type"} or properties else {}
            return self.json({"type": "object", **closed, **schema}, strict=strict)
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        separator = '", "' if isinstance(calls, PythonFormat) else ""
        first = later = '""'  # the arguments from here on, when none has been written and when some have
        for key, value in reversed(properties.items()):
            value = shared | value if isinstance(value, dict) else shared
            argument = self._rule(f"{self._argument(calls, key, value, strict)} {later}")
            first = argument if key in required else self._rule(f"{argument} | {first}")
            later = self._rule(f"{separator} {argument}" + ("" if key in required else f" | {later}"))
        return first

    def _argument(self, calls: CallFormat, key: str, schema: Mapping[str, Any], strict: bool) -> str:
        if isinstance(calls, PythonFormat):
            return f"{self._literal(key + '=')} {self.json(schema, strict=strict)}"
        opening, closing = self._literal(f"<parameter={key}>\n"), "\n</parameter>\n"
        if "string" not in types_of(schema):
            return f"{opening} {self.json(schema, strict=strict)} {self._literal(closing)}"
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices and isinstance(choices, list):
            return f"{opening} ({' | '.join(self._literal(f'{choice}{closing}') for choice in choices)})"
        return f"{opening} {self._text_through(closing)}"

    def _text_through(self, marker: str) -> str:
        if marker in self._syntax.marker_tokens:
            return f"/{_ANYTHING}/ {self._literal(marker)}"
        return self._rule(f"/{_ANYTHING}/ {json.dumps(marker)}", "[lazy]")

    def _literal(self, text: str) -> str:
        """llguidance never matches a special token by its spelling."""
        tokens = self._syntax.marker_tokens
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(
            f"<[{tokens[piece]}]>" if piece in tokens else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )

    def _rule(self, body: str, attributes: str = "") -> str:
        self._chars += len(body)
        if self._chars > MAX_GRAMMAR_CHARS:
            message = f"{self._field} has over {MAX_GRAMMAR_CHARS} characters of schema to enforce"
            raise RequestError(message, self._field)
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name
