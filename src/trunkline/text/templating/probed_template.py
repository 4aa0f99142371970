"""One template, with what probing has shown of it: what it accepts, and its call and reasoning formats."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from trunkline.errors import RequestError
from trunkline.text.calls import ToolCall
from trunkline.text.chat import Chat, Message, Tool
from trunkline.text.formats.description import ReasoningFormat
from trunkline.text.formats.markers import literal_start
from trunkline.text.formats.recognition import PROBE_CALLS, PROBE_REASONING, recognize_reasoning, tag_pairs
from trunkline.text.markup import Markup
from trunkline.text.templating import probes
from trunkline.text.templating.boundaries import common_characters
from trunkline.text.templating.history import RESULT_MARKERS, HistoryTranslator
from trunkline.text.templating.probes import ANSWER, LATER, SYSTEM, USER, Capabilities
from trunkline.text.templating.reasoning_controls import ReasoningControls
from trunkline.text.templating.renderer import Renderer, TemplateRefusalError

_NO_PARAMETERS = {"type": "object", "properties": {}}


class ProbedTemplate:
    def __init__(self, renderer: Renderer, markup: Markup, *, is_for_tools: bool = False) -> None:
        """A template that `is_for_tools` is used only for chats with tools, so its probes get some too."""
        self._renderer = renderer
        self._markup = markup
        self._usual_tools = probes.TOOLS if is_for_tools else []
        self._can = probes.find_capabilities(self._try_render, renderer.source)
        if is_for_tools:
            self._can = replace(self._can, lists_tools=True)
        self.calls = self._can.calls
        self.reasoning_controls = ReasoningControls(
            lambda variables: self._try_render([USER], variables=variables), renderer.source
        )
        named = self._find_reasoning_formats()
        # A model may still reason if its vocabulary has the markers, but we must not prompt it to.
        self.invites_reasoning = bool(named)
        self.reasoning_formats = named or tag_pairs("\0".join(sorted(markup.reasoning)))
        # Gemma 4's template ends the turn after results whose call came with text, and opens no new one.
        answer = ANSWER["content"]
        text = self._try_render([USER, *probes.tool_loop(PROBE_CALLS[:1], content=answer)], probes.TOOLS)
        self._may_not_reopen = answer in text and "probe-result" in text.partition(answer)[0]

    def render(self, chat: Chat) -> str:
        """Marks the control tokens. If the template refuses the chat, ever simpler forms of it are tried."""
        messages = [
            self._with_own_markers(each) if each["role"] == "assistant" else each for each in chat.messages
        ]
        variables = self.reasoning_controls.variables(chat.thinking) | {**chat.variables}
        chat = replace(chat, messages=messages, variables=variables)
        try:
            return self._render(chat, self._can)
        except TemplateRefusalError:
            filled = replace(chat, tools=[_with_all_fields(tool) for tool in chat.tools])
            for can in (self._can, self._can.in_strict_order(), Capabilities(self.calls)):
                with contextlib.suppress(TemplateRefusalError):
                    return self._render(filled, can)
            raise

    @cached_property
    def closings(self) -> dict[str, str]:
        """The markup that ends a message of each role. Under "calls" is the last marker of a call."""
        asking: Message = {"role": "user", "content": "?"}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [ToolCall("1", "f", "{}")]}
        earlier_by_role = {"system": [], "user": [], "assistant": [asking], "tool": [asking, calling]}
        closings = dict.fromkeys(earlier_by_role, "")
        for role, before in earlier_by_role.items():
            messages = [*before, {"role": role, "content": "probe-end", "tool_call_id": "1"}]
            chats = (Chat(messages, {}, more, tools=self._usual_tools) for more in (False, True))
            with contextlib.suppress(RequestError):  # some refuse a lone system message
                ended, going_on = (self._render(chat, self._can).partition("probe-end")[2] for chat in chats)
                length = common_characters(ended, going_on)
                # Harmony ends the last answer with another token, whose spelling starts like the usual one.
                cut = (found.end() for found in self._markup.find_marked(going_on) if found.start() < length)
                closings[role] = self._markup.unmark(going_on[: max([length, *cut])])
        form = self.calls
        last_markers = [*reversed(form.closing), *reversed(form.tail), *form.ends]
        closings["calls"] = last_markers[0].strip() if last_markers else ""
        return closings

    def gap_after(self, form: ReasoningFormat) -> str:
        """The line breaks between reasoning and the answer. R1's template, for one, does not show them."""
        written = re.search(rf"{re.escape(form.closer)}(\n*)", self._reasoned.partition(PROBE_REASONING)[2])
        return written[1] if written else "\n\n" * (form.closer == "</think>")

    @cached_property
    def _reasoned(self) -> str:
        answer = {**ANSWER, "reasoning_content": PROBE_REASONING}
        return self._try_render([USER, answer], variables={"enable_thinking": True})

    def _render(self, chat: Chat, can: Capabilities) -> str:
        history = HistoryTranslator(chat, can, next(iter(self.reasoning_formats), None), self._markup)
        chat = replace(chat, messages=history.translate(), tools=chat.tools if can.lists_tools else ())
        text = history.restore_arguments(self._renderer.render(chat))
        if self._may_not_reopen and chat.add_generation_prompt and chat.messages[-1]["role"] == "tool":
            opened, closed = (
                self._renderer.render(replace(chat, messages=[USER], add_generation_prompt=more))
                for more in (True, False)
            )
            if text.endswith(closed.partition(USER["content"])[2]):
                text += opened.removeprefix(closed)
        return text

    def _find_reasoning_formats(self) -> list[ReasoningFormat]:
        loop = probes.tool_loop(PROBE_CALLS[:1], reasoning_content=PROBE_REASONING)
        chats: list[list[Message]] = [[USER], [USER, *loop]]
        asked, called = (self._try_render(chat, variables={"enable_thinking": True}) for chat in chats)
        renderings = "\0".join([asked, self._reasoned, called])
        return recognize_reasoning(renderings, "\0".join(self._renderer.literals))

    @cached_property
    def _own_markers(self) -> frozenset[str]:
        """The control tokens that the model writes within its turn. None of them opens or ends a turn."""

        def ended(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
            return self._try_render(messages, tools, add_generation_prompt=False)

        loop = [USER, *probes.tool_loop(PROBE_CALLS[:1], reasoning_content=PROBE_REASONING)]
        asked, called, answered = (ended(loop[:length], probes.TOOLS) for length in (1, 2, 3))
        inside = self._markers_in(called.partition(USER["content"])[2])[:-1]  # the last may end the turn
        call_markers = set(self.calls.markers) - set(self.calls.ends)
        inside += self._markers_in("\0".join(map(literal_start, call_markers)))
        turn_markup = [
            ended([SYSTEM, USER, ANSWER, LATER]) or ended([USER, ANSWER, LATER]),
            asked.partition(USER["content"])[2],
            answered[common_characters(called, answered) :],
        ]
        own = set(inside).difference(*map(self._markers_in, turn_markup), RESULT_MARKERS)
        return self._markup.writable & (own | self._markup.reasoning | self._markup.idle)

    def _markers_in(self, text: str) -> list[str]:
        return [found[0] for found in self._markup.find_unmarked(text)]

    def _try_render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        chat = Chat(messages, variables or {}, add_generation_prompt, tools=tools or self._usual_tools)
        try:
            return self._markup.unmark(self._renderer.render(chat))
        except RequestError:
            return ""

    def _with_own_markers(self, message: Message) -> Message:
        """Marks the control tokens that the model wrote in an earlier reply, or it would miss the cache."""
        marked = dict(self._with_reasoning_apart(message))
        for key in marked.keys() & {"content", "reasoning_content"}:
            spelled = self._markup.find_unmarked(marked[key])
            own = (found for found in spelled if found[0] in self._own_markers)
            marked[key] = self._markup.mark_at(marked[key], own)
        return marked

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Moves reasoning out of the content if its markers also delimit turns, and so cannot be marked."""
        for form in self.reasoning_formats:
            if form.answer_closer and message["content"].lstrip().startswith(form.opener.strip()):
                after_opener = message["content"].partition(form.opener.strip())[2]
                thought, _, answer = after_opener.partition(form.closer)
                return {"reasoning_content": thought, **message, "content": answer}
        return message


def _with_all_fields(tool: Tool) -> Tool:
    """Fills in the fields that the protocols let a tool leave out, since some templates need them."""
    function = {**tool["function"]}
    function.setdefault("description", "")
    function["parameters"] = {**_NO_PARAMETERS, **(function.get("parameters") or {})}
    return {**tool, "function": function}
