"""Chooses the back end, loads the model and sizes its cache."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trunkline.errors import NoRoomError, StartupError
from trunkline.kernels.interface import Kernels
from trunkline.models.families.table import FAMILIES
from trunkline.models.gguf_weights import GgufWeights
from trunkline.models.interface import Model
from trunkline.models.loader import LayerLoader
from trunkline.models.weights import DummyWeights, SafetensorsWeights, Weights
from trunkline.plan import MAX_RUNNING
from trunkline.runner.grammar import Grammars
from trunkline.runner.machine import available_cores
from trunkline.runner.runner import Runner
from trunkline.settings import Settings
from trunkline.sources.config import ModelConfig, check_context
from trunkline.sources.gguf.source import GgufSource
from trunkline.sources.source import ModelSource

logger = logging.getLogger(__name__)

_LEAST_STATE_SLOTS = 16
_USEFUL_CACHE_TOKENS = 8192  # rather than start with fewer, a model has another one unloaded


def open_runner(settings: Settings, source: ModelSource) -> Runner:
    """With the model loaded, and no cache yet."""
    config = read_model_config(source)
    check_context(config, settings.max_model_len)
    kernels, runner_class = _back_end(settings, config)
    logger.info("loading the weights on %s", kernels.name)
    started = time.monotonic()
    runner = runner_class(load_model(settings, source, config, kernels), kernels)
    logger.info("loaded the weights in %.1f s", time.monotonic() - started)
    runner.masker = Grammars(source, config.vocab_size, config.eos_tokens)
    return runner


def read_model_config(source: ModelSource) -> ModelConfig:
    return source.config(list(FAMILIES))


def load_model(settings: Settings, source: ModelSource, config: ModelConfig, kernels: Kernels) -> Model:
    is_dummy = settings.load_format == "dummy"
    with _fitting(kernels):
        weights = DummyWeights(kernels.device) if is_dummy else stored_weights(source, config)
        load = layer_loader(settings, config, weights, kernels)
        model = FAMILIES[config.family](load)
    if load.widened_bytes:
        _report_widening(source, load.widened_bytes)
    return model


def layer_loader(settings: Settings, config: ModelConfig, weights: Weights, kernels: Kernels) -> LayerLoader:
    if settings.quantize == "int4" and not kernels.keeps_blocks:
        raise StartupError(
            "--quantize int4 would save no memory on a GPU; use --quantize int8, or --device cpu"
        )
    quantize = None if settings.quantize == "off" else settings.quantize
    return LayerLoader(config, weights, kernels, quantize, int8_kv=settings.kv_cache_dtype == "int8")


def _report_widening(source: ModelSource, added_bytes: Counter[tuple[str, str]]) -> None:
    changes = ", ".join(f"{stored} to {wider}" for stored, wider in sorted(added_bytes))
    message = "%r has types without kernels of their own; widening them (%s) added %.1f MiB"
    logger.warning(message, source.path.name, changes, added_bytes.total() / 2**20)


def stored_weights(source: ModelSource, config: ModelConfig, with_head: bool = False) -> Weights:
    """Only `with_head` are the multi-token head's sure to be among them."""
    if isinstance(source, GgufSource):
        return GgufWeights(source.weight_places | (source.head_places() if with_head else {}), config)
    return SafetensorsWeights(source.path)


def allocate_cache(settings: Settings, runner: Runner) -> None:
    with _fitting(runner.kernels):
        if state := runner.model.state:  # working states are extra to the cache, up to an eighth of the room
            room = runner.spare_bytes() // state.slot_bytes
            runner.state_slots = max(1, min(max(room // 8, _LEAST_STATE_SLOTS), room // 3, MAX_RUNNING))
        runner.allocate(tokens := _cache_tokens(settings, runner))
    logger.info(
        "the cache holds %d tokens in %d MiB", tokens, sum(pool.nbytes for pool in runner.pools) >> 20
    )


@contextmanager
def _fitting(kernels: Kernels) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise NoRoomError(f"the model does not fit in the free memory of {kernels.name}") from None


def _back_end(settings: Settings, config: ModelConfig) -> tuple[Kernels, type[Runner]]:
    # The kernels have their own threads, or a card, and torch's would only compete with them.
    torch.set_num_threads(1)
    if settings.device != "cpu" and torch.cuda.is_available():
        from trunkline.runner.cuda.runner import CudaRunner, open_kernels

        automatic = "float16" if config.dtype == "float16" else "bfloat16"
        return open_kernels(_dtype(settings, automatic)), CudaRunner
    if settings.device == "cuda":
        raise StartupError("--device cuda: no CUDA device is available")
    from trunkline.kernels.cpu.backend import CpuKernels

    # bfloat16 is the fastest here, whether or not the processor has instructions for it.
    dtype, threads = _dtype(settings, "bfloat16"), settings.threads or available_cores()
    return CpuKernels(dtype, threads), Runner


def _dtype(settings: Settings, automatic: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, automatic if settings.dtype == "auto" else settings.dtype)
    return dtype


def _cache_tokens(settings: Settings, runner: Runner) -> int:
    working = runner.state_slots * runner.model.state.slot_bytes if runner.model.state else 0
    spare = max(0, runner.spare_bytes() - working)
    most = spare // runner.bytes_per_token
    if settings.cache_size:
        tokens = settings.cache_size // runner.bytes_per_token
    else:
        tokens = settings.cache_tokens or _default_cache_tokens(settings, runner, spare)
    tokens = min(tokens, 2**31 - 1)
    each = f"at {runner.bytes_per_token:,} bytes each"
    if tokens > most:
        raise NoRoomError(f"a cache of {tokens:,} tokens does not fit: free memory holds {most:,}, {each}")
    if tokens < (least := settings.max_model_len or 2):
        error = StartupError if settings.cache_size or settings.cache_tokens else NoRoomError
        raise error(f"the cache holds {tokens:,} tokens, {each}, and a request may need {least:,}")
    return tokens


def _default_cache_tokens(settings: Settings, runner: Runner, spare_bytes: int) -> int:
    share, each = runner.memory_share, runner.bytes_per_token
    alone = runner.default_cache_bytes(spare_bytes, settings.host_cache_ratio) // each
    useful = min(runner.model.config.max_positions, _USEFUL_CACHE_TOKENS)
    shared = min(alone, max(useful, spare_bytes // each // share.models))
    if share.is_crowded:  # if this does not fit, another model is unloaded
        return max(shared, share.wanted_tokens or useful)
    return max(shared, min(share.wanted_tokens, spare_bytes // each))
