"""Lets a request name a long pin without rendering or tokenizing it again.

The request is rendered after an *abridged* copy of the pin's messages, with their middles left out. If its
tokens begin as the abridged pin's do, to well past the last gap, the pin's real tokens take their place.
So the template still decides all that depends on the pin's presence, such as a default system prompt.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trunkline.records import Tokens, common_length
from trunkline.text.chat import Chat, Message

# A change to these only makes the requests for stored pins slower, until those are posted again.
GAP = " omittedfromthepin "
_KEPT_CHARS = 384  # at each end of a message
MARGIN_TOKENS = 4  # that must agree before the splice, so that no token spans it


def abridge(messages: Sequence[Message]) -> list[Message]:
    """Shortens each long message, and drops all but the first and last turns of a long run of plain ones."""
    turns = [number for number, message in enumerate(messages) if message["role"] == "user"]
    kept = list(messages)
    if len(turns) > 4 and all(each.keys() == {"role", "content"} for each in kept[turns[1] : turns[-2]]):
        after_gap = {**kept[turns[-2]], "content": GAP + kept[turns[-2]]["content"]}
        kept[turns[1] : turns[-2] + 1] = [after_gap]
    return list(map(_abridge_message, kept))


def _abridge_message(message: Message) -> Message:
    """Templates look for reasoning in an assistant's text, and keep or drop it by what follows."""
    if message["role"] == "assistant" or len(text := message["content"]) <= 3 * _KEPT_CHARS:
        return message
    return {**message, "content": text[:_KEPT_CHARS] + GAP + text[-_KEPT_CHARS:]}


@dataclass(frozen=True, eq=False)
class PinnedChat:
    """A named pin, as the opening of a chat."""

    tokens: Tokens
    abridged: Chat  # with the pin's tools and template settings
    abridged_tokens: Tokens  # made with `tokens`, by the same template. Empty if nothing is left out.
    tools: Sequence[Mapping[str, Any]]  # as `TOOL` has checked them
    read_messages: Callable[[], Sequence[Message]]  # whole. They are not kept, since they are rarely needed.
    # For each set of template settings tried: whether what follows the last gap is the same without the gaps.
    is_faithful: dict[bytes, bool] = field(default_factory=dict)

    @cached_property
    def _common_ending(self) -> int:
        return common_length(self.tokens[-len(self.abridged_tokens) :][::-1], self.abridged_tokens[::-1])

    def splice_point(self, abridged_prompt: Tokens) -> int | None:
        """How many of a prompt's leading tokens the real ones can replace. None if it diverges too early."""
        shared = common_length(abridged_prompt, self.abridged_tokens)
        return shared if len(self.abridged_tokens) - shared + MARGIN_TOKENS <= self._common_ending else None

    @property
    def omitted_tokens(self) -> int:
        return len(self.tokens) - len(self.abridged_tokens)
