"""Puts an engine together from settings."""

import logging
import time

from trunkline.cache.eviction.policies import POLICIES
from trunkline.cache.placement import host_pool_slots
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.engine.engine import Engine
from trunkline.engine.fetching import fetch_models
from trunkline.engine.fingerprint import kv_fingerprint
from trunkline.messages import EngineInfo
from trunkline.records import ALONE, MemoryShare, NamedPin
from trunkline.runner.loading import allocate_cache, open_runner
from trunkline.runner.runner import Runner
from trunkline.scheduler.scheduler import Scheduler
from trunkline.settings import Settings
from trunkline.sources.source import ModelSource
from trunkline.speculation.loading import draft_needs, load_speculator
from trunkline.tiers.host import open_host_tier
from trunkline.tiers.opening import open_storage

logger = logging.getLogger(__name__)


def assemble(
    settings: Settings, model: ModelSource, runner: Runner | None = None, share: MemoryShare = ALONE
) -> tuple[Engine, EngineInfo]:
    """A caller that wants to watch the steps brings its own `runner`, from `open_runner`."""
    drafter, speculator = fetch_models(settings, model), None
    runner = runner or open_runner(settings, model)
    runner.memory_share = share
    if settings.speculate == "off":
        allocate_cache(settings, runner)
    else:
        speculator = load_speculator(settings, runner, model, drafter)
    config, states = runner.model.config, runner.state_needs
    cache_tokens = runner.pools[0].shape[1]
    host_tokens = int(cache_tokens * settings.host_cache_ratio)
    is_in_ram = runner.pools[0].is_cpu  # beside a GPU, the host tier is claimed at once
    info = EngineInfo(
        backend=runner.kernels.name,
        dtype=str(runner.kernels.dtype).removeprefix("torch."),
        cache_tokens=cache_tokens,
        host_cache_tokens=host_tokens,
        page_size=settings.page_size or runner.page_size,
        max_model_len=settings.max_model_len or min(config.max_positions, cache_tokens),
        vocab_size=config.vocab_size,
        eos_tokens=config.eos_tokens,
        checkpoint_tokens=states.checkpoint_tokens if states else 0,
        has_disk_tier=settings.disk_cache is not None,
        unclaimed_bytes=(cache_tokens + host_tokens) * runner.bytes_per_token if is_in_ram else 0,
    )
    if info.checkpoint_tokens > cache_tokens // 4:
        message = "one checkpoint of this model takes %d of the cache's %d tokens, so little will be reused"
        logger.warning(message, info.checkpoint_tokens, cache_tokens)
    tenants = settings.tenants()
    cache = PrefixCache(
        POLICIES[settings.eviction](),
        time.monotonic,
        device_tokens=cache_tokens,
        host_tokens=info.host_cache_tokens,
        page_size=info.page_size,
        pin_tokens=int(cache_tokens * settings.pin_budget) // len(tenants),
        checkpoint_tokens=info.checkpoint_tokens,
    )
    host = open_host_tier(runner, host_pool_slots(info.host_cache_tokens))
    storage, peers = None, None
    if settings.has_storage:
        fingerprint = kv_fingerprint(settings, model, drafter, info.dtype, info.backend.split()[0])
        storage, peers = open_storage(settings, fingerprint, info, host, runner)
    scheduler = Scheduler(
        cache,
        runner.budget,
        has_storage=storage is not None,
        tenants=len(tenants),
        drafts=draft_needs(settings) if speculator else None,
        states=states,
        masker=runner.masker,
        long_rope_after=config.long_rope_after,
    )

    def can_restore(pin: NamedPin) -> bool:
        fits = len(pin.tokens) <= info.max_model_len and max(pin.tokens) < info.vocab_size
        return fits and pin.namespace.tenant in tenants

    engine = Engine(scheduler, speculator or runner, host, storage, peers, can_restore)
    _restore_pins(engine)
    return engine, info


def _restore_pins(engine: Engine) -> None:
    """First what other replicas have done meanwhile, and then the disk's pins, oldest first."""
    engine.step()
    engine.run_until_idle()
    if count := len(engine.named_pins.dormant):
        logger.info("restoring the stored pins: %d", count)
    for pin in engine.named_pins.dormant:
        engine.named_pins.restore(pin)
        engine.run_until_idle()
    for pin in engine.named_pins.dormant:
        logger.warning(
            "the stored pin %r is not restored: its tenant is gone, or it no longer fits", pin.name
        )
