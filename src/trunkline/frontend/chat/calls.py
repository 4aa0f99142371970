"""Tool calls as clients send them back, and as OpenAI's chat writes them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend.fields import FieldType, check_free_json, converted, record, refuse
from trunkline.text.calls import ToolCall, dump
from trunkline.text.surrogates import mend, mend_escapes

_MAX_ARGUMENT_SEPARATORS = 2**18


def _check_as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return mend(value)
    check_free_json(value, name)
    try:
        return mend(dump(value))
    except (TypeError, ValueError, RecursionError):
        refuse(name, "text or a JSON value", value)


def _check_arguments(value: Any, name: str) -> str:
    """A template may need them parsed, which is one call."""
    text = _check_as_text(value, name)
    if not isinstance(value, str):
        return text
    if sum(text.count(sign) for sign in ",[{") > _MAX_ARGUMENT_SEPARATORS:
        limit = f"{_MAX_ARGUMENT_SEPARATORS} commas and opening brackets"
        raise RequestError(f"{name} is too long: the limit is {limit}", name)
    if "\\u" in text and mend_escapes(encoded := bytearray(text, "utf-8")):
        return encoded.decode()
    return text


AS_TEXT = FieldType(_check_as_text, {"description": "Text, or any other JSON value, which is written out."})
ARGUMENTS = FieldType(_check_arguments, AS_TEXT.schema)


def function_call(call_id: str, name: str, arguments: str | None) -> ToolCall:
    return ToolCall(call_id, name, arguments or "{}")


def custom_call(call_id: str, name: str, text: str) -> ToolCall:
    """A custom tool takes free text, which templates have no way to write but as an argument."""
    return ToolCall(call_id, name, dump({"input": text}))


def custom_input(call: ToolCall) -> str:
    """What a model wrote in another shape goes to the tool as it is, which will say what is wrong."""
    text = json.loads(call.arguments or "{}").get("input")
    return text if isinstance(text, str) else call.arguments


def write_call(call: ToolCall, custom_names: Collection[str]) -> dict[str, Any]:
    if call.name in custom_names:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": custom_input(call)}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    call_id, function = call.get("id", ""), call.get("function", {})
    if custom := call.get("custom"):
        return custom_call(call_id, custom.get("name", ""), custom.get("input", ""))
    return function_call(call_id, function.get("name", ""), function.get("arguments"))


_FUNCTION = record({"name": AS_TEXT, "arguments": ARGUMENTS})
CALL = converted(
    record({"id": AS_TEXT, "function": _FUNCTION, "custom": record({"name": AS_TEXT, "input": AS_TEXT})}),
    _read_call,
)
LEGACY_CALL = converted(_FUNCTION, lambda function: _read_call({"function": function}) if function else None)
