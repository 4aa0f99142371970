"""Gives each argument the type that its schema asks for, where that keeps what the model meant."""

import contextlib
import json
import math
import re
from typing import Any

from trunkline.text.calls import dump
from trunkline.text.formats.description import JSON
from trunkline.text.parsing.cursor import UnreadableError, read_whole
from trunkline.text.parsing.literals import MAX_DEPTH, LiteralReader, TagText, Unquoted, Value
from trunkline.text.schema import Schema, type_of

_ANYTHING = Schema.of({})
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?P<point>\.[0-9]*)?|(?P<fraction>\.[0-9]+))(?P<power>[eE][-+]?[0-9]+)?")
_MAX_DIGITS = 512
_EMPTY: dict[str, Any] = {"array": list, "object": dict, "null": lambda: None}


def conform(value: "Value | bool | None", schema: Schema, depth: int = 0) -> Any:
    """Only types are checked, since a value that is out of range is still what the model meant."""
    types = schema.types
    if depth > MAX_DEPTH:
        raise UnreadableError
    if isinstance(value, Unquoted):
        return _conform_unquoted(value.text, schema)
    if value is None or isinstance(value, bool):  # as `json` reads them
        return _conform_unquoted(dump(value), schema)
    if isinstance(value, TagText):
        return _conform_text(value.text, schema, depth)
    if isinstance(value, str):
        return value if not types or "string" in types else _conform_text(value, schema, depth)
    if types and type_of(value) not in types:
        if "string" not in types:
            raise UnreadableError
        return dump(conform(value, _ANYTHING, depth))  # as for the content of a JSON file
    if isinstance(value, list):
        return [conform(item, schema.item(index), depth + 1) for index, item in enumerate(value)]
    strings = {key: _text_of(item) for key, item in value.items() if isinstance(item, str | TagText)}
    schema = schema.narrowed_by(strings)
    return {key: conform(item, schema.member(key), depth + 1) for key, item in value.items()}


def _conform_unquoted(text: str, schema: Schema) -> Any:
    """Null is accepted anywhere, since models write it for an optional argument. A bare name is refused."""
    value = _scalar(text, schema)
    if value is None or _fits(value, schema):
        return value
    if "string" not in schema.types:
        raise UnreadableError
    return text


def _conform_text(text: str, schema: Schema, depth: int) -> Any:
    types, stripped = schema.types, text.strip()
    for spelling in (text, stripped):
        if spelling in schema.listed_strings:
            return spelling
    if types == {"string"}:
        return text
    if types and "string" not in types:
        if not stripped and (kind := next((each for each in _EMPTY if each in types), None)):
            return _EMPTY[kind]()
        return conform(_literal_in(stripped), schema, depth + 1)
    # A string is allowed, so only what is clearly not a string is converted.
    with contextlib.suppress(UnreadableError):
        literal = _literal_in(stripped) if stripped.startswith(("[", "{")) else Unquoted(stripped)
        if isinstance(literal, Unquoted):
            value = _scalar(literal.text, schema)
            is_canonical = stripped in (dump(value), repr(value))
            if _fits(value, schema) and (is_canonical or not schema.takes_any_string):
                return value
        elif _fits(literal, schema):
            return conform(literal, schema, depth + 1)
    return text


def _scalar(text: str, schema: Schema) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if not (number := _NUMBER.fullmatch(text)) or len(text) > _MAX_DIGITS:
        raise UnreadableError
    if not any(number.groups()):
        return int(text)
    if not math.isfinite(value := float(text)):
        raise UnreadableError
    is_whole = value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole and "integer" in schema.types and "number" not in schema.types else value


def _fits(value: Any, schema: Schema) -> bool:
    kind, types = type_of(value), schema.types
    return not types or kind in types or (kind == "integer" and "number" in types)


def _text_of(value: str | TagText) -> str:
    return value if isinstance(value, str) else value.text


def _literal_in(text: str) -> Value:
    with contextlib.suppress(ValueError, RecursionError):  # far quicker, and a value may be long
        value: Value = json.loads(
            text, strict=False, parse_int=Unquoted, parse_float=Unquoted, parse_constant=Unquoted
        )
        return value
    return read_whole(text, lambda cursor: LiteralReader(cursor, JSON).value())
