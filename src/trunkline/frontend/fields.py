"""Kinds of field. One declaration both checks a caller's value and describes it in the OpenAPI spec."""

import itertools
import re
import reprlib
from array import array
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from trunkline.errors import RequestError
from trunkline.text.surrogates import has_surrogates, mend

INT32_MAX = 2**31 - 1
# No other thread runs during one call of a built-in, so a long value is checked in slices of this length.
_SLICE = 2**16
_MAX_FREE_VALUES, _MAX_FREE_CHARS = 2**17, 2**23
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = r"^\s*([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdSMHD]?)\s*$"


class FieldType(NamedTuple):
    check: Callable[[Any, str], Any]  # (value, the field's name) to the clean value; raises RequestError
    schema: dict[str, Any] | None  # None if every value is refused


class _ShortRepr(reprlib.Repr):
    def repr_dict(self, value: dict[Any, Any], level: int) -> str:
        """The base class would sort all of its keys first."""
        return super().repr_dict(dict(itertools.islice(value.items(), self.maxdict + 1)), level)


def refuse(name: str, expected: str, value: Any) -> NoReturn:
    try:
        shown = _ShortRepr().repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits
        shown = "a huge number"
    raise RequestError(f"{name or 'the body'} must be {expected}, not {shown}", name or None)


def _is_number_within(value: Any, low: float, high: float) -> bool:
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(low <= value <= high)  # NaN fails every comparison


def integer(low: int, high: int = INT32_MAX) -> FieldType:
    def check(value: Any, name: str) -> int:
        if not _is_number_within(value, low, high) or value != int(value):
            refuse(name, f"an integer from {low} to {high}", value)
        return int(value)

    return FieldType(check, {"type": "integer", "minimum": low, "maximum": high})


def number(low: float, high: float) -> FieldType:
    def check(value: Any, name: str) -> float:
        if not _is_number_within(value, low, high):
            refuse(name, f"a number from {low} to {high}", value)
        return float(value)

    return FieldType(check, {"type": "number", "minimum": low, "maximum": high})


def string(shortest: int = 0, longest: int | None = None) -> FieldType:
    def check(value: Any, name: str) -> str:
        if not isinstance(value, str):
            refuse(name, "a string", value)
        if longest is not None and not shortest <= len(value) <= longest:
            refuse(name, f"{shortest} to {longest} characters long", value)
        if has_surrogates(value):
            refuse(name, "valid Unicode, without lone surrogates", value)
        return str(value)

    bounds = {} if longest is None else {"minLength": shortest, "maxLength": longest}
    return FieldType(check, {"type": "string", **bounds})


def matching(pattern: str, expected: str) -> FieldType:
    def check(value: Any, name: str) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            refuse(name, expected, value)
        return value

    return FieldType(check, {"type": "string", "pattern": f"^{pattern}$"})


def one_of(*choices: str) -> FieldType:
    def check(value: Any, name: str) -> str:
        if value not in choices:
            refuse(name, " or ".join(map(repr, choices)), value)
        return str(value)

    return FieldType(check, {"type": "string", "enum": list(choices)})


def list_of(kind: FieldType, shortest: int, longest: int) -> FieldType:
    def check(value: Any, name: str) -> list[Any]:
        if not isinstance(value, list | tuple) or not shortest <= len(value) <= longest:
            refuse(name, f"a list of {shortest} to {longest} items", value)
        return [kind.check(item, f"{name}[{index}]") for index, item in enumerate(value)]

    return FieldType(
        check, {"type": "array", "items": kind.schema, "minItems": shortest, "maxItems": longest}
    )


def object_of(most_keys: int) -> FieldType:
    def check(value: Any, name: str) -> Any:
        if len(_check_object(value, name)) > most_keys:
            raise RequestError(f"{name} has {len(value)} entries, past the limit of {most_keys}", name)
        return value

    return FieldType(check, {"type": "object", "maxProperties": most_keys})


def string_or(text: FieldType, other: FieldType) -> FieldType:
    def check(value: Any, name: str) -> Any:
        return (text if isinstance(value, str) else other).check(value, name)

    return FieldType(check, {"anyOf": [text.schema, other.schema]})


def boolean_or(other: FieldType) -> FieldType:
    def check(value: Any, name: str) -> Any:
        return value if isinstance(value, bool) else other.check(value, name)

    return FieldType(check, {"anyOf": [{"type": "boolean"}, other.schema]})


def record(fields: Mapping[str, FieldType], required: Collection[str] = ()) -> FieldType:
    """An object, checked into a dict of the known fields that are present. Null counts as absent."""

    def check(value: Any, name: str) -> dict[str, Any]:
        if not isinstance(value, dict | Mapping):  # the first is far quicker to test
            refuse(name, "an object", value)
        scope = f"{name}." if name else ""
        checked = {
            key: kind.check(value[key], scope + key)
            for key, kind in fields.items()
            if value.get(key) is not None
        }
        for key in required:
            if key not in checked:
                raise RequestError(f"{scope}{key} is required", scope + key)
        return checked

    properties = {
        key: kind.schema if key in required else _or_null(kind.schema) for key, kind in fields.items()
    }
    return FieldType(check, {"type": "object", "properties": properties, "required": list(required)})


def _or_null(schema: dict[str, Any] | None) -> dict[str, Any]:
    return {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]} if schema else {"type": "null"}


def with_either(first: str, second: str, kind: FieldType) -> FieldType:
    """A record that must have exactly one of two fields."""

    def check(value: Any, name: str) -> Any:
        checked = kind.check(value, name)
        if (first in checked) == (second in checked):
            raise RequestError(f"give either {first} or {second}", first)
        return checked

    given = [{"required": [key], "properties": {key: {"not": {"type": "null"}}}} for key in (first, second)]
    return FieldType(check, {**(kind.schema or {}), "oneOf": given})


def variant(key: str, kinds: Mapping[str, FieldType], default: str | None = None) -> FieldType:
    """An object whose `key` says of which kind it is."""
    tag = record({key: one_of(*kinds)}, [] if default else [key])

    def check(value: Any, name: str) -> Any:
        return kinds[tag.check(value, name).get(key, default)].check(value, name)

    def describe(name: str, schema: dict[str, Any]) -> dict[str, Any]:
        own = record({key: one_of(name)}, [] if name == default else [key]).schema
        assert own is not None
        properties = {**schema.get("properties", {}), **own["properties"]}
        return {
            **schema,
            "properties": properties,
            "required": sorted({*schema.get("required", ()), *own["required"]}),
        }

    return FieldType(
        check, {"anyOf": [describe(name, kind.schema) for name, kind in kinds.items() if kind.schema]}
    )


def open_variant(kinds: Mapping[str, FieldType], *, other: FieldType, untyped: FieldType) -> FieldType:
    """An object whose "type" may be one of `kinds`, any `other`, or absent."""

    def check(value: Any, name: str) -> Any:
        if (tag := _check_object(value, name).get("type")) is None:
            return untyped.check(value, name)
        return kinds.get(_check_text(tag, f"{name}.type"), other).check(value, name)

    def describe(kind: FieldType, tag: Any) -> dict[str, Any]:
        schema = kind.schema or {}
        properties, required = schema.get("properties", {}), schema.get("required", ())
        return {**schema, "properties": {**properties, "type": tag}, "required": sorted({*required, "type"})}

    tags: dict[int, list[str]] = {}  # those of one kind are described together
    for tag, kind in kinds.items():
        if kind.schema:
            tags.setdefault(id(kind), []).append(tag)
    known = [describe(kinds[names[0]], one_of(*names).schema) for names in tags.values()]
    return FieldType(check, {"anyOf": [*known, describe(other, {"type": "string"}), untyped.schema]})


def converted(kind: FieldType, convert: Callable[[Any], Any]) -> FieldType:
    return FieldType(lambda value, name: convert(kind.check(value, name)), kind.schema)


def refuse_unsupported(name: str) -> NoReturn:
    raise RequestError(f"{name} is not supported here, and ignoring it would change the answer", name)


def unsupported(*harmless: Any, or_if: Callable[[Any], bool] | None = None) -> FieldType:
    """A field that would change the answer, unless it has one of these values or `or_if` holds of it."""

    def check(value: Any, name: str) -> None:
        if value not in harmless and not (or_if and or_if(value)):
            refuse_unsupported(name)

    # Python takes true and false for 1 and 0, and JSON does not.
    values = [each for each in harmless if each not in (0, 1)] + [
        each for each in (0, 1, False, True) if each in harmless
    ]
    return FieldType(check, {"enum": values, "description": "Not supported."} if values else None)


def _check_boolean(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def _check_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    return mend(str(value))


def _check_object(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        refuse(name, "an object", value)
    return value


def _check_token_ids(value: Any, name: str) -> "array[int]":
    if not isinstance(value, Collection) or isinstance(value, str | bytes | Mapping):
        refuse(name, "a list of token ids", value)
    tokens = array("i")
    try:
        items = iter(value)
        while ids := list(itertools.islice(items, _SLICE)):
            if bool in set(map(type, ids)):
                raise TypeError
            tokens.fromlist(ids)
    except (TypeError, OverflowError):
        refuse(name, "a list of token ids", value)
    return tokens


def check_free_json(value: Any, name: str) -> Any:
    """Bounds a value of any shape that is kept as it is, since it is written out and freed in one call."""
    values, chars, unread = 0, 0, [value]
    while unread and chars <= _MAX_FREE_CHARS:
        item = unread.pop()
        if isinstance(item, str):
            chars += len(item)
        elif isinstance(item, list | tuple | dict):
            if (values := values + len(item)) > _MAX_FREE_VALUES:
                raise RequestError(f"{name} is too long: the limit is {_MAX_FREE_VALUES} values", name)
            unread += [*item, *item.values()] if isinstance(item, dict) else item
    if chars > _MAX_FREE_CHARS:
        raise RequestError(f"{name} is too long: the limit is {_MAX_FREE_CHARS} characters", name)
    return value


def _check_duration(value: str, name: str) -> float:
    match = re.match(_DURATION, value) if len(value) < _SLICE else None
    if match is None:
        refuse(name, "seconds, or a duration such as '5m' or '1h'", value)
    return float(match[1]) * _SECONDS_BY_UNIT[match[2].lower()]


SECONDS = number(0, INT32_MAX)
DURATION = string_or(FieldType(_check_duration, {"type": "string", "pattern": _DURATION}), SECONDS)
BOOLEAN = FieldType(_check_boolean, {"type": "boolean"})
OBJECT = FieldType(_check_object, {"type": "object"})
FREE_OBJECT = FieldType(lambda value, name: check_free_json(_check_object(value, name), name), OBJECT.schema)
STRING = string()
TEXT = FieldType(_check_text, STRING.schema)  # of a chat, where a lone surrogate is mended and not refused
TOKEN_IDS = FieldType(_check_token_ids, {"type": "array", "items": {"type": "integer", "minimum": 0}})
