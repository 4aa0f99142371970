"""The tools of OpenAI's Responses route. The model sees each as a function named "namespace.name"."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trunkline.frontend import fields as ft
from trunkline.frontend.chat import tools as chat_tools
from trunkline.frontend.chat.calls import custom_input
from trunkline.text.calls import ToolCall


class FunctionTool(NamedTuple):
    definition: Mapping[str, Any]  # in the chat route's format
    source: str
    namespace: str | None
    is_custom: bool


_TYPED = ft.record({"type": ft.STRING}, ["type"])
_FUNCTION = ft.record({"type": ft.STRING, **chat_tools.FUNCTION_FIELDS}, ["name"])
_CUSTOM_FIELDS = {"name": chat_tools.TOOL_NAME, "description": ft.STRING, "format": chat_tools.GRAMMAR}
_CUSTOM = ft.record({"type": ft.STRING, **_CUSTOM_FIELDS}, ["name"])
_CALLABLE = ft.tagged_union({"function": _FUNCTION, "custom": _CUSTOM}, default="function")
_NAMESPACE = ft.record(
    {"name": chat_tools.TOOL_NAME, "tools": ft.list_of(_CALLABLE, 0, chat_tools.MAX_TOOLS)}, ["name", "tools"]
)


def _check_tool(value: Any, name: str) -> list[FunctionTool]:
    """Returns the functions in one entry of `tools`. A tool that OpenAI hosts has none."""
    kind = _TYPED.check(value, name)["type"]
    if kind == "namespace":
        group = _NAMESPACE.check(value, name)
        return [_as_function({**tool, "namespace": group["name"]}, name) for tool in group["tools"]]
    return [_as_function(_CALLABLE.check(value, name), name)] if kind in ("function", "custom") else []


TOOL = ft.FieldType(_check_tool, {"anyOf": [_CALLABLE.schema, _TYPED.schema]})
TOOLS = ft.list_of(TOOL, 0, chat_tools.MAX_TOOLS)
_NAME = ft.record({"namespace": ft.STRING, "name": ft.STRING}, ["name"])
_NAMED = ft.converted(_NAME, lambda named: {"name": full_name(named)})
_CHOICES = {"function": _NAMED, "custom": _NAMED, "allowed_tools": chat_tools.allowed_tools(_NAMED)}
TOOL_CHOICE = ft.string_or(chat_tools.CHOICE_MODE, ft.tagged_union(_CHOICES, default="function"))


def _as_function(tool: Mapping[str, Any], source: str) -> FunctionTool:
    definition = {key: tool[key] for key in chat_tools.FUNCTION_FIELDS if key in tool}
    definition["name"] = full_name(tool)
    if is_custom := tool.get("type") == "custom":
        grammar = tool.get("format", {})
        definition = chat_tools.custom_function(definition["name"], tool.get("description", ""), grammar)
    return FunctionTool(definition, source, tool.get("namespace"), is_custom)


def full_name(named: Mapping[str, str]) -> str:
    return ".".join(named[key] for key in ("namespace", "name") if named.get(key))


def write_call(call: ToolCall, function: FunctionTool | None) -> dict[str, str]:
    """`function` is None if the model called one that does not exist."""
    item = {"call_id": call.id, "name": call.name}
    if function and function.namespace:
        item |= {"namespace": function.namespace, "name": call.name.removeprefix(f"{function.namespace}.")}
    if function and function.is_custom:
        return {**item, "type": "custom_tool_call", "input": custom_input(call)}
    return {**item, "type": "function_call", "arguments": call.arguments}
