"""The items of a Responses `input`, each checked into the chat messages that it stands for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from trunkline.errors import RequestError
from trunkline.frontend.chat.calls import ARGUMENTS, AS_TEXT, custom_call, function_call
from trunkline.frontend.chat.content import CONTENT, PLAIN_CONTENT, joined
from trunkline.frontend.chat.tools import HOLDS_SCHEMA, MAX_TOOLS, response_format
from trunkline.frontend.chat.unknown_blocks import MEDIA_NOTE, describe, outline, readable
from trunkline.frontend.fields import (
    STRING,
    TEXT,
    FieldType,
    converted,
    list_of,
    one_of,
    open_variant,
    record,
)
from trunkline.server.responses.tools import TOOL, TOOLS, FunctionTool, full_name
from trunkline.text.calls import ToolCall, dump

TEXT_OPTIONS = record({"format": response_format(HOLDS_SCHEMA)})
_RESULT_KEYS = ("output", "outputs", "result", "results", "error")
_NO_RESULT = "[The result is left out here.]"


class InputItem(NamedTuple):
    messages: Sequence[dict[str, Any]] = ()
    functions: Sequence[FunctionTool] = ()  # those that it defines
    settings: Mapping[str, Any] = {}  # the request's fields that it changes


def _refuse_state(value: Any, name: str) -> NoReturn:
    advice = "this server stores no responses, so send the whole conversation as input"
    raise RequestError(f"{name} is not supported: {advice}", name)


STORED = FieldType(_refuse_state, None)


def _calling(call: ToolCall) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [call]}


def _saying(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"text": text}]}


def _result(call_id: str, content: list[Any]) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _one_message(fields: Mapping[str, FieldType], read: Callable[[Any], dict[str, Any]]) -> FieldType:
    return converted(record(fields), lambda item: InputItem([read(item)]))


def _read_reasoning(item: Mapping[str, Any]) -> dict[str, Any]:
    thought = joined(item.get("content", [])) or joined(item.get("summary", []), "\n\n")
    return {"role": "assistant", "content": [{"text": "", "thinking": thought}]}


def _read_function_call(item: Mapping[str, Any]) -> dict[str, Any]:
    return _calling(function_call(item.get("call_id", ""), full_name(item), item.get("arguments")))


def _read_custom_call(item: Mapping[str, Any]) -> dict[str, Any]:
    return _calling(custom_call(item.get("call_id", ""), full_name(item), item.get("input", "")))


def _check_output(value: Any, name: str) -> Any:
    return CONTENT.check(value if isinstance(value, str | list) else AS_TEXT.check(value, name), name)


def _check_message(value: Any, name: str) -> InputItem:
    if value.keys() >= {"id"} and value.get("type") is value.get("role") is None:  # a reference's short form
        _refuse_state(value, name)
    return InputItem([_MESSAGE.check(value, name)])


def _check_other(value: Any, name: str) -> InputItem:
    """OpenAI's own tools, present and future, name their items alike. Each is shown as a function."""
    kind, checked = value["type"], _HOSTED.check(value, name)
    call_id = checked.get("call_id", checked.get("id", ""))
    if kind.endswith("_output"):
        return InputItem([_hosted_result(call_id, readable(value, name), checked)])
    if not kind.endswith("_call") and kind != "program":
        return InputItem([_saying("user", describe(value, name))])
    given = readable(value, name)
    result = {key: given.pop(key) for key in _RESULT_KEYS if key in given}
    if kind == "image_generation_call" and "result" in result:
        result["result"] = MEDIA_NOTE
    tool = checked.get("name", kind.removesuffix("_call"))
    calling = _calling(function_call(call_id, tool, checked.get("arguments", dump(given))))
    if "call_id" in checked and not result:  # its output is another item
        return InputItem([calling])
    return InputItem([calling, _hosted_result(call_id, result, checked)])


def _hosted_result(call_id: str, content: Mapping[str, Any], item: Mapping[str, Any]) -> dict[str, Any]:
    status = {} if item.get("status", "completed") == "completed" else {"status": item["status"]}
    return _result(call_id, [{"text": outline({**status, **content}) or _NO_RESULT}])


def _check_found_tools(value: Any, name: str) -> InputItem:
    """Their definitions go with the other tools, so the result only names them."""
    checked = _FOUND_TOOLS.check(value, name)
    functions = checked.get("tools", [])
    content = [{"text": f"You can call {each.definition['name']}.\n"} for each in functions]
    return InputItem([_result(checked.get("call_id", ""), content)], functions)


def _read_update(item: Mapping[str, Any]) -> InputItem:
    changes = item.get("tools", {})
    entries = [*changes.get("replace", []), *changes.get("add", [])]
    functions = [function for entry in entries for function in entry.get("definition", [])]
    removed = "".join(
        f"Do not call {full_name(each)} any more.\n" for each in changes.get("remove", []) if each
    )
    settings = {key: item[key] for key in ("reasoning", "text") if key in item}
    return InputItem([_saying("system", removed)] if removed else [], functions, settings)


_MESSAGE = record({"role": one_of("system", "developer", "user", "assistant"), "content": CONTENT}, ["role"])
_ANY_MESSAGE = FieldType(_check_message, _MESSAGE.schema)
_CALL_FIELDS = dict.fromkeys(["call_id", "namespace", "name"], AS_TEXT)
_HOSTED = record({**dict.fromkeys(["id", "call_id", "name", "status"], AS_TEXT), "arguments": ARGUMENTS})
_FUNCTIONS = converted(TOOLS, lambda groups: [function for group in groups for function in group])
_FOUND_TOOLS = record({"call_id": AS_TEXT, "tools": _FUNCTIONS})
_TOOL_ENTRIES = list_of(record({"definition": TOOL}), 0, MAX_TOOLS)
_TOOL_NAMES = list_of(record({"namespace": TEXT, "name": TEXT}), 0, MAX_TOOLS)
_UPDATE = record(
    {
        "reasoning": record({"effort": STRING}),
        "text": TEXT_OPTIONS,
        "tools": record({"replace": _TOOL_ENTRIES, "add": _TOOL_ENTRIES, "remove": _TOOL_NAMES}),
    }
)
ITEM = open_variant(
    {
        "message": _ANY_MESSAGE,
        "reasoning": _one_message({"content": PLAIN_CONTENT, "summary": PLAIN_CONTENT}, _read_reasoning),
        "function_call": _one_message({**_CALL_FIELDS, "arguments": ARGUMENTS}, _read_function_call),
        "custom_tool_call": _one_message({**_CALL_FIELDS, "input": AS_TEXT}, _read_custom_call),
        **dict.fromkeys(
            ["function_call_output", "custom_tool_call_output"],
            _one_message(
                {"call_id": AS_TEXT, "output": FieldType(_check_output, CONTENT.schema)},
                lambda item: _result(item.get("call_id", ""), item.get("output", [])),
            ),
        ),
        "additional_tools": converted(
            record({"tools": _FUNCTIONS}), lambda it: InputItem((), it.get("tools", ()))
        ),
        "tool_search_output": FieldType(_check_found_tools, _FOUND_TOOLS.schema),
        "configuration_update": converted(_UPDATE, _read_update),
        "item_reference": STORED,
    },
    other=FieldType(_check_other, _HOSTED.schema),
    untyped=_ANY_MESSAGE,
)


def join_items(items: Sequence[InputItem]) -> list[dict[str, Any]]:
    """Reasoning, text and calls that follow one another are one turn of the assistant's."""
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        for message in item.messages:
            if message["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
                for key in ("content", "tool_calls"):
                    messages[-1].setdefault(key, []).extend(message.get(key, ()))
            else:
                messages.append({**message, "source": f"input[{index}]"})
    return messages
