"""Chooses the back end, loads the model and sizes its cache."""

from pathlib import Path
from typing import Any

import torch

from trunkline.errors import StartupError
from trunkline.kernels.interface import Kernels
from trunkline.models.config import ModelConfig, read_config
from trunkline.models.families import FAMILIES
from trunkline.models.layers import Loader
from trunkline.models.weights import DummyWeights, SafetensorsWeights
from trunkline.runner.machine import available_cores
from trunkline.runner.runner import Runner
from trunkline.settings import Settings


def load_runner(settings: Settings, folder: Path) -> Runner:
    config = read_config(folder, list(FAMILIES))
    if (settings.max_model_len or 0) > config.max_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is past the model's context of {config.max_positions}"
        )
    kernels, runner_class = _back_end(settings, config)
    dummy = settings.load_format == "dummy"
    weights = DummyWeights(kernels.device) if dummy else SafetensorsWeights(folder)
    try:
        runner = runner_class(FAMILIES[config.family](Loader(config, weights, kernels)), kernels)
        runner.allocate(_cache_tokens(settings, runner))
    except torch.OutOfMemoryError:
        raise StartupError(f"the model does not fit in the free memory of {kernels.name}") from None
    return runner


def _back_end(settings: Settings, config: ModelConfig) -> tuple[Kernels[Any, Any], type[Runner]]:
    # The kernels have their own threads, or a card, and torch's would only compete with them.
    torch.set_num_threads(1)
    if settings.device != "cpu" and torch.cuda.is_available():
        from trunkline.runner.cuda.runner import CudaRunner, open_kernels

        automatic = "float16" if config.dtype == "float16" else "bfloat16"
        return open_kernels(_dtype(settings, automatic)), CudaRunner
    if settings.device == "cuda":
        raise StartupError("--device cuda: no CUDA device is available")
    from trunkline.kernels.cpu import CpuKernels

    # bfloat16 is the fastest here, whether or not the processor has instructions for it.
    return CpuKernels(_dtype(settings, "bfloat16"), settings.threads or available_cores()), Runner


def _dtype(settings: Settings, automatic: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, automatic if settings.dtype == "auto" else settings.dtype)
    return dtype


def _cache_tokens(settings: Settings, runner: Runner) -> int:
    size = settings.cache_size or runner.default_cache_bytes(settings.host_cache_ratio)
    tokens = settings.cache_tokens or min(size // runner.bytes_per_token, 2**31 - 1)
    most = runner.spare_bytes() // runner.bytes_per_token
    each = f"at {runner.bytes_per_token:,} bytes each"
    if tokens > most:
        raise StartupError(f"a cache of {tokens:,} tokens does not fit: free memory holds {most:,}, {each}")
    if tokens < (least := settings.max_model_len or 2):
        raise StartupError(f"the cache holds {tokens:,} tokens, {each}, and a request may need {least:,}")
    return tokens
