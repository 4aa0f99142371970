"""Renders a chat with one template, unchanged, and with the variables that transformers would pass."""

import secrets
from collections.abc import Mapping
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.chat import Chat, Message
from trunkline.text.markup import Markup
from trunkline.text.templating.sandbox import LimitError, SandboxedTemplate

_RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "documents", "conversations", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_END_OF_FINAL = secrets.token_hex(8)
_PLAIN_CHAT = Chat([{"role": role, "content": "?"} for role in ("user", "assistant", "user")])


class TemplateRefusalError(RequestError):
    """The template has raised an error of its own, which other messages might avoid."""


class Renderer:
    def __init__(
        self, source: str | None, special_tokens: Mapping[str, str], markup: Markup, start: str = ""
    ) -> None:
        """`start` is a token to put before a chat that the template begins without it."""
        self.source = source or ""
        self._markup = markup
        self._start = markup.mark(start)
        self._special_tokens = {name: markup.mark(token) for name, token in special_tokens.items()}
        self._template = None if source is None else SandboxedTemplate(source, markup.mark)
        self.literals = self._template.literals if self._template else []
        # Some templates fail without a tools list, or on an answer without reasoning. They get empty ones.
        self._fills_blanks = False
        try:
            self._fills_blanks = not self._run(_PLAIN_CHAT)
        except RequestError:
            self._fills_blanks = True

    def render(self, chat: Chat) -> str:
        """Returns the text, with the control tokens that the template wrote marked."""
        if reserved := _RESERVED_VARIABLES.intersection(chat.variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        text = self._mark_composed(chat, self._run(chat))
        return self._start + text if text and not text.lstrip().startswith(self._start) else text

    def _mark_composed(self, chat: Chat, text: str) -> str:
        """Marks tokens that the template concatenated: those that remain if the chat cannot spell any."""
        spelled = list(self._markup.find_composable(text))
        openers = {found[0][0] for found in spelled}
        if not any(opener in string for opener in openers for string in chat.contents.strings):
            return self._markup.mark_at(text, spelled)

        def hide_openers(string: str) -> str:
            for opener in openers:
                string = string.replace(opener, "_")
            return string

        control = self._run(chat.with_strings(hide_openers))
        composed = list(self._markup.find_composable(control))
        if [found[0] for found in composed] == [found[0] for found in spelled]:
            return self._markup.mark_at(text, spelled)
        if composed and len(control) != len(text):
            problem = "the chat spells a control token that cannot be told from the chat template's own"
            raise RequestError(problem, "messages")
        spans = {found.span() for found in composed}
        return self._markup.mark_at(text, (found for found in spelled if found.span() in spans))

    def _run(self, chat: Chat) -> str:
        if self._template is None:
            raise RequestError("this model has no chat template: give one with --chat-template", "messages")
        variables, size = self._variables(chat), chat.contents.size
        try:
            text = self._template.run(variables, size)
        except LimitError as error:
            raise RequestError(f"the chat template was stopped: {error}", "messages") from None
        except Exception as error:  # a template is a program, and can raise anything
            cause = self._markup.unmark(str(error)[:300]).partition("\n")[0] or type(error).__name__
            problem = f"the chat template refused these messages: {cause}"
            raise TemplateRefusalError(problem, "messages") from None
        return _cut_after_final(text, chat.messages[-1]) if chat.continue_final_message else text

    def _variables(self, chat: Chat) -> dict[str, Any]:
        messages = list(map(self._with_reasoning_names, chat.messages))
        if chat.continue_final_message:
            messages[-1] = {**messages[-1], "content": f"{messages[-1]['content']}{_END_OF_FINAL} "}
        return {
            **self._special_tokens,
            **({"strftime_now": lambda format: day.strftime(format)} if (day := chat.day) else {}),
            **chat.variables,
            "messages": messages,
            "tools": list(chat.tools) if chat.tools or self._fills_blanks else None,
            "documents": None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }

    def _with_reasoning_names(self, message: Message) -> Message:
        blank = "" if self._fills_blanks and message["role"] == "assistant" else None
        thought = message.get("reasoning_content", blank)
        return message if thought is None else {**dict.fromkeys(_REASONING_NAMES, thought), **message}


def _cut_after_final(text: str, final: Message) -> str:
    """Cuts the text where the final message ends. The space after our tag shows if the template trims."""
    before, found, after = text.rpartition(_END_OF_FINAL)
    if not found or final["content"].strip() not in before:
        problem = "the chat template does not write the final message as it is, so it cannot be continued"
        raise RequestError(problem, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
