"""Turns a request's tools, answer format and reasoning settings into reply syntax and a grammar."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property

from trunkline.errors import RequestError
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.chat.tools import ToolUse
from trunkline.frontend.request import BANNED, Request
from trunkline.records import Namespace, ReasoningBudget, Sampling
from trunkline.text.chat import Thinking
from trunkline.text.formats.description import CallFormat, ReasoningFormat
from trunkline.text.grammar.answers import AnswerFormat, in_lark
from trunkline.text.grammar.dry_run import find_problem
from trunkline.text.grammar.reply import write_grammar
from trunkline.text.grammar.rules import NO_FORCING, unenforceable
from trunkline.text.parsing.parser import compile_patterns
from trunkline.text.reply import ReplySyntax
from trunkline.text.schema import Schema
from trunkline.text.string_finder import StringFinder
from trunkline.text.template import ChatTemplate
from trunkline.text.tenant_cache import TenantCache
from trunkline.text.tokenizer import Tokenizer


class Constraints:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, eos_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._eos_tokens = eos_tokens
        self._marker_tokens = cache(self._find_marker_tokens)
        self.valid_grammars: TenantCache[bool] = TenantCache(256)  # by hash; a dry run may start a process
        self.lark_grammars: TenantCache[str] = TenantCache(2**23, len)  # by the hash of their GBNF

    def syntax(self, request: Request, rendered: str) -> ReplySyntax:
        """Says what the parser must look for in the reply. `rendered` is the request's chat, if any."""
        prompt, stops = request.prompt, request.options.stop
        markup_stops = [stop for stop in stops if any(self._template.markup.find_unmarked(stop))]
        if not isinstance(prompt, Conversation):
            return ReplySyntax(markup_stops=markup_stops)
        use, chat = prompt.tool_use, prompt.chat
        reasoning, start = self._template.reasoning_after(chat, rendered)
        calls = None if use.mode == "none" else self._template.probed.calls
        compile_patterns(reasoning, calls)
        functions = {tool["function"]["name"]: tool["function"] for tool in chat.tools}
        answer = request.options.answer_format
        is_forced = use.mode == "required" or answer is not None
        is_verbatim = use.mode != "required" and answer is not None and answer.kind != "schema"
        tags = [reasoning.opener.strip(), reasoning.closer] if reasoning else []
        return ReplySyntax(
            reasoning=reasoning,
            start=start,
            separate_reasoning=prompt.separate_reasoning,
            calls=calls,
            schemas={name: Schema.of(functions[name].get("parameters") or {}) for name in use.names},
            enforced=frozenset(use.names) if is_forced or use.narrowed else use.strict,
            parallel=use.parallel,
            marker_tokens=self._marker_tokens(reasoning, calls),
            markup_stops=[stop for stop in stops if stop in markup_stops or any(tag in stop for tag in tags)],
            drops_first_space=self._adds_first_space and not (chat.continue_final_message or is_verbatim),
            is_verbatim=is_verbatim,
            gap=self._template.probed.gap_after(reasoning) if reasoning and is_verbatim else "",
        )

    def apply(self, sampling: Sampling, request: Request, syntax: ReplySyntax) -> Sampling:
        """Adds the reasoning budget, the grammar and its stop tokens to `sampling`."""
        prompt, answer = request.prompt, request.options.answer_format
        use = prompt.tool_use if isinstance(prompt, Conversation) else ToolUse()
        if isinstance(prompt, Conversation):
            sampling = self._with_budget(sampling, prompt.chat.thinking, syntax)
        if use.mode == "none" and use.names:  # the tools stay in the prompt, so that it stays cached
            openers = self._single_tokens([self._template.probed.calls.opener]).values()
            sampling = replace(sampling, logit_bias={**sampling.logit_bias, **dict.fromkeys(openers, BANNED)})
        ends = [end for form in (syntax.reasoning, syntax.calls) if form for end in form.ends]
        end_tokens = set(self._single_tokens(ends).values())
        if use.mode == "required":
            answer = None
        elif answer is None and not syntax.enforced:
            return sampling
        grammar = self._write_grammar(request, syntax, use, answer)
        stop_tokens = sampling.stop_tokens | self._eos_tokens | end_tokens
        return replace(sampling, grammar=grammar, stop_tokens=stop_tokens)

    def _write_grammar(
        self, request: Request, syntax: ReplySyntax, use: ToolUse, answer: AnswerFormat | None
    ) -> str:
        self._tokenizer.encode("", add_special_tokens=False)  # raises if the model has no tokenizer
        field, kind = (answer.field, answer.kind) if answer else ("tools", "schema")
        if answer and kind == "grammar":
            answer = answer._replace(value=self._in_lark(answer, request.cache_namespace))

        def write(syntax: ReplySyntax) -> str:
            return write_grammar(syntax, field, answer, use.strict, must_call=use.mode == "required")

        def checked(syntax: ReplySyntax) -> str:
            # The dry run reads bytes, so it has no marker tokens. It also skips the reasoning.
            plain = write(replace(syntax, reasoning=None, marker_tokens={}))
            if problem := self._find_problem(plain, request.cache_namespace):
                raise unenforceable(field, problem, is_schema=kind == "schema")
            grammar, schemas = write(syntax), [syntax.schemas[name].root for name in syntax.enforced]
            # Forced text is tokenized, which would turn a control token's spelling into that token.
            if any(self._control_tokens.find(repr([answer, schemas]))):
                return NO_FORCING + grammar.removeprefix(NO_FORCING)
            return grammar

        try:
            return checked(syntax)
        except RequestError:
            if syntax.enforced <= use.strict:
                raise
            return checked(replace(syntax, enforced=use.strict))  # only a strict tool's schema was promised

    def _in_lark(self, answer: AnswerFormat, namespace: Namespace | None) -> str:
        digest = hashlib.sha256(answer.value.encode()).digest()
        if namespace and (lark := self.lark_grammars.get(namespace, digest)):
            return lark
        lark = in_lark(answer.value, lambda text: self._single_tokens([text]).get(text), answer.field)
        if namespace:
            self.lark_grammars.put(namespace, digest, lark)
        return lark

    def _find_problem(self, grammar: str, namespace: Namespace | None) -> str:
        digest = hashlib.sha256(grammar.encode()).digest()
        if namespace and self.valid_grammars.get(namespace, digest):
            return ""
        if not (problem := find_problem(grammar)) and namespace:
            self.valid_grammars.put(namespace, digest, True)
        return problem

    def _with_budget(self, sampling: Sampling, thinking: Thinking, syntax: ReplySyntax) -> Sampling:
        """Reasoning that is turned off gets a budget of 0, unless the template's lowest effort means off."""
        is_begun, form = syntax.start == "reasoning", syntax.reasoning
        has_levels = self._template.probed.reasoning_controls.has_levels
        is_off = thinking.enabled is False and (is_begun or not has_levels)
        tokens = 0 if is_off else thinking.budget_tokens
        may_reason = is_begun or syntax.start == "open"
        if form is None or not may_reason or tokens is None or tokens >= sampling.max_tokens:
            return sampling
        closing = self._tokenizer.encode(form.closer, add_special_tokens=False)
        if not self._tokenizer.token_bytes(closing[0]).strip():
            del closing[0]  # the space that some tokenizers put before any text
        budget = ReasoningBudget(tokens, "" if is_begun else form.opener.strip(), form.closer, tuple(closing))
        return replace(sampling, reasoning_budget=budget)

    @cached_property
    def _control_tokens(self) -> StringFinder:
        """The added tokens that llguidance never takes for text."""
        added = self._tokenizer.added_tokens
        return StringFinder(
            [text for text, is_special in added.items() if is_special or text[0] + text[-1] == "<>"]
        )

    @cached_property
    def _adds_first_space(self) -> bool:
        """Whether the vocabulary writes a text's first word with a space that its decoder then drops."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode("a", add_special_tokens=False)
        return tokenizer.token_bytes(tokens[0])[:1] == b" " and tokenizer.decode(tokens)[:1] != " "

    def _find_marker_tokens(
        self, reasoning: ReasoningFormat | None, calls: CallFormat | None
    ) -> dict[str, int]:
        markers = [marker for form in (reasoning, calls) if form for marker in form.markers]
        markers += [calls.between or ""] if calls else []
        found = self._template.markup.find_unmarked("\0".join(markers))
        return self._single_tokens({each[0] for each in found})

    def _single_tokens(self, texts: Iterable[str]) -> dict[str, int]:
        """Maps those of `texts` that are a single token to that token."""
        encoded = ((text, self._tokenizer.encode(text, add_special_tokens=False)) for text in texts if text)
        # Take the last token, since some tokenizers put a space before any text.
        return {
            text: tokens[-1]
            for text, tokens in encoded
            if self._tokenizer.token_bytes(tokens[-1]) == text.encode()
        }
