"""Prefills that other replicas are waiting for. Their KV is saved chunk by chunk, as it is computed."""

from collections.abc import Callable
from dataclasses import dataclass

from trunkline.cache.checkpoints import checkpoints_above
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Tier
from trunkline.tier_jobs import CheckpointsWanted, Claim


@dataclass(slots=True)
class _Prefill:
    path: Path
    saved: int = 0  # the position up to which saves have been started
    saving: int = 0  # how many of those saves have not ended


class Claims:
    def __init__(self, cache: PrefixCache, save: Callable[[Path, int, Claim], bool]) -> None:
        """`save` takes over a path, and says whether it could start saving that many of its tokens."""
        self.open: dict[Claim, _Prefill] = {}
        self._cache = cache
        self._save = save

    def add(self, claim: Claim, path: Path) -> None:
        self.open[claim] = _Prefill(path)

    def frontiers(self) -> list[tuple[Claim, int]]:
        """How far each will be computed once the steps planned so far have ended."""
        return [(claim, self.open[claim].path.frontier()[0]) for claim in self.open if self._is_active(claim)]

    def publish(self, frontiers: list[tuple[Claim, int]]) -> None:
        for claim, written in frontiers:
            if not self._is_active(claim) or (prefill := self.open[claim]).saved >= written:
                continue
            for checkpoint in reversed(list(checkpoints_above(prefill.path.tip, written))):
                if checkpoint.start > prefill.saved and checkpoint.tier is Tier.DEVICE and checkpoint.written:
                    hold = self._cache.share(prefill.path, checkpoint)
                    prefill.saving += self._save(hold, checkpoint.end, claim)
            if self._save(self._cache.share(prefill.path), written, claim):
                prefill.saved, prefill.saving = written, prefill.saving + 1

    def mark_checkpoints(self, wanted: CheckpointsWanted) -> None:
        if self._is_active(wanted.claim) and self._cache.checkpoint_tokens:
            path = self.open[wanted.claim].path
            ahead = range(path.frontier()[0] + 1, wanted.claim.end + 1)
            self._cache.checkpoints.mark(path.tip, [at for at in wanted.positions if at in ahead])

    def take_finished(self) -> list[Claim]:
        """The claims for which nothing more will be saved."""
        finished = [claim for claim in self.open if not (self.open[claim].saving or self._is_active(claim))]
        for claim in finished:
            del self.open[claim]
        return finished

    def _is_active(self, claim: Claim) -> bool:
        if (prefill := self.open.get(claim)) is None or prefill.saved >= claim.end:
            return False
        return prefill.path in self._cache.paths and self._cache.epochs.is_current(prefill.path)
