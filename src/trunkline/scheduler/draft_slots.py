"""Speculative decoding: gives each decoding sequence KV slots for its draft tokens."""

from array import array

from cachetools import LRUCache

from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.plan import DraftNeeds, DraftSlots
from trunkline.records import Namespace, Tokens
from trunkline.scheduler.sequence import Sequence

_RECALLED_NAMESPACES = 256


class DraftSlotPolicy:
    def __init__(self, cache: PrefixCache, needs: DraftNeeds) -> None:
        self._cache = cache
        self._needs = needs
        self.are_wanted = True  # while drafts would not pay, steps are planned as without speculation
        self._outputs = LRUCache[Namespace, Tokens](_RECALLED_NAMESPACES)  # for drafts by look-up

    def reserve(self, sequence: Sequence, path: Path) -> None:
        """Takes what can be had without preempting anyone. The runner makes do with that."""
        if sequence.request.prefilled and sequence.samples_left > 1:
            self._cache.reserve_ahead(path, self._needs.slots)

    def slots_for(self, sequence: Sequence, path: Path, interval: int | None) -> DraftSlots | None:
        """A draft never passes `max_tokens`, the next regular checkpoint, or the LongRoPE threshold."""
        request, first = sequence.request, sequence.produced + 1
        slots = path.reserved_slots[: -self._needs.slots - 1 : -1]
        depth = min(self._needs.depth, len(slots), request.sampling.max_tokens - first)
        if interval:
            depth = min(depth, -path.length % interval)
        if request.long_rope_after is not None and not path.tip.namespace.long_rope:
            depth = min(depth, request.long_rope_after - path.length)
        if depth < 1:
            return None
        uniforms = [0.0] * depth
        if request.sampling.temperature:
            uniforms = [request.uniform(sequence.choice, first + ahead) for ahead in range(depth)]
        return DraftSlots(slots, uniforms, self._outputs.get(request.namespace))

    def remember(self, sequence: Sequence) -> None:
        request, most = sequence.request, self._needs.recalled_tokens
        if not (most and sequence.produced and request.submit.use_cache):
            return
        if not self._cache.epochs.is_current(request):
            return
        outputs = self._outputs.pop(request.namespace, array("i"))
        outputs += sequence.tokens[request.prompt_length :]
        outputs.append(-1)
        del outputs[:-most]
        self._outputs[request.namespace] = outputs

    def forget(self, tenant: str) -> None:
        for namespace in [namespace for namespace in self._outputs if namespace.tenant == tenant]:
            del self._outputs[namespace]
