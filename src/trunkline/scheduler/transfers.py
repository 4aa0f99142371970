"""The scheduler's side of the tiers: which copies to ask for, and whose rows are still on their way."""

from collections.abc import Iterable

from trunkline.cache.checkpoints import on_the_way
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Fetch, Tier
from trunkline.messages import Done, Event, Failed, Flush
from trunkline.scheduler.claims import Claims
from trunkline.scheduler.sequence import Sequence
from trunkline.tier_jobs import (
    ERASE_REFUSED,
    Claim,
    Divergence,
    Erase,
    HostCopy,
    Load,
    Locate,
    Save,
    StorageJob,
)

_SAVED_CHECKPOINTS = 8  # at the end of each request; the others wait for shutdown


class Transfers:
    """A storage job holds its own path until it is collected, whatever becomes of its request."""

    def __init__(self, cache: PrefixCache, *, has_storage: bool) -> None:
        self.has_storage = has_storage
        self.copies_finished = 0
        self.short_of_slots = False  # set while saves hold slots that a request is waiting for
        self.claims = Claims(cache, self._save_hold)
        self._cache = cache
        self._new_jobs: list[StorageJob] = []
        self._loads: dict[Load, tuple[Path, Path]] = {}  # its own hold, and the path that it is for
        self._saves: dict[Save, Path] = {}
        self._erases: dict[Erase, int] = {}
        self._locates: dict[Locate, Path] = {}

    @property
    def saving(self) -> bool:
        return bool(self._saves)

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._saves or self._erases or self._locates or self.claims)

    def take(self) -> tuple[list[HostCopy], list[StorageJob]]:
        placement = self._cache.placement
        taken = placement.copies, self._new_jobs
        placement.copies, self._new_jobs = [], []
        return taken

    def want(self, sequence: Sequence, path: Path) -> None:
        """Has storage asked for the rows that a new path brought, once the frontier reaches them."""
        # The last token runs anyway, so alone it is not worth asking for.
        lacking = path.length - path.frontier()[0]
        worthwhile = self.has_storage and sequence.request.asks_storage and lacking > 1
        for node in path.unwritten():
            if node.holders == 1:
                node.fetch = Fetch.WANTED if worthwhile else Fetch.NOT_NEEDED

    def locate(self, sequence: Sequence, by: int) -> Locate | None:
        """Asks storage for its deepest checkpoint up to position `by`."""
        if not (self.has_storage and sequence.request.asks_storage):
            return None
        path = sequence.path
        assert path is not None
        job = Locate(sequence.namespace, sequence.tokens[:by])
        self._locate(job, path)
        return job

    def is_locating(self, job: Locate) -> bool:
        return job in self._locates

    def load_checkpoint(self, path: Path, position: int) -> None:
        """With the rows that are missing before it, in slots that the path has reserved."""
        checkpoint = self._cache.checkpoints.add(path, position, to_load=True)
        self._load(self._cache.share(path, checkpoint), path, None)
        self._cache.checkpoints.let_go(path, but_at={held.start for held in path.checkpoints} - {position})

    def runnable_from(self, path: Path) -> int | None:
        """The path's frontier, or None while it waits for storage."""
        written, fetch = path.frontier()
        if fetch is Fetch.WANTED:
            self._load(self._cache.share(path), path, Claim())
        return written if fetch is Fetch.NOT_NEEDED else None

    def save_and_release(self, path: Path, length: int) -> None:
        if not (self.has_storage and length and path.keep and path.fence <= self.copies_finished):
            self._cache.release(path)
            return
        self._cache.checkpoints.let_go(path)
        if self._cache.checkpoint_tokens:
            found = [c for c in on_the_way(path.tip, length) if c.tier is Tier.DEVICE and c.written]
            found.sort(key=lambda checkpoint: -(checkpoint.saves or length))
            for checkpoint in found[:_SAVED_CHECKPOINTS]:
                self._save_hold(self._cache.share(path, checkpoint), checkpoint.end)
        self._save_hold(path, length)

    def erase(self, flush: Flush) -> None:
        job = Erase(flush.tenant, self._cache.pins.prefixes(flush.tenant), flush.relayed)
        self._erases[job] = flush.request_id
        self._new_jobs.append(job)

    def collect_finished(self, copies_finished: int, jobs: Iterable[tuple[StorageJob, int]]) -> list[Event]:
        """Takes note of what has ended, and answers the flushes among it."""
        self.copies_finished = copies_finished
        flushes: list[Event] = []
        for job, filled in jobs:
            if isinstance(job, Load):
                self._loaded(job, job.start + filled)
            elif isinstance(job, Save):
                self._cache.release(self._saves.pop(job))
                if job.claim:
                    self.claims.saved(job.claim)
            elif isinstance(job, Locate):
                self._located(job)
            elif isinstance(job, Erase):
                request_id = self._erases.pop(job)
                flushes.append(Failed.not_erased(request_id) if filled == ERASE_REFUSED else Done(request_id))
        self.claims.review()
        return flushes

    def _loaded(self, job: Load, end: int) -> None:
        hold, path = self._loads.pop(job)
        hold.advance(end - job.shared, loaded=True)
        hold.advance(end, shared=True)
        hold.set_fetch(Fetch.WANTED if job.claim and job.claim.waiting else Fetch.NOT_NEEDED)
        if hold.tip.is_checkpoint and end == hold.length and path in self._cache.paths:
            self._cache.checkpoints.hold(path, hold.tip)  # or it could be evicted before it is used
        self._cache.release(hold)
        if job.claim:  # or it was for a checkpoint, whose tokens are not the prompt's
            _note_divergence(path, job.divergence)
            self.claims.answered(job.claim, path)

    def _located(self, job: Locate) -> None:
        path, claim = self._locates.pop(job), job.claim
        assert claim is not None
        _note_divergence(path, job.divergence)
        self.claims.answered(claim, path)
        if claim.waiting and path in self._cache.paths:
            self._locate(job, path)

    def _locate(self, job: Locate, path: Path) -> None:
        job.start = path.checkpoints[0].start if path.checkpoints else 0
        job.checkpoint, job.matched, job.claim = 0, 0, Claim()
        self._locates[job] = path
        self._new_jobs.append(job)

    def _load(self, hold: Path, path: Path, claim: Claim | None) -> None:
        written, _ = hold.frontier()
        hold.set_fetch(Fetch.LOADING)
        load = Load(hold.tip.namespace, hold.tip.prefix(), written, hold.table[written:], claim)
        self._loads[load] = hold, path
        self._new_jobs.append(load)

    def _save_hold(self, hold: Path, length: int, claim: Claim | None = None) -> bool:
        if hold.fence > self.copies_finished:
            self._cache.release(hold)
            return False
        tokens, slots = hold.tip.prefix()[:length], hold.table[:length]
        save = Save(hold.tip.namespace, tokens, slots, slots[:0], claim)
        self._saves[save] = hold
        self._new_jobs.append(save)
        return True


def _note_divergence(path: Path, divergence: Divergence) -> None:
    if divergence.known >= path.reuse.divergence.known:
        path.reuse.divergence = divergence
