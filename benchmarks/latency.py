"""What tiers and a long prefill do to a request's wait: `python -m benchmarks.latency MODEL`."""

import json
import os
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import typer

from benchmarks.local_server import serving
from trunkline.background import in_background
from trunkline.bench.client import BenchError, Server
from trunkline.bench.prompts import PromptSource, TokenPrompt

PREFIX_TOKENS = 4096
LONG_PROMPT_TOKENS = 7000
_REPEATS = 5
_DECODED_TOKENS = 64
_Figures = dict[str, float]


def short_request_during_a_prefill(model: str) -> _Figures:
    """Short requests follow one another through the whole prefill, so the worst moment is among them."""
    with serving(model, "--cache-tokens", str(4 * LONG_PROMPT_TOKENS)) as server:
        prompts = _prompts(server)
        alone = server.complete(prompts.generate(LONG_PROMPT_TOKENS), 1).first_token_seconds
        long, waits = in_background(partial(server.complete, prompts.generate(LONG_PROMPT_TOKENS), 1)), []
        while not long.done():
            time.sleep(0.05)
            waits.append(server.complete(prompts.generate(16), 1).first_token_seconds)
    return {
        "long_prefill_seconds": alone,
        "short_median_seconds": median(waits),
        "short_worst_seconds": max(waits),
    }


def restore_from_host(model: str) -> _Figures:
    """The device has room for one document, so each pushes the other out."""
    with serving(model, "--cache-tokens", str(PREFIX_TOKENS + 2), "--host-cache-ratio", "2") as server:
        prompts = _prompts(server)
        documents = [prompts.generate(PREFIX_TOKENS) for _ in range(2)]
        cold = [server.complete(document, 1).first_token_seconds for document in documents]
        hits = [_hit_seconds(server, document + prompts.generate(1)) for document in documents * _REPEATS]
    return {"cold_seconds": min(cold), "host_seconds": median(hits)}


def save_and_restore_from_disk(model: str) -> _Figures:
    with TemporaryDirectory() as folder:
        flags = ("--cache-tokens", str(2 * _REPEATS * PREFIX_TOKENS), "--disk-cache", folder)
        with serving(model, *flags) as server:
            prompts = _prompts(server)
            documents, ratios = [prompts.generate(PREFIX_TOKENS) for _ in range(_REPEATS)], []
            for document in documents:
                server.complete(document, 1)
                while_saving = _decode_rate(server, prompts)
                files = _count_files(folder)
                time.sleep(1)  # an idle server saves at full speed
                if _count_files(folder) <= files + 1:
                    raise BenchError("the save ended before the decoding did, so it was not measured")
                ratios.append(while_saving / _decode_rate(server, prompts))
        _drop_from_page_cache(folder)
        with serving(model, *flags) as server:
            hits = [_hit_seconds(server, document + prompts.generate(1)) for document in documents]
    return {
        "decode_while_saving_ratio": median(ratios),
        "disk_seconds": median(hits),
        "disk_worst_seconds": max(hits),
    }


def _prompts(server: Server) -> PromptSource:
    assert server.vocab_size is not None
    return PromptSource(server.vocab_size, seed=0)


def _hit_seconds(server: Server, prompt: TokenPrompt) -> float:
    reply = server.complete(prompt, 1)
    if (reply.cached_tokens or 0) < PREFIX_TOKENS:
        raise BenchError(f"only {reply.cached_tokens} of {PREFIX_TOKENS} tokens were reused")
    return reply.first_token_seconds


def _decode_rate(server: Server, prompts: PromptSource) -> float:
    reply = server.complete(prompts.generate(4), _DECODED_TOKENS)
    return (_DECODED_TOKENS - 1) / (reply.last_token_at - reply.first_token_at)


def _count_files(folder: str) -> int:
    return len(list(Path(folder).rglob("*.safetensors")))


def _drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(model: str) -> None:
    """Print median seconds to the first token, and decode's speed during a save over its speed without."""
    figures: _Figures = {}
    for measure in (short_request_during_a_prefill, restore_from_host, save_and_restore_from_disk):
        figures |= measure(model)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=1))


if __name__ == "__main__":
    typer.run(main)
