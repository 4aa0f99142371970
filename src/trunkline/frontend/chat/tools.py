"""The request fields for tools, `tool_choice` and response formats."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.chat.content import MARK_FIELDS

_T = TypeVar("_T")
MAX_TOOLS = 1024
_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")

TOOL_NAME = ft.matching(r"[\w.-]{1,128}", "1 to 128 letters, digits, dots, dashes or underscores")
SCHEMA = ft.size_limited(ft.OBJECT)
ANY_OBJECT = {"type": "object"}
_PARAMETER_FIELDS = ft.record(
    {"type": ft.one_of("object"), "properties": ft.OBJECT, "required": ft.list_of(ft.TEXT, 0, 2**16)}
)


def _check_parameters(value: Any, name: str) -> Any:
    _PARAMETER_FIELDS.check(value, name)
    return value  # as the client wrote it, with its keys in their order


PARAMETERS = ft.FieldType(_check_parameters, _PARAMETER_FIELDS.schema)
FUNCTION_FIELDS = {"name": TOOL_NAME, "description": ft.TEXT, "parameters": PARAMETERS, "strict": ft.BOOLEAN}
GRAMMAR = ft.record({"syntax": ft.TEXT, "definition": ft.TEXT})


def custom_function(name: str, description: str, grammar: Mapping[str, str]) -> dict[str, Any]:
    """Describes a custom tool, which takes free text, as a function with one string argument."""
    text, strict = {"type": "string"}, {}
    if definition := grammar.get("definition"):
        description += f"\n\nThe input follows this grammar:\n{definition}"
        if grammar.get("syntax") == "regex":
            text["pattern"] = f"^(?:{_ANCHORS.sub('', definition)})$"
            strict = {"strict": True}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return {"name": name, "description": description, "parameters": parameters, **strict}


def allowed_tools(named: ft.FieldType) -> ft.FieldType:
    """A `tool_choice` that lists tools. `named` must turn each entry into {"name": ...}."""
    fields = {"mode": ft.one_of("auto", "required"), "tools": ft.list_of(named, 0, MAX_TOOLS)}
    return ft.record(fields, ["mode", "tools"])


def _value_of(key: str, kind: ft.FieldType) -> ft.FieldType:
    return ft.converted(ft.record({key: kind}, [key]), lambda holder: holder[key])


_FUNCTION_TOOL = ft.record({"function": ft.record(FUNCTION_FIELDS, ["name"]), **MARK_FIELDS}, ["function"])
_FORMAT = ft.record({"grammar": GRAMMAR})
_CUSTOM_FIELDS = ft.record({"name": TOOL_NAME, "description": ft.TEXT, "format": _FORMAT}, ["name"])
_CUSTOM_TOOL = ft.record({"custom": _CUSTOM_FIELDS, **MARK_FIELDS}, ["custom"])


def _check_function_tool(value: Any, name: str) -> dict[str, Any]:
    # The prompt shows the function as the client wrote it, with its keys in their order.
    return {**_FUNCTION_TOOL.check(value, name), "function": value["function"]}


def _read_custom_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    custom = tool["custom"]
    grammar = custom.get("format", {}).get("grammar", {})
    return {**tool, "function": custom_function(custom["name"], custom.get("description", ""), grammar)}


_FUNCTION = ft.FieldType(_check_function_tool, _FUNCTION_TOOL.schema)
_CUSTOM = ft.converted(_CUSTOM_TOOL, _read_custom_tool)
TOOL = ft.tagged_union({"function": _FUNCTION, "custom": _CUSTOM}, default="function")
_NAMED = {key: _value_of(key, ft.record({"name": TOOL_NAME}, ["name"])) for key in ("function", "custom")}
_ALLOWED = _value_of("allowed_tools", allowed_tools(ft.tagged_union(_NAMED, default="function")))
_CHOICE_OBJECT = ft.tagged_union({**_NAMED, "allowed_tools": _ALLOWED}, default="function")
CHOICE_MODE = ft.one_of("none", "auto", "required")
TOOL_CHOICE = ft.string_or(CHOICE_MODE, _CHOICE_OBJECT)


def response_format(json_schema: ft.FieldType) -> ft.FieldType:
    """Its check returns a JSON schema, or None for free text. Protocols differ in where the schema is."""
    text = ft.converted(ft.OBJECT, lambda _: None)
    json_object = ft.converted(ft.record({"schema": SCHEMA}), lambda it: it.get("schema", ANY_OBJECT))
    return ft.tagged_union({"text": text, "json_object": json_object, "json_schema": json_schema}, "text")


SCHEMA_FIELD = _value_of("schema", SCHEMA)
_WRAPPED_OR_BARE = ft.record({"json_schema": SCHEMA_FIELD, "schema": SCHEMA})  # OpenAI's or llama.cpp's


def _check_json_schema_format(value: Any, name: str) -> Any:
    for schema in _WRAPPED_OR_BARE.check(value, name).values():
        return schema
    raise RequestError(f"{name}.json_schema is required", f"{name}.json_schema")


_HAS_EITHER = [
    {"required": [key], "properties": {key: {"type": "object"}}} for key in ("json_schema", "schema")
]
RESPONSE_FORMAT = response_format(
    ft.FieldType(_check_json_schema_format, {**(_WRAPPED_OR_BARE.schema or {}), "anyOf": _HAS_EITHER})
)


def merge_tools(listed: Iterable[_T], added: Iterable[_T], name_of: Callable[[_T], str]) -> list[_T]:
    """A tool that was `added` during a chat replaces the `listed` one of the same name, or else goes last."""
    by_name = {name_of(tool): tool for tool in added}
    return [by_name.pop(name_of(tool), tool) for tool in listed] + list(by_name.values())


@dataclass(frozen=True)
class ToolUse:
    mode: Literal["none", "auto", "required"] = "none"
    names: Sequence[str] = ()  # the tools that may be called
    strict: frozenset[str] = frozenset()  # tools whose schema is enforced even in a voluntary call
    parallel: bool = True
    narrowed: bool = False  # the prompt lists other tools too, so even a voluntary call needs a grammar
    custom: frozenset[str] = frozenset()  # tools that take free text


def read_tool_use(checked: Mapping[str, Any]) -> ToolUse:
    functions = [tool["function"] for tool in checked.get("tools", [])]
    if len(functions) > MAX_TOOLS:  # Responses can define them in several lists
        raise RequestError(f"tools has {len(functions)} functions, past the limit of {MAX_TOOLS}", "tools")
    names = [function["name"] for function in functions]
    for name, count in Counter(names).items():
        if count > 1:
            raise RequestError(f"tools has two named {name!r}", "tools")
    mode, parallel = checked.get("tool_choice", "auto"), checked.get("parallel_tool_calls", True)
    allowed = set(names)
    if isinstance(choice := mode, Mapping):
        mode, parallel = (choice["mode"], parallel) if "mode" in choice else ("required", False)
        allowed = {each["name"] for each in choice.get("tools", [choice])}
        if unknown := allowed.difference(names):
            raise RequestError(f"tool_choice names {min(unknown)!r}, which is not in tools", "tool_choice")
    if not allowed:
        if mode == "required":
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        return ToolUse("none", names)
    strict = frozenset(function["name"] for function in functions if function.get("strict"))
    custom = frozenset(tool["function"]["name"] for tool in checked["tools"] if "custom" in tool)
    narrowed = len(allowed) < len(names)
    return ToolUse(mode, [name for name in names if name in allowed], strict, parallel, narrowed, custom)
