"""Where a chat that has outgrown its context may be cut.

The cuts lie on a grid of tokens that is counted from the start of the history. New messages move none of
them, so a chat stays cut at one place for many turns, and its cache goes on hitting.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from trunkline.frontend.chat.conversation import Conversation
from trunkline.text.chat import ChatPosition


class Cut(NamedTuple):
    """The numbers of the messages that are left out."""

    turns: range = range(0)  # the oldest. A turn is a user's message and all that answers it.
    steps: range = range(0)  # the oldest calls and results of the last turn, if even that is too long
    later_steps: range = range(0)  # the rest of those, if the user's last words are among them

    def count_messages(self, conversation: Conversation) -> int:
        """As the caller counts them: one of its messages may have become several."""
        return len({conversation.sources.get(ChatPosition(number), number) for run in self for number in run})


def count_opening_messages(conversation: Conversation) -> int:
    """Those that no cut touches: the system prompt, and what completes the last turn of a pin."""
    roles = [message["role"] for message in conversation.chat.messages]
    before_user = list(takewhile(lambda role: role != "user", roles))
    count = max((number + 1 for number, role in enumerate(before_user) if role == "system"), default=0)
    if conversation.pin:
        count += len(list(takewhile(lambda role: role == "tool", roles[count:])))
        is_answer = roles[count : count + 2] == ["assistant", "user"]
        count += is_answer and "tool_calls" not in conversation.chat.messages[count]
    return count


def list_cuts(conversation: Conversation, offsets: Sequence[int], spacing: int) -> list[Cut]:
    """From no cut to the deepest. `offsets` counts the tokens before each message."""
    roles = [message["role"] for message in conversation.chat.messages]
    first, breaks = count_opening_messages(conversation), _breaks(conversation)

    def on_grid(origin: int, starts: list[int]) -> list[int]:
        """The first of `starts` past each line of the grid, and the last one of all."""
        starts = [number for number in starts if number > origin]
        lines = [0, *((offsets[number] - offsets[origin]) // spacing for number in starts)]
        return [at for index, at in enumerate(starts) if lines[index + 1] > lines[index] or at == starts[-1]]

    cuts = [Cut(range(first, start)) for start in (first, *on_grid(first, _turn_starts(roles, breaks)))]
    turns = cuts[-1].turns
    steps = [number for number in breaks if number >= turns.stop and roles[number] == "assistant"]
    # A user may speak beside a tool's result, without starting a turn. The latest such step stays.
    last_words = max((number for number, role in enumerate(roles) if role == "user"), default=-1)
    after = bisect(steps, last_words)
    for start in on_grid(steps[0], steps) if steps else ():
        if after and start > last_words:
            cuts.append(Cut(turns, range(steps[0], steps[after - 1]), range(steps[after], start)))
        else:
            cuts.append(Cut(turns, range(steps[0], start)))
    return cuts


def _turn_starts(roles: Sequence[str], breaks: list[int]) -> list[int]:
    """System messages just before a user's belong to its turn."""
    starts, is_break = [], set(breaks).__contains__
    for number in breaks:
        if roles[number] == "user":
            while is_break(number - 1) and roles[number - 1] == "system":
                number -= 1
            starts.append(number)
    return starts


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
