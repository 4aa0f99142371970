"""Reads the body of any route that generates, as that route would, for the routes that only ask about one."""

from collections.abc import Iterator, Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend.fields import OBJECT, FieldType
from trunkline.frontend.request import Request
from trunkline.server.anthropic.routes import MESSAGES_BODY, read_messages
from trunkline.server.counting import Reader
from trunkline.server.openai.routes import CHAT_BODY, COMPLETION_BODY, read_chat, read_completion
from trunkline.server.responses.routes import RESPONSES_BODY, read_responses
from trunkline.server.service import HttpCall
from trunkline.server.sglang import GENERATE_BODY, read_generate

_BODIES = (CHAT_BODY, COMPLETION_BODY, MESSAGES_BODY, RESPONSES_BODY, GENERATE_BODY)
ANY_BODY = FieldType(OBJECT.check, {"anyOf": [body.schema for body in _BODIES]})
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "output_config", "output_format", "context_management")
# How their types end.
_ANTHROPIC_BLOCKS = (
    "tool_use",
    "tool_result",
    "tool_addition",
    "tool_removal",
    "thinking",
    "document",
    "search_result",
    "compaction",
    "fallback",
)
_OPENAI_ROLES = ("developer", "tool", "function")
_OPENAI_KEYS = ("tool_calls", "function_call", "reasoning_content", "refusal", "function", "custom")
_ANTHROPIC_CHOICES = ("auto", "any", "tool", "none")


def read_any_request(body: Any, call: HttpCall) -> Request:
    read = _find_reader(OBJECT.check(body, ""), call.http.headers)
    _, (request, *others) = read(body, call.tenant)
    if others:
        field = request.prompt_field
        raise RequestError(f"{field} must be one prompt here, not a list", field)
    return request


def _find_reader(body: Mapping[str, Any], headers: Mapping[str, str]) -> Reader:
    if body.get("messages") is not None:
        return read_messages if "anthropic-version" in headers or _is_anthropic(body) else read_chat
    if body.get("input") is not None:
        return read_responses
    if body.get("text") is not None or body.get("input_ids") is not None:
        return read_generate
    return read_completion


def _is_anthropic(body: Mapping[str, Any]) -> bool:
    """A body that would do for both protocols is taken for OpenAI's."""
    if any(body.get(name) is not None for name in _ANTHROPIC_FIELDS):
        return True
    if any(map(_is_openais, (*_objects(body["messages"]), *_objects(body.get("tools"))))):
        return False  # though it may have Anthropic's blocks, which chat takes too
    choice = body.get("tool_choice")
    block_types = (
        block.get("type")
        for message in _objects(body["messages"])
        for block in _objects(message.get("content"))
    )
    if (
        any("input_schema" in tool for tool in _objects(body.get("tools")))
        or (isinstance(choice, dict) and choice.get("type") in _ANTHROPIC_CHOICES)
        or any(isinstance(kind, str) and kind.endswith(_ANTHROPIC_BLOCKS) for kind in block_types)
    ):
        return True
    # `thinking` is Anthropic's word, but chat takes it too.
    return (
        body.get("thinking") is not None
        and not body.get("tools")
        and all(
            message.get("role") in ("user", "assistant") and message.keys() <= {"role", "content"}
            for message in _objects(body["messages"])
        )
    )


def _is_openais(message_or_tool: Mapping[str, Any]) -> bool:
    return message_or_tool.get("role") in _OPENAI_ROLES or any(map(message_or_tool.get, _OPENAI_KEYS))


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Those in a list that has not been checked yet."""
    return (item for item in value if isinstance(item, dict)) if isinstance(value, list) else iter(())
