"""The tools of OpenAI's Responses route. A model sees each as a function, with its namespace in its name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trunkline.frontend.chat.calls import custom_input
from trunkline.frontend.chat.tools import (
    FUNCTION_FIELDS,
    GRAMMAR,
    MAX_TOOLS,
    TOOL_NAME,
    allowed_tools,
    custom_function,
)
from trunkline.frontend.fields import (
    STRING,
    FieldType,
    converted,
    list_of,
    one_of,
    record,
    string_or,
    variant,
)
from trunkline.text.calls import ToolCall


class FunctionTool(NamedTuple):
    definition: Mapping[str, Any]  # as the chat route takes it
    source: str
    namespace: str | None
    is_custom: bool


_TYPED = record({"type": STRING}, ["type"])
_CALLABLE = variant(
    "type",
    {
        "function": record({"type": STRING, **FUNCTION_FIELDS}, ["name"]),
        "custom": record(
            {
                "type": STRING,
                "name": TOOL_NAME,
                "description": STRING,
                "format": GRAMMAR,
            },
            ["name"],
        ),
    },
    default="function",
)
_NAMESPACE = record({"name": TOOL_NAME, "tools": list_of(_CALLABLE, 0, MAX_TOOLS)}, ["name", "tools"])


def _check_tool(value: Any, name: str) -> list[FunctionTool]:
    """The functions that one entry of `tools` holds: none if OpenAI defines it."""
    kind = _TYPED.check(value, name)["type"]
    if kind == "namespace":
        group = _NAMESPACE.check(value, name)
        return [_as_function({**tool, "namespace": group["name"]}, name) for tool in group["tools"]]
    return [_as_function(_CALLABLE.check(value, name), name)] if kind in ("function", "custom") else []


TOOL = FieldType(_check_tool, {"anyOf": [_CALLABLE.schema, _TYPED.schema]})
TOOLS = list_of(TOOL, 0, MAX_TOOLS)
_NAMED = converted(
    record({"namespace": STRING, "name": STRING}, ["name"]), lambda it: {"name": full_name(it)}
)
TOOL_CHOICE = string_or(
    one_of("none", "auto", "required"),
    variant(
        "type", {"function": _NAMED, "custom": _NAMED, "allowed_tools": allowed_tools(_NAMED)}, "function"
    ),
)


def _as_function(tool: Mapping[str, Any], source: str) -> FunctionTool:
    definition = {key: tool[key] for key in FUNCTION_FIELDS if key in tool} | {"name": full_name(tool)}
    if is_custom := tool.get("type") == "custom":
        grammar = tool.get("format", {})
        definition = custom_function(definition["name"], tool.get("description", ""), grammar)
    return FunctionTool(definition, source, tool.get("namespace"), is_custom)


def full_name(named: Mapping[str, str]) -> str:
    return ".".join(named[key] for key in ("namespace", "name") if named.get(key))


def write_call(call: ToolCall, function: FunctionTool | None) -> dict[str, str]:
    """A model may name a function that there is not."""
    item = {"call_id": call.id, "name": call.name}
    if function and function.namespace:
        item |= {"namespace": function.namespace, "name": call.name.removeprefix(f"{function.namespace}.")}
    if function and function.is_custom:
        return {**item, "type": "custom_tool_call", "input": custom_input(call)}
    return {**item, "type": "function_call", "arguments": call.arguments}
