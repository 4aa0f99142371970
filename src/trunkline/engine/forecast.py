"""What a request would find cached if it were admitted now. Changes nothing."""

from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Tier
from trunkline.messages import Explained, Submit
from trunkline.records import CacheUsage
from trunkline.scheduler.scheduler import Scheduler
from trunkline.tier_jobs import Divergence, Locate
from trunkline.tiers.interface import Storage


def forecast(
    scheduler: Scheduler, storage: Storage | None, submit: Submit, shared: Locate | None = None
) -> Explained:
    """`shared` is a look-up that has been to the shared store."""
    if not submit.use_cache:
        return Explained(submit.request_id, CacheUsage(), None)
    usage = _usage(scheduler.cache, storage, submit, shared.checkpoint if shared else 0)
    stored = storage.divergence(submit.namespace, submit.prompt) if storage else Divergence()
    if shared and shared.divergence.known > stored.known:
        stored = shared.divergence
    miss = scheduler.misses.diagnose_miss(
        submit, scheduler.misses.match_on_arrival(submit), stored, usage.cached_tokens
    )
    return Explained(submit.request_id, usage, miss)


def _usage(cache: PrefixCache, storage: Storage | None, submit: Submit, shared_length: int) -> CacheUsage:
    namespace, prompt = submit.namespace, submit.prompt
    match = cache.tree.match(namespace, prompt)
    pinned = sum(match.overlap(node) for node in match.nodes if node.pins)
    for pin in submit.pins:
        pinned = max(pinned, cache.pins.room(namespace, prompt[: pin.length], None))
    if submit.sampling.prompt_logprobs is not None:
        return CacheUsage(pinned_tokens=pinned)
    in_memory = cache.resumable_length(namespace, prompt)
    usable = dict.fromkeys(Tier, 0)
    for node in match.nodes:
        usable[node.tier] += max(0, min(node.written, in_memory - node.start))
    device, host = usable[Tier.DEVICE], usable[Tier.HOST]
    stored = storage.stored_length(namespace, prompt) if storage else 0
    disk, shared = max(0, stored - in_memory), max(0, shared_length - max(stored, in_memory))
    return CacheUsage(device, in_memory - device - host, host, disk, pinned, shared)
