"""Tools, calls and response formats: the fields that name them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trunkline.errors import RequestError
from trunkline.frontend.fields import (
    BOOLEAN,
    OBJECT,
    STRING,
    Kind,
    converted,
    list_of,
    matching,
    one_of,
    record,
    string_or,
    variant,
)
from trunkline.text.calls import Call

MAX_TOOLS = 1024

TOOL_NAME = matching(r"[\w.-]{1,128}", "1 to 128 letters, digits, dots, dashes or underscores")
_PARAMETER_FIELDS = record(
    {"type": one_of("object"), "properties": OBJECT, "required": list_of(STRING, 0, 2**16)}
)


def _check_parameters(value: Any, name: str) -> Any:
    _PARAMETER_FIELDS.check(value, name)
    return value


PARAMETERS = Kind(_check_parameters, OBJECT.schema)
FUNCTION_FIELDS = {"name": TOOL_NAME, "description": STRING, "parameters": PARAMETERS, "strict": BOOLEAN}

_NAMED = record({"name": TOOL_NAME}, ["name"])
TOOL_CHOICE = string_or(
    one_of("none", "auto", "required"),
    converted(
        record({"type": one_of("function"), "function": _NAMED}, ["function"]),
        lambda choice: choice["function"],
    ),
)
CALL = converted(
    record(
        {
            "id": STRING,
            "type": one_of("function"),
            "function": record({"name": STRING, "arguments": STRING}, ["name"]),
        },
        ["id", "function"],
    ),
    lambda call: Call(call["id"], call["function"]["name"], call["function"].get("arguments") or "{}"),
)


def response_format(json_schema: Kind) -> Kind:
    """Checks into a JSON schema, or None for free text. Protocols differ in where the schema lies."""
    kinds = {
        "text": converted(OBJECT, lambda _: None),
        "json_object": converted(record({"schema": OBJECT}), lambda it: it.get("schema", {"type": "object"})),
        "json_schema": json_schema,
    }
    return variant("type", kinds, default="text")


HOLDS_SCHEMA = converted(record({"schema": OBJECT}, ["schema"]), lambda holder: holder["schema"])
RESPONSE_FORMAT = response_format(
    converted(record({"json_schema": HOLDS_SCHEMA}, ["json_schema"]), lambda holder: holder["json_schema"])
)


@dataclass(frozen=True)
class ToolUse:
    mode: Literal["none", "auto", "required"] = "none"
    names: Sequence[str] = ()  # those that may be called
    strict: frozenset[str] = frozenset()  # those whose arguments must fit even when the call is not forced
    parallel: bool = True


def read_tool_use(checked: Mapping[str, Any]) -> ToolUse:
    tools, choice = checked.get("tools", []), checked.get("tool_choice", "auto")
    names: dict[str, None] = {}
    for tool in tools:
        if (name := tool["function"]["name"]) in names:
            raise RequestError(f"tools has two named {name!r}", "tools")
        names[name] = None
    strict = frozenset(tool["function"]["name"] for tool in tools if tool["function"].get("strict"))
    if isinstance(choice, Mapping):
        if choice["name"] not in names:
            raise RequestError(f"tool_choice names {choice['name']!r}, which is not in tools", "tool_choice")
        return ToolUse("required", [choice["name"]], strict, parallel=False)
    if choice == "required" and not tools:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    return ToolUse(choice if tools else "none", list(names), strict, checked.get("parallel_tool_calls", True))
