"""Writes tool calls in a given format, for templates that cannot do so themselves."""

from collections.abc import Sequence
from typing import Any

from trunkline.text.calls import ToolCall, dump, read_arguments
from trunkline.text.formats.description import CallFormat, Literals, Tags
from trunkline.text.formats.markers import fill
from trunkline.text.schema import type_of


def write_calls(calls: Sequence[ToolCall], form: CallFormat) -> str:
    written = (
        fill("".join(form.head), name=call.name, id=call.id, index=str(index))
        + _write_arguments(call.arguments, form.arguments)
        + "".join(form.tail)
        for index, call in enumerate(calls)
    )
    return "".join([*form.opening, (form.between or "").join(written), *form.closing])


def _write_arguments(arguments: str, style: Literals | Tags) -> str:
    if style.is_json:
        return arguments
    members = read_arguments(arguments)
    if isinstance(style, Tags):
        return "".join(write_tag(key, value, style) for key, value in members.items())
    return _write_members(members, style)


def write_literal(value: Any, style: Literals) -> str:
    if style.raw_quote and isinstance(value, str):
        return value.join([style.raw_quote] * 2)
    if style.raw_quote and isinstance(value, list):
        return f"[{style.comma.join(write_literal(item, style) for item in value)}]"
    return _write_members(value, style) if style.raw_quote and isinstance(value, dict) else dump(value)


def _write_members(members: dict[str, Any], style: Literals) -> str:
    written = (fill(style.key, key=key) + write_literal(value, style) for key, value in members.items())
    return style.comma.join(written).join(style.brackets)


def tag_markers(key: str, kind: str, tags: Tags) -> tuple[str, str]:
    """Returns the markup before and after a value of the JSON type `kind`."""
    shown = "number" if kind == "integer" else kind
    opener = fill("".join(tags.opener), key=key, type=shown, is_string=dump(kind == "string"))
    return opener, fill(tags.closer, key=key)


def write_tag(key: str, value: Any, tags: Tags) -> str:
    return write_tag_value(value, tags).join(tag_markers(key, type_of(value), tags))


def write_tag_value(value: Any, tags: Tags) -> str:
    if tags.nested and isinstance(value, dict):
        return "".join(write_tag(key, item, tags) for key, item in value.items())
    if tags.nested and isinstance(value, list):
        return "".join(write_tag("item", item, tags) for item in value)
    return value if isinstance(value, str) else dump(value)
