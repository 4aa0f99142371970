"""Finds out what a template can express, by rendering short test chats with it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from trunkline.text.calls import ToolCall, in_openai_format, read_arguments
from trunkline.text.chat import Message, Tool
from trunkline.text.formats.description import CallFormat
from trunkline.text.formats.recognition import PROBE_CALLS, PROBE_REASONING, hinted_calls, recognize_calls
from trunkline.text.formats.table import HERMES

TryRender: TypeAlias = Callable[[Sequence[Message], Sequence[Tool]], str]  # returns "" if the chat is refused

SYSTEM, USER, ANSWER, _REMINDER, LATER = (
    {"role": role, "content": f"probe-{number}"}
    for number, role in enumerate(["system", "user", "assistant", "system", "user"])
)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"description": "probe-tool", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": {"name": call.name, **_FUNCTION}} for call in PROBE_CALLS]


@dataclass(frozen=True)
class Capabilities:
    """What a template accepts. The defaults describe one that takes only alternating user and assistant."""

    calls: CallFormat = HERMES
    lists_tools: bool = False
    writes_calls: bool = False
    takes_arguments_as_text: bool = False
    takes_results: bool = False
    takes_system: bool = False
    takes_later_system: bool = False
    takes_system_among_results: bool = False
    loses_system_in_loops: bool = False  # older Mistral templates show it only if the user speaks last
    takes_repeats: bool = False  # consecutive messages of one role
    takes_assistant_first: bool = False
    takes_empty_answer: bool = False
    takes_unanswered_call: bool = False
    takes_user_after_result: bool = False
    takes_text_and_reasoning_with_calls: bool = True
    takes_reasoning_as_part: bool = False  # as a part of the content, and in no other way

    def in_strict_order(self) -> "Capabilities":
        return replace(
            self,
            takes_later_system=False,
            takes_system_among_results=False,
            takes_repeats=False,
            takes_assistant_first=False,
            takes_empty_answer=False,
            takes_unanswered_call=False,
        )


def tool_loop(calls: Sequence[ToolCall], *, as_text: bool = False, **fields: Any) -> list[Message]:
    """Returns an assistant message with `calls`, followed by their results, in a template's format."""
    read = str if as_text else read_arguments
    given = [in_openai_format(call, read(call.arguments)) for call in calls]
    results = [{"role": "tool", "content": "probe-result", "tool_call_id": call.id} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": given, **fields}, *results]


def find_capabilities(render: TryRender, source: str) -> Capabilities:
    written, as_text = _find_written_calls(render)
    loop = tool_loop(PROBE_CALLS[:1], as_text=as_text)
    looping = render([USER, *loop], TOOLS)
    known = written or hinted_calls(source)
    takes_results = known is not None and "probe-result" in looping
    both = tool_loop(PROBE_CALLS[:1], as_text=as_text, content="probe-2", reasoning_content=PROBE_REASONING)
    in_field = render([USER, {**ANSWER, "reasoning_content": PROBE_REASONING}], ())
    in_part = render([USER, {**ANSWER, "content": [{"type": "thinking", "thinking": PROBE_REASONING}]}], ())
    late_system = render([USER, ANSWER, _REMINDER, LATER], ())
    system_in_loop = render([USER, loop[0], _REMINDER, loop[1]], TOOLS)
    return Capabilities(
        calls=known if known and takes_results else HERMES,
        lists_tools=takes_results and "probe-tool" in looping,
        writes_calls=takes_results and written is not None,
        takes_arguments_as_text=as_text,
        takes_results=takes_results,
        takes_system="probe-0" in render([SYSTEM, USER], ()),
        takes_later_system=bool(re.search("(?s)probe-2.*probe-3.*probe-4", late_system)),
        takes_system_among_results=bool(re.search("(?s)probe-3.*probe-result", system_in_loop)),
        loses_system_in_loops=takes_results and "probe-0" not in render([SYSTEM, USER, *loop], TOOLS),
        takes_repeats=bool(render([USER, LATER], ())),
        takes_assistant_first="probe-2" in render([ANSWER, LATER], ()),
        takes_empty_answer=bool(render([USER, {**ANSWER, "content": ""}, LATER], ())),
        takes_unanswered_call=bool(render([USER, loop[0], LATER], TOOLS)),
        takes_user_after_result=bool(render([USER, *loop, LATER], TOOLS)),
        takes_text_and_reasoning_with_calls=not looping or bool(render([USER, *both], TOOLS)),
        takes_reasoning_as_part=PROBE_REASONING not in in_field and f"]{PROBE_REASONING}[" in in_part,
    )


def _find_written_calls(render: TryRender) -> tuple[CallFormat | None, bool]:
    """Returns the format in which the template writes calls, and whether it needs arguments as text."""
    # Kimi's template writes a call's id in place of its name.
    named = [call._replace(id=f"functions.{call.name}:0") for call in PROBE_CALLS]
    for calls in (PROBE_CALLS, named):
        for as_text in (False, True):
            text = render([USER, *tool_loop(calls, as_text=as_text)], TOOLS)
            first = tool_loop(calls[:1], as_text=as_text)
            if not (form := recognize_calls(text or render([USER, *first], TOOLS))):
                continue
            # DeepSeek R1's template writes the opener only in the first turn that has calls.
            once, twice = (render([USER, *first * turns], TOOLS).count(form.opener) for turns in (1, 2))
            return (form, as_text) if twice > once else (None, False)
    return None, False
