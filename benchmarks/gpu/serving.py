"""The GPU benchmark's figures over HTTP, from a server that it starts."""

import statistics
from dataclasses import asdict
from pathlib import Path

import httpx
import torch

from benchmarks.gpu.table import (
    DECODE_PROMPT_TOKENS,
    DOCUMENT_TOKENS,
    LLAMA_8B,
    PROMPT_TOKENS,
    USERS,
    Figures,
)
from benchmarks.local_server import serving
from trunkline.bench.cold import Cold
from trunkline.bench.knowledge_base import KnowledgeBase
from trunkline.bench.multiturn import Multiturn
from trunkline.bench.prompts import PromptSource
from trunkline.runner.machine import available_memory_bytes

_FLAGS = ("--device", "cuda", "--load-format", "dummy")
# Of the card's memory, what never holds cache: the weights, and at least this much beside them.
_CARD_BYTES_TAKEN = 2 * 8_030_000_000 + 3 * 2**30
# Of the host's: the engine, the server and this client.
_HOST_BYTES_TAKEN = 12 * 2**30


def measure_requests(folder: Path) -> Figures:
    prompts = PromptSource(LLAMA_8B["vocab_size"], seed=0)
    with serving(folder, *_FLAGS) as server:
        prefills = Cold((PROMPT_TOKENS,) * 9, output_tokens=1).run(server, prompts).requests
        decodes = Cold((DECODE_PROMPT_TOKENS,) * 3, output_tokens=256).run(server, prompts).requests
        document = KnowledgeBase(USERS, gap_seconds=0.1, document_tokens=DOCUMENT_TOKENS).run(server, prompts)
    first_tokens = [1000 * request.first_token_seconds for request in prefills]
    return {
        "first_token_ms": statistics.median(first_tokens),
        "first_token_ms_each": first_tokens,
        "decode_rate": statistics.median(request.decode_tokens_per_second or 0 for request in decodes),
        "document_computed_tokens": document.computed_tokens,
        "document_minimum_tokens": document.minimum_tokens,
        "document_seconds": document.seconds,
    }


def measure_multiturn(folder: Path) -> Figures:
    """With as large a host tier as fits."""
    card_bytes = torch.cuda.get_device_properties().total_memory - _CARD_BYTES_TAKEN
    ratio = max(0, available_memory_bytes() - _HOST_BYTES_TAKEN) / card_bytes
    with serving(folder, *_FLAGS, "--host-cache-ratio", f"{ratio:.3f}") as server:
        info = httpx.get(f"{server.url}/server_info", trust_env=False).json()
        result = Multiturn().run(server, PromptSource(LLAMA_8B["vocab_size"], seed=1), print)
    turns = result.overall
    return {
        "device_tokens": info["max_total_num_tokens"],
        "host_tokens": info["host_cache_tokens"],
        "hit_rate": turns.hit_rate,
        "ideal_hit_rate": turns.ideal_hit_rate,
        "turn_mean_seconds": turns.first_token_mean_seconds,
        "turn_median_seconds": turns.first_token_median_seconds,
        "turn_p90_seconds": turns.first_token_p90_seconds,
        "input_rate": turns.prompt_tokens / result.seconds,
        "rounds": list(map(asdict, result.rounds)),
    }
