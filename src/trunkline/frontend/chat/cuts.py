"""Where a chat that has outgrown its context may be cut.

The cuts lie on a grid of tokens that is counted from the start of the history. New messages move none of
them, so a chat stays cut at one place for many turns, and its cache goes on hitting.
"""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from trunkline.frontend.chat.conversation import Conversation
from trunkline.text.chat import ChatPosition, Message


class Cut(NamedTuple):
    """The numbers of the messages that are left out."""

    turns: range = range(0)  # the oldest. A turn is a user's message and all that answers it.
    steps: range = range(0)  # the oldest calls and results of the last turn, if even that is too long

    def count_messages(self, conversation: Conversation) -> int:
        """As the caller counts them: one of its messages may have become several."""
        return len({conversation.sources.get(ChatPosition(number), number) for run in self for number in run})


def count_system_messages(messages: Sequence[Message]) -> int:
    """Those that open the chat, which no cut touches."""
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def list_cuts(conversation: Conversation, offsets: Sequence[int], spacing: int) -> list[Cut]:
    """From no cut to the deepest. `offsets` counts the tokens before each message."""
    messages = conversation.chat.messages
    first, breaks = count_system_messages(messages), _breaks(conversation)

    def on_grid(origin: int, role: str) -> list[int]:
        """The first message of that role past each line of the grid, and the last one of all."""
        starts = [number for number in breaks if number > origin and messages[number]["role"] == role]
        lines = [0, *((offsets[number] - offsets[origin]) // spacing for number in starts)]
        return [at for index, at in enumerate(starts) if lines[index + 1] > lines[index] or at == starts[-1]]

    cuts = [Cut(range(first, start)) for start in (first, *on_grid(first, "user"))]
    earlier_turns = cuts[-1].turns
    answers = (at for at in breaks if at >= earlier_turns.stop and messages[at]["role"] == "assistant")
    if (answer := next(answers, None)) is not None:
        cuts += [Cut(earlier_turns, range(answer, start)) for start in on_grid(answer, "assistant")]
    return cuts


def _breaks(conversation: Conversation) -> list[int]:
    """The messages before which a cut parts no call from its result, and splits none of the caller's."""
    messages, sources = conversation.chat.messages, conversation.sources
    caller_by_id: dict[str, int] = {}
    callers = []  # for each message, the one with the call that it answers, or else itself
    for number, message in enumerate(messages):
        caller_by_id |= dict.fromkeys((call.id for call in message.get("tool_calls", ())), number)
        callers.append(
            caller_by_id.get(message["tool_call_id"], number) if message["role"] == "tool" else number
        )
    earliest = list(accumulate(reversed(callers), min))[::-1]
    return [
        number
        for number in range(len(messages))
        if earliest[number] == number
        and sources.get(ChatPosition(number), number) != sources.get(ChatPosition(number - 1))
    ]
