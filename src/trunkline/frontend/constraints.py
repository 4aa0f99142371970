"""What a request's tools and response format ask of its reply: the markers to look for, and a grammar."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from trunkline.errors import RequestError
from trunkline.frontend.conversation import Conversation
from trunkline.frontend.request import Request
from trunkline.frontend.tools import ToolUse
from trunkline.frontend.verdicts import Verdicts
from trunkline.records import Namespace, Sampling
from trunkline.text.grammar import GrammarWriter
from trunkline.text.reply import END_THINK, THINK, Syntax
from trunkline.text.template import ChatTemplate
from trunkline.text.tokenizer import Tokenizer

_BANNED = -100.0  # as a logit bias


class Constraints:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, eos_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._eos_tokens = eos_tokens
        self.verdicts = Verdicts()

    def syntax(self, request: Request, rendered: str) -> Syntax:
        prompt, has_schema = request.prompt, request.options.response_format is not None
        if not isinstance(prompt, Conversation):
            return Syntax()
        use, functions = prompt.tool_use, [tool["function"] for tool in prompt.chat.tools]
        thinking = "no" if prompt.chat.continue_final_message else self._template.thinking_after(rendered)
        if not (prompt.separate_reasoning or use.mode != "none" or has_schema):
            thinking = "no"
        calls = None if use.mode == "none" else self._template.dialect.calls
        markers = [*(calls.markers if calls else ()), *(() if thinking == "no" else (THINK, END_THINK))]
        return Syntax(
            thinking=thinking,
            calls=calls,
            schemas={function["name"]: function.get("parameters") or {} for function in functions},
            parallel=use.parallel,
            marker_tokens=self._single_tokens(markers),
        )

    def apply(self, sampling: Sampling, request: Request, syntax: Syntax) -> Sampling:
        prompt, schema = request.prompt, request.options.response_format
        use = prompt.tool_use if isinstance(prompt, Conversation) else ToolUse()
        if use.mode == "none" and use.names:  # the tools stay in the prompt, so that it stays cached
            openers = self._single_tokens([self._template.dialect.calls.opener]).values()
            bias = {**sampling.logit_bias, **dict.fromkeys(openers, _BANNED)}
            sampling = replace(sampling, logit_bias=bias)
        if use.mode == "required":
            schema = None
        elif schema is None and not (use.mode == "auto" and (use.strict or use.narrowed)):
            return sampling
        self._tokenizer.encode("", add_special_tokens=False)  # refuses if there is no vocabulary
        field = "tools" if schema is None else request.format_field
        # It is tried on bytes, which have no markers, and without the reasoning that would come first.
        bare = _write(replace(syntax, thinking="no", marker_tokens={}), use, schema, field)
        namespace = Namespace(request.tenant, request.options.cache_salt)
        if problem := self.verdicts.find_problem(bare, namespace if request.options.cache_prompt else None):
            raise RequestError(f"{field} has a schema that cannot be enforced: {problem}", field)
        grammar = _write(syntax, use, schema, field)
        return replace(sampling, grammar=grammar, stop_tokens=sampling.stop_tokens | self._eos_tokens)

    def _single_tokens(self, texts: Iterable[str]) -> dict[str, int]:
        encoded = ((text, self._tokenizer.encode(text, add_special_tokens=False)) for text in texts if text)
        # Some tokenizers put a space before any text.
        return {
            text: tokens[-1]
            for text, tokens in encoded
            if self._tokenizer.token_bytes(tokens[-1]) == text.encode()
        }


def _write(syntax: Syntax, use: ToolUse, schema: Mapping[str, Any] | None, field: str) -> str:
    writer = GrammarWriter(syntax, field)
    if schema is None:
        return writer.finish(writer.calls(use.names, use.strict, optional=use.mode == "auto"))
    calls = f" | {writer.calls(use.names, use.strict)}" if use.mode == "auto" else ""
    return writer.finish(writer.json(schema) + calls)
