"""Which tokens a request's grammar allows next."""

from array import array
from collections import OrderedDict
from collections.abc import Collection
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from trunkline.plan import MAX_RUNNING, Draw
from trunkline.records import Tokens, common_length

_KEPT_MATCHERS = 2 * MAX_RUNNING
_KEPT_GRAMMARS = 16


class Grammars:
    """A matcher follows each draw's history, so it needs no word of drafts, preemptions or ends."""

    def __init__(self, folder: Path, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self._path = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._eos_tokens = sorted(eos_tokens)
        self._compile = lru_cache(_KEPT_GRAMMARS)(self._new_matcher)
        self._matchers: OrderedDict[tuple[int, int], tuple[LLMatcher, Tokens]] = OrderedDict()

    def forbidden(self, draw: Draw) -> NDArray[np.bool_]:
        """[vocabulary]. After a token that the grammar forbids, or if it fails, a reply can only stop."""
        matcher = self._follow(draw)
        mask = np.ones(self._vocab_size, np.bool_)
        if matcher is not None:
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self._vocab_size] == 0
        if matcher is None or matcher.is_stopped() or matcher.is_accepting():
            mask[[token for token in draw.sampling.stop_tokens if token < self._vocab_size]] = False
        return mask

    def _follow(self, draw: Draw) -> LLMatcher | None:
        assert draw.history is not None
        assert draw.sampling.grammar is not None
        output = draw.history[draw.prompt_length :]
        matcher, consumed = self._matchers.pop(draw.owner, (None, array("i")))
        if matcher is None or matcher.is_error():  # an error lasts, and a rejected draft may have caused it
            matcher, consumed = self._compile(draw.sampling.grammar).deep_copy(), array("i")
        length = common_length(consumed, output)
        matcher.rollback(len(consumed) - length)
        length += matcher.try_consume_tokens(output[length:].tolist())
        self._matchers[draw.owner] = matcher, output[:length]
        if len(self._matchers) > _KEPT_MATCHERS:
            self._matchers.popitem(last=False)
        return matcher if length == len(output) else None

    def _new_matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        source = self._path.read_text(encoding="utf-8-sig")
        return LLTokenizer(source, n_vocab=self._vocab_size, eos_token=self._eos_tokens or None)
