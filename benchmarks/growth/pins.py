"""The longest step while named pins change, and in a flush beside them."""

import tempfile
from pathlib import Path

from benchmarks.growth.disk import open_tier
from benchmarks.growth.rig import Rig
from trunkline.messages import Flush, Submit, Unpin
from trunkline.records import PinRequest, Sampling, Tokens

_TOKENS_FOR_EACH_PIN_HELD = 1960  # so that a pin of 500,000 tokens is the last of the 256 that are allowed
_HELD_PIN_TOKENS = 2000


def measure(tokens: int, *, disk: bool) -> dict[str, float]:
    """The pins that are held share an opening, and have 2,000 tokens each."""
    held = tokens // _TOKENS_FOR_EACH_PIN_HELD
    with tempfile.TemporaryDirectory() as folder:
        storage = open_tier(Path(folder), 2**60) if disk else None
        rig = Rig(2 * (tokens + held * _HELD_PIN_TOKENS) + 1000, storage=storage)
        opening = rig.text(_HELD_PIN_TOKENS // 10)
        for number in range(held):
            rig.longest_step(_pin(str(number), opening + rig.text(_HELD_PIN_TOKENS - len(opening))))
        figures = {"adding the long pin": rig.longest_step(_pin("long", rig.text(tokens)))}
        figures["replacing it"] = rig.longest_step(_pin("long", rig.text(tokens)))
        assert len(rig.engine.named_pins.all()) == held + 1
        figures["a flush beside them"] = rig.longest_step(Flush(0, ""))
        figures["removing it"] = rig.longest_step(Unpin(0, "", "long"))
        figures["removing all"] = rig.longest_step(Unpin(0, "", None))
        assert not rig.engine.stats().pinned_tokens
        if storage:
            storage.close()
    return {f"{name}, longest step, ms": 1000 * value for name, value in figures.items()}


def _pin(name: str, tokens: Tokens) -> Submit:
    return Submit(0, tokens, Sampling(0), pins=(PinRequest(len(tokens), None, name),))
