"""A request's answer, as far as it has come.

Output collects here, and readers take what is new. So a reader that falls behind holds up nobody,
and costs no more memory than its finished reply.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from trunkline.errors import TrunklineError
from trunkline.frontend.prepare import Job
from trunkline.frontend.request import Options
from trunkline.messages import Event, Generated
from trunkline.records import CacheUsage, Score, Speculation
from trunkline.text.stream import Detokenizer, StopScanner
from trunkline.text.tokenizer import Tokenizer

FinishReason: TypeAlias = Literal["stop", "length"]
# Called once an event has been applied, or with None once the generation has failed.
Listener: TypeAlias = Callable[["Generation", Event | None], None]


class Output(NamedTuple):
    """A stretch of one choice. `text` can lag behind `tokens`, until the choice ends."""

    text: str
    tokens: list[int]
    scores: list[Score]  # empty unless asked for
    offsets: list[int]  # where each token starts in the choice's whole text
    finish_reason: FinishReason | None


class Choice:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=options.skip_special_tokens)
        self._scanner = StopScanner(options.stop, include_stop=options.include_stop_str_in_output)
        self._shows_stop_token = options.include_stop_str_in_output
        self._decoded_chars = 0
        self._clear()
        self.token_count = 0
        self.finish_reason: FinishReason | None = None

    def add(self, event: Generated) -> None:
        """Counts tokens up to the one that completes a stop string, and none after it."""
        hidden = len(event.tokens) - 1 if event.finish_reason == "stop" and not self._shows_stop_token else -1
        for index, token in enumerate(event.tokens):
            self.token_count += 1
            self._tokens.append(token)
            self._offsets.append(self._decoded_chars)
            if event.scores is not None:
                self._scores.append(event.scores[index])
            if index != hidden:
                self._write(self._detokenizer.add(token))
            if self._scanner.stopped:
                self.finish_reason = "stop"
                return
        if event.finish_reason is not None:
            self._write(self._detokenizer.flush())
            self._pieces.append(self._scanner.flush())
            self.finish_reason = "stop" if self._scanner.stopped else event.finish_reason

    def take(self) -> Output:
        """What has been added since the last call."""
        output = Output("".join(self._pieces), self._tokens, self._scores, self._offsets, self.finish_reason)
        self._clear()
        return output

    def _write(self, text: str) -> None:
        self._decoded_chars += len(text)
        self._pieces.append(self._scanner.add(text))

    def _clear(self) -> None:
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._scores: list[Score] = []
        self._offsets: list[int] = []


class Generation:
    def __init__(self, job: Job, tokenizer: Tokenizer, listener: Listener) -> None:
        self.request = job.request
        self.id = job.submit.request_id
        self.prompt = job.submit.prompt
        self.listener = listener
        self.choices = [Choice(tokenizer, job.request.options) for _ in range(job.submit.choices)]
        self.open_choices = len(self.choices)
        self.waiting = True  # in the engine's queue
        self.cache = CacheUsage()
        self.speculation = Speculation()
        self.prompt_scores: list[Score] | None = None
        self.error: TrunklineError | None = None

    @property
    def ended(self) -> bool:
        return self.open_choices == 0 or self.error is not None

    @property
    def output_tokens(self) -> int:
        return sum(choice.token_count for choice in self.choices)
