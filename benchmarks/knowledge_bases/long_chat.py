"""A chat of many turns in a small context."""

import random
from pathlib import Path
from typing import Any

from benchmarks.knowledge_bases.rig import Rig, cached, running, say, small_model, words

_TURNS = 60
_REPLY_TOKENS = 32
_SYSTEM = say("system", "You are a helpful assistant.")


def measure(model: str, context: int, folder: Path, *, recurrent: bool) -> dict[str, float]:
    """A recurrent model gets random weights, and only the tokenizer and the template of `model`."""
    served = small_model(model, folder / "model", context, recurrent=True) if recurrent else model
    flags = ["--load-format", "dummy" if recurrent else "auto"]
    figures: dict[str, float] = {}
    with running(served, "--max-model-len", context, "--cache-tokens", 32 * context, *flags) as rig:
        for way in ("idle between turns", "back to back", "dropping the oldest turn"):
            rig.post("/flush_cache")
            figures |= {f"{way}, {name}": value for name, value in _chat(rig, way, context).items()}
    return figures


def _chat(rig: Rig, way: str, context: int) -> dict[str, float]:
    def count(messages: list[dict[str, str]], **fields: Any) -> int:
        return int(rig.post("/tokenize", messages=messages, **fields)["count"])

    rng, history, kept_from = random.Random(0), [_SYSTEM], 1
    before, generated, excess = rig.computed_tokens(), 0, []
    for turn in range(_TURNS):
        known = count(history, add_generation_prompt=False) if turn else 0
        history.append(say("user", f"Write a line about: {words(rng.randrange(5, 60), turn)}"))
        own = count(history) - known
        while way.startswith("dropping") and count([_SYSTEM, *history[kept_from:]]) > context - _REPLY_TOKENS:
            kept_from += 2
        reply = rig.chat([_SYSTEM, *history[kept_from:]], truncation="auto", max_tokens=_REPLY_TOKENS)
        excess.append(reply["usage"]["prompt_tokens"] - cached(reply) - own)
        history.append(say("assistant", reply["choices"][0]["message"]["content"]))
        if way.startswith("idle"):
            rig.wait_until_idle()
        generated += reply["usage"]["completion_tokens"]
    return {
        "computed for each new token": (rig.computed_tokens() - before + generated) / count(history),
        "most tokens waited for beyond a turn's own": max(excess),
    }
