"""The messages of Anthropic's protocol, and the chat messages that their blocks stand for."""

from collections.abc import Iterator, Mapping
from typing import Any

from trunkline.frontend.chat.calls import ARGUMENTS, AS_TEXT, function_call
from trunkline.frontend.chat.content import CONTENT, PART_KINDS, any_part, content_of, marks_of, part_of
from trunkline.frontend.chat.unknown_blocks import outline, readable
from trunkline.frontend.fields import BOOLEAN, TEXT, FieldType, one_of, open_variant, record


def _read_use(block: Mapping[str, Any], _: str) -> dict[str, Any]:
    return {"call": function_call(block.get("id", ""), block.get("name", ""), block.get("input"))}


def _read_result(block: Mapping[str, Any], _: str) -> dict[str, Any]:
    content = [{"text": "Error: "}] * block.get("is_error", False) + block.get("content", [])
    return {"result": {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": content}}


def _check_hosted_content(value: Any, name: str) -> list[Any]:
    return [{"text": outline(readable({"content": value}, name))}]


def _check_other(value: Any, name: str) -> Any:
    """The tools that Anthropic hosts, present and future, name their blocks alike."""
    if value["type"].endswith("_tool_use"):
        return _USE.check(value, name)
    return (_HOSTED_RESULT if value["type"].endswith("_tool_result") else _UNKNOWN).check(value, name)


_USE = part_of({"id": AS_TEXT, "name": AS_TEXT, "input": ARGUMENTS}, _read_use)
_RESULT_FIELDS = {"tool_use_id": AS_TEXT, "is_error": BOOLEAN}
_RESULT = part_of({**_RESULT_FIELDS, "content": CONTENT}, _read_result)
_HOSTED_RESULT = part_of({**_RESULT_FIELDS, "content": FieldType(_check_hosted_content, {})}, _read_result)
_UNKNOWN = any_part({})


def message_of(tool: FieldType) -> FieldType:
    """`tool` checks a definition that a block adds to the request's tools."""

    def read_change(block: Mapping[str, Any], _: str) -> dict[str, Any]:
        changed = block.get("tool", {})
        definition = changed.get("definition", {})
        name = definition.get("name") or changed.get("name") or changed.get("server_name", "a tool")
        if block["type"] == "tool_removal":
            return {"text": f"Do not call {name} any more.\n"}
        return {
            "text": f"You can call {name}.\n",
            **({"tool": definition} if "input_schema" in definition else {}),
        }

    definition = open_variant({"custom": tool}, other=record({"name": TEXT}), untyped=tool)
    change = part_of(
        {"tool": record({"name": TEXT, "server_name": TEXT, "definition": definition})}, read_change
    )
    kinds = {
        **PART_KINDS,
        "tool_use": _USE,
        **dict.fromkeys(["tool_result", "mcp_tool_result"], _RESULT),
        **dict.fromkeys(["tool_addition", "tool_removal"], change),
        "fallback": part_of({}, lambda *_: {}),  # it only says which model went on
    }
    block = open_variant(kinds, other=FieldType(_check_other, record({}).schema), untyped=PART_KINDS["text"])
    return record({"role": one_of("system", "user", "assistant"), "content": content_of(block)}, ["role"])


def translate(message: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each tool result is a message of its own, also amid the assistant's turn, where hosted tools put it."""
    role, blocks = message["role"], message.get("content", [])
    run: list[Any] = []
    for block in blocks:
        if "result" not in block:
            run.append(block)
            continue
        if run:
            yield _as_message(role, run)
        yield block["result"] | marks_of(block)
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
        **{key: mark for use in uses for key, mark in marks_of(use).items()},
    }


def _call_as_text(block: Mapping[str, Any]) -> dict[str, Any]:
    return {**block, "text": f"[tool_use]\n{block['call'].name} {block['call'].arguments}\n"}
