"""Gives each request its explanation, by watching the commands and events that pass."""

from array import array
from dataclasses import dataclass, field, replace

from trunkline.cache.explanation import Sighting, Trail, judge, look
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Tier
from trunkline.messages import Abort, Event, Explained, Failed, Generated, Miss, Prefilled, Submit
from trunkline.records import CacheUsage, Tokens
from trunkline.tiers.interface import Storage

_TRAIL_RATIO = 16  # tokens remembered for each token of capacity
_TRAIL_TOKENS = (2**20, 2**26)  # the least and the most


@dataclass(slots=True)
class _Watched:
    submit: Submit
    sighting: Sighting
    outputs: dict[int, Tokens] = field(default_factory=dict)  # of open choices, once the prompt is computed


class Explainer:
    def __init__(self, cache: PrefixCache, storage: Storage | None) -> None:
        self._cache = cache
        self._storage = storage
        least, most = _TRAIL_TOKENS
        capacity = cache.placement.device.capacity + cache.placement.host_capacity
        self.trail = Trail(max(least, min(_TRAIL_RATIO * capacity, most)))
        self._watched: dict[int, _Watched] = {}

    def submit(self, submit: Submit) -> None:
        if submit.use_cache:
            self._watched[submit.request_id] = _Watched(submit, self._look(submit))

    def abort(self, abort: Abort) -> None:
        if watched := self._watched.get(abort.request_id):
            for choice in [choice for choice in watched.outputs if abort.choice in (None, choice)]:
                self._end(watched, choice)
            if abort.choice is None:
                self._watched.pop(abort.request_id, None)

    def flush(self, tenant: str) -> None:
        """Open requests too lose what they saw, and leave no trail."""
        self.trail.forget(lambda namespace: namespace.tenant == tenant)
        self._watched = {
            request_id: watched
            for request_id, watched in self._watched.items()
            if watched.submit.namespace.tenant != tenant
        }

    def annotate(self, event: Event) -> Event:
        if watched := self._watched.get(event.request_id):
            submit = watched.submit
            if isinstance(event, Generated) and event.choice in watched.outputs:
                watched.outputs[event.choice].extend(event.tokens)
                if event.finish_reason:
                    self._end(watched, event.choice)
            elif isinstance(event, Prefilled):
                self.trail.add(submit.namespace, submit.prompt)
                watched.outputs = {choice: array("i") for choice in range(submit.choices)}
                return replace(event, miss=self._judge(submit, watched.sighting, event.cache.cached_tokens))
            elif isinstance(event, Failed):
                del self._watched[event.request_id]
        return event

    def foresee(self, submit: Submit, shared_length: int = 0) -> Explained:
        """What the request would get if admitted now, when the shared store reaches `shared_length`."""
        if not submit.use_cache:
            return Explained(submit.request_id, CacheUsage(), None)
        usage = self._foresee_usage(submit, shared_length)
        miss = self._judge(submit, self._look(submit), usage.cached_tokens)
        return Explained(submit.request_id, usage, miss)

    def _foresee_usage(self, submit: Submit, shared_length: int) -> CacheUsage:
        namespace, prompt = submit.namespace, submit.prompt
        match = self._cache.tree.match(namespace, prompt)
        pinned = sum(match.overlap(node) for node in match.nodes if node.pins)
        for pin in submit.pins:
            pinned = max(pinned, self._cache.pins.room(namespace, prompt[: pin.length], None))
        if submit.sampling.prompt_logprobs is not None:
            return CacheUsage(pinned_tokens=pinned)
        in_memory = self._cache.resumable_length(namespace, prompt)
        stored = self._storage.stored_length(namespace, prompt) if self._storage else 0
        device, host = (
            sum(
                max(0, min(node.written, in_memory - node.start)) for node in match.nodes if node.tier is tier
            )
            for tier in (Tier.DEVICE, Tier.HOST)
        )
        disk, shared = max(0, stored - in_memory), max(0, shared_length - max(stored, in_memory))
        return CacheUsage(device, in_memory - device - host, host, disk, pinned, shared)

    def _look(self, submit: Submit) -> Sighting:
        return look(self._cache.tree, self.trail, submit.namespace, submit.prompt)

    def _judge(self, submit: Submit, sighting: Sighting, reused: int) -> Miss | None:
        if submit.sampling.prompt_logprobs is not None:  # it runs cached tokens again, at its own wish
            reused = max(reused, sighting.present)
        checkpoints = self._cache.checkpoint_tokens > 0
        return judge(
            self._cache.tree, submit.namespace, submit.prompt, sighting, reused, checkpoints=checkpoints
        )

    def _end(self, watched: _Watched, choice: int) -> None:
        submit = watched.submit
        if computed := watched.outputs.pop(choice)[:-1]:  # the last token drawn never runs
            self.trail.add(submit.namespace, submit.prompt + computed)
        if not watched.outputs:
            del self._watched[submit.request_id]
