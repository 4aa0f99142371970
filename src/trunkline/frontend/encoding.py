"""Renders and tokenizes prompts, within limits on the work that one may cost. Any thread may run it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import xxhash

from trunkline.errors import ContextError, RequestError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.pins.abridging import GAP, MARGIN_TOKENS, PinnedChat
from trunkline.frontend.request import Request
from trunkline.messages import EngineInfo
from trunkline.records import Namespace, Tokens, common_length
from trunkline.text.chat import Chat, ChatPosition, Message
from trunkline.text.template import ChatTemplate, likely_sequel
from trunkline.text.tokenizer import Tokenizer

# Tokens can be very long (white space), so without these a text that fits could cost gigabytes to tokenize.
_MAX_CHARS, _MAX_CHARS_PER_TOKEN = 2**22, 16
MAX_CACHE_MARKS = 8
_MAX_SETTINGS_TRIED = 64  # remembered for one pin
_ANCHOR_TOKENS = 8


class MessageEnd(NamedTuple):
    """Where a message or a tool definition ends in the prompt's tokens."""

    tokens: int
    position: ChatPosition


class EncodedPrompt(NamedTuple):
    tokens: Tokens
    # The tokens up to each position in a chat, in the prompt's order.
    lengths: Mapping[ChatPosition, int] = {}
    rendered: str = ""  # a chat, with its control tokens marked. A pin in it may be abridged.

    @property
    def ends(self) -> list[MessageEnd]:
        return [MessageEnd(length, at) for at, length in self.lengths.items() if at.offset is None]

    def first_ends(self, messages: int) -> list[MessageEnd]:
        """The ends of the tools and of the first `messages`."""
        return list(
            itertools.takewhile(lambda end: end.position.is_tool or end.position.number < messages, self.ends)
        )


class _Task(NamedTuple):
    """How to encode one text."""

    field: str  # for errors
    limit: int  # tokens, far past which it is refused without being tokenized
    namespace: Namespace | None  # for the tokenizer's cache
    inner: Sequence[ChatPosition] | None = ()  # to locate besides the ends. None locates nothing.


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, info: EngineInfo) -> None:
        self.tokenizer = tokenizer
        self.template = template.for_vocabulary(tokenizer.added_tokens)
        self._chat_tokenizer = tokenizer.for_markup(self.template.markup)
        self._max_chars = max(_MAX_CHARS, _MAX_CHARS_PER_TOKEN * info.max_model_len)
        self._info = info

    def encode(self, request: Request, limit: int, *, with_positions: bool = True) -> EncodedPrompt:
        """Refuses text that is far over `limit` tokens, without tokenizing all of it."""
        prompt, task = request.prompt, _Task(request.prompt_field, limit, request.cache_namespace)
        if isinstance(prompt, Conversation):
            marked = [mark.position for mark in prompt.marks[-MAX_CACHE_MARKS:]]
            task = task._replace(inner=marked if with_positions else None)
            return (
                self._encode_pinned(prompt.pin, prompt.chat, task)
                if prompt.pin
                else self._encode_chat(prompt.chat, task)
            )
        tokens = self._encode_text(prompt, request, task) if isinstance(prompt, str) else prompt
        self.check_vocabulary(tokens, task.field)
        return EncodedPrompt(request.opening + tokens if request.opening else tokens)

    def stable_tokens(self, chat: Chat) -> Tokens:
        """Returns the tokens that every continuation of `chat` begins with."""
        task, starts = _Task("messages", self._info.max_model_len, None), []
        self._check_chat_size(chat, task)
        for longer_chat, text in self.template.render_sequels(chat):
            encoded = self._encode_rendered(longer_chat, text, task)
            ends = encoded.first_ends(len(chat.messages))
            starts.append(encoded.tokens[: ends[-1].tokens if ends else 0])
        return starts[0][: min(common_length(starts[0], start) for start in starts)]

    def boundaries(self, ends: Sequence[MessageEnd]) -> tuple[int, ...]:
        """Returns where messages and the reply's header start, for a model that needs checkpoints."""
        if not self._info.checkpoint_tokens:
            return ()
        before_tools = {end for end, following in itertools.pairwise(ends) if following.position.is_tool}
        return tuple(sorted({end.tokens for end in ends if end not in before_tools} - {0}))

    def check_vocabulary(self, tokens: Sequence[int], field: str) -> None:
        if not tokens:
            return
        ids, size = np.asarray(tokens), self._info.vocab_size
        for token in (ids.min(), ids.max()):
            if not 0 <= token < size:
                raise RequestError(f"{field} has the token id {token}, outside 0 to {size - 1}", field)

    def _encode_text(self, text: str, request: Request, task: _Task) -> Tokens:
        def encode(text: str, add_special_tokens: bool = False) -> Tokens:
            return self.tokenizer.encode(
                text, add_special_tokens=add_special_tokens, namespace=task.namespace
            )

        self._check_text_size(self.tokenizer, text, task)
        if not request.opening:
            return encode(text, request.options.add_special_tokens and bool(text))
        # It goes on from the pin's last words, since some tokenizers put a space before a text's first one.
        anchor = self.tokenizer.decode(request.opening[-_ANCHOR_TOKENS:])
        before, joined = encode(anchor), encode(anchor + text)
        return joined[len(before) :] if joined[: len(before)] == before else encode(text)

    def _encode_chat(self, chat: Chat, task: _Task) -> EncodedPrompt:
        self._check_chat_size(chat, task)
        return self._encode_rendered(chat, self.template.render(chat), task)

    def _encode_rendered(self, chat: Chat, text: str, task: _Task) -> EncodedPrompt:
        self._check_text_size(self._chat_tokenizer, text, task)
        positions = {} if task.inner is None else self.template.locate(chat, text, task.inner)
        cuts = list(positions.values())
        tokens, lengths = self._chat_tokenizer.encode_with_cuts(text, cuts, namespace=task.namespace)
        self.check_vocabulary(tokens, task.field)
        return EncodedPrompt(tokens, dict(zip(positions, lengths, strict=True)), text)

    def _encode_pinned(self, pin: PinnedChat, chat: Chat, task: _Task) -> EncodedPrompt:
        """The result is the same whether or not the abridged messages can be used."""
        if not pin.abridged_tokens:
            return self._encode_after(pin.abridged.messages, chat, task)
        if self._is_faithful(pin, chat):
            tokens, lengths, text = self._encode_after(pin.abridged.messages, chat, task)
            at = pin.splice_point(tokens)
            if at is not None and GAP.strip() not in self.tokenizer.decode(tokens[at - MARGIN_TOKENS :]):
                more = pin.omitted_tokens
                lengths = {
                    place: length + more for place, length in lengths.items() if length > at - MARGIN_TOKENS
                }
                spliced = pin.tokens[: at + more]
                spliced += tokens[at:]  # in place, which saves a second copy of the pin's
                return EncodedPrompt(spliced, lengths, text)
        return self._encode_after(pin.read_messages(), chat, task)

    def _encode_after(self, opening: Sequence[Message], chat: Chat, task: _Task) -> EncodedPrompt:
        def shifted(position: ChatPosition, by: int) -> ChatPosition:
            return position if position.is_tool else position._replace(number=position.number + by)

        task = task._replace(
            inner=task.inner and [shifted(position, len(opening)) for position in task.inner]
        )
        encoded = self._encode_chat(replace(chat, messages=[*opening, *chat.messages]), task)
        return encoded._replace(lengths={shifted(at, -len(opening)): n for at, n in encoded.lengths.items()})

    def _is_faithful(self, pin: PinnedChat, chat: Chat) -> bool:
        """False if the template reacts to what the gaps leave out, as some do to "/no_think"."""
        settings = xxhash.xxh3_128_digest(ascii((chat.variables, chat.thinking, bool(chat.tools))).encode())
        if (known := pin.is_faithful.get(settings)) is None:
            probe = replace(chat, add_generation_prompt=True, continue_final_message=False)
            whole, abridged = (
                self.template.render(replace(probe, messages=[*opening, *likely_sequel(opening[-1])]))
                for opening in (pin.read_messages(), pin.abridged.messages)
            )
            if len(pin.is_faithful) >= _MAX_SETTINGS_TRIED:
                pin.is_faithful.clear()
            known = pin.is_faithful[settings] = whole.endswith(abridged.rpartition(GAP.strip())[2].lstrip())
        return known

    def _check_chat_size(self, chat: Chat, task: _Task) -> None:
        """Refuses a huge chat before the template has to render it."""
        if chat.contents.size > self._max_chars:
            self._refuse_by_size(self.tokenizer, chat.contents.strings, task)

    def _check_text_size(self, tokenizer: Tokenizer, text: str, task: _Task) -> None:
        field, limit = task.field, task.limit
        if len(text) > self._max_chars:
            self._refuse_by_size(tokenizer, [text], task)
        if not (count := tokenizer.count_if_far_over(text, limit, namespace=task.namespace)):
            return
        if limit > self._info.max_model_len:  # a route that only counts has a limit of its own
            raise RequestError(f"{field} has over {count} tokens, where the limit is {limit}", field)
        raise ContextError.of(field, count, self._info.max_model_len, exact=False)

    def _refuse_by_size(self, tokenizer: Tokenizer, texts: Iterable[str], task: _Task) -> NoReturn:
        """Raises `ContextError` if the text's start overflows the context: agents react to that error."""
        context, field = self._info.max_model_len, task.field
        if task.limit == context:
            start = _first_chars(texts, max(_MAX_CHARS // 4, _MAX_CHARS_PER_TOKEN * context))
            if count := tokenizer.count_if_over(start, context):
                raise ContextError.of(field, count, context, exact=False)
        raise RequestError(f"{field} is too long: the limit is {self._max_chars} characters", field)


def _first_chars(texts: Iterable[str], chars: int) -> str:
    pieces = []
    for text in texts:
        pieces.append(text[:chars])
        chars -= len(pieces[-1])
    return "".join(pieces).encode(errors="replace").decode()  # they have not been checked for surrogates
