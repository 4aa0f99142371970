"""Gives each request the reason why it did not reuse more."""

from trunkline.cache.explanation import Sighting, Trail, judge, look
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.messages import Miss, Submit
from trunkline.records import Namespace
from trunkline.scheduler.sequence import Request, Sequence
from trunkline.tier_jobs import Divergence

_TRAIL_RATIO = 16  # tokens remembered for each token of capacity
_TRAIL_TOKENS = (2**20, 2**26)  # the least and the most


class Misses:
    def __init__(self, cache: PrefixCache) -> None:
        least, most = _TRAIL_TOKENS
        capacity = cache.placement.device.capacity + cache.placement.host_capacity
        self.trail = Trail(max(least, min(_TRAIL_RATIO * capacity, most)))
        self._cache = cache

    def look(self, submit: Submit) -> Sighting:
        namespace = submit.namespace
        return look(
            self._cache.tree, self.trail, namespace, submit.prompt, may_quote=self._may_quote(namespace)
        )

    def judge(self, submit: Submit, sighting: Sighting, stored: Divergence, reused: int) -> Miss | None:
        checkpoints = self._cache.checkpoint_tokens > 0
        sighting = sighting.with_stored(stored, checkpoints=checkpoints)
        if submit.sampling.prompt_logprobs is not None:  # it runs cached tokens again, at its own wish
            reused = max(reused, sighting.present, stored.known)
        tree, namespace = self._cache.tree, submit.namespace
        if reused > sighting.known:  # from the disk, or from a request that was admitted in the meantime
            sighting = sighting.extended(
                tree, namespace, submit.prompt, reused, may_quote=self._may_quote(namespace)
            )
        return judge(submit.prompt, sighting, reused, checkpoints=checkpoints)

    def prefilled(self, request: Request, reused: int) -> Miss | None:
        if request.sighting is None:
            return None
        self.trail.add(request.namespace, request.submit.prompt)
        return self.judge(request.submit, request.sighting, request.bill.divergence, reused)

    def ended(self, sequence: Sequence) -> None:
        if sequence.request.sighting and sequence.produced > 1:
            self.trail.add(sequence.request.namespace, sequence.tokens[:-1])  # the last drawn never runs

    def _may_quote(self, namespace: Namespace) -> bool:
        """Not from the tree while it holds flushed text, for a request that is still running."""
        return all(path.keep or path.tip.namespace != namespace for path in self._cache.paths)
