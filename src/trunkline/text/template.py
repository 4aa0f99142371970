"""Renders chats with a model's template, and finds where their messages end."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from jinja2 import TemplateError

from trunkline.errors import RequestError, StartupError
from trunkline.sources.files import MAX_FILE_BYTES, read_text
from trunkline.sources.source import ModelSource
from trunkline.text.chat import Chat, ChatPosition, Message
from trunkline.text.formats.description import ReasoningFormat
from trunkline.text.formats.table import CALL_FORMATS
from trunkline.text.markup import Markup
from trunkline.text.reply import ReplyStart
from trunkline.text.surrogates import has_surrogates
from trunkline.text.templating.boundaries import MessageBoundaries
from trunkline.text.templating.history import RESULT_MARKERS
from trunkline.text.templating.probed_template import ProbedTemplate
from trunkline.text.templating.renderer import Renderer

logger = logging.getLogger(__name__)

# Markers that Trunkline may write into a prompt where the template does not.
_OUR_MARKERS = "\0".join(
    [*RESULT_MARKERS, *(each for form in CALL_FORMATS.values() for each in form.markers)]
)
_ENDING_CHARS = 128
# Ways in which a chat may go on. Their texts start differently, to reveal a token that spans the join.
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
        start: str = "",
    ) -> None:
        """`tool_source` takes the place of `source` in chats that have tools.

        `start` is a token that begins every chat, whether or not the template writes it.
        """
        self._start = start
        self._source, self._tool_source = source, tool_source
        self._special_tokens = special_tokens
        self.markup = markup or Markup({})
        self._renderer = Renderer(source, special_tokens, self.markup, start)
        self._tool_renderer = Renderer(tool_source, special_tokens, self.markup, start)

    def for_vocabulary(self, added_tokens: Mapping[str, bool]) -> "ChatTemplate":
        """The same template, but it marks the control tokens that it writes."""
        literals = [*self._renderer.literals, *self._tool_renderer.literals, *self._special_tokens.values()]
        markup = Markup(added_tokens, literals, _OUR_MARKERS)
        return ChatTemplate(self._source, self._special_tokens, self._tool_source, markup, self._start)

    @cached_property
    def probed(self) -> ProbedTemplate:
        """The dialect of chats that have tools."""
        if self._tool_source is None:
            return self._default_probed
        return ProbedTemplate(self._tool_renderer, self.markup, is_for_tools=True)

    @cached_property
    def _default_probed(self) -> ProbedTemplate:
        return ProbedTemplate(self._renderer, self.markup)

    def render(self, chat: Chat) -> str:
        if any(map(has_surrogates, chat.contents.strings)):  # markup uses lone surrogates as its marks
            raise RequestError("the chat has a lone surrogate, which is not valid Unicode", "messages")
        return self._probed_for(chat).render(chat)

    def reasoning_after(self, chat: Chat, text: str) -> tuple[ReasoningFormat | None, ReplyStart]:
        """How the model reasons, if it does, and where `text`, which is `chat` rendered, leaves off."""
        probed = self._probed_for(chat)
        forms = probed.reasoning_formats
        if chat.continue_final_message:
            begun = self.markup.unmark(text[-len(chat.messages[-1]["content"]) - _ENDING_CHARS :])
            open_forms = (
                form for form in forms if begun.rfind(form.opener.strip()) > begun.rfind(form.closer)
            )
            inside = next(open_forms, None) if chat.messages[-1]["role"] == "assistant" else None
            return (inside, "reasoning") if inside else (next(iter(forms), None), "answer")
        ending = text[-_ENDING_CHARS:].rstrip()

        def ends_with(*markers: str) -> bool:
            return ending.endswith(tuple(self.markup.mark(marker.strip()) for marker in markers))

        for form in forms:
            if ends_with(form.opener):
                return form, "reasoning"
            if ends_with(*form.answer_openers[:1]):
                return form, "answer"
            if not form.next_message and ends_with(form.closer):
                return form, "closed"
        return next(iter(forms), None), "open" if probed.invites_reasoning else "closed"

    def locate(self, chat: Chat, text: str, inner: Sequence[ChatPosition] = ()) -> dict[ChatPosition, int]:
        """Where in `text`, which is `chat` rendered, its messages and tools end and the `inner` places lie.

        What the template leaves out has no entry.
        """
        unmark, closings = self.markup.unmark, self._probed_for(chat).closings
        boundaries = MessageBoundaries(unmark(text), inner, lambda each: unmark(self.render(each)), closings)
        try:
            return boundaries.find(chat)
        except RequestError:
            return {}

    def render_sequels(self, chat: Chat) -> list[tuple[Chat, str]]:
        """Several chats that begin with `chat`'s messages, each with its rendering. At least one."""
        alone = replace(chat, add_generation_prompt=True, continue_final_message=False)
        last = chat.messages[-1]
        endings = [likely_sequel(last)] if last.get("tool_calls") else _SEQUELS
        sequels = [replace(alone, messages=[*chat.messages, *ending]) for ending in endings]
        if last["role"] == "user":
            sequels.append(alone)
        rendered = []
        for sequel in sequels:
            with contextlib.suppress(RequestError):  # many templates insist that roles alternate
                rendered.append((sequel, self.render(sequel)))
        return rendered or [(alone, self.render(alone))]

    def _probed_for(self, chat: Chat) -> ProbedTemplate:
        return self.probed if chat.tools else self._default_probed


def likely_sequel(last: Message) -> list[Message]:
    """Stands for what a client sends next: the results of the message's calls, or else a user's turn."""
    calls = last.get("tool_calls", ())
    return [{"role": "tool", "content": "r", "tool_call_id": call.id} for call in calls] or _SEQUELS[0]


def load_template(model: ModelSource, override: Path | None) -> ChatTemplate:
    sources = {"default": _read_override(override)} if override else model.chat_templates()
    try:
        return ChatTemplate(
            sources.get("default"), model.special_tokens(), sources.get("tool_use"), start=model.chat_start()
        )
    except (TemplateError, SyntaxError, RecursionError) as error:
        raise StartupError(f"the chat template of {override or model.path} is not valid: {error}") from None


def _read_override(path: Path) -> str:
    source = read_text(path, MAX_FILE_BYTES)
    if not source.strip():
        raise StartupError(f"--chat-template {path} is empty")
    # They are not stripped: Jinja drops one final newline, so an author may have added another on purpose.
    if source[len(source.rstrip()) :].count("\n") > 1:
        logger.warning("--chat-template %s ends with blank lines, which may then end every prompt", path)
    return source
