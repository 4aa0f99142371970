"""Rewrites a chat's messages into an order and a form that a template accepts.

Whatever the template cannot express, such as a tool call or a late system message, becomes plain text.
"""

import hashlib
import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import Any

from trunkline.text.calls import ToolCall, dump, in_openai_format, read_arguments
from trunkline.text.chat import Chat, Message
from trunkline.text.formats.description import ReasoningFormat
from trunkline.text.formats.table import HERMES
from trunkline.text.formats.writing import write_calls
from trunkline.text.markup import Markup
from trunkline.text.templating.probes import Capabilities

RESULT_MARKERS = ("<tool_response>", "</tool_response>")
_TOOLS_GUIDE = """You can call these tools:
{tools}

To call one, write the following, and its result will come back{where}. Otherwise answer in plain text.
{example}"""
_EXAMPLE = ToolCall("123456789", "the tool's name", '{"a parameter": "its value"}')
_STRAY_RESULT = "A tool's result:\n"
# Templates write arguments with `tojson`. They get a placeholder, later replaced by the client's own text.
_PLACEHOLDER = secrets.token_hex(8)
_RENDERED_PLACEHOLDER = re.compile(rf'\{{\s*"{_PLACEHOLDER}":\s*(\d+)\s*\}}')


class HistoryTranslator:
    """Translates one chat, and is then discarded."""

    def __init__(
        self, chat: Chat, can: Capabilities, reasoning: ReasoningFormat | None, markup: Markup
    ) -> None:
        self._chat = chat
        self._can = can
        self._reasoning = reasoning
        self._markup = markup
        self._marked_calls = can.calls.with_markers(markup.mark)
        self._arguments: list[str] = []
        self._call_numbers = count()
        # The calls that have no result yet: the ids given to the template, by the client's id.
        self._awaited: dict[str, list[str]] = {}

    def translate(self) -> list[Message]:
        messages = self._join(self._translate(self._with_guide()))
        first = len(list(takewhile(lambda message: message["role"] == "system", messages)))
        starts_with_user = first < len(messages) and messages[first]["role"] == "user"
        if not (starts_with_user or self._can.takes_assistant_first):
            messages.insert(first, {"role": "user", "content": ""})
        return [self._with_content(message) for message in messages]

    def restore_arguments(self, text: str) -> str:
        if not self._arguments:
            return text
        return _RENDERED_PLACEHOLDER.sub(lambda found: self._arguments[int(found[1])], text)

    def _with_guide(self) -> Sequence[Message]:
        """Lists the tools if the template cannot, before the system prompt since that changes more often."""
        chat = self._chat
        if self._can.lists_tools or not chat.tools:
            return chat.messages
        guide = _TOOLS_GUIDE.format(
            tools="\n".join(dump(tool["function"]) for tool in chat.tools),
            where="" if self._can.takes_results else f" in {self._markup.mark(RESULT_MARKERS[0])} tags",
            example=write_calls([_EXAMPLE], self._marked_calls),
        )
        first, *rest = chat.messages
        if first["role"] == "system":
            return [{**first, "content": f"{guide}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": guide}, *chat.messages]

    def _translate(self, messages: Sequence[Message]) -> Iterator[tuple[Message, bool]]:
        """Yields each message for the template, and whether to merge it with a neighbour of its role."""
        can, unwritten = self._can, list[Message]()
        leading = can.takes_system and not (self._chat.tools and can.loses_system_in_loops)
        for index, message in enumerate(messages):
            role, content = message["role"], message["content"]
            leading = leading and role == "system"
            if self._ends_results(messages, index):
                self._awaited, unwritten = {}, []
            is_accepted = can.takes_later_system and (can.takes_system_among_results or not self._awaited)
            if role == "system" and not (is_accepted if index else leading):
                yield {"role": "system" if leading else "user", "content": content}, True
            elif role == "tool" and can.takes_results and message["tool_call_id"] in self._awaited:
                given, *others = self._awaited.pop(message["tool_call_id"])
                if others:
                    self._awaited[message["tool_call_id"]] = others
                if own := next((each for each in unwritten if each["tool_calls"][0]["id"] == given), None):
                    unwritten.remove(own)
                    yield own, False
                yield {**message, "tool_call_id": given}, False
            elif role == "tool" and can.takes_results:
                yield {"role": "user", "content": _STRAY_RESULT + content}, True
            elif role == "tool":
                result = f"\n{content}\n".join(map(self._markup.mark, RESULT_MARKERS))
                yield {"role": "user", "content": result}, True
            elif "tool_calls" in message:
                first, *unwritten = self._translate_calls(message, self._results_after(messages, index))
                yield first, False
            else:
                yield message, False

    def _ends_results(self, messages: Sequence[Message], index: int) -> bool:
        """Whether this message ends a run of results. A system message does so only right after a call."""
        role = messages[index]["role"]
        if role == "system":
            return "tool_calls" in messages[index - 1] and not self._can.takes_system_among_results
        return role in ("user", "assistant")

    def _results_after(self, messages: Sequence[Message], index: int) -> list[str]:
        """Returns the call ids of the results that follow the message at `index`."""
        following = takewhile(
            lambda at: not self._ends_results(messages, at), range(index + 1, len(messages))
        )
        return [messages[at]["tool_call_id"] for at in following if messages[at]["role"] == "tool"]

    def _translate_calls(self, message: Message, results: list[str]) -> list[Message]:
        """If the template allows one call in a message, each further call gets a message of its own."""
        can, given = self._can, message["tool_calls"]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        calls = [call._replace(id=self._new_id(call)) for call in given]
        for theirs, ours in zip(given, calls, strict=True):  # some clients give every call the same id
            self._awaited.setdefault(theirs.id, []).append(ours.id)
        is_answered = not self._awaited.keys().isdisjoint(results)
        if not can.writes_calls or not (is_answered or can.takes_unanswered_call):
            gap = "\n" if message["content"] and can.calls.head == HERMES.head else ""
            return [{**rest, "content": message["content"] + gap + write_calls(calls, self._marked_calls)}]
        if rest["content"] and rest.get("reasoning_content") and not can.takes_text_and_reasoning_with_calls:
            rest |= {"content": "", "reasoning_content": f"{rest['reasoning_content']}\n\n{rest['content']}"}
        written = [self._for_template(call) for call in calls]
        if can.calls.between is not None:
            return [{**rest, "tool_calls": written}]
        # Such a template pairs a result with the last call, so the first call to be answered goes first.
        answered = (self._awaited[result][0] for result in results if result in self._awaited)
        first_id = next(answered, calls[0].id)
        written.sort(key=lambda call: call["id"] != first_id)
        others = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in written[1:])
        return [{**rest, "tool_calls": written[:1]}, *others]

    def _for_template(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = {_PLACEHOLDER: len(self._arguments)}
        if self._can.takes_arguments_as_text:
            arguments = call.arguments
        elif self._can.calls.arguments.is_json:
            self._arguments.append(call.arguments)
        else:
            arguments = read_arguments(call.arguments)
        return in_openai_format(call, arguments)

    def _new_id(self, call: ToolCall) -> str:
        if self._can.calls.ids == "name and index":
            return f"functions.{call.name}:{next(self._call_numbers)}"
        if self._can.calls.ids == "nine characters" and not re.fullmatch(r"[A-Za-z0-9]{9}", call.id):
            return hashlib.sha256(call.id.encode()).hexdigest()[:9]
        return call.id

    def _join(self, messages: Iterator[tuple[Message, bool]]) -> list[Message]:
        """Merges neighbouring messages, since many templates insist that roles alternate."""
        groups: list[list[Message]] = []
        role, is_open = None, False  # whether the last group takes another message of its role
        for message, joins in messages:
            # After a result, a new user turn would make some templates drop the loop's reasoning.
            follows_result = role == "tool" and message["role"] == "user"
            joins_result = follows_result and (joins or not self._can.takes_user_after_result)
            if joins_result or (message["role"] == role and (joins or is_open)):
                groups[-1].append(message)
            else:
                groups.append([message])
                role = message["role"]
            is_plain = role != "tool" and "tool_calls" not in message
            is_open = is_plain and (joins or not self._can.takes_repeats)
        return [
            {**group[-1], **group[0], "content": "\n\n".join(each["content"] for each in group)}
            for group in groups
        ]

    def _with_content(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        content, form = message["content"], self._reasoning
        if form and self._can.takes_reasoning_as_part and (thought := message.get("reasoning_content")):
            content = self._markup.mark(form.opener) + thought + self._markup.mark(form.closer) + content
        if not (content or "tool_calls" in message or self._can.takes_empty_answer):
            content = " "
        return {**message, "content": content}
