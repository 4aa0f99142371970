"""Tool calls: reading those in a chat's history, and writing new ones in OpenAI's chat format."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.text.calls import ToolCall, dump, in_openai_format
from trunkline.text.surrogates import mend, mend_escapes

_MAX_ARGUMENT_SEPARATORS = 2**18


def _check_as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return mend(value)
    ft.check_json_size(value, name)
    try:
        return mend(dump(value))
    except (TypeError, ValueError, RecursionError):
        ft.refuse(name, "text or a JSON value", value)


def _check_arguments(value: Any, name: str) -> str:
    """Limits their size, since a template may need them parsed, and parsing holds the GIL."""
    text = _check_as_text(value, name)
    if not isinstance(value, str):
        return text
    if sum(text.count(sign) for sign in ",[{") > _MAX_ARGUMENT_SEPARATORS:
        limit = f"{_MAX_ARGUMENT_SEPARATORS} commas and opening brackets"
        raise RequestError(f"{name} is too long: the limit is {limit}", name)
    if "\\u" in text and mend_escapes(encoded := bytearray(text, "utf-8")):
        return encoded.decode()
    return text


AS_TEXT = ft.FieldType(_check_as_text, {"description": "Text, or any other JSON value, taken as its text."})
ARGUMENTS = ft.FieldType(_check_arguments, AS_TEXT.schema)


def function_call(call_id: str, name: str, arguments: str | None) -> ToolCall:
    return ToolCall(call_id, name, arguments or "{}")


def custom_call(call_id: str, name: str, text: str) -> ToolCall:
    """A custom tool takes free text, which a template can only write as an argument."""
    return ToolCall(call_id, name, dump({"input": text}))


def custom_input(call: ToolCall) -> str:
    """Arguments of another shape are passed to the tool as they are, so that it can report the mistake."""
    text = json.loads(call.arguments or "{}").get("input")
    return text if isinstance(text, str) else call.arguments


def write_call(call: ToolCall, custom_names: Collection[str]) -> dict[str, Any]:
    if call.name in custom_names:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": custom_input(call)}}
    return in_openai_format(call, call.arguments)


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    call_id, function = call.get("id", ""), call.get("function", {})
    if custom := call.get("custom"):
        return custom_call(call_id, custom.get("name", ""), custom.get("input", ""))
    return function_call(call_id, function.get("name", ""), function.get("arguments"))


_FUNCTION = ft.record({"name": AS_TEXT, "arguments": ARGUMENTS})
_CUSTOM = ft.record({"name": AS_TEXT, "input": AS_TEXT})
CALL = ft.converted(ft.record({"id": AS_TEXT, "function": _FUNCTION, "custom": _CUSTOM}), _read_call)
LEGACY_CALL = ft.converted(_FUNCTION, lambda called: _read_call({"function": called}) if called else None)
