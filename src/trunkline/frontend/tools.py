"""Tools, calls and response formats: the fields that name them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trunkline.errors import RequestError
from trunkline.frontend.fields import (
    BOOLEAN,
    FREE_OBJECT,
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
_MAX_ARGUMENT_SEPARATORS = 2**18

TOOL_NAME = matching(r"[\w.-]{1,128}", "1 to 128 letters, digits, dots, dashes or underscores")
_PARAMETER_FIELDS = record(
    {"type": one_of("object"), "properties": OBJECT, "required": list_of(STRING, 0, 2**16)}
)


def _check_parameters(value: Any, name: str) -> Any:
    _PARAMETER_FIELDS.check(value, name)
    return value


PARAMETERS = Kind(_check_parameters, _PARAMETER_FIELDS.schema)
FUNCTION_FIELDS = {"name": TOOL_NAME, "description": STRING, "parameters": PARAMETERS, "strict": BOOLEAN}


def allowed_tools(named: Kind) -> Kind:
    """`named` checks one tool's mention into {"name": ...}."""
    return record(
        {"mode": one_of("auto", "required"), "tools": list_of(named, 0, MAX_TOOLS)}, ["mode", "tools"]
    )


def _inside(key: str, kind: Kind) -> Kind:
    return converted(record({key: kind}, [key]), lambda holder: holder[key])


_NAMED = _inside("function", record({"name": TOOL_NAME}, ["name"]))
TOOL_CHOICE = string_or(
    one_of("none", "auto", "required"),
    variant(
        "type",
        {"function": _NAMED, "allowed_tools": _inside("allowed_tools", allowed_tools(_NAMED))},
        default="function",
    ),
)


def _check_arguments(value: Any, name: str) -> Any:
    """A template may need them parsed, which is one call."""
    text = STRING.check(value, name)
    separators = sum(text.count(sign) for sign in ",[{")
    if separators > _MAX_ARGUMENT_SEPARATORS:
        limit = f"{_MAX_ARGUMENT_SEPARATORS} commas and opening brackets"
        raise RequestError(f"{name} is too long: the limit is {limit}", name)
    return text


ARGUMENTS = Kind(_check_arguments, STRING.schema)
CALL = converted(
    record(
        {
            "id": STRING,
            "type": one_of("function"),
            "function": record({"name": STRING, "arguments": ARGUMENTS}, ["name"]),
        },
        ["id", "function"],
    ),
    lambda call: Call(call["id"], call["function"]["name"], call["function"].get("arguments") or "{}"),
)


def response_format(json_schema: Kind) -> Kind:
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
    return ToolUse(
        mode, [name for name in names if name in allowed], strict, parallel, len(allowed) < len(names)
    )
