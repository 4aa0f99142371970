"""Random prompts of exact lengths."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class TokenPrompt:
    """Token ids, kept as JSON text so that a long conversation is encoded only once."""

    length: int
    ids_text: str  # separated by commas

    @classmethod
    def of(cls, ids: Sequence[int]) -> "TokenPrompt":
        return cls(len(ids), ",".join(map(str, ids)))

    def __add__(self, more: "TokenPrompt") -> "TokenPrompt":
        return TokenPrompt(self.length + more.length, ",".join(filter(None, [self.ids_text, more.ids_text])))


class PromptSource:
    """For one thread. Successive prompts differ in their first token, so they share no prefix by chance."""

    def __init__(self, vocab_size: int, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        # Vocabularies keep their special tokens at either end.
        self._ids = np.arange(vocab_size // 20, vocab_size - vocab_size // 10)
        self._first_ids = itertools.cycle(self.random.permutation(self._ids).tolist())

    def generate(self, length: int) -> TokenPrompt:
        return TokenPrompt.of([next(self._first_ids), *self.random.choice(self._ids, length - 1).tolist()])
