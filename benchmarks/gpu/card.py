"""What the card can do at Llama-3.1-8B's shape without Trunkline: its ceilings, and transformers."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.table import DECODE_PROMPT_TOKENS, PROMPT_TOKENS, Figures


def median_seconds(work: Callable[[], object], repeats: int = 7) -> float:
    """Until the card is done, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


@torch.inference_mode()
def measure(folder: Path) -> Figures:
    config = AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, PROMPT_TOKENS), device="cuda")

    def generate(prompt_tokens: int, tokens: int) -> float:
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
        return median_seconds(lambda: model.generate(prompt[:, :prompt_tokens], **options), 3)

    decode_seconds = generate(DECODE_PROMPT_TOKENS, 33) - generate(DECODE_PROMPT_TOKENS, 1)
    return {
        "transformers_first_token_ms": 1000 * generate(PROMPT_TOKENS, 1),
        "transformers_decode_rate": 32 / decode_seconds,
        "matmuls_prefill_ms": 1000 * _matmul_seconds(model, PROMPT_TOKENS),
        "matmuls_decode_rate": 1 / _matmul_seconds(model, 1),
        "memory_rate": _memory_rate(),
    }


def _matmul_seconds(model: torch.nn.Module, rows: int) -> float:
    """cuBLAS alone in a graph, with projections joined as a server joins them, and logits for one row."""
    named = dict(model.named_parameters())
    joins = ("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)
    weights = [
        torch.cat([named[name.replace(join[0], part)] for part in join])
        for name in named
        for join in joins
        if f".{join[0]}." in name
    ]
    head = named["lm_head.weight"]
    inputs = {width: head.new_empty(rows, width).normal_() for width in {each.shape[1] for each in weights}}

    def multiply() -> None:
        for weight in weights:
            functional.linear(inputs[weight.shape[1]], weight)
        functional.linear(inputs[head.shape[1]][:1], head)

    multiply()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        multiply()
    return median_seconds(graph.replay)


def _memory_rate() -> float:
    """GB/s of a copy on the card, counting what is read and what is written."""
    here, there = torch.randint(256, (2, 2**30), dtype=torch.uint8, device="cuda")
    return 20 * 2**30 / 1e9 / median_seconds(lambda: [there.copy_(here) for _ in range(10)])


def link_rate(*, to_host: bool) -> float:
    """GB/s of one large copy between the card and pinned memory."""
    host = torch.ones(2**30, dtype=torch.uint8, pin_memory=True)
    source, target = (host.cuda(), host) if to_host else (host, host.cuda())
    return host.nbytes / 1e9 / median_seconds(lambda: target.copy_(source, non_blocking=True))
