"""The shape of each whole reply, for /openapi.json.

A shape is a type, None, a string that stands for itself, a list of one shape, a tuple of alternatives, or a
dict of shapes, in which a key that ends with "?" may be absent.
"""

from typing import Any, TypeAlias

from trunkline.records import CACHE_SOURCES

Shape: TypeAlias = Any

EVENT = {"event?": str, "data": str}  # of a stream
ERROR = {"error": {"message": str, "type": str, "param": (str, None), "code": (str, None)}}
ANTHROPIC_ERROR = {"type": "error", "error": {"type": str, "message": str}}

_MISS = {"reason": ("new", "diverged", "evicted", "no_checkpoint"), "at_token": int, "detail": str}
_CACHE = {**dict.fromkeys(CACHE_SOURCES, int), "pinned_tokens": int, "miss": (_MISS, None)}
_BESIDE_USAGE = {"cache": _CACHE, "speculation": {"steps": int, "acceptance_length": (float, None)}}


def _counts(*names: str) -> dict[str, Shape]:
    return dict.fromkeys(names, int)


def _with_choices(kind: str, choice: dict[str, Shape]) -> Shape:
    reason = ("stop", "length", "tool_calls")
    usage = _counts("prompt_tokens", "completion_tokens", "total_tokens")
    return {
        **{"id": str, "object": kind, "created": int, "model": str},
        "choices": [{"index": int, **choice, "finish_reason": reason, "token_ids?": [int]}],
        "usage": {
            **usage,
            "prompt_tokens_details": _counts("cached_tokens", "cache_write_tokens?"),
            "completion_tokens_details": _counts("reasoning_tokens"),
        },
        **_BESIDE_USAGE,
    }


_SCORES = {
    "tokens": [str],
    "token_logprobs": [(float, None)],
    "top_logprobs": [(dict, None)],
    "text_offset": [int],
}
COMPLETION = _with_choices("text_completion", {"text": str, "logprobs": (_SCORES, None)})

_SCORE = {"token": str, "logprob": float, "bytes": [int]}
CHAT_COMPLETION = _with_choices(
    "chat.completion",
    {
        "message": {
            "role": "assistant",
            "content": (str, None),
            "reasoning_content?": str,
            "tool_calls?": [
                (
                    {"id": str, "type": "function", "function": {"name": str, "arguments": str}},
                    {"id": str, "type": "custom", "custom": {"name": str, "input": str}},
                )
            ],
        },
        "logprobs": ({"content": [{**_SCORE, "top_logprobs": [_SCORE]}], "refusal": None}, None),
    },
)

_ITEM = {"id": str, "status": ("completed", "incomplete")}
_CALL = {**_ITEM, "call_id": str, "name": str, "namespace?": str}
_TEXT = {"type": "output_text", "text": str, "annotations": [dict], "logprobs": [dict]}
_THOUGHT = {"type": "reasoning_text", "text": str}
RESPONSE = {
    **{**_ITEM, "object": "response", "created_at": int, "model": str, "store": bool, "error": None},
    "incomplete_details": ({"reason": "max_output_tokens"}, None),
    "output": [
        (
            {**_ITEM, "type": "message", "role": "assistant", "content": [_TEXT]},
            {**_ITEM, "type": "reasoning", "summary": [dict], "content": [_THOUGHT]},
            {**_CALL, "type": "function_call", "arguments": str},
            {**_CALL, "type": "custom_tool_call", "input": str},
        )
    ],
    "usage": {
        **_counts("input_tokens", "output_tokens", "total_tokens"),
        "input_tokens_details": _counts("cached_tokens", "cache_write_tokens"),
        "output_tokens_details": _counts("reasoning_tokens"),
    },
    **_BESIDE_USAGE,
    # The rest repeats the request.
    **{"instructions": (str, None), "tools": [dict], "tool_choice": (str, dict), "parallel_tool_calls": bool},
    **{"max_output_tokens": (int, None), "temperature": (float, None), "top_p": (float, None)},
    **dict.fromkeys(["metadata", "reasoning", "text"], (dict, None)),
    "prompt_cache_options?": {"mode": ("implicit", "explicit"), "ttl": (str, float)},
}
INPUT_TOKENS = {"object": "response.input_tokens", "input_tokens": int}

MESSAGE = {
    **{"id": str, "type": "message", "role": "assistant", "model": str},
    "content": [
        (
            {"type": "text", "text": str},
            {"type": "thinking", "thinking": str, "signature": str},
            {"type": "tool_use", "id": str, "name": str, "input": dict},
        )
    ],
    "stop_reason": ("end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"),
    "stop_sequence": (str, None),
    "usage": _counts(
        "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"
    ),
    **_BESIDE_USAGE,
}

GENERATED = {
    **{"text": str, "output_ids": [int], "index": int},
    "meta_info": {
        "id": str,
        "finish_reason": {"type": ("stop", "length")},
        **_counts("prompt_tokens", "completion_tokens", "cached_tokens"),
        "cached_tokens_details": _counts("device", "host", "storage"),
    },
    **_BESIDE_USAGE,
}
SERVER_INFO = {
    **dict.fromkeys(["version", "model_path", "served_model_name", "backend", "dtype"], str),
    **_counts("context_length", "vocab_size", "max_total_num_tokens", "host_cache_tokens", "page_size"),
    **_counts("dp_size", "tp_size"),
}

MODEL = {"id": str, "object": "model", "created": int, "owned_by": str, "max_model_len": int}
EXPLANATION = {**_counts("prompt_tokens", "cached_tokens"), "cache": _CACHE}
_PIN = {"name": str, "tokens": int, "ttl": (float, None)}
PINS = {"object": "list", "data": [_PIN]}
DELETED_PIN = {**_PIN, "deleted": bool}
