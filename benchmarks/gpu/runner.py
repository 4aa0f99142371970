"""Measurements that drive the runner and the host tier directly, since no request can ask for them."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.gpu.card import link_rate, median_seconds
from benchmarks.gpu.table import DECODE_PROMPT_TOKENS, DOCUMENT_TOKENS, PROMPT_TOKENS, USERS, Figures
from trunkline.plan import Span, awaited_token
from trunkline.records import Slots
from trunkline.runner.dummy_spans import GREEDY
from trunkline.runner.loading import allocate_cache, open_runner
from trunkline.runner.runner import Outputs, Runner
from trunkline.settings import Settings
from trunkline.sources.folder import FolderSource
from trunkline.tier_jobs import HostCopy
from trunkline.tiers.host import open_host_tier
from trunkline.tiers.interface import HostCopier

_OWN_TOKENS = 64  # of each user, after the document
_RESTORED_TOKENS = 16384


def measure(folder: Path) -> Figures:
    cache_tokens = DOCUMENT_TOKENS + USERS * _OWN_TOKENS
    settings = Settings(model=str(folder), device="cuda", load_format="dummy", cache_tokens=cache_tokens)
    runner = open_runner(settings, FolderSource(folder))
    allocate_cache(settings, runner)
    runner.pools[0].normal_()  # zeros would draw less power, and run faster
    slots = np.arange(cache_tokens, dtype=np.int32)
    document, own = slots[:DOCUMENT_TOKENS], slots[DOCUMENT_TOKENS:].reshape(USERS, -1)
    shared = [np.concatenate([document, tail]) for tail in own]
    # The same keys in another order give the same answer, and are not recognized as shared.
    apart = [np.concatenate([np.roll(document, 3001 * user), tail]) for user, tail in enumerate(own)]
    figures = {
        "prefill_step_ms": 1000 * prefill_seconds(runner, 0, PROMPT_TOKENS),
        "decode_step_rate": 1 / decode_seconds(runner, [slots[:DECODE_PROMPT_TOKENS]], 100),
        "document_shared_rate": USERS / decode_seconds(runner, shared, 30),
        "document_apart_rate": USERS / decode_seconds(runner, apart, 5),
        **host_rates(runner, open_host_tier(runner, _RESTORED_TOKENS)),
        "link_to_device_rate": link_rate(to_host=False),
        "link_to_host_rate": link_rate(to_host=True),
    }
    return figures | {
        "document_speedup": figures["document_shared_rate"] / figures["document_apart_rate"],
        "restore_share": figures["restore_rate"] / figures["link_to_device_rate"],
    }


def prefill_seconds(runner: Runner, start: int, rows: int) -> float:
    tokens = np.random.default_rng(0).integers(runner.model.config.vocab_size, size=rows).tolist()
    span = Span(np.arange(start + rows, dtype=np.int32), start, array("i", tokens), start, [GREEDY])
    return median_seconds(lambda: runner.launch([span]))


def decode_seconds(runner: Runner, tables: Sequence[Slots], steps: int) -> float:
    """Of one step, launched while the one before it runs, as the engine does."""

    def spans(tokens: Sequence[int]) -> list[Span]:
        return [
            Span(slots, len(slots) - 1, array("i", [token]), len(slots) - 1, [GREEDY])
            for slots, token in zip(tables, tokens, strict=True)
        ]

    def decode() -> None:
        launched: deque[Outputs] = deque([runner.launch(spans(range(len(tables))))])
        for _ in range(steps - 1):
            launched.append(runner.launch(spans([awaited_token(at) for at in range(len(tables))])))
            while not launched[0].ready():
                pass
            launched.popleft()

    return median_seconds(decode, 3) / steps


def host_rates(runner: Runner, copier: HostCopier) -> Figures:
    """In GB/s, with pages in random order at both ends."""
    rng = np.random.default_rng(0)
    pages = np.arange(_RESTORED_TOKENS, dtype=np.int32).reshape(-1, runner.page_size)

    def move(to_host: bool) -> None:
        before = copier.finished()
        copier.submit(HostCopy(to_host, rng.permutation(pages).ravel(), rng.permutation(pages).ravel()))
        while copier.finished() == before:
            time.sleep(0.0002)

    gigabytes = _RESTORED_TOKENS * runner.bytes_per_token / 1e9
    return {
        "offload_rate": gigabytes / median_seconds(lambda: move(to_host=True)),
        "restore_rate": gigabytes / median_seconds(lambda: move(to_host=False)),
    }
