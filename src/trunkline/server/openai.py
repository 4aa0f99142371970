"""OpenAI's routes, and the fields that they read."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend.conversation import CHAT_FIELDS, read_conversation
from trunkline.frontend.fields import (
    BOOLEAN,
    DURATION,
    INT32_MAX,
    OBJECT,
    STRING,
    Kind,
    converted,
    one_of,
    record,
    unsupported,
)
from trunkline.frontend.prepare import Job
from trunkline.frontend.request import OPTION_FIELDS, PROMPTS, Options, Request, each_prompt
from trunkline.server import shapes
from trunkline.server.exchange import reply
from trunkline.server.openai_replies import ChatWriter, CompletionWriter
from trunkline.server.service import Authorized, Public, Service
from trunkline.server.spec import operation

router = APIRouter(tags=["OpenAI"])

# OpenAI's, vLLM's and llama.cpp's fields that we lack, each with the values at which it does nothing.
_UNSUPPORTED: dict[str, list[Any]] = {
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "n_predict": [-1],
    **{name: [] for name in ("audio", "web_search_options", "prompt_logprobs", "truncate_prompt_tokens")},
    **{
        name: []
        for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "prompt_embeds")
    },
    **{name: ["", [], {}] for name in ("suffix", "grammar", "json_schema", "structured_outputs", "tools")},
    **{name: [[]] for name in ("bad_words", "allowed_token_ids", "logits_processors")},
    **{name: [0] for name in ("min_tokens", "use_beam_search", "mirostat", "top_a", "dynatemp_range")},
    **{name: [0] for name in ("dry_multiplier", "xtc_probability", "no_repeat_ngram_size")},
    **{name: [1] for name in ("length_penalty", "typical_p", "tfs_z", "repeat_penalty")},
}
_RETENTION_SECONDS = {"in_memory": 0, "in-memory": 0, "24h": 86400}
RETENTION_FIELDS = {
    # Elsewhere this routes a request to the machine that has its prefix. Here every request finds it anyway.
    "prompt_cache_key": STRING,
    "prompt_cache_retention": converted(one_of(*_RETENTION_SECONDS), _RETENTION_SECONDS.get),
    "prompt_cache_options": record({"ttl": DURATION}),
}
_COMMON_FIELDS = {
    "model": STRING,
    **RETENTION_FIELDS,
    **OPTION_FIELDS,
    "best_of": OPTION_FIELDS["n"],
    "stream": BOOLEAN,
    "stream_options": record({"include_usage": BOOLEAN}),
    "return_progress": BOOLEAN,
    "return_token_ids": BOOLEAN,
    **{name: unsupported(*harmless) for name, harmless in _UNSUPPORTED.items()},
}
_COMPLETION = record({"prompt": PROMPTS, "echo": BOOLEAN, **_COMMON_FIELDS}, required=["prompt"])
_CHAT = record(
    {
        **_COMMON_FIELDS,
        **CHAT_FIELDS,
        "max_completion_tokens": OPTION_FIELDS["max_tokens"],
        "logprobs": BOOLEAN,
        "top_logprobs": OPTION_FIELDS["logprobs"],
        "add_special_tokens": unsupported(False),
        "echo": unsupported(False),
    },
    required=["messages"],
)
ANY_BODY = Kind(OBJECT.check, {"anyOf": [_CHAT.schema, _COMPLETION.schema]})
_MAX_ECHOED_TOKENS = 2**24
_MAX_ECHOED_SCORES = 2**20  # each takes some hundreds of bytes on its way out


@router.post("/v1/completions", openapi_extra=operation(shapes.COMPLETION, _COMPLETION, runs=True))
async def create_completion(call: Authorized) -> Response:
    """Continues one prompt or several, each given as text or as token ids."""

    def read(body: Any) -> tuple[dict[str, Any], list[Job]]:
        fields, options = _read_completion(body)
        jobs = call.prepare_each(each_prompt(fields["prompt"], options, call.tenant, "prompt"))
        return fields, list(_within_echo_limit(jobs, options) if fields.get("echo") else jobs)

    fields, jobs = await call.translate(read)
    return reply(call, jobs, CompletionWriter(call.service, fields), stream=fields.get("stream", False))


@router.post("/v1/chat/completions", openapi_extra=operation(shapes.CHAT_COMPLETION, _CHAT, runs=True))
async def create_chat_completion(call: Authorized) -> Response:
    """Answers a chat."""

    def read(body: Any) -> tuple[dict[str, Any], Job]:
        fields, request = _read_chat(body, call.tenant)
        return fields, call.prepare(request)

    fields, job = await call.translate(read)
    return reply(call, [job], ChatWriter(call.service, fields), stream=fields.get("stream", False))


@router.get("/v1/models", openapi_extra=operation({"object": "list", "data": [shapes.MODEL]}))
async def list_models(service: Public) -> dict[str, Any]:
    """The one model that this server holds."""
    return {"object": "list", "data": [_describe_model(service)]}


@router.get("/v1/models/{model:path}", openapi_extra=operation(shapes.MODEL))
async def retrieve_model(model: str, service: Public) -> dict[str, Any]:
    """The same model, by whatever name: a request may name any."""
    return _describe_model(service)


def _describe_model(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "trunkline",
        "max_model_len": service.frontend.info.max_model_len,
    }


def read_any_request(body: Any, tenant: str) -> Request:
    """A chat's body, or that of a completion with one prompt."""
    if OBJECT.check(body, "").get("messages") is not None:
        return _read_chat(body, tenant)[1]
    fields, options = _read_completion(body)
    if len(fields["prompt"]) > 1:
        raise RequestError("prompt must be one prompt here, not a list", "prompt")
    return Request(fields["prompt"][0], options, tenant)


def read_retention(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The options that pin the whole prompt for as long as `RETENTION_FIELDS` ask."""
    seconds = fields.get("prompt_cache_options", {}).get("ttl", fields.get("prompt_cache_retention"))
    return {"prefix_length": INT32_MAX, "prefix_ttl": seconds} if seconds else {}


def _read_completion(body: Any) -> tuple[dict[str, Any], Options]:
    fields = {"max_tokens": 16} | _COMPLETION.check(body, "")
    if fields.get("echo"):
        fields["prompt_logprobs"] = fields.get("logprobs")
    return fields, _read_options(fields)


def _read_chat(body: Any, tenant: str) -> tuple[dict[str, Any], Request]:
    fields = _CHAT.check(body, "")
    if fields.get("top_logprobs") and not fields.get("logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    fields["logprobs"] = fields.get("top_logprobs", 0) if fields.get("logprobs") else None
    fields["max_tokens"] = fields.get("max_completion_tokens", fields.get("max_tokens"))
    return fields, Request(read_conversation(fields), _read_options(fields), tenant, "messages")


def _read_options(fields: Mapping[str, Any]) -> Options:
    options = Options.pick({**read_retention(fields), **fields})
    if fields.get("best_of", options.n) != options.n:
        raise RequestError("best_of is not supported, unless it equals n", "best_of")
    return options


def _within_echo_limit(jobs: Iterator[Job], options: Options) -> Iterator[Job]:
    """Refuses as soon as the limit is passed, so that the other prompts are not tokenized."""
    each, limit, what = options.n, _MAX_ECHOED_TOKENS, "tokens"
    if options.prompt_logprobs is not None:
        each, limit, what = options.n * (options.prompt_logprobs + 1), _MAX_ECHOED_SCORES, "log-probabilities"
    count = 0
    for job in jobs:
        if (count := count + each * len(job.submit.prompt)) > limit:
            message = f"echo would return at least {count} {what}, past the limit of {limit}"
            raise RequestError(message + ": lower n or logprobs, or send fewer prompts", "echo")
        yield job
