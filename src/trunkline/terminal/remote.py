"""Replies from a server that has OpenAI's chat route."""

import json
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import httpx
from httpx_sse import EventSource
from pydantic import BaseModel, ValidationError

from trunkline.errors import ServerError, StartupError
from trunkline.terminal.interface import ChatModel, Message, ReplyStream, Summary, Words
from trunkline.terminal.screen import Screen

_TIMEOUT = httpx.Timeout(None, connect=10)  # a model may take minutes to load, and Ctrl-C ends the wait
_LISTING_SECONDS = 30
_QUOTED_CHARS = 200


class _Delta(BaseModel):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and Ollama's name


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Error(BaseModel):
    message: str


class _Chunk(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    cache: dict[str, int | dict[str, Any] | None] = {}
    error: _Error | str | None = None

    @property
    def complaint(self) -> str | None:
        return self.error.message if isinstance(self.error, _Error) else self.error


class _Model(BaseModel):
    id: str


class _Listing(BaseModel):
    data: list[_Model]


@contextmanager
def connect(
    url: str, api_key: str | None, model: str | None, options: Mapping[str, Any]
) -> Iterator[ChatModel]:
    """Without a `model`, takes the first that the server lists."""
    with closing(_Server(url, api_key)) as server:
        if not (listed := server.list_models()) and model is None:
            raise StartupError(f"{server.name} lists no models: name one as MODEL")
        if listed and model not in (None, *listed):  # a server may answer to any name, with its first model
            Screen().note(f"[{server.name} does not list {model}, but has {', '.join(listed)}]")
        model = model or listed[0]
        yield ChatModel(f"{model} at {server.name}", partial(server.answer, {**options, "model": model}))


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        base_url = _read_url(url)
        self.name = str(base_url.copy_with(userinfo=b""))
        headers = {"Content-Type": "application/json"}
        if key := (api_key or "").strip():
            if not (key.isascii() and key.isprintable()):  # httpx's error would quote it
                raise StartupError("--api-key must be one line of ASCII")
            headers["Authorization"] = f"Bearer {key}"
        self._http = httpx.Client(
            base_url=base_url,
            headers=headers,
            timeout=_TIMEOUT,
            verify=ssl.create_default_context(),  # the system's certificates
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def list_models(self) -> list[str]:
        with self._request("GET", "/v1/models", timeout=_LISTING_SECONDS) as response:
            return [model.id for model in _Listing.model_validate_json(response.read()).data]

    def answer(self, options: Mapping[str, Any], messages: Sequence[Message]) -> ReplyStream:
        body = {**options, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        finish_reason, totals = None, _Chunk()
        with self._request("POST", "/v1/chat/completions", content=json.dumps(body)) as response:
            for chunk in self._read_chunks(response):
                totals = chunk if chunk.usage else totals
                for choice in chunk.choices:
                    delta, finish_reason = choice.delta, choice.finish_reason or finish_reason
                    words = Words(delta.content or "", delta.reasoning_content or delta.reasoning or "")
                    if any(words) or not delta.role:  # some servers name the role before any token
                        yield words
        if finish_reason is None:
            raise ServerError(f"{self.name} ended its stream before the reply")
        usage = totals.usage or _Usage()
        cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        yield Summary(
            finish_reason, usage.prompt_tokens, cached_tokens, usage.completion_tokens, totals.cache
        )

    def _read_chunks(self, response: httpx.Response) -> Iterator[_Chunk]:
        for event in EventSource(response).iter_sse():
            if event.data not in ("", "[DONE]"):
                chunk = _Chunk.model_validate_json(event.data)
                if chunk.complaint:
                    raise ServerError(chunk.complaint)
                yield chunk

    @contextmanager
    def _request(self, method: str, path: str, **details: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **details) as response:
                if not response.is_success:
                    raise ServerError(f"{self.name} answered {response.status_code}: {_cause(response)}")
                yield response
        except httpx.HTTPError as error:
            raise ServerError(f"the connection to {self.name} failed: {error}") from None
        except ValidationError:
            raise ServerError(f"{self.name} did not answer {path} in OpenAI's format") from None


def _read_url(text: str) -> httpx.URL:
    """Also takes what people give to OpenAI's clients, or copy from a browser's address bar."""
    text = text.strip().rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    except httpx.InvalidURL:
        pass
    raise StartupError("--url takes a server's address, such as http://localhost:8000")


def _cause(refusal: httpx.Response) -> str:
    try:
        cause = _Chunk.model_validate_json(refusal.read()).complaint
    except ValidationError:
        cause = None
    cause = cause or " ".join(refusal.text.split())[:_QUOTED_CHARS] or refusal.reason_phrase
    return f"{cause} (see --api-key)" if refusal.status_code == httpx.codes.UNAUTHORIZED else cause
