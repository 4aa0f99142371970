"""Renders chats with a model's template, and finds where their messages end."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from jinja2 import TemplateError

from trunkline.errors import RequestError, StartupError
from trunkline.text.calls import CALL_MARKERS
from trunkline.text.chat import Chat, Message, Place
from trunkline.text.dialect import RESULT_MARKERS, Dialect
from trunkline.text.layout import Layout
from trunkline.text.markup import Markup
from trunkline.text.renderer import Renderer
from trunkline.text.reply import END_THINK, THINK, Thinking
from trunkline.text.template_files import read_override, read_templates
from trunkline.text.tokenizer import read_tokenizer_config

# Ways in which a chat may go on. Their texts start differently, so that a token that joins them shows.
_SEQUELS: list[list[Message]] = [
    [{"role": "user", "content": "s"}],
    [{"role": "user", "content": "\n\n1"}],
    [{"role": "assistant", "content": "e"}, {"role": "user", "content": "?"}],
    [{"role": "assistant", "content": " ."}, {"role": "user", "content": "?"}],
]


class ChatTemplate:
    def __init__(
        self,
        source: str | None,
        special_tokens: Mapping[str, str],
        tool_source: str | None = None,
        markup: Markup | None = None,
    ) -> None:
        """`tool_source` takes the place of `source` in chats that have tools."""
        self._source, self._tool_source = source, tool_source
        self._special_tokens = special_tokens
        self.markup = markup or Markup({})
        self._renderer = Renderer(source, special_tokens, self.markup)
        self._tool_renderer = Renderer(tool_source, special_tokens, self.markup)
        self._thinks = any(END_THINK in each for each in (source, tool_source) if each)

    def for_vocabulary(self, added_tokens: Mapping[str, bool]) -> "ChatTemplate":
        """The same template, but it marks the control tokens that it writes."""
        literals = [*self._renderer.literals, *self._tool_renderer.literals, *self._special_tokens.values()]
        markup = Markup(added_tokens, literals, {*CALL_MARKERS, *RESULT_MARKERS})
        return ChatTemplate(self._source, self._special_tokens, self._tool_source, markup)

    @cached_property
    def dialect(self) -> Dialect:
        """That of chats with tools."""
        if self._tool_source is None:
            return self._default_dialect
        return Dialect(self._tool_renderer.render, self.markup, is_for_tools=True)

    @cached_property
    def _default_dialect(self) -> Dialect:
        return Dialect(self._renderer.render, self.markup)

    @property
    def rewrites_turns(self) -> bool:
        """Whether adding a turn can change how earlier ones are written."""
        return self._thinks or self.dialect.rewrites_turns or self._default_dialect.rewrites_turns

    def render(self, chat: Chat) -> str:
        try:
            for text in chat.contents.strings:
                text.encode()
        except UnicodeEncodeError:  # it would pass for a mark
            raise RequestError(
                "the chat has a lone surrogate, which is not valid Unicode", "messages"
            ) from None
        return self._dialect_for(chat).render(chat)

    def thinking_after(self, text: str) -> Thinking:
        """Whether the reply to a rendered chat opens with reasoning."""
        ending = text[-64:].rstrip()
        if not self._thinks or ending.endswith(self.markup.mark(END_THINK)):
            return "no"
        return "begun" if ending.endswith(self.markup.mark(THINK)) else "maybe"

    def locate(self, chat: Chat, text: str, inner: Sequence[Place] = ()) -> dict[Place, int]:
        """Where in `text`, which is `chat` rendered, its messages and tools end and the `inner` places lie.

        What the template leaves out has no entry.
        """
        unmark, closings = self.markup.unmark, self._dialect_for(chat).closings
        try:
            return Layout(unmark(text), inner, lambda tagged: unmark(self.render(tagged)), closings).find(
                chat
            )
        except RequestError:
            return {}

    def render_sequels(self, chat: Chat, *, thorough: bool = True) -> list[tuple[Chat, str]]:
        """Several chats that begin with `chat`'s messages, each with its rendering. At least one."""
        alone = replace(chat, add_generation_prompt=True, continue_final_message=False)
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

    def _dialect_for(self, chat: Chat) -> Dialect:
        return self.dialect if chat.tools else self._default_dialect


def load_template(folder: Path, override: Path | None) -> ChatTemplate:
    config = read_tokenizer_config(folder)
    sources = {"default": read_override(override)} if override else read_templates(folder, config)
    names = [name for name, value in config.items() if name.endswith("_token") and isinstance(value, str)]
    try:
        return ChatTemplate(
            sources.get("default"), {name: config[name] for name in names}, sources.get("tool_use")
        )
    except (TemplateError, SyntaxError, RecursionError) as error:
        raise StartupError(f"the chat template of {override or folder} is not valid: {error}") from None
