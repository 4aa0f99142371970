"""Guesses the messages of a pin that has only tokens, as one from the dashboard's tree or an older store."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain, cycle

from trunkline.errors import RequestError
from trunkline.text.chat import Chat, Message
from trunkline.text.template import ChatTemplate

_PROBE = "probe-content"
_TURNS = ("user", "assistant", "user")


def possible_messages(text: str, template: ChatTemplate) -> Iterator[list[Message]]:
    """Chats that the template may have rendered as `text`. Only their tokens can show if one is right."""
    for opening in (["system"], []):
        with contextlib.suppress(RequestError, ValueError):  # it may refuse the probe, or not show all of it
            probe = Chat([{"role": role, "content": _PROBE} for role in (*opening, *_TURNS)])
            head, *after_system, after_user, after_assistant, _ = _pieces(probe, template)
            if not text.startswith(head):
                continue
            system = list(zip(opening, after_system, strict=True))
            for role, separator in system:  # first, since a template may end it with a mere blank line
                yield [{"role": role, "content": _without_start_of(separator, text[len(head) :])}]
            turns = cycle([("user", after_user), ("assistant", after_assistant)])
            yield _split(text[len(head) :], chain(system, turns))


def _pieces(probe: Chat, template: ChatTemplate) -> Sequence[str]:
    """The markup around the probe's messages."""
    pieces = template.markup.unmark(template.render(probe)).split(_PROBE)
    if not all(pieces[1:-1]):
        raise ValueError("nothing separates two messages")
    return pieces


def _split(text: str, separators: Iterator[tuple[str, str]]) -> list[Message]:
    """`separators` has each role in turn, and the markup between its content and the next one's."""
    messages: list[Message] = []
    start = 0
    for role, separator in separators:
        if (end := text.find(separator, start)) < 0:
            return [*messages, {"role": role, "content": _without_start_of(separator, text[start:])}]
        messages.append({"role": role, "content": text[start:end]})
        start = end + len(separator)
    return messages


def _without_start_of(separator: str, text: str) -> str:
    starts = (separator[:length] for length in range(len(separator), 0, -1))
    return text.removesuffix(next(filter(text.endswith, starts), ""))
