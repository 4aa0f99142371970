"""Renders chats with a model's template, and finds where their messages end."""

import contextlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.errors import RequestError, StartupError
from trunkline.text.tokenizer import read_tokenizer_config

_SENTINEL = "\U0010fffd"  # private use: no template writes it, and none strips it
_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "documents", "conversations", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)
# Ways in which a chat may go on. Their texts start differently, so that a token that joins them shows.
_SEQUELS: list[list[dict[str, str]]] = [
    [{"role": "user", "content": "s"}],
    [{"role": "user", "content": "\n\n1"}],
    [{"role": "assistant", "content": "e"}, {"role": "user", "content": "?"}],
    [{"role": "assistant", "content": " ."}, {"role": "user", "content": "?"}],
]


class Place(NamedTuple):
    message: int
    offset: int | None = None  # characters into its content; None is after the message's closing markup


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, str]]
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def _common_characters(first: str, second: str) -> int:
    """The length of the common prefix, by comparisons that run at memory speed."""
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def render(self, chat: Chat) -> str:
        if self._source is None:
            raise RequestError("this model has no chat template: give one with --chat-template", "messages")
        if reserved := _RESERVED_VARIABLES.intersection(chat.variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        variables = {
            **self._special_tokens,
            **chat.variables,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        try:
            (text,) = _render_all(self._source, [chat.messages], variables)
            text.encode()  # a variable may hold a lone surrogate
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).partition("\n")[0][:300]
            raise RequestError(f"the chat template refused these messages: {cause}", "messages") from None
        return text

    def locate(self, chat: Chat, text: str, place: Place) -> int:
        """The character of `text`, which is `chat` rendered, at which `place` lies.

        Templates trim, escape and move content, so this changes the chat there and sees where the
        rendering first differs.
        """
        message = chat.messages[place.message]
        content = message["content"]
        offset = len(content) if place.offset is None else place.offset
        messages = list(chat.messages)
        messages[place.message] = {**message, "content": content[:offset] + _SENTINEL + content[offset:]}
        end = 0
        with contextlib.suppress(RequestError):
            if (changed := self.render(replace(chat, messages=messages))) != text:
                end = _common_characters(changed, text)
        if place.offset is None:
            # Some templates refuse or drop a message that stands last, such as a lone system message.
            with contextlib.suppress(RequestError):
                opening = Chat(chat.messages[: place.message + 1], chat.variables, False)
                end = max(end, _common_characters(self.render(opening), text))
        return end

    def render_sequels(self, chat: Chat) -> list[tuple[Chat, str]]:
        """Several chats that begin with `chat`'s messages, each with its rendering. At least one."""
        sequels = [Chat([*chat.messages, *sequel], chat.variables) for sequel in _SEQUELS]
        alone = Chat(chat.messages, chat.variables)
        if chat.messages[-1]["role"] == "user":
            sequels.append(alone)
        rendered = []
        for sequel in sequels:
            with contextlib.suppress(RequestError):  # many templates insist that roles alternate
                rendered.append((sequel, self.render(sequel)))
        return rendered or [(alone, self.render(alone))]


def _render_all(source: str, conversations: list[Any], variables: Mapping[str, Any]) -> list[str]:
    # Imported late, to overlap the engine's start. This module of transformers does not load torch.
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered: Any = render_jinja_template(conversations, chat_template=source, **variables)
    return list(rendered[0])


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path} as UTF-8 text: {error}") from None


def load_template(folder: Path, override: Path | None) -> ChatTemplate:
    config = read_tokenizer_config(folder)
    path = override or folder / "chat_template.jinja"
    source = read_text(path) if override or path.is_file() else config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if source is not None:
        try:
            _render_all(source, [], {})
        except Exception as error:
            raise StartupError(f"the chat template of {override or folder} is not valid: {error}") from None
    names = [name for name, value in config.items() if name.endswith("_token") and isinstance(value, str)]
    return ChatTemplate(source, {name: config[name] for name in names})
