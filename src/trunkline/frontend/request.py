"""The one request that every protocol and `LLM` translate into, and the values that its fields may take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self, TypeAlias, get_type_hints

import numpy as np

from trunkline.errors import RequestError
from trunkline.frontend.fields import (
    BOOLEAN,
    INT32_MAX,
    OBJECT,
    STRING,
    TOKEN_IDS,
    Kind,
    converted,
    integer,
    list_of,
    number,
    one_of,
    record,
    refuse,
    string,
    string_or,
    unsupported,
)
from trunkline.messages import MAX_CHOICES
from trunkline.records import Tokens
from trunkline.text.template import Chat, Place

MAX_PROMPTS = 2048
_MAX_MESSAGES = 2**16
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_SECONDS = number(0, INT32_MAX)
_BIAS = number(-100, 100)
_STOP = string(0, 1024)
_STOPS = string_or(converted(_STOP, lambda stop: [stop]), list_of(_STOP, 0, 256))


def _check_logit_bias(value: Any, name: str) -> dict[int, float]:
    biases = {}
    for token, bias in OBJECT.check(value, name).items():
        if not re.fullmatch(r"[0-9]{1,9}", str(token)):
            refuse(name, "keyed by token ids", token)
        biases[int(token)] = _BIAS.check(bias, f"{name}.{token}")
    return biases


def _check_duration(value: str, name: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd])", value.strip().lower())
    if match is None:
        refuse(name, "seconds, or a duration such as '5m' or '1h'", value)
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


_DURATION = string_or(Kind(_check_duration, {"type": "string", "examples": ["5m", "1h"]}), _SECONDS)
_LOGIT_BIAS = Kind(_check_logit_bias, {"type": "object", "additionalProperties": _BIAS.schema})


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to answer a prompt. Each field's annotation carries its check."""

    max_tokens: Annotated[int | None, integer(0, 2**63 - 1)] = None  # None runs to the end of the context
    n: Annotated[int, integer(1, MAX_CHOICES)] = 1
    temperature: Annotated[float, number(0, 100)] = 1.0
    top_k: Annotated[int, integer(-1)] = 0
    top_p: Annotated[float, number(0, 1)] = 1.0
    min_p: Annotated[float, number(0, 1)] = 0.0
    seed: Annotated[int | None, integer(-(2**63), 2**64 - 1)] = None
    presence_penalty: Annotated[float, number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, number(0.01, 100)] = 1.0
    logit_bias: Annotated[Mapping[int, float], _LOGIT_BIAS] = field(default_factory=dict)
    stop: Annotated[Sequence[str], converted(_STOPS, lambda stops: [stop for stop in stops if stop])] = ()
    stop_token_ids: Annotated[Sequence[int], TOKEN_IDS] = ()
    include_stop_str_in_output: Annotated[bool, BOOLEAN] = False
    ignore_eos: Annotated[bool, BOOLEAN] = False
    add_special_tokens: Annotated[bool, BOOLEAN] = True  # to text prompts; a chat template writes its own
    skip_special_tokens: Annotated[bool, BOOLEAN] = True
    logprobs: Annotated[int | None, integer(0, 20)] = None
    prompt_logprobs: Annotated[int | None, integer(0, 20)] = None
    priority: Annotated[int, integer(-INT32_MAX - 1)] = 0
    cache_salt: Annotated[str, string(0, 1024)] = ""
    cache_prompt: Annotated[bool, BOOLEAN] = True
    prefix_length: Annotated[int, integer(0)] = 0
    prefix_ttl: Annotated[float, _SECONDS] = 3600.0

    @classmethod
    def pick(cls, checked: Mapping[str, Any]) -> Self:
        """From fields that `OPTION_FIELDS` has checked, among others."""
        return cls(**{name: checked[name] for name in OPTION_FIELDS if checked.get(name) is not None})


OPTION_FIELDS: dict[str, Kind] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}


class CacheMark(NamedTuple):
    """A `cache_control`: pin the prompt up to this place."""

    place: Place
    ttl: float | None  # None takes the request's `prefix_ttl`


@dataclass(frozen=True)
class Conversation:
    chat: Chat
    marks: Sequence[CacheMark] = ()


Prompt: TypeAlias = "str | Tokens | Conversation"


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    options: Options
    tenant: str = ""
    prompt_field: str = "prompt"  # what the caller calls the prompt, for errors


@dataclass(frozen=True)
class Prefix:
    """A named pin, before it is tokenized."""

    name: str
    prompt: Prompt
    ttl: float | None = None
    cache_salt: str = ""


PROMPT = string_or(STRING, TOKEN_IDS)
_PROMPT_LIST = list_of(PROMPT, 1, MAX_PROMPTS)


def is_prompt_list(value: Any) -> bool:
    """Tells several prompts from one prompt's token ids."""
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Sequence | np.ndarray)


def _check_prompts(value: Any, name: str) -> Any:
    return _PROMPT_LIST.check(value, name) if is_prompt_list(value) else [PROMPT.check(value, name)]


PROMPTS = Kind(_check_prompts, {"anyOf": [STRING.schema, TOKEN_IDS.schema, _PROMPT_LIST.schema]})

_CACHE_CONTROL = record({"type": one_of("ephemeral"), "ttl": _DURATION})
_PART = record({"type": one_of("text"), "text": STRING, "cache_control": _CACHE_CONTROL}, ["type", "text"])
_MESSAGE = record(
    {
        "role": one_of("system", "developer", "user", "assistant"),
        "content": string_or(converted(STRING, lambda text: [{"text": text}]), list_of(_PART, 0, 2**16)),
        "name": STRING,
        "reasoning_content": STRING,
        "cache_control": _CACHE_CONTROL,
        **dict.fromkeys(["tool_calls", "function_call", "audio", "images"], unsupported([])),
    },
    required=["role"],
)
CHAT_FIELDS = {
    "messages": list_of(_MESSAGE, 1, _MAX_MESSAGES),
    "cache_control": _CACHE_CONTROL,
    "chat_template_kwargs": OBJECT,
    "add_generation_prompt": BOOLEAN,
    "continue_final_message": BOOLEAN,
    **dict.fromkeys(["tools", "functions", "documents", "chat_template"], unsupported([])),
}
PIN_NAME = string(1, 256)
PREFIX = record(
    {
        "name": PIN_NAME,
        "prompt": PROMPT,
        "ttl": _DURATION,
        "cache_salt": OPTION_FIELDS["cache_salt"],
        **{name: CHAT_FIELDS[name] for name in ("messages", "chat_template_kwargs", "tools")},
    },
    required=["name"],
)


def read_conversation(checked: Mapping[str, Any]) -> Conversation:
    """From fields that `CHAT_FIELDS` has checked."""
    messages, marks = [], []
    for index, message in enumerate(checked["messages"]):
        if "content" not in message and message["role"] != "assistant":
            raise RequestError(f"messages[{index}].content is required", f"messages[{index}].content")
        parts = message.get("content", [])
        offset = 0
        for part in parts:
            offset += len(part["text"])
            if "cache_control" in part:
                marks.append(CacheMark(Place(index, offset), part["cache_control"].get("ttl")))
        if "cache_control" in message:
            marks.append(CacheMark(Place(index), message["cache_control"].get("ttl")))
        messages.append(
            {
                "role": "system" if message["role"] == "developer" else message["role"],
                "content": "".join(part["text"] for part in parts),
                **{key: message[key] for key in ("name", "reasoning_content") if key in message},
            }
        )
    if "cache_control" in checked:
        marks.append(CacheMark(Place(len(messages) - 1), checked["cache_control"].get("ttl")))
    chat = Chat(
        messages,
        checked.get("chat_template_kwargs", {}),
        checked.get("add_generation_prompt", True),
        checked.get("continue_final_message", False),
    )
    return Conversation(chat, marks)


def read_prompt_or_messages(checked: Mapping[str, Any]) -> Prompt:
    if ("prompt" in checked) == ("messages" in checked):
        raise RequestError("give either prompt or messages", "prompt")
    prompt: Prompt = checked["prompt"] if "prompt" in checked else read_conversation(checked)
    return prompt


def read_prefix(body: Any) -> Prefix:
    checked = PREFIX.check(body, "")
    if checked.get("ttl") == 0:
        raise RequestError("ttl must be above 0; leave it out for a permanent pin", "ttl")
    prompt = read_prompt_or_messages(checked)
    return Prefix(checked["name"], prompt, checked.get("ttl"), checked.get("cache_salt", ""))
