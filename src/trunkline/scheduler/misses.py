"""Gives each request the reason why it did not reuse more."""

from trunkline.cache.miss_diagnosis import ArrivalMatch, ComputedHistory, diagnose_miss, match_on_arrival
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.messages import Miss, Submit
from trunkline.records import Namespace
from trunkline.scheduler.sequence import ScheduledRequest, Sequence
from trunkline.tier_jobs import Divergence

_HISTORY_RATIO = 16  # tokens remembered for each token of capacity
_HISTORY_TOKENS = (2**20, 2**26)  # the least and the most


class MissDiagnoser:
    def __init__(self, cache: PrefixCache) -> None:
        least, most = _HISTORY_TOKENS
        capacity = cache.placement.device.capacity + cache.placement.host_capacity
        self.history = ComputedHistory(max(least, min(_HISTORY_RATIO * capacity, most)))
        self._cache = cache

    def match_on_arrival(self, submit: Submit) -> ArrivalMatch:
        namespace = submit.namespace
        return match_on_arrival(
            self._cache.tree, self.history, namespace, submit.prompt, may_quote=self._may_quote(namespace)
        )

    def diagnose_miss(
        self, submit: Submit, arrival_match: ArrivalMatch, stored: Divergence, reused: int
    ) -> Miss | None:
        checkpoints = self._cache.checkpoint_tokens > 0
        arrival_match = arrival_match.with_stored(stored, checkpoints=checkpoints)
        if submit.sampling.prompt_logprobs is not None:  # it runs cached tokens again, at its own wish
            reused = max(reused, arrival_match.present, stored.known)
        tree, namespace = self._cache.tree, submit.namespace
        if reused > arrival_match.known:  # from the disk, or from a request that was admitted in the meantime
            arrival_match = arrival_match.extended(
                tree, namespace, submit.prompt, reused, may_quote=self._may_quote(namespace)
            )
        return diagnose_miss(submit.prompt, arrival_match, reused, checkpoints=checkpoints)

    def prefilled(self, request: ScheduledRequest, reused: int) -> Miss | None:
        if request.arrival_match is None:
            return None
        self.history.add(request.namespace, request.submit.prompt)
        return self.diagnose_miss(request.submit, request.arrival_match, request.reuse.divergence, reused)

    def ended(self, sequence: Sequence) -> None:
        if sequence.request.arrival_match and sequence.produced > 1:
            self.history.add(sequence.request.namespace, sequence.tokens[:-1])  # the last drawn never runs

    def _may_quote(self, namespace: Namespace) -> bool:
        """Not from the tree while it holds flushed text, for a request that is still running."""
        return all(path.keep or path.tip.namespace != namespace for path in self._cache.paths)
