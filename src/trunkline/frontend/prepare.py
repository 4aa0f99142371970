"""Turns a request into what the engine takes, with every check that needs the model.

Nothing here changes shared state, so any thread may run it.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trunkline.errors import RequestError
from trunkline.frontend.request import Conversation, Options, Prefix, Prompt, Request
from trunkline.messages import EngineInfo, Submit
from trunkline.records import Namespace, PinRequest, Sampling, Tokens, common_length
from trunkline.text.template import Chat, ChatTemplate, Place
from trunkline.text.tokenizer import Tokenizer

_MAX_MARKS = 8  # each costs two renderings of the chat
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow

_request_ids = itertools.count()


def new_request_id() -> int:
    return next(_request_ids)


class ContextError(RequestError):
    """A prompt that leaves no room in the context."""


@dataclass(frozen=True)
class Job:
    """A request that is ready for the engine."""

    request: Request
    submit: Submit


class Preparer:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, info: EngineInfo) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._info = info

    def prepare(self, request: Request) -> Job:
        options, field = request.options, request.prompt_field
        context = self._info.max_model_len
        tokens, pins = self.tokenize(request.prompt, options, field, context)
        if not tokens:
            raise RequestError(f"{field} is empty", field)
        room = context - len(tokens)
        if room < (0 if options.max_tokens == 0 else 1):
            raise _too_long(field, str(len(tokens)), context)
        pins.append(PinRequest(min(options.prefix_length, len(tokens)), options.prefix_ttl))
        submit = Submit(
            request_id=new_request_id(),
            prompt=tokens,
            sampling=self._sampling(options, room),
            choices=options.n,
            namespace=Namespace(request.tenant, options.cache_salt),
            use_cache=options.cache_prompt,
            priority=options.priority,
            pins=tuple(pin for pin in pins if pin.length and pin.ttl and options.cache_prompt),
        )
        return Job(request, submit)

    def prepare_pin(self, prefix: Prefix, tenant: str, *, stored: bool = True) -> Job:
        prompt, field = prefix.prompt, "prompt"
        if isinstance(prompt, Conversation):
            prompt, field = self._stable_tokens(prompt.chat), "messages"
        job = self.prepare(
            Request(prompt, Options(max_tokens=0, cache_salt=prefix.cache_salt), tenant, field)
        )
        pin = PinRequest(len(job.submit.prompt), prefix.ttl, prefix.name, stored)
        return replace(job, submit=replace(job.submit, pins=(pin,)))

    def tokenize(
        self, prompt: Prompt, options: Options, field: str, limit: int
    ) -> tuple[Tokens, list[PinRequest]]:
        """A prompt's tokens, and the pins that its marks ask for. Refuses text far over `limit` tokens."""
        pins = []
        if isinstance(prompt, Conversation):
            marks = prompt.marks[-_MAX_MARKS:]
            text = self._template.render(prompt.chat)
            self._refuse_if_huge(text, field, limit)
            cuts = [self._template.locate(prompt.chat, text, mark.place) for mark in marks]
            tokens, lengths = self._tokenizer.encode_with_cuts(text, cuts)
            for mark, length in zip(marks, lengths, strict=True):
                pins.append(PinRequest(length, options.prefix_ttl if mark.ttl is None else mark.ttl))
        elif isinstance(prompt, str):
            self._refuse_if_huge(prompt, field, limit)
            tokens = self._tokenizer.encode(
                prompt, add_special_tokens=options.add_special_tokens and bool(prompt)
            )
        else:
            tokens = prompt
        self.check_vocabulary(tokens, field)
        return tokens, pins

    def check_vocabulary(self, tokens: Sequence[int], field: str) -> None:
        if not tokens:
            return
        ids, size = np.asarray(tokens), self._info.vocab_size
        for token in (ids.min(), ids.max()):
            if not 0 <= token < size:
                raise RequestError(f"{field} has the token id {token}, outside 0 to {size - 1}", field)

    def _refuse_if_huge(self, text: str, field: str, limit: int) -> None:
        if count := self._tokenizer.count_if_far_over(text, limit):
            raise _too_long(field, f"over {count}", self._info.max_model_len)

    def _stable_tokens(self, chat: Chat) -> Tokens:
        """The tokens of `chat`'s messages with which every longer chat will begin too."""
        last = Place(len(chat.messages) - 1)
        openings = []
        for sequel, text in self._template.render_sequels(chat):
            self._refuse_if_huge(text, "messages", self._info.max_model_len)
            end = self._template.locate(sequel, text, last)
            tokens, (length,) = self._tokenizer.encode_with_cuts(text, [end])
            openings.append(tokens[:length])
        return _common_prefix(openings)

    def _sampling(self, options: Options, room: int) -> Sampling:
        self.check_vocabulary(list(options.logit_bias), "logit_bias")
        self.check_vocabulary(options.stop_token_ids, "stop_token_ids")
        size = self._info.vocab_size
        eos = frozenset() if options.ignore_eos else self._info.eos_tokens | self._tokenizer.eos_tokens
        greedy = options.temperature < _GREEDY_BELOW or options.top_p == 0
        return Sampling(
            max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
            temperature=0.0 if greedy else options.temperature,
            top_k=options.top_k if 0 < options.top_k < size else 0,
            top_p=options.top_p or 1.0,
            min_p=options.min_p,
            seed=None if options.seed is None else options.seed % 2**64,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=options.repetition_penalty,
            logit_bias=options.logit_bias,
            stop_tokens=eos.union(options.stop_token_ids),
            logprobs=options.logprobs and min(options.logprobs, size),
            prompt_logprobs=options.prompt_logprobs and min(options.prompt_logprobs, size),
        )


def _common_prefix(sequences: Iterable[Tokens]) -> Tokens:
    prefix, *others = sequences
    for other in others:
        prefix = prefix[: common_length(prefix, other)]
    return prefix


def _too_long(field: str, count: str, context: int) -> ContextError:
    message = f"{field} is too long: {count} tokens, where the maximum context length is {context}"
    return ContextError(message + ", the reply included", field)
