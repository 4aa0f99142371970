"""Speculation's effect on throughput at several loads: python -m benchmarks.speculation_load MODEL DRAFTER

The effect in a batch is smaller than the noise between two servers. So two engines in one process, one with
speculation and one without, take turns on the same chats, and whichever has less done goes next.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, cycle, islice
from statistics import median
from typing import Any

import typer

from trunkline.bench.texts import CHATS
from trunkline.engine.assembly import assemble
from trunkline.messages import Generated, Submit
from trunkline.records import Sampling, Tokens
from trunkline.settings import Settings
from trunkline.sources.opening import open_source
from trunkline.text.chat import Chat
from trunkline.text.template import load_template
from trunkline.text.tokenizer import load_tokenizer

_TURN_SECONDS = 0.05


class _Contestant:
    def __init__(self, settings: Settings) -> None:
        self.engine, _ = assemble(settings, open_source(settings.model))
        self.seconds, self.tokens, self._ids = 0.0, 0, count()

    def start(self, prompts: Sequence[Tokens], sampling: Sampling) -> None:
        self.seconds, self.tokens = 0.0, 0
        for prompt in prompts:
            self.engine.handle(Submit(next(self._ids), prompt, sampling, use_cache=False))

    def take_turn(self) -> None:
        began, events = time.perf_counter(), []
        while self.engine.busy and time.perf_counter() - began < _TURN_SECONDS:
            self.engine.step()
            events.append(self.engine.report())
        self.seconds += time.perf_counter() - began
        self.tokens += sum(
            len(each.tokens) for report in events for each in report.events if isinstance(each, Generated)
        )


def main(
    model: str,
    speculate: str,
    draft_model: str | None = None,
    load_format: str = "auto",
    users: str = "1,2,4,12,32",
    output_tokens: int = 64,
    seconds: float = typer.Option(10, help="For each engine at each load."),
) -> None:
    """Prints the speed with speculation over the speed without, prompts included."""
    common: dict[str, Any] = {"device": "cpu", "cache_tokens": 32768, "load_format": load_format}
    plain = Settings(model=model, **common)
    options: dict[str, Any] = {"speculate": speculate, "draft_model": draft_model}
    contestants = _Contestant(plain), _Contestant(replace(plain, **options))
    prompts = cycle(_chat_prompts(plain))
    for load in map(int, users.split(",")):
        waves: list[list[float]] = []
        while sum(without for without, _ in waves) < seconds:
            wave = list(islice(prompts, load))
            for each in contestants:
                each.start(wave, Sampling(output_tokens, temperature=0))
            while busy := [each for each in contestants if each.engine.busy]:
                min(busy, key=lambda each: (each.tokens, each.seconds)).take_turn()
            waves.append([each.seconds for each in contestants])
        without, with_drafts = map(sum, zip(*waves, strict=True))
        typical = median(without / with_drafts for without, with_drafts in waves)
        print(
            f"{load} at once: {without / with_drafts:.3f}; the median of {len(waves)} waves is {typical:.3f}"
        )


def _chat_prompts(settings: Settings) -> list[Tokens]:
    source = open_source(settings.model)
    template, tokenizer = load_template(source, None), load_tokenizer(source, required=True)
    texts = (template.render(Chat([{"role": "user", "content": text}])) for text in CHATS)
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


if __name__ == "__main__":
    typer.run(main)
