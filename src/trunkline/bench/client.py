"""Timed completions from any OpenAI-compatible server."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import httpx

from trunkline.bench.prompts import TokenPrompt
from trunkline.errors import TrunklineError

_TIMEOUT = httpx.Timeout(1800, connect=10)  # a queued request may hear nothing for minutes
_LOOK_UP_SECONDS = 30


class BenchError(TrunklineError):
    """A server cannot be reached, or does not do what a workload asks."""


@dataclass(frozen=True, slots=True)
class TimedReply:
    """Times are `time.perf_counter()` readings."""

    sent_at: float
    first_token_at: float
    last_token_at: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None  # None if the server does not say
    pinned_tokens: int | None
    text: str
    token_ids: list[int]  # empty unless the server honours `return_token_ids`
    verifying_steps: int = 0
    acceptance_length: float = 0.0

    @property
    def first_token_seconds(self) -> float:
        return self.first_token_at - self.sent_at


def total_cached(replies: Sequence[TimedReply]) -> int | None:
    """Some servers leave the count out when it is zero, so it is unknown only if no reply has it."""
    counts = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return sum(counts) if counts else None


class Server:
    """Safe from any thread."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(
            headers={"Content-Type": "application/json", **authorization},
            timeout=_TIMEOUT,
            # An idle connection would hold one of a threaded server's few workers.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # or a proxy would be measured too
        )
        listed = (self._look_up("/v1/models").get("data") or [{}])[0]
        info = self._look_up("/server_info")
        self.model: str = model or listed.get("id", "default")
        self.vocab_size: int | None = info.get("vocab_size") or (listed.get("meta") or {}).get("n_vocab")
        self.cache_tokens: int | None = None  # in memory, on the device and the host together
        if device_tokens := info.get("max_total_num_tokens"):
            self.cache_tokens = device_tokens + info.get("host_cache_tokens", 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def complete(self, prompt: TokenPrompt, max_tokens: int, **extra_fields: object) -> TimedReply:
        """Exactly `max_tokens` greedy tokens, streamed."""
        fields = json.dumps(self._fields(max_tokens) | {"ignore_eos": True} | extra_fields)
        reply = self._stream("/v1/completions", f'{fields[:-1]}, "prompt": [{prompt.ids_text}]}}')
        if reply.output_tokens < max_tokens:
            raise BenchError(
                f"{self.url} stopped after {reply.output_tokens} of {max_tokens} tokens: its context is too "
                f"short for a prompt of {prompt.length}, or it does not honour ignore_eos"
            )
        return reply

    def chat(self, text: str, max_tokens: int, **extra_fields: object) -> TimedReply:
        """A greedy reply that ends where the model ends it."""
        fields = {"messages": [{"role": "user", "content": text}], **extra_fields}
        return self._stream("/v1/chat/completions", json.dumps(self._fields(max_tokens) | fields))

    def tokenize(self, text: str) -> list[int]:
        """Empty if the server has no such route."""
        # vLLM's name for the text, and llama.cpp's.
        body = {"model": self.model, "prompt": text, "content": text, "add_special_tokens": False}
        return list(self._look_up("/tokenize", body).get("tokens", []))

    def _fields(self, max_tokens: int) -> dict[str, object]:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return {"model": self.model, "max_tokens": max_tokens, "temperature": 0, **streamed}

    def _stream(self, path: str, body: str) -> TimedReply:
        content, sent_at = body.encode(), time.perf_counter()
        try:
            with self._http.stream("POST", self.url + path, content=content) as response:
                if not response.is_success:
                    raise self._refusal(response)
                # Parsed afterwards: the server may be using the same cores.
                lines = [(time.perf_counter(), line) for line in response.iter_lines() if line]
        except httpx.HTTPError as error:
            raise BenchError(f"lost the connection to {self.url}: {error}") from None
        try:
            return self._read_stream(sent_at, lines)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BenchError(f"{self.url} did not send an OpenAI completion stream: {error!r}") from None

    def _look_up(self, path: str, body: object = None) -> dict[str, Any]:
        """A route that not every server has."""
        method = "GET" if body is None else "POST"
        try:
            response = self._http.request(method, self.url + path, json=body, timeout=_LOOK_UP_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BenchError(f"cannot reach {self.url}: {error}") from None
        try:
            content = response.json() if response.is_success else None
        except ValueError:
            return {}
        return content if isinstance(content, dict) else {}

    def _refusal(self, response: httpx.Response) -> BenchError:
        response.read()
        try:
            cause = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            cause = " ".join(response.text.split())[:200]
        advice = " (see --api-key)" if response.status_code == httpx.codes.UNAUTHORIZED else ""
        return BenchError(f"{response.url} answered {response.status_code}: {cause}{advice}")

    def _read_stream(self, sent_at: float, lines: list[tuple[float, str]]) -> TimedReply:
        arrivals, choices, usage, cache = [], [], None, None
        speculation: dict[str, Any] = {}
        for arrived_at, line in lines:
            name, _, data = line.partition(":")
            if name != "data" or data.strip() == "[DONE]":
                continue
            chunk = json.loads(data)
            if error := chunk.get("error"):
                cause = error.get("message", error) if isinstance(error, dict) else error
                raise BenchError(f"{self.url} failed a request: {cause}")
            usage = chunk.get("usage") or usage
            cache = chunk.get("cache") or cache
            speculation = chunk.get("speculation") or speculation
            # A chunk with no text still counts: its token is a special one, or part of a character.
            # Only a chat's opening chunk, which names the role, may come before any token.
            if chunk.get("choices") and not _only_names_the_role(chunk["choices"][0]):
                arrivals.append(arrived_at)
                choices.append(chunk["choices"][0])
        if not choices or usage is None:
            raise BenchError(f"{self.url} ended its stream without {'usage' if choices else 'any tokens'}")
        return TimedReply(
            sent_at=sent_at,
            first_token_at=arrivals[0],
            last_token_at=arrivals[-1],
            prompt_tokens=usage["prompt_tokens"],
            output_tokens=usage["completion_tokens"],
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            pinned_tokens=(cache or {}).get("pinned_tokens"),
            text="".join(map(_text_of, choices)),
            token_ids=[token for choice in choices for token in choice.get("token_ids") or []],
            verifying_steps=speculation.get("steps", 0),
            acceptance_length=speculation.get("acceptance_length") or 0.0,
        )


def _text_of(choice: dict[str, Any]) -> str:
    """A completion's text, or a chat's reasoning and content."""
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return choice.get("text") or reasoning + (delta.get("content") or "")


def _only_names_the_role(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return "role" in delta and not (delta.get("content") or choice.get("finish_reason"))
