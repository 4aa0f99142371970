"""Describes each non-streamed reply for /openapi.json, with the field types that also describe requests.

The writers build plain dicts and never run these types' checks, so a reply pays nothing for its description.
"""

from trunkline.frontend import fields as ft
from trunkline.frontend.pins.prefix import KEEP
from trunkline.records import CACHE_COUNTS


def _integers(*names: str) -> dict[str, ft.FieldType]:
    return dict.fromkeys(names, ft.INTEGER)


def _strings(*names: str) -> dict[str, ft.FieldType]:
    return dict.fromkeys(names, ft.STRING)


EVENT = ft.reply(["event"], **_strings("event", "data"))  # one server-sent event of a stream
_ERROR = _strings("message", "type")
ERROR = ft.reply(error=ft.reply(**_ERROR, param=ft.nullable(ft.STRING), code=ft.nullable(ft.STRING)))
ANTHROPIC_ERROR = ft.reply(type=ft.one_of("error"), error=ft.reply(**_ERROR))

# What every protocol's reply has beside its `usage`.
_MISS_REASON = ft.one_of("new", "diverged", "evicted", "no_checkpoint")
_MISS = ft.reply(reason=_MISS_REASON, at_token=ft.INTEGER, detail=ft.STRING)
_CACHE = ft.reply(**_integers(*CACHE_COUNTS), miss=ft.nullable(_MISS))
_SPECULATION = ft.reply(steps=ft.INTEGER, acceptance_length=ft.nullable(ft.NUMBER))
_EXTRAS = {"cache": _CACHE, "speculation": _SPECULATION}

# OpenAI's completions and chat completions.
_INTEGERS, _OBJECTS = ft.list_of(ft.INTEGER), ft.list_of(ft.OBJECT)
_CACHED_TOKENS = _integers("cached_tokens", "cache_write_tokens")
_USAGE = ft.reply(
    **_integers("prompt_tokens", "completion_tokens", "total_tokens"),
    prompt_tokens_details=ft.reply(["cache_write_tokens"], **_CACHED_TOKENS),
    completion_tokens_details=ft.reply(reasoning_tokens=ft.INTEGER),
)


def _completion(kind: str, **content: ft.FieldType) -> ft.FieldType:
    reason = ft.one_of("stop", "length", "tool_calls")
    choice = ft.reply(["token_ids"], index=ft.INTEGER, **content, finish_reason=reason, token_ids=_INTEGERS)
    head = {"id": ft.STRING, "object": ft.one_of(kind), "created": ft.INTEGER, "model": ft.STRING}
    return ft.reply(**head, choices=ft.list_of(choice), usage=_USAGE, **_EXTRAS)


_LOGPROBS = ft.reply(
    tokens=ft.list_of(ft.STRING),
    token_logprobs=ft.list_of(ft.nullable(ft.NUMBER)),
    top_logprobs=ft.list_of(ft.nullable(ft.OBJECT)),
    text_offset=_INTEGERS,
)
COMPLETION = _completion("text_completion", text=ft.STRING, logprobs=ft.nullable(_LOGPROBS))
_CALLS = {
    "function": ft.reply(id=ft.STRING, function=ft.reply(**_strings("name", "arguments"))),
    "custom": ft.reply(id=ft.STRING, custom=ft.reply(**_strings("name", "input"))),
}
_CHAT_MESSAGE = ft.reply(
    ["reasoning_content", "tool_calls"],
    role=ft.one_of("assistant"),
    content=ft.nullable(ft.STRING),
    reasoning_content=ft.STRING,
    tool_calls=ft.list_of(ft.tagged_union(_CALLS)),
)
_TOKEN = {"token": ft.STRING, "logprob": ft.NUMBER, "bytes": _INTEGERS}
_SAMPLED_TOKEN = ft.reply(**_TOKEN, top_logprobs=ft.list_of(ft.reply(**_TOKEN)))
_CHAT_LOGPROBS = ft.reply(content=ft.list_of(_SAMPLED_TOKEN), refusal=ft.NULL)
CHAT_COMPLETION = _completion("chat.completion", message=_CHAT_MESSAGE, logprobs=ft.nullable(_CHAT_LOGPROBS))
MODEL = ft.reply(
    **_strings("id", "owned_by"),
    object=ft.one_of("model"),
    created=ft.INTEGER,
    max_model_len=ft.nullable(ft.INTEGER),
    loaded=ft.BOOLEAN,
)
MODELS = ft.reply(object=ft.one_of("list"), data=ft.list_of(MODEL))

# OpenAI's Responses.
_ITEM = {"id": ft.STRING, "status": ft.one_of("completed", "incomplete")}
_CALL_ITEM = {**_ITEM, **_strings("call_id", "name", "namespace")}
_TEXT = ft.reply(type=ft.one_of("output_text"), text=ft.STRING, annotations=_OBJECTS, logprobs=_OBJECTS)
_REASONING = ft.reply(type=ft.one_of("reasoning_text"), text=ft.STRING)
_OUTPUT_ITEMS = {
    "message": ft.reply(**_ITEM, role=ft.one_of("assistant"), content=ft.list_of(_TEXT)),
    "reasoning": ft.reply(**_ITEM, summary=_OBJECTS, content=ft.list_of(_REASONING)),
    "function_call": ft.reply(["namespace"], **_CALL_ITEM, arguments=ft.STRING),
    "custom_tool_call": ft.reply(["namespace"], **_CALL_ITEM, input=ft.STRING),
}
RESPONSE = ft.reply(
    ["prompt_cache_options"],
    **{**_ITEM, "object": ft.one_of("response"), "created_at": ft.INTEGER, "model": ft.STRING},
    store=ft.BOOLEAN,
    error=ft.NULL,
    incomplete_details=ft.nullable(ft.reply(reason=ft.one_of("max_output_tokens"))),
    output=ft.list_of(ft.tagged_union(_OUTPUT_ITEMS)),
    usage=ft.reply(
        **_integers("input_tokens", "output_tokens", "total_tokens"),
        input_tokens_details=ft.reply(**_CACHED_TOKENS),
        output_tokens_details=ft.reply(reasoning_tokens=ft.INTEGER),
    ),
    **_EXTRAS,
    # The rest repeats the request.
    instructions=ft.nullable(ft.STRING),
    tools=_OBJECTS,
    tool_choice=ft.string_or(ft.STRING, ft.OBJECT),
    parallel_tool_calls=ft.BOOLEAN,
    max_output_tokens=ft.nullable(ft.INTEGER),
    **dict.fromkeys(["temperature", "top_p"], ft.nullable(ft.NUMBER)),
    **dict.fromkeys(["metadata", "reasoning", "text"], ft.nullable(ft.OBJECT)),
    prompt_cache_options=ft.reply(mode=ft.one_of("implicit", "explicit"), ttl=ft.DURATION),
)
INPUT_TOKENS = ft.reply(object=ft.one_of("response.input_tokens"), input_tokens=ft.INTEGER)

# Anthropic's Messages.
_BLOCKS = {
    "text": ft.reply(text=ft.STRING),
    "thinking": ft.reply(thinking=ft.STRING, signature=ft.STRING),
    "tool_use": ft.reply(id=ft.STRING, name=ft.STRING, input=ft.OBJECT),
}
_STOP_REASONS = ("end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded")
_TOKEN_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
MESSAGE = ft.reply(
    **{"id": ft.STRING, "type": ft.one_of("message"), "role": ft.one_of("assistant"), "model": ft.STRING},
    content=ft.list_of(ft.tagged_union(_BLOCKS)),
    stop_reason=ft.one_of(*_STOP_REASONS),
    stop_sequence=ft.nullable(ft.STRING),
    usage=ft.reply(**_integers(*_TOKEN_COUNTS)),
    **_EXTRAS,
)

# SGLang's routes, and our own.
_META_INFO = ft.reply(
    id=ft.STRING,
    finish_reason=ft.reply(type=ft.one_of("stop", "length")),
    **_integers("prompt_tokens", "completion_tokens", "cached_tokens"),
    cached_tokens_details=ft.reply(**_integers("device", "host", "storage")),
)
_GENERATED = ft.reply(text=ft.STRING, output_ids=_INTEGERS, index=ft.INTEGER, meta_info=_META_INFO, **_EXTRAS)
GENERATED = ft.any_of(_GENERATED, ft.list_of(_GENERATED))
SERVER_INFO = ft.reply(
    **_strings("version", "model_path", "served_model_name", "backend", "dtype"),
    **_integers("context_length", "vocab_size", "max_total_num_tokens", "host_cache_tokens", "page_size"),
    **_integers("dp_size", "tp_size"),
)
EXPLANATION = ft.reply(**_integers("prompt_tokens", "cached_tokens"), cache=_CACHE)
_PIN = {"name": ft.STRING, "tokens": ft.INTEGER, "ttl": ft.nullable(ft.NUMBER), "keep": KEEP}
_PINS = {"object": ft.one_of("list"), "data": ft.list_of(ft.reply(**_PIN))}
_COMPUTING = ft.reply(name=ft.STRING, **_integers("total", "cache", "processed"))
PINS = ft.reply(**_PINS, computing=ft.list_of(_COMPUTING))
_PIN_SOURCE = {
    "prompt": ft.any_of(ft.STRING, _INTEGERS),
    **dict.fromkeys(["messages", "tools"], _OBJECTS),
    "chat_template_kwargs": ft.OBJECT,
}
PIN = ft.reply(_PIN_SOURCE, **_PIN, **_PIN_SOURCE)
DELETED_PIN = ft.reply(**_PIN, deleted=ft.BOOLEAN)
DELETED_PINS = ft.any_of(ft.reply(**_PINS, deleted=ft.BOOLEAN), DELETED_PIN)
