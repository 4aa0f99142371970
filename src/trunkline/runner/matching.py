"""Which tokens one request's grammar and reasoning budget allow next."""

import json
from array import array
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from trunkline.errors import GrammarError
from trunkline.records import ReasoningBudget, Sampling, Tokens, common_length
from trunkline.sources.source import ModelSource

# Twenty times the library's default, which is sized for a mask that the step has to wait for.
_LIMITS = LLParserLimits(step_lexer_fuel=4_000_000, step_max_items=1_000_000, verbose_errors=False)
_BUDGET_GRACE_TOKENS = 32  # in which to finish a character, or to open the reasoning that is to be closed
_LATIN_1 = frozenset(map(chr, range(0xA1, 0x100)))


def load_vocabulary(source: ModelSource, vocab_size: int, eos_tokens: Collection[int]) -> LLTokenizer:
    """A model may pad its tokenizer's vocabulary, or lack the last of its tokens."""
    if (tokenizer := source.tokenizer_json()) is None:
        raise ValueError(f"{source.path} has no tokenizer.json")
    text, content = tokenizer.text, json.loads(tokenizer.text)
    pieces = content.get("model", {}).get("vocab", ())  # by spelling, but a list for Unigram
    added = content.get("added_tokens") or []
    ids = list(pieces.values()) if isinstance(pieces, dict) else [len(pieces) - 1]
    size = max([*ids, *(token["id"] for token in added)]) + 1
    # The library takes DeepSeek's added "ü" for the byte 0xFC, and would force it where a grammar has "ü".
    # As a plain piece it is never chosen.
    kept = [token for token in added if not (token["content"] in _LATIN_1 and token["content"] in pieces)]
    if len(kept) < len(added):
        text = json.dumps(content | {"added_tokens": kept})
    del content, pieces  # before the library makes its own copy
    return LLTokenizer(text, n_vocab=max(vocab_size, size), eos_token=sorted(eos_tokens) or None)


class Matchers:
    """A matcher for each of a request's choices. Used by one thread at a time.

    Copies of a matcher share a lexer, and its limits and errors with it. So nothing compiled is ever passed
    on to another request.
    """

    def __init__(self, vocabulary: LLTokenizer, vocab_size: int, sampling: Sampling) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._grammar = sampling.grammar
        self._budget = sampling.reasoning_budget
        self._stop_tokens = [token for token in sampling.stop_tokens if token < vocab_size]
        self._compiled: LLMatcher | None = None
        self._by_choice: dict[int, tuple[LLMatcher, Tokens]] = {}  # each with what it has consumed

    def mask_after(self, choice: int, output: Tokens) -> bytes:
        """A bit for each token, set if it is allowed. Outputs may come in any order, as drafts' do."""
        if self._budget and (token := _closing_token(self._budget, output, self._vocabulary)) is not None:
            return np.packbits(np.arange(self._vocab_size) == token).tobytes()
        if self._grammar is None:
            return b"\xff" * -(-self._vocab_size // 8)
        used_before = self._compiled is not None
        matcher, consumed_all = self._advance_matcher(self._grammar, choice, output)
        bits = matcher.compute_bitmask() if consumed_all else b""
        if matcher.is_error():
            self._compiled, self._by_choice = None, {}
            if used_before:  # another choice or a rejected draft may have used up the lexer's limits
                return self.mask_after(choice, output)
            raise GrammarError(matcher.get_error().partition("\n")[0])
        if not consumed_all:
            raise GrammarError("the reply has a token that the grammar forbids")
        allowed = np.unpackbits(np.frombuffer(bits, np.uint8), count=self._vocab_size, bitorder="little")
        if matcher.is_stopped() or matcher.is_accepting():
            allowed[self._stop_tokens] = 1
        if not allowed.any():
            raise GrammarError("the model has no token that the grammar allows")
        return np.packbits(allowed).tobytes()

    def _advance_matcher(self, grammar: str, choice: int, output: Tokens) -> tuple[LLMatcher, bool]:
        if self._compiled is None:
            self._compiled = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher, consumed = self._by_choice.get(choice) or (self._compiled.deep_copy(), array("i"))
        length = common_length(consumed, output)
        matcher.rollback(len(consumed) - length)
        # One token at a time, since a call holds the interpreter's lock.
        while length < len(output) and matcher.try_consume_tokens([output[length]]):
            length += 1
        self._by_choice[choice] = matcher, output[:length]
        return matcher, length == len(output)


def _closing_token(budget: ReasoningBudget, output: Tokens, vocabulary: LLTokenizer) -> int | None:
    """The token that must come next, if the reasoning has used up its budget and must be closed."""
    last_start = budget.tokens + _BUDGET_GRACE_TOKENS
    if not budget.tokens <= len(output) < last_start + len(budget.closing_tokens):
        return None
    written = vocabulary.decode_bytes(output[: budget.tokens].tolist())
    for start in range(budget.tokens, min(len(output), last_start) + 1):
        text = written.decode(errors="replace")
        if budget.closer in text:
            return None
        if budget.opener in text[: len(budget.opener) + _BUDGET_GRACE_TOKENS] and not text.endswith("\ufffd"):
            closing = budget.closing_tokens[len(output) - start :]
            return closing[0] if closing else None
        written += vocabulary.decode_bytes(output[start : start + 1].tolist())
    return None
