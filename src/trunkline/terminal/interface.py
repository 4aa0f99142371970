"""What the chat asks of a model, wherever that runs."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Message: TypeAlias = dict[str, str]


class Words(NamedTuple):
    """What is new in a reply. Both are empty for a token whose text is held back."""

    text: str
    reasoning: str


class Summary(NamedTuple):
    """Ends a reply. Other servers than ours say less."""

    finish_reason: str
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    cache: Mapping[str, Any] = {}  # as in an HTTP reply


# Closing it cancels the request.
ReplyStream: TypeAlias = Generator[Words | Summary, None, None]


class ChatModel(NamedTuple):
    name: str
    answer: Callable[[Sequence[Message]], ReplyStream]
