"""A request's answer, as far as it has come.

Output collects here, and readers take what is new. So a reader that falls behind holds up nobody,
and costs no more memory than its finished reply.
"""

import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from trunkline.errors import TrunklineError
from trunkline.frontend.prepare import PreparedRequest
from trunkline.messages import Event, Generated, Progress
from trunkline.records import CacheUsage, PackedScores, Score, SpeculationCounts
from trunkline.text.parsing.parser import ReplyParser
from trunkline.text.reply import ReplyPart, merge
from trunkline.text.stream import Detokenizer, MarkupStopScanner, StopScanner
from trunkline.text.tokenizer import Tokenizer

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]
# Called once an event has been applied, or with None once the generation has failed.
Listener: TypeAlias = Callable[["Generation", Event | None], None]
_NO_SCORES = PackedScores()  # never added to: it saves making four arrays for each chunk of a stream


class Output(NamedTuple):
    """A part of one choice. `parts` can lag behind `tokens`, until the choice ends."""

    parts: list[ReplyPart]
    tokens: list[int]
    scores: Sequence[Score]  # empty unless asked for
    offsets: list[int]  # where each token starts in the choice's whole text
    finish_reason: FinishReason | None


class Choice:
    def __init__(self, tokenizer: Tokenizer, job: PreparedRequest) -> None:
        options, syntax = job.request.options, job.syntax
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(
            tokenizer, skip_special_tokens=options.skip_special_tokens, markers=syntax.marker_tokens.values()
        )
        self._markup_scanner = MarkupStopScanner(
            syntax.markup_stops, include_stop=options.include_stop_str_in_output
        )
        self._parser = ReplyParser(syntax)
        self._scanner = StopScanner(options.stop, include_stop=options.include_stop_str_in_output)
        self._separates_reasoning = syntax.separate_reasoning
        self._drops_space = syntax.drops_first_space
        self._shows_stop_token = options.include_stop_str_in_output
        self._scored = options.logprobs is not None
        self._min_tokens = options.min_tokens
        self._decoded_chars = 0
        self.parts: list[ReplyPart] = []  # the whole reply so far
        self.all_tokens = array("i")
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._clear()

    @property
    def token_count(self) -> int:
        return len(self.all_tokens)

    @property
    def stop_string(self) -> str | None:
        return self._scanner.found or self._markup_scanner.found

    def add(self, event: Generated) -> None:
        """Counts no token after the one that completes a stop string, or the only call allowed."""
        hides_last = event.finish_reason == "stop" and not self._shows_stop_token
        for index, token in enumerate(event.tokens):
            self.all_tokens.append(token)
            if self._min_tokens:
                self._scanner.may_stop = self._markup_scanner.may_stop = self.token_count > self._min_tokens
            self._offsets.append(self._decoded_chars)
            if event.scores is not None:
                self._scores.append(event.scores[index])
            if not (hides_last and index == len(event.tokens) - 1):
                self._read_token(token)
            self.reasoning_tokens += self._parser.is_thinking
            if self.stop_string or self._parser.done:
                self._finish("stop")
                return
        if event.finish_reason is not None:
            self._read(self._detokenizer.flush())
            self._finish(event.finish_reason)

    def take(self) -> Output:
        """What has been added since the last call."""
        parts, tokens = merge(self.parts[self._taken_parts :]), self.all_tokens[self._taken_tokens :].tolist()
        output = Output(parts, tokens, self._scores, self._offsets, self.finish_reason)
        self._clear()
        return output

    def _read_token(self, token: int) -> None:
        if self._detokenizer.hides(token):
            spelling = self._tokenizer.token_bytes(token).decode()
            is_shown = self._parser.is_in_call  # or an argument would silently lose it
            self._keep(self._parser.add(self._markup_scanner.add(spelling, is_shown=is_shown)))
        elif text := self._detokenizer.add(token):
            self._read(text.removeprefix(" ") if self._drops_space else text)
            self._drops_space = False

    def _read(self, text: str) -> None:
        self._decoded_chars += len(text)
        self._keep(self._parser.add(self._markup_scanner.add(text)))

    def _keep(self, parts: list[ReplyPart]) -> None:
        """Stop strings apply to the answer's text, and not to reasoning or inside calls."""
        for part in parts:
            if self._scanner.stopped:
                return
            if part.kind == "text":
                self._keep_text(self._scanner.add(part.text))
                continue
            self._keep_text(self._scanner.flush())
            self.parts.append(
                part if part.kind == "call" or self._separates_reasoning else ReplyPart("text", part.text)
            )

    def _keep_text(self, text: str) -> None:
        if text:
            self.parts.append(ReplyPart("text", text))

    def _finish(self, reason: FinishReason) -> None:
        self._keep(self._parser.add(self._markup_scanner.flush()))
        self._keep(self._parser.finish(is_cut=reason == "length" or self.stop_string is not None))
        self._keep_text(self._scanner.flush())
        if self.stop_string:
            reason = "stop"
        has_calls = any(part.kind == "call" for part in self.parts)
        self.finish_reason = "tool_calls" if reason == "stop" and has_calls else reason

    def _clear(self) -> None:
        self._taken_parts, self._taken_tokens = len(self.parts), len(self.all_tokens)
        self._scores = PackedScores() if self._scored else _NO_SCORES
        self._offsets: list[int] = []


class Generation:
    def __init__(self, job: PreparedRequest, tokenizer: Tokenizer, listener: Listener) -> None:
        self.job = job
        self.request = job.request
        self.id = job.submit.request_id
        self.prompt = job.submit.prompt
        self.listener = listener
        self.choices = [Choice(tokenizer, job) for _ in range(job.submit.choices)]
        self.open_choices = len(self.choices)
        self.submitted_at = time.monotonic()
        self.namespace = job.submit.namespace
        self.epoch = 0  # see `FlushEpochs`
        self.waiting = True  # in the engine's queue
        self.progress = Progress(self.id, len(self.prompt), 0, 0)
        self.cache = CacheUsage()
        self.miss: dict[str, Any] | None = None
        self.speculation = SpeculationCounts()
        self.prompt_scores: Sequence[Score] | None = None
        self.error: TrunklineError | None = None

    @property
    def ended(self) -> bool:
        return self.open_choices == 0 or self.error is not None

    @property
    def output_tokens(self) -> int:
        return sum(choice.token_count for choice in self.choices)
