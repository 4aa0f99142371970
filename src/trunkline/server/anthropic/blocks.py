"""Reads the content blocks of Anthropic's messages, and translates them to OpenAI's chat messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from trunkline.frontend import fields as ft
from trunkline.frontend.chat import content
from trunkline.frontend.chat.calls import ARGUMENTS, AS_TEXT, function_call
from trunkline.frontend.chat.unknown_blocks import content_as_text, readable_content


def _read_tool_use(block: Mapping[str, Any], _: str) -> dict[str, Any]:
    return {"call": function_call(block.get("id", ""), block.get("name", ""), block.get("input"))}


def _read_tool_result(block: Mapping[str, Any], _: str) -> dict[str, Any]:
    parts = [{"text": "Error: "}] * block.get("is_error", False) + block.get("content", [])
    return {"result": {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": parts}}


def _check_hosted_content(value: Any, name: str) -> list[Any]:
    return [{"text": content_as_text(readable_content({"content": value}, name))}]


def _check_other(value: Any, name: str) -> Any:
    """Recognizes the blocks of Anthropic's hosted tools, present and future, by how their types end."""
    if value["type"].endswith("_tool_use"):
        return _TOOL_USE.check(value, name)
    return (_HOSTED_RESULT if value["type"].endswith("_tool_result") else _UNKNOWN).check(value, name)


_TOOL_USE = content.part_of({"id": AS_TEXT, "name": AS_TEXT, "input": ARGUMENTS}, _read_tool_use)
_RESULT_FIELDS = {"tool_use_id": AS_TEXT, "is_error": ft.BOOLEAN}
_RESULT = content.part_of({**_RESULT_FIELDS, "content": content.CONTENT}, _read_tool_result)
_HOSTED_CONTENT = ft.FieldType(_check_hosted_content, {})
_HOSTED_RESULT = content.part_of({**_RESULT_FIELDS, "content": _HOSTED_CONTENT}, _read_tool_result)
_UNKNOWN = content.any_part({})


def message_of(tool: ft.FieldType) -> ft.FieldType:
    """The type of a message. `tool` checks a tool definition that a block adds to the request's tools."""

    def read_change(block: Mapping[str, Any], _: str) -> dict[str, Any]:
        changed = block.get("tool", {})
        definition = changed.get("definition", {})
        name = definition.get("name") or changed.get("name") or changed.get("server_name", "a tool")
        if block["type"] == "tool_removal":
            return content.tool_notice(name, is_removed=True)
        return content.tool_notice(name) | ({"tool": definition} if "input_schema" in definition else {})

    definition = ft.open_tagged_union({"custom": tool}, other=ft.record({"name": ft.TEXT}), untyped=tool)
    changed_tool = ft.record({"name": ft.TEXT, "server_name": ft.TEXT, "definition": definition})
    kinds = {
        **content.PART_KINDS,
        "tool_use": _TOOL_USE,
        **dict.fromkeys(["tool_result", "mcp_tool_result"], _RESULT),
        **dict.fromkeys(
            ["tool_addition", "tool_removal"], content.part_of({"tool": changed_tool}, read_change)
        ),
        "fallback": content.part_of({}, lambda *_: {}),  # it only says which model continued
    }
    other = ft.FieldType(_check_other, ft.record({}).schema)
    blocks = content.content_of(ft.open_tagged_union(kinds, other=other, untyped=content.PART_KINDS["text"]))
    return ft.record({"role": ft.one_of("system", "user", "assistant"), "content": blocks}, ["role"])


def to_chat_messages(message: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each tool result becomes a message of its own, even in an assistant's turn, as with hosted tools."""
    role, blocks = message["role"], message.get("content", [])
    run: list[Any] = []
    for block in blocks:
        if "result" not in block:
            run.append(block)
            continue
        if run:
            yield _as_message(role, run)
        yield block["result"] | content.marks_of(block)
        run = []
    if run or (not blocks and role != "system"):  # a system message may hold only settings
        yield _as_message(role, run)


def _as_message(role: str, blocks: list[Any]) -> dict[str, Any]:
    if role != "assistant":
        return {"role": role, "content": [_call_as_text(each) if "call" in each else each for each in blocks]}
    uses = [block for block in blocks if "call" in block]
    return {
        "role": role,
        "content": [block for block in blocks if "call" not in block],
        "tool_calls": [use["call"] for use in uses],
        **{key: mark for use in uses for key, mark in content.marks_of(use).items()},
    }


def _call_as_text(block: Mapping[str, Any]) -> dict[str, Any]:
    return {**block, "text": f"[tool_use]\n{block['call'].name} {block['call'].arguments}\n"}
