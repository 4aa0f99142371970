"""Anthropic's replies, whole and streamed."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from trunkline.errors import TrunklineError
from trunkline.frontend.generation import Generation
from trunkline.frontend.startup import Frontend
from trunkline.server.errors import anthropic_error_body
from trunkline.server.replies.writer import BlockWriter, Events, cache_and_speculation
from trunkline.text.reply import ReplyPart, merge

_SIGNATURE = "unsigned"  # clients drop thinking without a signature; we never verify one
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'
    parses_arguments = True

    def __init__(self, frontend: Frontend) -> None:
        super().__init__()
        self._context_tokens = frontend.info.max_model_len
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": frontend.settings.model_name,
        }
        self._started = False

    def whole(self, generations: Sequence[Generation]) -> dict[str, Any]:
        (generation,) = generations
        content = [_block(part) for part in merge(generation.choices[0].parts)]
        return {
            **self._head,
            "content": content,
            **self._stop_fields(generation),
            **_usage_fields(generation),
        }

    def output(self, generations: Sequence[Generation], position: int, choice: int, *, last: bool) -> bytes:
        return self._encode_events(self._start(generations[0])) + super().output(generations, 0, 0, last=last)

    def failure(self, error: TrunklineError) -> bytes:
        return self._encode_events([anthropic_error_body(error)])

    def _start(self, generation: Generation) -> Events:
        """`message_start` is sent with the first token, since it reports what was cached."""
        if not self._started:
            self._started = True
            unknown = dict.fromkeys(["stop_reason", "stop_sequence"])
            message = {**self._head, "content": [], **unknown, **_usage_fields(generation)}
            yield {"type": "message_start", "message": message}

    def _open(self, block: ReplyPart) -> Events:
        content = _block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": self._index, "content_block": content}

    def _fill(self, part: ReplyPart) -> Events:
        kind, key = _DELTAS[part.kind]
        yield {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, key: part.text}}

    def _close(self, block: ReplyPart, *, cut: bool) -> Events:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
        yield {"type": "content_block_stop", "index": self._index}

    def _end(self, generation: Generation) -> Events:
        yield {"type": "message_delta", "delta": self._stop_fields(generation), **_usage_fields(generation)}
        yield {"type": "message_stop"}

    def _stop_fields(self, generation: Generation) -> dict[str, str | None]:
        (choice,) = generation.choices
        assert choice.finish_reason is not None
        reason = "stop_sequence" if choice.stop_string else _STOP_REASONS[choice.finish_reason]
        is_full = len(generation.prompt) + choice.token_count >= self._context_tokens
        if reason == "max_tokens" and is_full and choice.token_count != generation.request.options.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}


def _block(part: ReplyPart) -> dict[str, Any]:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.text or "{}")}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {"type": "text", "text": part.text}


def _usage_fields(generation: Generation) -> dict[str, Any]:
    """Each prompt token is read from the cache, computed and pinned, or only computed."""
    read = generation.cache.cached_tokens
    created = generation.cache.newly_pinned_tokens
    usage = {
        "input_tokens": len(generation.prompt) - read - created,
        "cache_creation_input_tokens": created,
        "cache_read_input_tokens": read,
        "output_tokens": generation.output_tokens,
    }
    return {"usage": usage, **cache_and_speculation([generation])}
