"""The share of a retrieval prompt that hits, for several orders of its chunks."""

import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmarks.knowledge_bases.rig import Rig, cached, running, say, small_model, words

_CHUNKS, _CHUNK_WORDS = 100, 200
_RETRIEVED = 4  # for each question
_QUESTIONS = 400
_SYSTEM = say("system", "Answer from the passages alone.")


def measure(model: str, folder: Path) -> dict[str, float]:
    """Chunks are retrieved with Zipf's frequencies. Hits do not depend on the weights, which are random."""
    rng = random.Random(0)
    by_frequency = rng.sample(range(_CHUNKS), _CHUNKS)
    retrievals = [_retrieve(rng, by_frequency) for _ in range(2 * _QUESTIONS)]
    earlier = Counter(chunk for found in retrievals[:_QUESTIONS] for chunk in found)
    orders: dict[str, Callable[[list[int]], list[int]]] = {
        "the question first": list,
        "by score": list,
        "by id": sorted,
        "most often retrieved first": lambda found: sorted(found, key=lambda chunk: (-earlier[chunk], chunk)),
    }
    flags = ["--load-format", "dummy", "--cache-tokens", 2**19]
    with running(small_model(model, folder / "model", 8192), *flags) as rig:
        return {
            f"{name}, % cached": _cached_percent(rig, name, list(map(order, retrievals[_QUESTIONS:])))
            for name, order in orders.items()
        }


def _retrieve(rng: random.Random, by_frequency: list[int]) -> list[int]:
    """In the order of their scores, which differs from question to question."""
    found: set[int] = set()
    while len(found) < _RETRIEVED:
        found.update(rng.choices(by_frequency, [1 / rank for rank in range(1, _CHUNKS + 1)]))
    return rng.sample(sorted(found), _RETRIEVED)


def _cached_percent(rig: Rig, order: str, retrievals: list[list[int]]) -> float:
    replies = []
    for number, found in enumerate(retrievals):
        passages, question = [words(_CHUNK_WORDS, chunk) for chunk in found], words(12, _CHUNKS + number)
        parts = [question, *passages] if order == "the question first" else [*passages, question]
        replies.append(rig.chat([_SYSTEM, say("user", "\n\n".join(parts))], cache_salt=order))
    return 100 * sum(map(cached, replies)) / sum(int(reply["usage"]["prompt_tokens"]) for reply in replies)
