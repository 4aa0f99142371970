"""Tells whether two models, or a model and a tokenizer, number their tokens alike."""

from contextlib import suppress

from trunkline.errors import StartupError
from trunkline.sources.source import ModelSource

# Formats differ in which tokens they count as ordinary, and respell a few, such as runs of spaces.
_LEAST_SHARED, _MOST_RESPELLED = 0.9, 0.001


def is_same_vocabulary(first: dict[int, str], second: dict[int, str]) -> bool:
    shared = first.keys() & second.keys()
    respelled = sum(first[token] != second[token] for token in shared)
    is_as_large = len(shared) >= _LEAST_SHARED * max(len(first), len(second))
    return is_as_large and respelled <= _MOST_RESPELLED * len(shared)


def check_borrowed_tokenizer(model: ModelSource, vocab_size: int) -> None:
    """Refuses a --tokenizer that plainly belongs to another model."""
    if model.tokenizer is None:
        return
    borrowed, own = model.tokenizer.spellings(), {}
    with suppress(StartupError):  # the model's own may be damaged, and replaced for that reason
        own = model.spellings()
    if not (is_same_vocabulary(own, borrowed) if own else vocab_size / 2 <= len(borrowed) <= vocab_size):
        raise StartupError(
            f"--tokenizer {model.tokenizer.path} has another vocabulary than {model.path}: "
            f"its {len(borrowed):,} tokens are not the model's {len(own) or vocab_size:,}"
        )
