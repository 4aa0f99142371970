"""Field types: each both validates a JSON value and describes it in /openapi.json.

They are not pydantic's, whose validation of a large body is one call that holds the GIL and stalls every
stream, and whose error paths name union members that the client never wrote. Other modules import this one as
`ft`.
"""

import itertools
import math
import re
import reprlib
from array import array
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from trunkline.errors import RequestError
from trunkline.text.surrogates import has_surrogates, mend

INT32_MAX = 2**31 - 1
# A call of a built-in holds the GIL, so a long value is checked in slices of this length.
_SLICE = 2**16
_MAX_JSON_VALUES, _MAX_JSON_CHARS = 2**17, 2**23
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = r"^\s*([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdSMHD]?)\s*$"


class FieldType(NamedTuple):
    check: Callable[[Any, str], Any]  # takes the value and its path; raises RequestError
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


def satisfying(accepts: Callable[[Any], bool], expected: str, **schema: Any) -> FieldType:
    """Takes a value as it is, if `accepts` does. `expected` says what it must be, for the error."""

    def check(value: Any, name: str) -> Any:
        if not accepts(value):
            refuse(name, expected, value)
        return value

    return FieldType(check, schema)


def one_of(*choices: str) -> FieldType:
    expected = " or ".join(map(repr, choices))
    return satisfying(lambda value: value in choices, expected, type="string", enum=list(choices))


def matching(pattern: str, expected: str) -> FieldType:
    def matches(value: Any) -> bool:
        return isinstance(value, str) and bool(re.fullmatch(pattern, value))

    return satisfying(matches, expected, type="string", pattern=f"^{pattern}$")


def list_of(kind: FieldType, shortest: int = 0, longest: int = INT32_MAX) -> FieldType:
    def check(value: Any, name: str) -> list[Any]:
        if not isinstance(value, list | tuple) or not shortest <= len(value) <= longest:
            refuse(name, f"a list of {shortest} to {longest} items", value)
        return [kind.check(item, f"{name}[{index}]") for index, item in enumerate(value)]

    bounds = {"minItems": shortest, "maxItems": longest} if longest < INT32_MAX else {}
    return FieldType(check, {"type": "array", "items": kind.schema, **bounds})


def at_most(limit: int, kind: FieldType, **schema: Any) -> FieldType:
    """Limits the number of entries in a value of `kind`. `schema` has keywords to add to its description."""

    def check(value: Any, name: str) -> Any:
        if len(checked := kind.check(value, name)) > limit:
            raise RequestError(f"{name} has {len(checked)} entries, past the limit of {limit}", name)
        return checked

    return FieldType(check, {**(kind.schema or {}), **schema})


def string_or(text: FieldType, other: FieldType) -> FieldType:
    def check(value: Any, name: str) -> Any:
        return (text if isinstance(value, str) else other).check(value, name)

    return FieldType(check, {"anyOf": [text.schema, other.schema]})


def any_of(*kinds: FieldType) -> FieldType:
    """Describes alternatives. Whoever reads the value must check it as one of them."""
    options = [option for kind in kinds if kind.schema for option in kind.schema.get("anyOf", [kind.schema])]
    return FieldType(lambda value, _: value, {"anyOf": options} if len(options) > 1 else options[0])


def nullable(kind: FieldType) -> FieldType:
    return any_of(kind, NULL)


def record(fields: Mapping[str, FieldType], required: Collection[str] = ()) -> FieldType:
    """An object. Its check returns a dict of the known fields that are present and not null."""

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

    properties = {key: (kind if key in required else nullable(kind)).schema for key, kind in fields.items()}
    return FieldType(check, {"type": "object", "properties": properties, "required": list(required)})


def reply(optional: Collection[str] = (), /, **fields: FieldType) -> FieldType:
    """An object that the server writes. It has all of its `fields`, except perhaps the `optional` ones."""
    properties = {key: kind.schema for key, kind in fields.items()}
    required = [key for key in fields if key not in optional]
    return FieldType(record(fields).check, {"type": "object", "properties": properties, "required": required})


def with_either(first: str, second: str, kind: FieldType) -> FieldType:
    """A record that must have exactly one of two fields."""

    def check(value: Any, name: str) -> Any:
        checked = kind.check(value, name)
        if (first in checked) == (second in checked):
            raise RequestError(f"give either {first} or {second}", first)
        return checked

    given = [{"required": [key], "properties": {key: {"not": {"type": "null"}}}} for key in (first, second)]
    return FieldType(check, {**(kind.schema or {}), "oneOf": given})


def tagged_union(kinds: Mapping[str, FieldType], default: str | None = None) -> FieldType:
    """An object whose "type" selects one of `kinds`. With a `default`, the "type" may be left out."""
    tag = record({"type": one_of(*kinds)}, [] if default else ["type"])

    def check(value: Any, name: str) -> Any:
        return kinds[tag.check(value, name).get("type", default)].check(value, name)

    options = [_tagged_schema(kind, one_of(name), is_default=name == default) for name, kind in kinds.items()]
    return FieldType(check, {"anyOf": options})


def open_tagged_union(kinds: Mapping[str, FieldType], *, other: FieldType, untyped: FieldType) -> FieldType:
    """As `tagged_union`, but an unknown "type" selects `other`, and a missing one `untyped`."""

    def check(value: Any, name: str) -> Any:
        if (tag := OBJECT.check(value, name).get("type")) is None:
            return untyped.check(value, name)
        return kinds.get(_check_text(tag, f"{name}.type"), other).check(value, name)

    tags: dict[int, list[str]] = {}  # tags that share a field type are described together
    for tag, kind in kinds.items():
        if kind.schema:
            tags.setdefault(id(kind), []).append(tag)
    known = [_tagged_schema(kinds[names[0]], one_of(*names)) for names in tags.values()]
    return FieldType(check, {"anyOf": [*known, _tagged_schema(other, STRING), untyped.schema]})


def _tagged_schema(kind: FieldType, tag: FieldType, *, is_default: bool = False) -> dict[str, Any]:
    schema = kind.schema or {}
    properties = {**schema.get("properties", {}), "type": (nullable(tag) if is_default else tag).schema}
    required = {*schema.get("required", ()), *([] if is_default else ["type"])}
    return {**schema, "properties": properties, "required": sorted(required)}


def converted(kind: FieldType, convert: Callable[[Any], Any]) -> FieldType:
    """Checks a value as `kind`, and returns what `convert` makes of the result."""
    return FieldType(lambda value, name: convert(kind.check(value, name)), kind.schema)


def refuse_unsupported(name: str) -> NoReturn:
    raise RequestError(f"{name} is not supported here, and ignoring it would change the answer", name)


def unsupported(*harmless: Any, or_if: Callable[[Any], bool] | None = None) -> FieldType:
    """A field that is refused, unless it has one of the `harmless` values or `or_if` accepts it."""

    def check(value: Any, name: str) -> None:
        if value not in harmless and not (or_if and or_if(value)):
            refuse_unsupported(name)

    # Python's True and False equal 1 and 0, so both spellings are accepted, and JSON must list both.
    values = [each for each in harmless if each not in (0, 1)]
    values += [each for each in (0, 1, False, True) if each in harmless]
    return FieldType(check, {"enum": values, "description": "Not supported."} if values else None)


def _check_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    return mend(str(value))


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


def check_json_size(value: Any, name: str) -> Any:
    """Limits the size of arbitrary JSON, since serializing it and freeing it each hold the GIL throughout."""
    values, chars, pending = 0, 0, [value]
    while pending and chars <= _MAX_JSON_CHARS:
        item = pending.pop()
        if isinstance(item, str):
            chars += len(item)
        elif isinstance(item, list | tuple | dict):
            if (values := values + len(item)) > _MAX_JSON_VALUES:
                raise RequestError(f"{name} is too long: the limit is {_MAX_JSON_VALUES} values", name)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    if chars > _MAX_JSON_CHARS:
        raise RequestError(f"{name} is too long: the limit is {_MAX_JSON_CHARS} characters", name)
    return value


def _check_duration(value: str, name: str) -> float:
    match = re.match(_DURATION, value) if len(value) < _SLICE else None
    if match is None:
        refuse(name, "seconds, or a duration such as '5m' or '1h'", value)
    return float(match[1]) * _SECONDS_BY_UNIT[match[2].lower()]


def size_limited(kind: FieldType) -> FieldType:
    return FieldType(lambda value, name: check_json_size(kind.check(value, name), name), kind.schema)


NULL = FieldType(unsupported(None).check, {"type": "null"})
INTEGER = integer(-(2**63), 2**63)._replace(schema={"type": "integer"})
NUMBER = number(-math.inf, math.inf)._replace(schema={"type": "number"})
SECONDS = number(0, INT32_MAX)
DURATION = string_or(FieldType(_check_duration, {"type": "string", "pattern": _DURATION}), SECONDS)
BOOLEAN = satisfying(lambda value: isinstance(value, bool), "true or false", type="boolean")
OBJECT = satisfying(lambda value: isinstance(value, Mapping), "an object", type="object")
STRING = string()
TEXT = FieldType(_check_text, STRING.schema)  # a chat's text, whose lone surrogates are replaced
TOKEN_IDS = FieldType(_check_token_ids, {"type": "array", "items": {"type": "integer", "minimum": 0}})
