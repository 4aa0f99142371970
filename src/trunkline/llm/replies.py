"""What the library's calls return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

from trunkline.errors import TrunklineError
from trunkline.frontend.chat.calls import write_call
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.generation import FinishReason, Generation, Output
from trunkline.frontend.request import Request
from trunkline.records import CacheUsage, Score, SpeculationCounts
from trunkline.text.reply import ReplyPart, text_of

# The class that was given as `response_format`. Its default, which lets users write a bare `Reply`, is only
# for type checkers, since Python 3.11 has none.
if TYPE_CHECKING:
    import typing_extensions

    Parsed = typing_extensions.TypeVar("Parsed", default=Any)
else:
    Parsed = TypeVar("Parsed")


@dataclass(frozen=True, kw_only=True)
class Completion(Generic[Parsed]):
    """One continuation of a prompt."""

    text: str
    token_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason
    logprobs: list[Score] | None  # one for each token, if asked for
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as an assistant's message takes them
    parsed: Parsed | None = None  # if `response_format` was a class, and no tool was called instead


@dataclass(frozen=True, kw_only=True)
class Reply(Completion[Parsed]):
    """The answer to one prompt. It reads as the first of its `n` choices."""

    choices: list[Completion[Parsed]]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Score] | None  # for each prompt token but the first, if asked for
    cache: CacheUsage
    speculation: SpeculationCounts = field(default_factory=SpeculationCounts)
    miss: dict[str, Any] | None = None  # why the prompt did not simply extend what was cached

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that were not computed on this request's account."""
        return self.cache.cached_tokens


@dataclass(frozen=True, kw_only=True)
class Piece(Generic[Parsed]):
    """What is new in one choice of a stream. Its text is empty while a token's is held back."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # each comes whole
    token_ids: list[int]
    logprobs: list[Score] | None
    index: int  # of the choice
    finish_reason: FinishReason | None  # in a choice's last piece
    reply: Reply[Parsed] | None = None  # in the stream's last piece


class ParseError(TrunklineError, ValueError):
    """A reply that is no instance of the `response_format` class. `reply` has all that was generated."""

    reply: Reply


class _Content(TypedDict):
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    logprobs: list[Score] | None


def make_piece(request: Request, index: int, output: Output) -> Piece:
    content = _content(request, output.parts, output.scores)
    return Piece(**content, token_ids=output.tokens, index=index, finish_reason=output.finish_reason)


def make_completions(generation: Generation, scores: Sequence[Sequence[Score]]) -> list[Completion]:
    """`scores` has each choice's, since a choice forgets them once they are taken."""
    completions = []
    for choice, its_scores in zip(generation.choices, scores, strict=True):
        assert choice.finish_reason is not None
        content = _content(generation.request, choice.parts, its_scores)
        tokens = choice.all_tokens.tolist()
        completions.append(Completion(**content, token_ids=tokens, finish_reason=choice.finish_reason))
    return completions


def make_reply(generation: Generation, choices: list[Completion]) -> Reply:
    return Reply(
        **vars(choices[0]),
        choices=choices,
        prompt_token_ids=generation.prompt.tolist(),
        prompt_logprobs=None if generation.prompt_scores is None else list(generation.prompt_scores),
        cache=generation.cache,
        speculation=generation.speculation,
        miss=generation.miss,
    )


def _content(request: Request, parts: list[ReplyPart], scores: Sequence[Score]) -> _Content:
    custom_tools = request.prompt.tool_use.custom if isinstance(request.prompt, Conversation) else ()
    return _Content(
        text=text_of(parts, "text"),
        reasoning=text_of(parts, "reasoning"),
        tool_calls=[write_call(part.as_call(), custom_tools) for part in parts if part.kind == "call"],
        logprobs=None if request.options.logprobs is None else list(scores),
    )
