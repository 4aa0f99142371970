"""OpenAI's replies, whole and streamed."""

import secrets
import time
from abc import abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar

from trunkline.frontend.chat.calls import write_call
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.generation import Generation, Output
from trunkline.frontend.prepare import PreparedRequest
from trunkline.frontend.startup import Frontend
from trunkline.messages import Progress
from trunkline.records import Score
from trunkline.server.replies.encoding import BATCH, EventBytes, LargeItems, sse, sse_pieces, to_json
from trunkline.server.replies.writer import ReplyWriter, cache_and_speculation, progress_summary
from trunkline.text.reply import ReplyPart, text_of
from trunkline.text.stream import Detokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


class OpenAIWriter(ReplyWriter):
    _ID_PREFIX: ClassVar[str]
    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    _NO_CONTENT: ClassVar[Mapping[str, Any]]  # of a choice in a chunk that only reports progress

    def __init__(self, frontend: Frontend, fields: Mapping[str, Any]) -> None:
        self._tokenizer = frontend.tokenizer
        self._fields = fields
        self._n = fields.get("n", 1)
        self._streamed = fields.get("stream", False)
        self._has_logprobs = fields.get("logprobs") is not None
        self._usage_chunk = self._streamed and fields.get("stream_options", {}).get("include_usage", False)
        self._started_choices: set[int] = set()
        self._plain_chunks: dict[int, list[bytes]] = {}  # by choice
        self._is_plain = not (self._has_logprobs or fields.get("return_token_ids"))
        self._call_counts: Counter[int] = Counter()  # by choice
        self._head = {
            "id": f"{self._ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self._CHUNK_OBJECT if self._streamed else self._WHOLE_OBJECT,
            "created": int(time.time()),
            "model": frontend.settings.model_name,
            **({"usage": None} if self._usage_chunk else {}),
        }

    def whole(self, generations: Sequence[Generation]) -> dict[str, Any]:
        choices = (
            self._choice(generation, position * self._n + number, choice.take())
            for position, generation in enumerate(generations)
            for number, choice in enumerate(generation.choices)
        )
        return {**self._head, "choices": LargeItems(choices), **_usage_fields(generations)}

    def progress(self, position: int, progress: Progress) -> bytes:
        if not self._fields.get("return_progress"):
            return b""
        # With an empty choice, since many clients read choices[0] of every chunk.
        choice = {"index": position * self._n, **self._NO_CONTENT, "logprobs": None, "finish_reason": None}
        return sse({**self._head, "choices": [choice], "prompt_progress": progress_summary(progress)})

    def output(
        self, generations: Sequence[Generation], position: int, choice: int, *, last: bool
    ) -> EventBytes:
        generation, index = generations[position], position * self._n + choice
        output = generation.choices[choice].take()
        if self._is_plain and index in self._started_choices and output.finish_reason is None:
            match output.parts:
                case [ReplyPart("text", text)]:  # nearly every chunk is only text
                    return to_json(text).join(self._plain_chunk(generation, index))
        has_echo = self._fields.get("echo") and index not in self._started_choices
        body = self._choice(generation, index, output)
        totals = _usage_fields(generations) if last and not self._usage_chunk else {}
        if has_echo or len(output.tokens) > BATCH:
            return sse_pieces({**self._head, "choices": LargeItems([body]), **totals})
        return sse({**self._head, "choices": [body], **totals})

    def ending(self, generations: Sequence[Generation]) -> bytes:
        usage = sse({**self._head, "choices": [], **_usage_fields(generations)}) if self._usage_chunk else b""
        return usage + super().ending(generations)

    def _plain_chunk(self, generation: Generation, index: int) -> list[bytes]:
        """Returns a text chunk's bytes before and after the text, so that a token costs no dict."""
        if index not in self._plain_chunks:
            placeholder = secrets.token_hex(8)
            body = self._choice(generation, index, Output([ReplyPart("text", placeholder)], [], [], [], None))
            self._plain_chunks[index] = sse({**self._head, "choices": [body]}).split(to_json(placeholder))
        return self._plain_chunks[index]

    def _choice(self, generation: Generation, index: int, output: Output) -> dict[str, Any]:
        content = self._content(generation, index, output)
        self._started_choices.add(index)
        body: dict[str, Any] = {"index": index, **content, "finish_reason": output.finish_reason}
        if self._fields.get("return_token_ids"):
            body["token_ids"] = output.tokens
        return body

    @abstractmethod
    def _content(self, generation: Generation, index: int, output: Output) -> dict[str, Any]:
        """Returns a choice's text and `logprobs`."""

    def _token_text(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatWriter(OpenAIWriter):
    _ID_PREFIX = "chatcmpl"
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"
    _NO_CONTENT: ClassVar = {"delta": {}}

    def _content(self, generation: Generation, index: int, output: Output) -> dict[str, Any]:
        text = text_of(output.parts, "text")
        message: dict[str, Any] = {} if index in self._started_choices else {"role": "assistant"}
        message["content"] = text
        if reasoning := text_of(output.parts, "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [self._call(generation, index, part) for part in output.parts if part.kind == "call"]:
            message["tool_calls"] = calls
            if not text and not self._streamed:
                message["content"] = None
        logprobs = None
        if self._has_logprobs:
            entries = (
                self._entry(token, score.logprob) | {"top_logprobs": [self._entry(*top) for top in score.top]}
                for token, score in zip(output.tokens, output.scores, strict=True)
            )
            logprobs = {"content": entries, "refusal": None}
        return {"delta" if self._streamed else "message": message, "logprobs": logprobs}

    def _call(self, generation: Generation, index: int, part: ReplyPart) -> dict[str, Any]:
        assert isinstance(generation.request.prompt, Conversation)
        call = write_call(part.as_call(), generation.request.prompt.tool_use.custom)
        self._call_counts[index] += 1
        return {"index": self._call_counts[index] - 1, **call} if self._streamed else call

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        raw = self._tokenizer.token_bytes(token)
        return {"token": self._token_text(token), "logprob": _finite(logprob), "bytes": list(raw)}


class CompletionWriter(OpenAIWriter):
    _ID_PREFIX = "cmpl"
    _WHOLE_OBJECT = _CHUNK_OBJECT = "text_completion"
    _NO_CONTENT: ClassVar = {"text": ""}

    def __init__(
        self, frontend: Frontend, fields: Mapping[str, Any], jobs: Sequence[PreparedRequest]
    ) -> None:
        """Detokenizes the prompts that are to be echoed, so call it on the thread that tokenized them."""
        super().__init__(frontend, fields)
        self._echoes = {job.submit.request_id: self._echo(job) for job in jobs} if fields.get("echo") else {}

    def _content(self, generation: Generation, index: int, output: Output) -> dict[str, Any]:
        text = text_of(output.parts, "text")
        tokens: Sequence[int] = output.tokens
        offsets: Iterable[int] = output.offsets
        score_runs: list[Sequence[Score | None]] = [output.scores]
        if self._echoes:
            prompt_text, prompt_offsets = self._echoes[generation.id]
            offsets = (len(prompt_text) + offset for offset in output.offsets)
            if index not in self._started_choices:
                text, tokens = prompt_text + text, generation.prompt + array("i", tokens)
                offsets = chain(prompt_offsets, offsets)
                score_runs = [[None], generation.prompt_scores or (), output.scores]
        if not self._has_logprobs:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": map(self._token_text, tokens),
            "token_logprobs": (score and _finite(score.logprob) for score in chain(*score_runs)),
            "top_logprobs": (
                score and self._top(token, score)
                for token, score in zip(tokens, chain(*score_runs), strict=True)
            ),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """Returns the likeliest tokens, and the sampled one if it is not among them."""
        top: dict[str, float] = {}
        for candidate, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(self._token_text(candidate), _finite(logprob))
        return top

    def _echo(self, job: PreparedRequest) -> tuple[str, Sequence[int]]:
        """Returns the prompt's text, and where each of its tokens starts."""
        given = job.request.prompt
        if isinstance(given, str) and not self._has_logprobs:
            return given, ()
        pieces, offsets, length = [], [], 0
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        for token in job.submit.prompt:
            offsets.append(length)
            pieces.append(detokenizer.add(token))
            length += len(pieces[-1])
        text = given if isinstance(given, str) else "".join(pieces) + detokenizer.flush()
        # A tokenizer may put a start token or a space before the caller's text.
        added = max(0, length - len(text))
        return text, array("i", (max(0, offset - added) for offset in offsets))


def _usage_fields(generations: Sequence[Generation]) -> dict[str, Any]:
    prompt_tokens = sum(len(generation.prompt) for generation in generations)
    output_tokens = sum(generation.output_tokens for generation in generations)
    cached_tokens = sum(generation.cache.cached_tokens for generation in generations)
    reasoning_tokens = sum(choice.reasoning_tokens for each in generations for choice in each.choices)
    details = {"cached_tokens": cached_tokens}
    if written := sum(generation.cache.newly_pinned_tokens for generation in generations):
        details["cache_write_tokens"] = written
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "prompt_tokens_details": details,
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
    return {"usage": usage, **cache_and_speculation(generations)}
