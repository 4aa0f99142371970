"""Prefill and decode on a CPU after a long prompt, with int8 KV and with 16 bits.

python -m benchmarks.kv_speed MODEL

Both models are loaded at once and take turns at every step, so other load slows both alike.
"""

import time
from array import array
from random import Random
from statistics import median

import numpy as np
import typer

from trunkline.plan import Span, StateUse
from trunkline.runner.dummy_spans import GREEDY
from trunkline.runner.loading import allocate_cache, open_runner
from trunkline.runner.runner import Runner
from trunkline.settings import Settings
from trunkline.sources.opening import open_source

_CHUNK_TOKENS = Runner.budget.alone


def _open(settings: Settings) -> Runner:
    source = open_source(settings.model)
    source.download(source.missing_weights())
    runner = open_runner(settings, source)
    allocate_cache(settings, runner)
    return runner


def _step_seconds(runner: Runner, start: int, rows: int) -> float:
    tokens = array("i", Random(start).choices(range(runner.model.config.vocab_size), k=rows))
    span = Span(np.arange(start + rows, dtype=np.int32), start, tokens, start, [GREEDY])
    span.state = StateUse(0) if runner.model.state else None
    began = time.perf_counter()
    runner.launch([span]).result()
    return time.perf_counter() - began


def main(model: str, prompt_tokens: int = 4096, output_tokens: int = 128, threads: int | None = None) -> None:
    """Prints tokens a second: over the prompt, and in the median chunk and decode step after it."""
    slots = prompt_tokens + max(output_tokens, _CHUNK_TOKENS)
    runners = [
        _open(Settings(model=model, device="cpu", threads=threads, cache_tokens=slots, kv_cache_dtype=dtype))
        for dtype in ("auto", "int8")
    ]

    def in_turn(start: int, end: int, rows: int, repeats: int = 1) -> list[tuple[float, ...]]:
        """The seconds of each runner's steps."""
        steps = [(at, min(rows, end - at)) for at in range(start, end, rows)] * repeats
        return list(zip(*([_step_seconds(each, *step) for each in runners] for step in steps), strict=True))

    prompt = in_turn(0, prompt_tokens, _CHUNK_TOKENS)
    decoding = in_turn(prompt_tokens, prompt_tokens + output_tokens, 1)
    chunk = in_turn(prompt_tokens, prompt_tokens + _CHUNK_TOKENS, _CHUNK_TOKENS, repeats=3)
    figures = {
        "bytes a token": [float(runner.bytes_per_token) for runner in runners],
        f"prefill of {prompt_tokens}": [prompt_tokens / sum(seconds) for seconds in prompt],
        f"prefill after {prompt_tokens}": [_CHUNK_TOKENS / median(seconds) for seconds in chunk],
        f"decode after {prompt_tokens}": [1 / median(seconds) for seconds in decoding],
    }
    print(f"{runners[0].kernels.name:<28}{'16 bits':>12}{'int8':>12}{'ratio':>8}")
    for name, (wide, narrow) in figures.items():
        print(f"{name:<28}{wide:12.2f}{narrow:12.2f}{narrow / wide:8.3f}")


if __name__ == "__main__":
    typer.run(main)
