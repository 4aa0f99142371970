"""Tools and response formats: the fields that name them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trunkline.errors import RequestError
from trunkline.frontend.chat.content import MARK_FIELDS
from trunkline.frontend.fields import (
    BOOLEAN,
    FREE_OBJECT,
    OBJECT,
    TEXT,
    FieldType,
    converted,
    list_of,
    matching,
    one_of,
    record,
    string_or,
    variant,
)

MAX_TOOLS = 1024
_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")

TOOL_NAME = matching(r"[\w.-]{1,128}", "1 to 128 letters, digits, dots, dashes or underscores")
_PARAMETER_FIELDS = record(
    {"type": one_of("object"), "properties": OBJECT, "required": list_of(TEXT, 0, 2**16)}
)


def _check_parameters(value: Any, name: str) -> Any:
    _PARAMETER_FIELDS.check(value, name)
    return value


PARAMETERS = FieldType(_check_parameters, _PARAMETER_FIELDS.schema)
FUNCTION_FIELDS = {"name": TOOL_NAME, "description": TEXT, "parameters": PARAMETERS, "strict": BOOLEAN}


GRAMMAR = record({"syntax": TEXT, "definition": TEXT})


def custom_function(name: str, description: str, grammar: Mapping[str, str]) -> dict[str, Any]:
    """A custom tool takes free text. A model sees it as a function of one string."""
    text, strict = {"type": "string"}, {}
    if definition := grammar.get("definition"):
        description += f"\n\nThe input follows this grammar:\n{definition}"
        if grammar.get("syntax") == "regex":
            text["pattern"] = f"^(?:{_ANCHORS.sub('', definition)})$"
            strict = {"strict": True}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return {"name": name, "description": description, "parameters": parameters, **strict}


def allowed_tools(named: FieldType) -> FieldType:
    """`named` checks one tool's mention into {"name": ...}."""
    return record(
        {"mode": one_of("auto", "required"), "tools": list_of(named, 0, MAX_TOOLS)}, ["mode", "tools"]
    )


def _inside(key: str, kind: FieldType) -> FieldType:
    return converted(record({key: kind}, [key]), lambda holder: holder[key])


_FUNCTION_TOOL = record({"function": record(FUNCTION_FIELDS, ["name"]), **MARK_FIELDS}, ["function"])
_FORMAT = record({"grammar": GRAMMAR})
_CUSTOM_TOOL = record(
    {"custom": record({"name": TOOL_NAME, "description": TEXT, "format": _FORMAT}, ["name"]), **MARK_FIELDS},
    ["custom"],
)


def _check_function_tool(value: Any, name: str) -> dict[str, Any]:
    # With its keys in the client's order.
    return {**_FUNCTION_TOOL.check(value, name), "function": value["function"]}


def _read_custom_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    custom = tool["custom"]
    grammar = custom.get("format", {}).get("grammar", {})
    return {**tool, "function": custom_function(custom["name"], custom.get("description", ""), grammar)}


TOOL = variant(
    "type",
    {
        "function": FieldType(_check_function_tool, _FUNCTION_TOOL.schema),
        "custom": converted(_CUSTOM_TOOL, _read_custom_tool),
    },
    default="function",
)
_NAMED = {key: _inside(key, record({"name": TOOL_NAME}, ["name"])) for key in ("function", "custom")}
_ALLOWED = _inside("allowed_tools", allowed_tools(variant("type", _NAMED, default="function")))
TOOL_CHOICE = string_or(
    one_of("none", "auto", "required"),
    variant("type", {**_NAMED, "allowed_tools": _ALLOWED}, default="function"),
)


def response_format(json_schema: FieldType) -> FieldType:
    """Checks into a JSON schema, or None for free text. Protocols differ in where the schema lies."""
    kinds = {
        "text": converted(OBJECT, lambda _: None),
        "json_object": converted(
            record({"schema": FREE_OBJECT}), lambda it: it.get("schema", {"type": "object"})
        ),
        "json_schema": json_schema,
    }
    return variant("type", kinds, default="text")


HOLDS_SCHEMA = _inside("schema", FREE_OBJECT)
RESPONSE_FORMAT = response_format(_inside("json_schema", HOLDS_SCHEMA))


@dataclass(frozen=True)
class ToolUse:
    mode: Literal["none", "auto", "required"] = "none"
    names: Sequence[str] = ()  # those that may be called
    strict: frozenset[str] = frozenset()  # those whose arguments must fit even when the call is not forced
    parallel: bool = True
    narrowed: bool = False  # the prompt shows other tools too, so even a free call needs a grammar
    custom: frozenset[str] = frozenset()  # those that take free text


def read_tool_use(checked: Mapping[str, Any]) -> ToolUse:
    functions = [tool["function"] for tool in checked.get("tools", [])]
    if len(functions) > MAX_TOOLS:  # in several lists, each within the limit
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
