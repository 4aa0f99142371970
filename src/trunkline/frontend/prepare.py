"""Turns a request into what the engine takes, with every check that needs the model.

Nothing here changes shared state, so any thread may run it.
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
from trunkline.frontend.request import Options, Prefix, Prompt, Request
from trunkline.frontend.sampling import choose_sampling, with_model_stops
from trunkline.messages import EngineInfo, ReadAheadRequest, Submit
from trunkline.records import Namespace, PinRequest, Sampling, Tokens, common_length
from trunkline.text.chat import Chat, ChatPosition, Message
from trunkline.text.reply import ReplySyntax
from trunkline.text.template import ChatTemplate
from trunkline.text.tokenizer import Tokenizer

_MAX_MARKS = 8
# Long tokens, as of white space, let a text cost many seconds and gigabytes before its count is over a limit.
_MAX_CHARS, _MAX_CHARS_PER_TOKEN = 2**22, 16

_request_ids = itertools.count()


def new_request_id() -> int:
    return next(_request_ids)


class MessageEnd(NamedTuple):
    """Where a message or a tool ends."""

    tokens: int
    place: ChatPosition


@dataclass(frozen=True)
class PreparedRequest:
    """A request that is ready for the engine."""

    request: Request
    submit: Submit
    syntax: ReplySyntax = field(default_factory=ReplySyntax)
    ends: Sequence[MessageEnd] = ()  # in the prompt's order

    def place_of(self, token_index: int) -> str:
        """The message or tool that a prompt's token belongs to, markup before it included."""
        index = bisect_right(self.ends, token_index, key=lambda end: end.tokens)
        if index == len(self.ends) or not isinstance(self.request.prompt, Conversation):
            return self.request.prompt_field
        return self.request.prompt.sources[self.ends[index].place]


class _Encoded(NamedTuple):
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
        """Erases what is remembered of a tenant's texts and schemas."""
        self._tokenizer.forget(tenant)
        self._constraints.verdicts.forget(tenant)

    def prepare(self, request: Request) -> PreparedRequest:
        request = replace(request, options=with_model_stops(request.options, self._defaults))
        options, field = request.options, request.prompt_field
        context = self._info.max_model_len
        tokens, marked, ends, rendered = self._encode(request, context)
        if not tokens:
            raise RequestError(f"{field} is empty", field)
        room = context - len(tokens)
        if room < (0 if options.max_tokens == 0 else 1):
            raise ContextError.of(field, len(tokens), context)
        pins = [*marked, PinRequest(min(options.prefix_length, len(tokens)), options.prefix_ttl)]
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
        job = self.prepare(
            Request(prompt, Options(max_tokens=0, cache_salt=prefix.cache_salt), tenant, field)
        )
        pin = PinRequest(len(job.submit.prompt), prefix.ttl, prefix.name, stored)
        return replace(job, submit=replace(job.submit, pins=(pin,)))

    def prepare_next_turn(
        self, job: PreparedRequest, reply: Message, output: Tokens, *, ran_on: bool
    ) -> ReadAheadRequest | None:
        """A finished chat as its next turn will begin. None if that turn will hit anyway, or cannot fit.

        `ran_on` says that the engine may have gone past `output` before it was stopped.
        """
        assert isinstance(job.request.prompt, Conversation)
        chat, namespace = _with_reply(job.request.prompt.chat, reply), job.submit.namespace
        sequel, text = self._template.render_sequels(chat, thorough=False)[0]
        self._refuse_huge_text(self._chat_tokenizer, text, "messages", self._info.max_model_len, namespace)
        written = job.submit.prompt + output[:-1]  # the last token has not been through the model
        known = common_length(self._encode_chat(text, {}, namespace)[0], written)
        rewinds = not self._info.checkpoint_tokens  # or the only checkpoint is where the engine stopped
        if known == len(written) and (rewinds or not ran_on):
            return None  # most replies end here, at the cost of one rendering and their own tokens
        last = chat.messages[-1]
        text_end = ChatPosition(len(chat.messages) - 1, len(last["content"]))
        is_plain = last["content"].strip() and not last.keys() & {"reasoning_content", "tool_calls"}
        places = self._template.locate(sequel, text, [text_end] if is_plain else [])
        tokens, lengths = self._encode_chat(text, places, namespace)
        ends = _opening_ends(lengths, len(chat.messages))
        length = ends[-1].tokens if ends else 0
        if not 0 < length < self._info.max_model_len or (rewinds and known >= lengths.get(text_end, length)):
            return None  # after a stop string, no more than the closing markup may be new
        self.check_vocabulary(tokens, "messages")
        known, boundaries = min(known, length), self._boundaries(ends)
        return ReadAheadRequest(tokens[:length], namespace, job.submit.request_id, known, boundaries)

    def count(self, request: Request, limit: int) -> int:
        return len(self._encode(request, limit, with_places=False).tokens)

    def tokenize(self, prompt: Prompt, options: Options, field: str, limit: int) -> Tokens:
        """Refuses text far over `limit` tokens."""
        request = Request(prompt, replace(options, cache_prompt=False), "", field)
        return self._encode(request, limit, with_places=False).tokens

    def check_vocabulary(self, tokens: Sequence[int], field: str) -> None:
        if not tokens:
            return
        ids, size = np.asarray(tokens), self._info.vocab_size
        for token in (ids.min(), ids.max()):
            if not 0 <= token < size:
                raise RequestError(f"{field} has the token id {token}, outside 0 to {size - 1}", field)

    def _encode(self, request: Request, limit: int, *, with_places: bool = True) -> _Encoded:
        prompt, options, field = request.prompt, request.options, request.prompt_field
        namespace = Namespace(request.tenant, options.cache_salt) if options.cache_prompt else None
        if isinstance(prompt, Conversation):
            marks = prompt.marks[-_MAX_MARKS:]
            self._refuse_huge_chat(prompt.chat, field, limit)
            text = self._template.render(prompt.chat)
            self._refuse_huge_text(self._chat_tokenizer, text, field, limit, namespace)
            inner = [mark.place for mark in marks]
            places = self._template.locate(prompt.chat, text, inner) if with_places else {}
            tokens, lengths = self._encode_chat(text, places, namespace)
            pins = [
                PinRequest(lengths.get(place, 0), options.prefix_ttl if ttl is None else ttl)
                for place, ttl in marks
            ]
            encoded = _Encoded(tokens, pins, _ends(lengths), text)
        elif isinstance(prompt, str):
            self._refuse_huge_text(self._tokenizer, prompt, field, limit, namespace)
            adds = options.add_special_tokens and bool(prompt)
            encoded = _Encoded(self._tokenizer.encode(prompt, add_special_tokens=adds, namespace=namespace))
        else:
            encoded = _Encoded(prompt)
        self.check_vocabulary(encoded.tokens, field)
        return encoded

    def _encode_chat(
        self, text: str, places: Mapping[ChatPosition, int], namespace: Namespace | None
    ) -> tuple[Tokens, dict[ChatPosition, int]]:
        tokens, lengths = self._chat_tokenizer.encode_with_cuts(
            text, list(places.values()), namespace=namespace
        )
        return tokens, dict(zip(places, lengths, strict=True))

    def _encode_opening(self, chat: Chat, text: str, messages: int) -> Tokens:
        """As far as the end of a chat's first `messages`."""
        self._refuse_huge_text(self._chat_tokenizer, text, "messages", self._info.max_model_len, None)
        tokens, lengths = self._encode_chat(text, self._template.locate(chat, text), None)
        ends = _opening_ends(lengths, messages)
        return tokens[: ends[-1].tokens if ends else 0]

    def _refuse_huge_chat(self, chat: Chat, field: str, limit: int) -> None:
        """Before the template has to read it."""
        if chat.contents.size > self._max_chars:
            self._refuse_by_size(self._tokenizer, chat.contents.strings, field, limit)

    def _refuse_by_size(self, tokenizer: Tokenizer, texts: Iterable[str], field: str, limit: int) -> NoReturn:
        """As too long for the context, if its start shows that, since agents then shorten it."""
        context = self._info.max_model_len
        if limit == context:
            start = _first_chars(texts, max(_MAX_CHARS // 4, _MAX_CHARS_PER_TOKEN * context))
            if count := tokenizer.count_if_over(start, context):
                raise ContextError.of(field, count, context, exact=False)
        raise RequestError(f"{field} is too long: the limit is {self._max_chars} characters", field)

    def _refuse_huge_text(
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
        """The tokens of `chat`'s messages with which every longer chat will begin too."""
        self._refuse_huge_chat(chat, "messages", self._info.max_model_len)
        sequels = self._template.render_sequels(chat)
        return _common_prefix(self._encode_opening(*sequel, len(chat.messages)) for sequel in sequels)

    def _boundaries(self, ends: Sequence[MessageEnd]) -> tuple[int, ...]:
        """One message starts where another ends, or the last tool. So does the reply's header."""
        if not self._info.checkpoint_tokens:
            return ()
        before_tools = {end for end, following in itertools.pairwise(ends) if following.place.is_tool}
        return tuple(sorted({end.tokens for end in ends if end not in before_tools} - {0}))

    def _sampling(self, options: Options, room: int) -> Sampling:
        self.check_vocabulary(list(options.logit_bias), "logit_bias")
        self.check_vocabulary(options.stop_token_ids, "stop_token_ids")
        return choose_sampling(
            options, self._defaults, room=room, vocab_size=self._info.vocab_size, eos_tokens=self._eos_tokens
        )


def _ends(lengths: dict[ChatPosition, int]) -> list[MessageEnd]:
    return [MessageEnd(length, place) for place, length in lengths.items() if place.offset is None]


def _opening_ends(lengths: dict[ChatPosition, int], messages: int) -> list[MessageEnd]:
    """Those up to the end of the first `messages`."""
    return list(
        itertools.takewhile(lambda end: end.place.is_tool or end.place.number < messages, _ends(lengths))
    )


def _with_reply(chat: Chat, reply: Message) -> Chat:
    """A message that was continued comes back as one with the reply."""
    if not chat.continue_final_message:
        return replace(chat, messages=[*chat.messages, reply])
    *earlier, begun = chat.messages
    joined = {
        key: begun[key] + reply[key]
        for key in ("content", "reasoning_content")
        if key in begun and key in reply
    }
    return replace(chat, messages=[*earlier, {**reply, **begun, **joined}])


def _first_chars(texts: Iterable[str], chars: int) -> str:
    pieces = []
    for text in texts:
        pieces.append(text[:chars])
        chars -= len(pieces[-1])
    return "".join(pieces).encode(errors="replace").decode()  # they have not been checked for surrogates


def _common_prefix(sequences: Iterable[Tokens]) -> Tokens:
    prefix, *others = sequences
    for other in others:
        prefix = prefix[: common_length(prefix, other)]
    return prefix
