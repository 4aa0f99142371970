"""Work that other engines are waiting for: its rows are saved as they are finished."""

from collections.abc import Callable
from dataclasses import dataclass

from trunkline.cache.checkpoints import on_the_way
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Tier
from trunkline.tier_jobs import Claim


@dataclass(slots=True)
class _Work:
    path: Path
    saved: int  # the position up to which saves have been asked for
    saving: int = 0  # of those, how many have not ended


class Claims:
    def __init__(self, cache: PrefixCache, save: Callable[[Path, int, Claim], bool]) -> None:
        """`save` takes over a hold, and says whether it could start saving that many of its tokens."""
        self._cache = cache
        self._save = save
        self._work: dict[Claim, _Work] = {}

    def __bool__(self) -> bool:
        return bool(self._work)

    def answered(self, claim: Claim, path: Path) -> None:
        if claim.end:
            self._work[claim] = _Work(path, 0)
        else:
            claim.closed = True

    def frontiers(self) -> list[tuple[Claim, int]]:
        """What will be complete once the steps planned so far are."""
        return [(claim, work.path.frontier()[0]) for claim, work in self._work.items() if self._is_live(work)]

    def publish(self, frontiers: list[tuple[Claim, int]]) -> None:
        for claim, written in frontiers:
            work = self._work.get(claim)
            if work is None or not self._is_live(work) or work.saved >= min(written, claim.end):
                continue
            for checkpoint in reversed(list(on_the_way(work.path.tip, written))):
                if checkpoint.start > work.saved and checkpoint.tier is Tier.DEVICE and checkpoint.written:
                    work.saving += self._save(self._cache.share(work.path, checkpoint), checkpoint.end, claim)
            if self._save(self._cache.share(work.path), written, claim):
                work.saved, work.saving = written, work.saving + 1

    def saved(self, claim: Claim) -> None:
        self._work[claim].saving -= 1

    def review(self) -> None:
        """Closes the claims that nothing more will come of, and takes up others' wishes for checkpoints."""
        for claim, work in list(self._work.items()):
            if self._is_live(work) and work.saved < claim.end:
                wanted_checkpoints, claim.wanted_checkpoints = claim.wanted_checkpoints, []
                ahead = range(work.path.frontier()[0] + 1, claim.end + 1) if wanted_checkpoints else ()
                if self._cache.checkpoint_tokens:
                    self._cache.checkpoints.mark(
                        work.path.tip, [at for at in wanted_checkpoints if at in ahead]
                    )
            elif not work.saving:
                claim.closed = True
                del self._work[claim]

    def _is_live(self, work: _Work) -> bool:
        return work.path in self._cache.paths and work.path.keep
