"""Turns a `Request` into the engine's `Submit`: renders, tokenizes, and makes checks that need the model.

Any thread may run it.
"""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from trunkline.errors import ContextError, RequestError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.constraints import Constraints
from trunkline.frontend.request import Options, Prefix, Request
from trunkline.frontend.sampling import choose_sampling, with_model_stops
from trunkline.messages import EngineInfo, ReadAheadRequest, Submit
from trunkline.records import Namespace, PinRequest, Sampling, Tokens, common_length
from trunkline.text.chat import Chat, ChatPosition, Message
from trunkline.text.reply import ReplySyntax
from trunkline.text.template import ChatTemplate
from trunkline.text.tokenizer import Tokenizer

_MAX_CACHE_MARKS = 8
# Tokens can be very long (white space), so without these a text that fits could cost gigabytes to tokenize.
_MAX_CHARS, _MAX_CHARS_PER_TOKEN = 2**22, 16

new_request_id = itertools.count().__next__


class MessageEnd(NamedTuple):
    """Where a message or a tool definition ends in the prompt's tokens."""

    tokens: int
    position: ChatPosition


@dataclass(frozen=True)
class PreparedRequest:
    """A request with the `Submit` message that runs it. Variables of this type are called `job`."""

    request: Request
    submit: Submit
    syntax: ReplySyntax = field(default_factory=ReplySyntax)
    ends: Sequence[MessageEnd] = ()  # in the prompt's order

    def place_of(self, token_index: int) -> str:
        """Returns the path of the message or tool that a prompt token, or the markup before it, is in."""
        index = bisect_right(self.ends, token_index, key=lambda end: end.tokens)
        if index == len(self.ends) or not isinstance(self.request.prompt, Conversation):
            return self.request.prompt_field
        return self.request.prompt.sources[self.ends[index].position]


class _EncodedPrompt(NamedTuple):
    tokens: Tokens
    pins: Sequence[PinRequest] = ()
    ends: Sequence[MessageEnd] = ()
    rendered: str = ""  # a chat, with its control tokens marked


class Preparer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        info: EngineInfo,
        sampling_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._defaults = sampling_defaults or {}
        self._tokenizer = tokenizer
        self._template = template.for_vocabulary(tokenizer.added_tokens)
        self._chat_tokenizer = tokenizer.for_markup(self._template.markup)
        self._max_chars = max(_MAX_CHARS, _MAX_CHARS_PER_TOKEN * info.max_model_len)
        self._info = info
        self._eos_tokens = info.eos_tokens | tokenizer.eos_tokens
        self._constraints = Constraints(tokenizer, self._template, self._eos_tokens)

    def forget(self, tenant: str) -> None:
        """Erases a tenant's cached tokenizations and grammar checks."""
        self._tokenizer.forget(tenant)
        self._constraints.valid_grammars.forget(tenant)

    def prepare(self, request: Request) -> PreparedRequest:
        request = replace(request, options=with_model_stops(request.options, self._defaults))
        options, field = request.options, request.prompt_field
        context = self._info.max_model_len
        tokens, marked_pins, ends, rendered = self._encode(request, context)
        if not tokens:
            raise RequestError(f"{field} is empty", field)
        room = context - len(tokens)
        if room < (0 if options.max_tokens == 0 else 1):
            raise ContextError.of(field, len(tokens), context)
        pins = [*marked_pins, PinRequest(min(options.prefix_length, len(tokens)), options.prefix_ttl)]
        syntax = self._constraints.syntax(request, rendered)
        submit = Submit(
            request_id=new_request_id(),
            prompt=tokens,
            sampling=self._constraints.apply(self._sampling(options, room), request, syntax),
            choices=options.n,
            namespace=Namespace(request.tenant, options.cache_salt),
            use_cache=options.cache_prompt,
            priority=options.priority,
            pins=tuple(pin for pin in pins if pin.length and pin.ttl and options.cache_prompt),
            boundaries=self._boundaries(ends),
        )
        return PreparedRequest(request, submit, syntax, ends)

    def prepare_pin(self, prefix: Prefix, tenant: str, *, stored: bool = True) -> PreparedRequest:
        prompt, field = prefix.prompt, "prompt"
        if isinstance(prompt, Conversation):
            prompt, field = self._stable_tokens(prompt.chat), "messages"
        options = Options(max_tokens=0, cache_salt=prefix.cache_salt)
        job = self.prepare(Request(prompt, options, tenant, field))
        pin = PinRequest(len(job.submit.prompt), prefix.ttl, prefix.name, stored)
        return replace(job, submit=replace(job.submit, pins=(pin,)))

    def prepare_next_turn(
        self, job: PreparedRequest, reply: Message, output: Tokens, *, ran_on: bool
    ) -> ReadAheadRequest | None:
        """Returns what to read ahead after a chat, or None if the next turn hits anyway or cannot fit.

        `ran_on` says that the engine may have generated past `output` before it was stopped.
        """
        assert isinstance(job.request.prompt, Conversation)
        chat, namespace = _with_reply(job.request.prompt.chat, reply), job.submit.namespace
        longer_chat, text = self._template.render_sequels(chat, thorough=False)[0]
        self._check_text_size(self._chat_tokenizer, text, "messages", self._info.max_model_len, namespace)
        computed = job.submit.prompt + output[:-1]  # the last token has not been through the model
        known = common_length(self._encode_chat(text, {}, namespace)[0], computed)
        can_rewind = not self._info.checkpoint_tokens  # otherwise only the final checkpoint can be used
        if known == len(computed) and (can_rewind or not ran_on):
            return None  # the usual case, at the cost of one rendering and tokenizing the reply
        last = chat.messages[-1]
        text_end = ChatPosition(len(chat.messages) - 1, len(last["content"]))
        is_plain = last["content"].strip() and not last.keys() & {"reasoning_content", "tool_calls"}
        positions = self._template.locate(longer_chat, text, [text_end] if is_plain else [])
        tokens, lengths = self._encode_chat(text, positions, namespace)
        ends = _first_message_ends(lengths, len(chat.messages))
        length = ends[-1].tokens if ends else 0
        is_cached = can_rewind and known >= lengths.get(text_end, length)
        if is_cached or not 0 < length < self._info.max_model_len:
            return None  # after a stop string, no more than the closing markup may be new
        self.check_vocabulary(tokens, "messages")
        known, boundaries = min(known, length), self._boundaries(ends)
        return ReadAheadRequest(tokens[:length], namespace, job.submit.request_id, known, boundaries)

    def count(self, request: Request, limit: int) -> int:
        return len(self._encode(request, limit, with_positions=False).tokens)

    def tokenize(self, request: Request, limit: int) -> Tokens:
        """Caches nothing. Refuses text that is far over `limit` tokens, without tokenizing all of it."""
        uncached = replace(request, options=replace(request.options, cache_prompt=False))
        return self._encode(uncached, limit, with_positions=False).tokens

    def check_vocabulary(self, tokens: Sequence[int], field: str) -> None:
        if not tokens:
            return
        ids, size = np.asarray(tokens), self._info.vocab_size
        for token in (ids.min(), ids.max()):
            if not 0 <= token < size:
                raise RequestError(f"{field} has the token id {token}, outside 0 to {size - 1}", field)

    def _encode(self, request: Request, limit: int, *, with_positions: bool = True) -> _EncodedPrompt:
        prompt, options, field = request.prompt, request.options, request.prompt_field
        namespace = request.cache_namespace
        if isinstance(prompt, Conversation):
            marks = prompt.marks[-_MAX_CACHE_MARKS:]
            self._check_chat_size(prompt.chat, field, limit)
            text = self._template.render(prompt.chat)
            self._check_text_size(self._chat_tokenizer, text, field, limit, namespace)
            marked_positions = [mark.position for mark in marks]
            positions = self._template.locate(prompt.chat, text, marked_positions) if with_positions else {}
            tokens, lengths = self._encode_chat(text, positions, namespace)
            pins = [
                PinRequest(lengths.get(position, 0), options.prefix_ttl if ttl is None else ttl)
                for position, ttl in marks
            ]
            encoded = _EncodedPrompt(tokens, pins, _message_ends(lengths), text)
        elif isinstance(prompt, str):
            self._check_text_size(self._tokenizer, prompt, field, limit, namespace)
            add_special = options.add_special_tokens and bool(prompt)
            tokens = self._tokenizer.encode(prompt, add_special_tokens=add_special, namespace=namespace)
            encoded = _EncodedPrompt(tokens)
        else:
            encoded = _EncodedPrompt(prompt)
        self.check_vocabulary(encoded.tokens, field)
        return encoded

    def _encode_chat(
        self, text: str, positions: Mapping[ChatPosition, int], namespace: Namespace | None
    ) -> tuple[Tokens, dict[ChatPosition, int]]:
        cuts = list(positions.values())
        tokens, lengths = self._chat_tokenizer.encode_with_cuts(text, cuts, namespace=namespace)
        return tokens, dict(zip(positions, lengths, strict=True))

    def _check_chat_size(self, chat: Chat, field: str, limit: int) -> None:
        """Refuses a huge chat before the template has to render it."""
        if chat.contents.size > self._max_chars:
            self._refuse_by_size(self._tokenizer, chat.contents.strings, field, limit)

    def _refuse_by_size(self, tokenizer: Tokenizer, texts: Iterable[str], field: str, limit: int) -> NoReturn:
        """Raises `ContextError` if the text's start overflows the context: agents react to that error."""
        context = self._info.max_model_len
        if limit == context:
            start = _first_chars(texts, max(_MAX_CHARS // 4, _MAX_CHARS_PER_TOKEN * context))
            if count := tokenizer.count_if_over(start, context):
                raise ContextError.of(field, count, context, exact=False)
        raise RequestError(f"{field} is too long: the limit is {self._max_chars} characters", field)

    def _check_text_size(
        self, tokenizer: Tokenizer, text: str, field: str, limit: int, namespace: Namespace | None
    ) -> None:
        if len(text) > self._max_chars:
            self._refuse_by_size(tokenizer, [text], field, limit)
        if not (count := tokenizer.count_if_far_over(text, limit, namespace=namespace)):
            return
        if limit > self._info.max_model_len:  # a route that only counts has a limit of its own
            raise RequestError(f"{field} has over {count} tokens, where the limit is {limit}", field)
        raise ContextError.of(field, count, self._info.max_model_len, exact=False)

    def _stable_tokens(self, chat: Chat) -> Tokens:
        """Returns the tokens that every continuation of `chat` begins with."""
        self._check_chat_size(chat, "messages", self._info.max_model_len)
        starts = []
        for longer_chat, text in self._template.render_sequels(chat):
            self._check_text_size(self._chat_tokenizer, text, "messages", self._info.max_model_len, None)
            tokens, lengths = self._encode_chat(text, self._template.locate(longer_chat, text), None)
            ends = _first_message_ends(lengths, len(chat.messages))
            starts.append(tokens[: ends[-1].tokens if ends else 0])
        return starts[0][: min(common_length(starts[0], start) for start in starts)]

    def _boundaries(self, ends: Sequence[MessageEnd]) -> tuple[int, ...]:
        """Returns where messages and the reply's header start, for a model that needs checkpoints."""
        if not self._info.checkpoint_tokens:
            return ()
        before_tools = {end for end, following in itertools.pairwise(ends) if following.position.is_tool}
        return tuple(sorted({end.tokens for end in ends if end not in before_tools} - {0}))

    def _sampling(self, options: Options, room: int) -> Sampling:
        self.check_vocabulary(list(options.logit_bias), "logit_bias")
        self.check_vocabulary(options.stop_token_ids, "stop_token_ids")
        return choose_sampling(
            options, self._defaults, room=room, vocab_size=self._info.vocab_size, eos_tokens=self._eos_tokens
        )


def _message_ends(lengths: dict[ChatPosition, int]) -> list[MessageEnd]:
    return [MessageEnd(length, position) for position, length in lengths.items() if position.offset is None]


def _first_message_ends(lengths: dict[ChatPosition, int], messages: int) -> list[MessageEnd]:
    """Returns the ends of the tools and of the first `messages`."""
    ends = _message_ends(lengths)
    return list(itertools.takewhile(lambda end: end.position.is_tool or end.position.number < messages, ends))


def _with_reply(chat: Chat, reply: Message) -> Chat:
    """Appends the reply. If it continued the final message, the client sends the two back as one."""
    if not chat.continue_final_message:
        return replace(chat, messages=[*chat.messages, reply])
    *earlier, begun = chat.messages
    keys = {"content", "reasoning_content"} & begun.keys() & reply.keys()
    joined = {key: begun[key] + reply[key] for key in keys}
    return replace(chat, messages=[*earlier, {**reply, **begun, **joined}])


def _first_chars(texts: Iterable[str], chars: int) -> str:
    pieces = []
    for text in texts:
        pieces.append(text[:chars])
        chars -= len(pieces[-1])
    return "".join(pieces).encode(errors="replace").decode()  # they have not been checked for surrogates
