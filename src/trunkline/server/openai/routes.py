"""OpenAI's completions and chat completions routes, and the fields that they read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Response

from trunkline.errors import RequestError
from trunkline.frontend import fields as ft
from trunkline.frontend import request
from trunkline.frontend.chat.conversation import CHAT_FIELDS, CacheMark, read_conversation
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.unsupported import request_body
from trunkline.server.openai.prompt_cache import PROMPT_CACHE_FIELDS, with_prompt_cache
from trunkline.server.openai.replies import ChatWriter, CompletionWriter
from trunkline.server.openapi import operation
from trunkline.server.replies import schemas
from trunkline.server.replies.preparing import Caller, PreparedBody
from trunkline.server.replies.sending import generation_response
from trunkline.server.service import HttpCall, with_body

router = APIRouter(tags=["OpenAI"])

_COMMON_FIELDS = {
    "model": ft.STRING,
    **PROMPT_CACHE_FIELDS,
    **{name: kind for name, kind in request.OPTION_FIELDS.items() if name != "prompt_logprobs"},
    "n_probs": request.OPTION_FIELDS["logprobs"],  # llama.cpp's name, where 0 asks for none
    "best_of": request.OPTION_FIELDS["n"],
    "stream": ft.BOOLEAN,
    "stream_options": ft.record({"include_usage": ft.BOOLEAN}),
    "return_progress": ft.BOOLEAN,
    "return_token_ids": ft.BOOLEAN,
}
COMPLETION_BODY = request_body(
    {"prompt": request.PROMPTS, "echo": ft.BOOLEAN, **_COMMON_FIELDS}, required=["prompt"]
)
_CHAT_ONLY_FIELDS = {
    "logprobs": ft.BOOLEAN,
    "top_logprobs": request.OPTION_FIELDS["logprobs"],
    "reasoning_format": ft.one_of("none", "auto", "deepseek"),  # llama.cpp's name for `separate_reasoning`
    "add_special_tokens": ft.unsupported(False),
}
CHAT_BODY = request_body({**_COMMON_FIELDS, **CHAT_FIELDS, **_CHAT_ONLY_FIELDS}, required=["messages"])
_MAX_ECHOED_TOKENS = 2**24
_MAX_ECHOED_SCORES = 2**20  # each takes some hundreds of bytes on its way out


@router.post("/v1/completions", openapi_extra=operation(schemas.COMPLETION, COMPLETION_BODY, runs_model=True))
@with_body
def create_completion(call: HttpCall, body: Any) -> Response:
    """Continues one prompt or several, each given as text or as token ids."""
    return generation_response(call, *prepare_completion(call, body))


@router.post(
    "/v1/chat/completions", openapi_extra=operation(schemas.CHAT_COMPLETION, CHAT_BODY, runs_model=True)
)
@with_body
def create_chat_completion(call: HttpCall, body: Any) -> Response:
    """Generates the assistant's next message in a chat."""
    return generation_response(call, *prepare_chat(call, body))


def read_completion(body: Any, tenant: str) -> tuple[dict[str, Any], list[request.Request]]:
    fields = COMPLETION_BODY.check(body, "")
    fields.setdefault("max_tokens", 16)
    fields.setdefault("logprobs", fields.get("n_probs") or None)
    if fields.get("echo"):
        fields["prompt_logprobs"] = fields.get("logprobs")
    return fields, request.each_prompt(fields["prompt"], _read_options(fields), tenant, "prompt")


def read_chat(body: Any, tenant: str) -> tuple[dict[str, Any], list[request.Request]]:
    """Checks a chat body, and returns its checked fields and the one `Request` that it makes."""
    fields = CHAT_BODY.check(body, "")
    if fields.get("top_logprobs") and not fields.get("logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    alternatives = fields.get("top_logprobs", fields.get("n_probs", 0))
    fields["logprobs"] = alternatives if fields.get("logprobs") or alternatives else None
    if "reasoning_format" in fields:
        fields.setdefault("separate_reasoning", fields["reasoning_format"] != "none")
    conversation = read_conversation(fields)
    options = _read_options(fields, conversation.marks)
    return fields, [request.Request(conversation, options, tenant, "messages")]


def prepare_completion(call: Caller, body: Any) -> PreparedBody:
    fields, requests = read_completion(body, call.tenant)
    prepared = call.prepare(requests)
    jobs = list(_within_echo_limit(prepared, requests[0].options) if fields.get("echo") else prepared)
    return PreparedBody(jobs, CompletionWriter(call.frontend, fields, jobs), fields)


def prepare_chat(call: Caller, body: Any) -> PreparedBody:
    fields, requests = read_chat(body, call.tenant)
    return PreparedBody(list(call.prepare(requests)), ChatWriter(call.frontend, fields), fields)


def _read_options(fields: Mapping[str, Any], marks: Sequence[CacheMark] = ()) -> request.Options:
    options = request.Options.pick(with_prompt_cache(fields, marks))
    if fields.get("best_of", options.n) != options.n:
        raise RequestError("best_of is not supported, unless it equals n", "best_of")
    return options


def _within_echo_limit(
    jobs: Iterator[PreparedRequest], options: request.Options
) -> Iterator[PreparedRequest]:
    """Refuses as soon as the limit is passed, so that the other prompts are not tokenized."""
    copies, limit, what = options.n, _MAX_ECHOED_TOKENS, "tokens"
    if options.prompt_logprobs is not None:
        copies *= options.prompt_logprobs + 1
        limit, what = _MAX_ECHOED_SCORES, "log-probabilities"
    count = 0
    for job in jobs:
        if (count := count + copies * len(job.submit.prompt)) > limit:
            message = f"echo would return at least {count} {what}, past the limit of {limit}"
            raise RequestError(message + ": lower n or logprobs, or send fewer prompts", "echo")
        yield job
