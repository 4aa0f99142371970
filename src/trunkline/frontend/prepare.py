"""Turns a `Request` into the engine's `Submit`: renders, tokenizes, and makes checks that need the model.

Any thread may run it.
"""

import itertools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trunkline.errors import ContextError, RequestError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.constraints import Constraints
from trunkline.frontend.encoding import MAX_CACHE_MARKS, EncodedPrompt, MessageEnd, PromptEncoder
from trunkline.frontend.pins.directory import PinDirectory
from trunkline.frontend.pins.prefix import Prefix
from trunkline.frontend.pins.preparing import PinPreparer
from trunkline.frontend.request import Options, Request
from trunkline.frontend.sampling import choose_sampling, with_model_stops
from trunkline.frontend.truncation import Truncator
from trunkline.messages import EngineInfo, Submit
from trunkline.records import Namespace, PinRequest, Sampling, Tokens
from trunkline.text.reply import ReplySyntax
from trunkline.text.template import ChatTemplate
from trunkline.text.tokenizer import Tokenizer

new_request_id = itertools.count().__next__


@dataclass(frozen=True)
class PreparedRequest:
    """A request with the `Submit` message that runs it. Variables of this type are called `job`."""

    request: Request  # as it is run: after any pin that it names, and truncated
    submit: Submit
    syntax: ReplySyntax = field(default_factory=ReplySyntax)
    ends: Sequence[MessageEnd] = ()  # in the prompt's order
    whole: Request | None = None  # before truncation, if that is on
    truncated_messages: int = 0

    @property
    def reports_miss(self) -> bool:
        """Naming a pin is how its tokens get cached, so finding them new is no miss."""
        return all(pin.name is None for pin in self.submit.pins)

    def place_of(self, token_index: int) -> str:
        """Returns the path of the message or tool that a prompt token, or the markup before it, is in."""
        index = bisect_right(self.ends, token_index, key=lambda end: end.tokens)
        if token_index < len(self.request.opening):
            return "prefix"
        if index == len(self.ends) or not isinstance(self.request.prompt, Conversation):
            return self.request.prompt_field
        return self.request.prompt.sources.get(self.ends[index].position, "prefix")


class Preparer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        info: EngineInfo,
        sampling_defaults: Mapping[str, Any] | None = None,
        pins: PinDirectory | None = None,
        truncation: str = "disabled",
    ) -> None:
        """`truncation` is for the chats that do not say."""
        self.info = info
        self.encoder = PromptEncoder(tokenizer, template, info)
        self.pins = PinPreparer(self.encoder, pins or PinDirectory())
        self.truncator = Truncator(self.encoder, info.max_model_len)
        self._defaults = sampling_defaults or {}
        self._truncation = truncation
        self._eos_tokens = info.eos_tokens | tokenizer.eos_tokens
        self._constraints = Constraints(tokenizer, self.encoder.template, self._eos_tokens)

    def forget(self, tenant: str) -> None:
        """Erases what is cached of a tenant's texts: their tokens, their sizes and their grammars."""
        self.encoder.tokenizer.forget(tenant)
        self.truncator.sizer.forget(tenant)
        self._constraints.valid_grammars.forget(tenant)
        self._constraints.lark_grammars.forget(tenant)

    def prepare(self, request: Request) -> PreparedRequest:
        options = with_model_stops(request.options, self._defaults)
        request, whole = self.pins.resolve(replace(request, options=options)), None
        context, field = self.info.max_model_len, request.prompt_field
        if (
            isinstance(request.prompt, Conversation)
            and (request.prompt.truncation or self._truncation) == "auto"
        ):
            request, encoded, left_out, _ = self.truncator.shorten(whole := request)
        else:
            encoded, left_out = self.encoder.encode(request, context), 0
        options, tokens, ends = request.options, encoded.tokens, encoded.ends
        if not tokens:
            raise RequestError(f"{field} is empty", field)
        room = context - len(tokens)
        if room < (0 if options.max_tokens == 0 else 1):
            raise ContextError.of(field, len(tokens), context)
        syntax = self._constraints.syntax(request, encoded.rendered)
        submit = Submit(
            request_id=new_request_id(),
            prompt=tokens,
            sampling=self._constraints.apply(self._sampling(options, room), request, syntax),
            choices=options.n,
            namespace=Namespace(request.tenant, options.cache_salt),
            use_cache=options.cache_prompt,
            priority=options.priority,
            pins=_unnamed_pins(request, encoded),
            boundaries=self.encoder.boundaries(ends),
            prefix=options.prefix,
            prefix_tokens=request.pinned_tokens,
        )
        return PreparedRequest(request, submit, syntax, ends, whole, left_out)

    def prepare_pin(self, prefix: Prefix, tenant: str, *, stored: bool = True) -> PreparedRequest:
        if prefix.keep == "disk" and not self.info.has_disk_tier:
            raise RequestError('keep: "disk" needs a disk tier: start with --disk-cache DIR', "keep")
        prompt, content = self.pins.encode(prefix)
        field = "messages" if isinstance(prefix.prompt, Conversation) else "prompt"
        job = self.prepare(
            Request(prompt, Options(max_tokens=0, cache_salt=prefix.cache_salt), tenant, field)
        )
        pin = PinRequest(len(job.submit.prompt), prefix.ttl, prefix.name, stored, prefix.keep, content)
        return replace(job, submit=replace(job.submit, pins=(pin,)))

    def count(self, request: Request, limit: int) -> int:
        return len(self._tokens_of(request, limit))

    def tokenize(self, request: Request, limit: int) -> Tokens:
        """Caches nothing. Refuses text that is far over `limit` tokens, without tokenizing all of it."""
        return self._tokens_of(replace(request, options=replace(request.options, cache_prompt=False)), limit)

    def _tokens_of(self, request: Request, limit: int) -> Tokens:
        """Truncates only if the request itself asks, since agents count to learn when to compact."""
        request = self.pins.resolve(request)
        if isinstance(request.prompt, Conversation) and request.prompt.truncation == "auto":
            return self.truncator.shorten(request).encoded.tokens
        return self.encoder.encode(request, limit, with_positions=False).tokens

    def _sampling(self, options: Options, room: int) -> Sampling:
        self.encoder.check_vocabulary(list(options.logit_bias), "logit_bias")
        self.encoder.check_vocabulary(options.stop_token_ids, "stop_token_ids")
        return choose_sampling(
            options, self._defaults, room=room, vocab_size=self.info.vocab_size, eos_tokens=self._eos_tokens
        )


def _unnamed_pins(request: Request, encoded: EncodedPrompt) -> tuple[PinRequest, ...]:
    options = request.options
    marks = request.prompt.marks[-MAX_CACHE_MARKS:] if isinstance(request.prompt, Conversation) else ()
    pins = [
        PinRequest(encoded.lengths.get(position, 0), options.prefix_ttl if ttl is None else ttl)
        for position, ttl in marks
    ]
    pins.append(PinRequest(min(options.prefix_length, len(encoded.tokens)), options.prefix_ttl))
    return tuple(pin for pin in pins if pin.length and pin.ttl and options.cache_prompt)
