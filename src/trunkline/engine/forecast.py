"""What a request would find cached if it were admitted now. Changes nothing."""

from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import ReuseRecord, Tier
from trunkline.messages import Explained, Submit
from trunkline.records import CacheUsage
from trunkline.scheduler.scheduler import Scheduler
from trunkline.tier_jobs import Divergence, ReadResult


def forecast(scheduler: Scheduler, submit: Submit, stored: ReadResult | None) -> Explained:
    """`stored` is what storage has of the prompt."""
    if not submit.use_cache:
        return Explained(submit.request_id, CacheUsage(), None)
    if not scheduler.cache.epochs.is_current(submit):  # a flush has erased what storage found
        stored = None
    misses, usage = scheduler.misses, _usage(scheduler.cache, submit, stored)
    divergence = stored.divergence if stored else Divergence()
    miss = misses.diagnose(submit, misses.match_on_arrival(submit), divergence, usage.cached_tokens)
    return Explained(submit.request_id, usage, miss)


def _usage(cache: PrefixCache, submit: Submit, stored: ReadResult | None) -> CacheUsage:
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
    on_disk = max(in_memory, stored.end - stored.shared if stored else 0)
    start = max(on_disk, stored.end if stored else 0)
    reuse = ReuseRecord(usable[Tier.DEVICE], usable[Tier.HOST], computed=len(prompt) - start)
    reuse.disk, reuse.shared = on_disk - in_memory, start - on_disk
    return reuse.usage(len(prompt), pinned)
