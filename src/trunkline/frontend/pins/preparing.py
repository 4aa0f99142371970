"""Makes a named pin's tokens and content, and joins a pin to a request that names it."""

from array import array
from dataclasses import replace
from datetime import date
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.encoding import PromptEncoder
from trunkline.frontend.pins.abridging import PinnedChat, abridge
from trunkline.frontend.pins.content import PinContent
from trunkline.frontend.pins.directory import ListedPin, PinDirectory
from trunkline.frontend.pins.prefix import Prefix, read_prefix
from trunkline.frontend.pins.recovery import possible_messages
from trunkline.frontend.request import Request
from trunkline.records import NamedPin, Tokens
from trunkline.text.chat import Chat


class PinPreparer:
    """Any thread may use it."""

    def __init__(self, encoder: PromptEncoder, directory: PinDirectory) -> None:
        self._encoder = encoder
        self._directory = directory

    def encode(self, prefix: Prefix) -> tuple[str | Tokens, bytes]:
        """Returns what to compute, and the content to store with it."""
        if not isinstance(prefix.prompt, Conversation):
            return prefix.prompt, PinContent(prefix.source).encode()
        chat = replace(prefix.prompt.chat, day=date.today())
        if not (tokens := self._encoder.stable_tokens(chat)):
            raise RequestError(
                "this model's template moves these messages as a chat goes on, so none of their tokens can "
                "be pinned: pin the text as a user's message, followed by a short answer",
                "messages",
            )
        return tokens, PinContent(prefix.source, chat.day, self._abridged_tokens(chat)).encode()

    def resolve(self, request: Request) -> Request:
        """Puts the pin that a request names, if any, before its prompt."""
        if (name := request.options.prefix) is None:
            return request
        listed = self._directory.find(request.tenant, name)
        salt = request.options.cache_salt or listed.pin.namespace.callers_salt
        request = replace(request, options=replace(request.options, cache_salt=salt))
        if not isinstance(request.prompt, Conversation):
            return replace(request, opening=listed.pin.tokens)
        if (pinned := self._as_chat(listed)) is None:
            raise RequestError(
                f"the pin {name!r} is a plain prompt, which only a completion can continue: "
                "to chat with it, pin it again as messages",
                "prefix",
            )
        return replace(request, prompt=request.prompt.after(pinned))

    def source_of(self, listed: ListedPin) -> dict[str, Any]:
        """The fields that would make the same pin again."""
        if source := PinContent.decode(listed.pin.content).source:
            return dict(source)
        if pinned := self._as_chat(listed):
            return {"messages": pinned.read_messages()}
        return {"prompt": listed.pin.tokens}

    def _as_chat(self, listed: ListedPin) -> PinnedChat | None:
        with listed.reading:
            if not listed.is_read:
                listed.chat, listed.is_read = self._read(listed.pin), True
        return listed.chat

    def _read(self, pin: NamedPin) -> PinnedChat | None:
        encoded = pin.content
        if "messages" not in (content := PinContent.decode(encoded)).source:
            if (recovered := self._recover(pin.tokens)) is None:
                return None
            content, encoded = recovered, recovered.encode()
        conversation = _conversation_of(content)
        abridged = replace(conversation.chat, messages=abridge(conversation.chat.messages), day=content.day)
        return PinnedChat(
            pin.tokens,
            abridged,
            content.abridged_tokens,
            conversation.tool_fields.get("tools", []),
            lambda: _conversation_of(PinContent.decode(encoded)).chat.messages,
        )

    def _recover(self, tokens: Tokens) -> PinContent | None:
        for messages in possible_messages(self._encoder.tokenizer.decode(tokens), self._encoder.template):
            chat = Chat(messages, day=date.today())
            if self._encoder.stable_tokens(chat) == tokens:
                return PinContent({"messages": messages}, chat.day, self._abridged_tokens(chat))
        return None

    def _abridged_tokens(self, chat: Chat) -> Tokens:
        messages = abridge(chat.messages)
        is_whole = messages == list(chat.messages)
        return array("i") if is_whole else self._encoder.stable_tokens(replace(chat, messages=messages))


def _conversation_of(content: PinContent) -> Conversation:
    conversation = read_prefix({"name": "stored", **content.source}).prompt
    assert isinstance(conversation, Conversation)
    return conversation
