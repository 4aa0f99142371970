"""Estimates each message's tokens without rendering the chat, which may be far longer than any context."""

from dataclasses import replace
from functools import cached_property

import xxhash

from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.encoding import PromptEncoder
from trunkline.frontend.request import Options, Request
from trunkline.records import Namespace
from trunkline.text.calls import ToolCall
from trunkline.text.chat import Chat, Message
from trunkline.text.formats.recognition import PROBE_REASONING
from trunkline.text.tenant_cache import TenantCache

QUESTION: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": "?"}
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [ToolCall("1", "f", "{}")]}
_RESULT: Message = {"role": "tool", "content": "?", "tool_call_id": "1"}
_SAMPLED_CHARS = 4096  # of a longer text
_PROBE_TOKENS = 2**20


class MessageSizer:
    """Any thread may use it."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._counts: TenantCache[int] = TenantCache(2**16)  # by a text's hash
        self.forget = self._counts.forget

    def sizes(self, chat: Chat, first: int, namespace: Namespace | None) -> list[int]:
        """0 for those before `first`. Once a turn has ended, no later message changes the sizes in it."""
        messages = chat.messages
        last_turn = max((number for number, each in enumerate(messages) if each["role"] == "user"), default=0)
        shown_from = 0 if self._shows_old_reasoning(chat) else last_turn
        return [0] * first + [
            self._size(messages[number], number >= shown_from, namespace)
            for number in range(first, len(messages))
        ]

    def _shows_old_reasoning(self, chat: Chat) -> bool:
        if not any("reasoning_content" in each or "</think>" in each["content"] for each in chat.messages):
            return False
        messages = [QUESTION, {**_ANSWER, "reasoning_content": PROBE_REASONING}, QUESTION]
        probe = replace(chat, messages=messages, continue_final_message=False)
        return PROBE_REASONING in self._encoder.template.render(probe)

    def _size(self, message: Message, with_reasoning: bool, namespace: Namespace | None) -> int:
        text, calls = message["content"], message.get("tool_calls", ())
        if with_reasoning:
            text += message.get("reasoning_content", "")
        elif message["role"] == "assistant":
            text = text.rpartition("</think>")[2]
        text += "".join(call.name + call.arguments for call in calls)
        return self._message_markup + self._call_markup * len(calls) + self._count(text, namespace)

    def _count(self, text: str, namespace: Namespace | None) -> int:
        sample = text[:_SAMPLED_CHARS]
        digest = xxhash.xxh3_128_digest(sample.encode())
        if (tokens := self._counts.get(namespace, digest) if namespace else None) is None:
            tokens = len(self._encoder.tokenizer.encode(sample, add_special_tokens=False))
            if namespace:
                self._counts.put(namespace, digest, tokens)
        return tokens * len(text) // max(1, len(sample))

    @cached_property
    def _message_markup(self) -> int:
        """The tokens that the template puts around one message."""
        return max(1, self._added_by(_ANSWER, QUESTION) // 2 - 1)

    @cached_property
    def _call_markup(self) -> int:
        """The further ones around a call and its result."""
        return max(0, self._added_by(_CALL, _RESULT) - self._added_by(_ANSWER, QUESTION))

    def _added_by(self, *messages: Message) -> int:
        chats = Chat([QUESTION]), Chat([QUESTION, *messages])
        requests = (Request(Conversation(chat), Options(cache_prompt=False)) for chat in chats)
        before, after = (len(self._encoder.encode(each, _PROBE_TOKENS).tokens) for each in requests)
        return after - before
