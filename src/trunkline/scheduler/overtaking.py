"""When a short request may go ahead of long ones, rather than wait for one of them to end.

Nobody starves. Whoever overtakes is several times shorter than a running sequence, so overtaking dies
out once the long ones have ended, and the oldest running sequence is never the one to give way.
"""

from collections import Counter

from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Tier
from trunkline.scheduler.sequence import Sequence

# A preemption can cost a recomputation, so it has to save a wait that is both far longer and long.
_TIMES_LONGER = 4
_STEPS_LONGER = 32
_MIN_LIKELY_TOKENS = 128


class Overtaking:
    def __init__(self, cache: PrefixCache, prompt_tokens_per_step: int) -> None:
        self._cache = cache
        self._prompt_tokens_per_step = prompt_tokens_per_step

    def likely_steps(self, sequence: Sequence) -> int:
        """A reply that may stop by itself is expected to double its length so far, whatever its limit."""
        if not sequence.request.sampling.stop_tokens:
            return self._most_steps(sequence)
        return self._steps(sequence, min(sequence.samples_left, max(_MIN_LIKELY_TOKENS, sequence.produced)))

    def far_longer(self, sequence: Sequence, running: list[Sequence]) -> list[Sequence]:
        """Those that `sequence` may overtake: never its own choices, or its tenant's of higher priority."""
        request = sequence.request
        by_limit = _TIMES_LONGER * self._most_steps(sequence) + _STEPS_LONGER
        by_likely_length = _TIMES_LONGER * self.likely_steps(sequence) + _STEPS_LONGER
        return [
            other
            for other in running
            if (self._most_steps(other) >= by_limit or self.likely_steps(other) >= by_likely_length)
            and other.request is not request
            and not other.request.outranks(request)
        ]

    def fits_without(self, sequence: Sequence, leaving: list[Sequence], headroom: int) -> bool:
        """Whether memory would hold `sequence` if the `leaving` were preempted."""
        cache, paths = self._cache, [other.path for other in leaving if other.path]
        holds = Counter(node for path in paths for node in path.tip.upwards())
        freed = sum(node.size for node, count in holds.items() if count == node.holders and not node.pins)
        freed += sum(len(path.reserved_slots) for path in paths)
        match = cache.tree.match(sequence.namespace, sequence.tokens)
        kept = sum(
            match.overlap(node)
            for node in match.nodes
            if node.tier is Tier.DEVICE and (node.pins or node.holders > holds[node])
        )
        needed = len(sequence.tokens) - kept + cache.checkpoint_tokens + headroom
        return needed <= cache.placement.available(with_pins=False) + freed

    def _most_steps(self, sequence: Sequence) -> int:
        return self._steps(sequence, sequence.samples_left)

    def _steps(self, sequence: Sequence, tokens: int) -> int:
        """Multiplied by the choices and prompts that its caller sent together."""
        submit = sequence.request.submit
        steps = sequence.uncomputed // self._prompt_tokens_per_step + tokens
        return steps * submit.choices * submit.batch_size
