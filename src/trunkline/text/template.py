"""Renders chats with a model's template, and finds where their messages end."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trunkline.errors import RequestError, StartupError
from trunkline.hub import MAX_FILE_BYTES, read_text
from trunkline.text.calls import Call
from trunkline.text.chat import Chat, Message, Place
from trunkline.text.dialect import Dialect
from trunkline.text.layout import Layout, common_characters
from trunkline.text.reply import END_THINK, THINK, Thinking
from trunkline.text.tokenizer import read_tokenizer_config

logger = logging.getLogger(__name__)

_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "documents", "conversations", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)
# Ways in which a chat may go on. Their texts start differently, so that a token that joins them shows.
_SEQUELS: list[list[Message]] = [
    [{"role": "user", "content": "s"}],
    [{"role": "user", "content": "\n\n1"}],
    [{"role": "assistant", "content": "e"}, {"role": "user", "content": "?"}],
    [{"role": "assistant", "content": " ."}, {"role": "user", "content": "?"}],
]


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._thinks = END_THINK in (source or "")

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self._render_verbatim)

    @property
    def rewrites_turns(self) -> bool:
        """Whether adding a turn can change how earlier ones are written."""
        return self._thinks or self.dialect.rewrites_turns

    def render(self, chat: Chat) -> str:
        return self.dialect.render(chat)

    def thinking_after(self, text: str) -> Thinking:
        """Whether the reply to a rendered chat opens with reasoning."""
        ending = text[-64:].rstrip()
        if not self._thinks or ending.endswith(END_THINK):
            return "no"
        return "begun" if ending.endswith(THINK) else "maybe"

    def locate(self, chat: Chat, text: str, inner: Sequence[Place] = ()) -> dict[Place, int]:
        """Where in `text`, which is `chat` rendered, its messages and tools end and the `inner` places lie.

        What the template leaves out has no entry.
        """
        try:
            return Layout(text, inner, self.render, self._closings).find(chat)
        except RequestError:
            return {}

    def render_sequels(self, chat: Chat, *, thorough: bool = True) -> list[tuple[Chat, str]]:
        """Several chats that begin with `chat`'s messages, each with its rendering. At least one."""
        alone = Chat(chat.messages, chat.variables, tools=chat.tools)
        last = chat.messages[-1]
        results = [
            {"role": "tool", "content": "r", "tool_call_id": call.id} for call in last.get("tool_calls", ())
        ]
        endings = [results] if results else _SEQUELS if thorough else _SEQUELS[:1]
        sequels = [replace(alone, messages=[*chat.messages, *ending]) for ending in endings]
        if last["role"] == "user":
            sequels.append(alone)
        rendered = []
        for sequel in sequels:
            with contextlib.suppress(RequestError):  # many templates insist that roles alternate
                rendered.append((sequel, self.render(sequel)))
        return rendered or [(alone, self.render(alone))]

    @cached_property
    def _closings(self) -> dict[str, str]:
        """The markup that follows a message of each role."""
        asking: Message = {"role": "user", "content": "?"}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [Call("1", "f", "{}")]}
        leads = {"system": [], "user": [], "assistant": [asking], "tool": [asking, calling]}
        closings = dict.fromkeys(leads, "")
        for role, lead in leads.items():
            messages = [*lead, {"role": role, "content": "probe-end", "tool_call_id": "1"}]
            with contextlib.suppress(RequestError):  # some refuse a lone system message
                ended, going_on = (
                    self.render(Chat(messages, add_generation_prompt=more)).partition("probe-end")[2]
                    for more in (False, True)
                )
                closings[role] = ended[: common_characters(ended, going_on)]
        return closings

    def _render_verbatim(self, chat: Chat) -> str:
        if self._source is None:
            raise RequestError("this model has no chat template: give one with --chat-template", "messages")
        if reserved := _RESERVED_VARIABLES.intersection(chat.variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        variables = {
            **self._special_tokens,
            **chat.variables,
            "tools": list(chat.tools) or None,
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


def _render_all(source: str, conversations: list[Any], variables: Mapping[str, Any]) -> list[str]:
    # Imported late, to overlap the engine's start. This module of transformers does not load torch.
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered: Any = render_jinja_template(conversations, chat_template=source, **variables)
    return list(rendered[0])


def _read_override(path: Path) -> str:
    source = read_text(path, MAX_FILE_BYTES)
    if not source.strip():
        raise StartupError(f"--chat-template {path} is empty")
    # They may be an editor's, or the author's way to keep a line end, of which Jinja drops one.
    if source[len(source.rstrip()) :].count("\n") > 1:
        logger.warning("--chat-template %s ends with blank lines, which may then end every prompt", path)
    return source


def load_template(folder: Path, override: Path | None) -> ChatTemplate:
    config = read_tokenizer_config(folder)
    source, own = config.get("chat_template"), folder / "chat_template.jinja"
    if override:
        source = _read_override(override)
    elif own.is_file():
        source = read_text(own)
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if source is not None:
        try:
            _render_all(source, [], {})
        except Exception as error:
            raise StartupError(f"the chat template of {override or folder} is not valid: {error}") from None
    names = [name for name, value in config.items() if name.endswith("_token") and isinstance(value, str)]
    return ChatTemplate(source, {name: config[name] for name in names})
