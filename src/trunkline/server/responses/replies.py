"""The replies of OpenAI's Responses route, whole and streamed."""

import itertools
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trunkline.errors import RequestError, TrunklineError
from trunkline.frontend.chat.calls import custom_input
from trunkline.frontend.generation import Generation
from trunkline.server.replies.writer import BlockWriter, Events, cache_and_speculation
from trunkline.server.responses.tools import FunctionTool, write_call
from trunkline.text.reply import ReplyPart, merge

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(BlockWriter):
    def __init__(
        self, model: str, echoed: Mapping[str, Any], functions: Sequence[FunctionTool], *, prewarm: bool
    ) -> None:
        """A response repeats the request's `echoed` fields."""
        super().__init__()
        self._prewarm = prewarm
        self._id = secrets.token_hex(12)
        self._functions = {function.definition["name"]: function for function in functions}
        self._sequence_numbers = itertools.count()
        self._response = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **echoed,
        }

    def whole(self, generations: Sequence[Generation]) -> dict[str, Any]:
        (generation,) = generations
        (choice,) = generation.choices
        cut = choice.finish_reason == "length" and not self._prewarm
        output = [self._item(block, index, "completed") for index, block in enumerate(merge(choice.parts))]
        if cut and output and "call_id" not in output[-1]:  # a call is always whole
            output[-1]["status"] = "incomplete"
        return {
            **self._response,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": _usage(generation),
            **cache_and_speculation(generations),
        }

    def opening(self) -> bytes:
        kinds = ("response.created", "response.in_progress")
        return self._encode_events({"type": kind, "response": self._response} for kind in kinds)

    def failure(self, error: TrunklineError) -> bytes:
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._encode_events([{"type": "response.failed", "response": self._response | failed}])

    def _encode_events(self, events: Iterable[dict[str, Any]]) -> bytes:
        return super()._encode_events(
            event | {"sequence_number": next(self._sequence_numbers)} for event in events
        )

    def _open(self, block: ReplyPart) -> Events:
        item = self._item(block, self._index, "in_progress")
        if "content" in item:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": self._index, "item": item}
        if block.kind != "call":
            yield self._event("content_part.added", block, part=_content(block))

    def _fill(self, part: ReplyPart) -> Events:
        function = self._functions.get(part.name)
        if function and function.is_custom:
            yield self._event("custom_tool_call_input.delta", part, delta=custom_input(part.as_call()))
        else:
            yield self._event(f"{_EVENT_STEMS[part.kind]}.delta", part, delta=part.text)

    def _close(self, block: ReplyPart, *, cut: bool) -> Events:
        item = self._item(block, self._index, "incomplete" if cut else "completed")
        done = f"{_EVENT_STEMS[block.kind]}.done"
        if "input" in item:
            yield self._event("custom_tool_call_input.done", block, input=item["input"])
        elif block.kind == "call":
            yield self._event(done, block, name=item["name"], arguments=block.text)
        else:
            yield self._event(done, block, text=block.text)
            yield self._event("content_part.done", block, part=_content(block))
        yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def _end(self, generation: Generation) -> Events:
        response = self.whole([generation])
        yield {"type": f"response.{response['status']}", "response": response}

    def _event(self, kind: str, block: ReplyPart, **fields: Any) -> dict[str, Any]:
        return {
            "type": f"response.{kind}",
            "item_id": self._item_id(block, self._index),
            "output_index": self._index,
            **({} if block.kind == "call" else {"content_index": 0}),
            **({"logprobs": []} if kind.startswith("output_text") else {}),
            **fields,
        }

    def _item_id(self, block: ReplyPart, index: int) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{index:04x}"

    def _item(self, block: ReplyPart, index: int, status: str) -> dict[str, Any]:
        item = {"id": self._item_id(block, index), "status": status}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [_content(block)]}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_content(block)]}
        return item | write_call(block.as_call(), self._functions.get(block.name))


def _content(block: ReplyPart) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(generation: Generation) -> dict[str, Any]:
    cache = generation.cache
    return {
        "input_tokens": len(generation.prompt),
        "input_tokens_details": {
            "cached_tokens": cache.cached_tokens,
            "cache_write_tokens": cache.newly_pinned_tokens,
        },
        "output_tokens": generation.output_tokens,
        "output_tokens_details": {"reasoning_tokens": generation.choices[0].reasoning_tokens},
        "total_tokens": len(generation.prompt) + generation.output_tokens,
    }
