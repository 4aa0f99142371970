"""Reads the items of a Responses `input`, and translates them to OpenAI's chat messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend.chat import unknown_blocks
from trunkline.frontend.chat.calls import ARGUMENTS, AS_TEXT, custom_call, function_call
from trunkline.frontend.chat.content import CONTENT, PLAIN_CONTENT, joined, tool_notice
from trunkline.frontend.chat.tools import MAX_TOOLS, SCHEMA_FIELD, response_format
from trunkline.server.responses.tools import TOOL, TOOLS, FunctionTool, full_name
from trunkline.text.calls import ToolCall, dump

TEXT_OPTIONS = ft.record({"format": response_format(SCHEMA_FIELD)})
_RESULT_KEYS = ("output", "outputs", "result", "results", "error")
_NO_RESULT = "[The result is left out here.]"


class InputItem(NamedTuple):
    messages: Sequence[dict[str, Any]] = ()
    functions: Sequence[FunctionTool] = ()  # the tools that it defines
    settings: Mapping[str, Any] = {}  # the request's fields that it changes


def _refuse_state(value: Any, name: str) -> NoReturn:
    advice = "this server stores no responses, so send the whole conversation as input"
    raise RequestError(f"{name} is not supported: {advice}", name)


STORED = ft.FieldType(_refuse_state, None)


def _call_message(call: ToolCall) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [call]}


def _text_message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"text": text}]}


def _result_message(call_id: str, content: list[Any]) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _one_message(fields: Mapping[str, ft.FieldType], read: Callable[[Any], dict[str, Any]]) -> ft.FieldType:
    return ft.converted(ft.record(fields), lambda item: InputItem([read(item)]))


def _read_reasoning(item: Mapping[str, Any]) -> dict[str, Any]:
    thought = joined(item.get("content", [])) or joined(item.get("summary", []), "\n\n")
    return {"role": "assistant", "content": [{"text": "", "thinking": thought}]}


def _read_function_call(item: Mapping[str, Any]) -> dict[str, Any]:
    return _call_message(function_call(item.get("call_id", ""), full_name(item), item.get("arguments")))


def _read_custom_call(item: Mapping[str, Any]) -> dict[str, Any]:
    return _call_message(custom_call(item.get("call_id", ""), full_name(item), item.get("input", "")))


def _check_output(value: Any, name: str) -> Any:
    return CONTENT.check(value if isinstance(value, str | list) else AS_TEXT.check(value, name), name)


def _check_message(value: Any, name: str) -> InputItem:
    if value.keys() >= {"id"} and value.get("type") is value.get("role") is None:  # a bare item reference
        _refuse_state(value, name)
    return InputItem([_MESSAGE.check(value, name)])


def _check_other(value: Any, name: str) -> InputItem:
    """Recognizes the items of OpenAI's hosted tools by how their types end, and shows them as functions."""
    kind, checked = value["type"], _HOSTED.check(value, name)
    call_id = checked.get("call_id", checked.get("id", ""))
    if kind.endswith("_output"):
        return InputItem([_hosted_result(call_id, unknown_blocks.readable_content(value, name), checked)])
    if not kind.endswith("_call") and kind != "program":
        return InputItem([_text_message("user", unknown_blocks.block_as_text(value, name))])
    given = unknown_blocks.readable_content(value, name)
    result = {key: given.pop(key) for key in _RESULT_KEYS if key in given}
    if kind == "image_generation_call" and "result" in result:
        result["result"] = unknown_blocks.MEDIA_NOTE
    tool = checked.get("name", kind.removesuffix("_call"))
    call_message = _call_message(function_call(call_id, tool, checked.get("arguments", dump(given))))
    if "call_id" in checked and not result:  # its output is another item
        return InputItem([call_message])
    return InputItem([call_message, _hosted_result(call_id, result, checked)])


def _hosted_result(call_id: str, content: Mapping[str, Any], item: Mapping[str, Any]) -> dict[str, Any]:
    status = {} if item.get("status", "completed") == "completed" else {"status": item["status"]}
    text = unknown_blocks.content_as_text({**status, **content})
    return _result_message(call_id, [{"text": text or _NO_RESULT}])


def _check_found_tools(value: Any, name: str) -> InputItem:
    """Reads a tool search's result. The definitions join the other tools, so the result only names them."""
    checked = _FOUND_TOOLS.check(value, name)
    functions = checked.get("tools", [])
    content = [tool_notice(each.definition["name"]) for each in functions]
    return InputItem([_result_message(checked.get("call_id", ""), content)], functions)


def _read_update(item: Mapping[str, Any]) -> InputItem:
    changes = item.get("tools", {})
    entries = [*changes.get("replace", []), *changes.get("add", [])]
    functions = [function for entry in entries for function in entry.get("definition", [])]
    removed = [tool_notice(full_name(each), is_removed=True) for each in changes.get("remove", []) if each]
    settings = {key: item[key] for key in ("reasoning", "text") if key in item}
    return InputItem([_text_message("system", joined(removed))] if removed else [], functions, settings)


_ROLE = ft.one_of("system", "developer", "user", "assistant")
_MESSAGE = ft.record({"role": _ROLE, "content": CONTENT}, ["role"])
_ANY_MESSAGE = ft.FieldType(_check_message, _MESSAGE.schema)
_CALL_FIELDS = dict.fromkeys(["call_id", "namespace", "name"], AS_TEXT)
_HOSTED = ft.record({**dict.fromkeys(["id", "call_id", "name", "status"], AS_TEXT), "arguments": ARGUMENTS})
_FUNCTIONS = ft.converted(TOOLS, lambda groups: [function for group in groups for function in group])
_FOUND_TOOLS = ft.record({"call_id": AS_TEXT, "tools": _FUNCTIONS})
_TOOL_ENTRIES = ft.list_of(ft.record({"definition": TOOL}), 0, MAX_TOOLS)
_TOOL_NAMES = ft.list_of(ft.record({"namespace": ft.TEXT, "name": ft.TEXT}), 0, MAX_TOOLS)
_TOOL_CHANGES = ft.record({"replace": _TOOL_ENTRIES, "add": _TOOL_ENTRIES, "remove": _TOOL_NAMES})
_EFFORT = ft.record({"effort": ft.STRING})
_UPDATE = ft.record({"reasoning": _EFFORT, "text": TEXT_OPTIONS, "tools": _TOOL_CHANGES})
_OUTPUT = _one_message(
    {"call_id": AS_TEXT, "output": ft.FieldType(_check_output, CONTENT.schema)},
    lambda item: _result_message(item.get("call_id", ""), item.get("output", [])),
)
_ADDED_TOOLS = ft.converted(ft.record({"tools": _FUNCTIONS}), lambda it: InputItem((), it.get("tools", ())))
ITEM = ft.open_tagged_union(
    {
        "message": _ANY_MESSAGE,
        "reasoning": _one_message({"content": PLAIN_CONTENT, "summary": PLAIN_CONTENT}, _read_reasoning),
        "function_call": _one_message({**_CALL_FIELDS, "arguments": ARGUMENTS}, _read_function_call),
        "custom_tool_call": _one_message({**_CALL_FIELDS, "input": AS_TEXT}, _read_custom_call),
        **dict.fromkeys(["function_call_output", "custom_tool_call_output"], _OUTPUT),
        "additional_tools": _ADDED_TOOLS,
        "tool_search_output": ft.FieldType(_check_found_tools, _FOUND_TOOLS.schema),
        "configuration_update": ft.converted(_UPDATE, _read_update),
        "item_reference": STORED,
    },
    other=ft.FieldType(_check_other, _HOSTED.schema),
    untyped=_ANY_MESSAGE,
)


def join_items(items: Sequence[InputItem]) -> list[dict[str, Any]]:
    """Merges consecutive reasoning, text and call items into one assistant message."""
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        for message in item.messages:
            if message["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
                for key in ("content", "tool_calls"):
                    messages[-1].setdefault(key, []).extend(message.get(key, ()))
            else:
                messages.append({**message, "source": f"input[{index}]"})
    return messages
