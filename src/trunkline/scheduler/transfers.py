"""The scheduler's side of the tiers: which copies to ask for, and whose rows are still on their way."""

from collections.abc import Iterable

from trunkline.cache.checkpoints import on_the_way
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Fetch, Tier
from trunkline.messages import Done, Event, Failed, Flush
from trunkline.plan import ERASE_REFUSED, Erase, HostCopy, Load, Locate, Save, StorageJob
from trunkline.scheduler.sequence import Sequence

_SAVED_CHECKPOINTS = 8  # at the end of each request; the others wait for shutdown


class Transfers:
    """A storage job holds its own path until it is collected, whatever becomes of its request."""

    def __init__(self, cache: PrefixCache, *, has_storage: bool) -> None:
        self.has_storage = has_storage
        self.copies_finished = 0
        self.short_of_slots = False  # set while saves hold slots that a request is waiting for
        self._cache = cache
        self._new_jobs: list[StorageJob] = []
        self._loads: dict[Load, Path] = {}
        self._saves: dict[Save, Path] = {}
        self._erases: dict[Erase, int] = {}
        self._locates: set[Locate] = set()

    @property
    def saving(self) -> bool:
        return bool(self._saves)

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._saves or self._erases or self._locates)

    def take(self) -> tuple[list[HostCopy], list[StorageJob]]:
        placement = self._cache.placement
        taken = placement.copies, self._new_jobs
        placement.copies, self._new_jobs = [], []
        return taken

    def want(self, sequence: Sequence, path: Path) -> None:
        """Has storage asked for the rows that a new path brought, once the frontier reaches them."""
        # The last token runs anyway, so alone it is not worth asking for.
        worthwhile = self.has_storage and sequence.request.submit.use_cache and sequence.backlog > 1
        for node in path.unwritten():
            if node.holders == 1:
                node.fetch = Fetch.WANTED if worthwhile else Fetch.SETTLED

    def locate(self, sequence: Sequence, by: int) -> Locate | None:
        """Asks storage for its deepest checkpoint up to position `by`."""
        if not (self.has_storage and sequence.request.submit.use_cache):
            return None
        job = Locate(sequence.request.namespace, sequence.tokens[:by])
        self._locates.add(job)
        self._new_jobs.append(job)
        return job

    def is_locating(self, job: Locate) -> bool:
        return job in self._locates

    def load_checkpoint(self, path: Path, position: int) -> None:
        """With the rows that are missing before it, in slots that the path has reserved."""
        checkpoint = self._cache.checkpoints.add(path, position, to_load=True)
        self._load(self._cache.share(path, checkpoint))
        self._cache.checkpoints.let_go(path, but_at={held.start for held in path.checkpoints} - {position})

    def runnable_from(self, path: Path) -> int | None:
        """The path's frontier, or None while it waits for a copy."""
        if path.fence > self.copies_finished:
            return None
        written, fetch = path.frontier()
        if fetch is Fetch.WANTED:
            self._load(self._cache.share(path))
        return written if fetch is Fetch.SETTLED else None

    def save_and_release(self, path: Path, length: int) -> None:
        if not (self.has_storage and length and path.keep and path.fence <= self.copies_finished):
            self._cache.release(path)
            return
        self._cache.checkpoints.let_go(path)
        if self._cache.checkpoint_tokens:
            found = [c for c in on_the_way(path.tip, length) if c.tier is Tier.DEVICE and c.written]
            found.sort(key=lambda checkpoint: -(checkpoint.saves or length))
            for checkpoint in found[:_SAVED_CHECKPOINTS]:
                hold = self._cache.share(path, checkpoint)
                if hold.fence <= self.copies_finished:
                    self._save(hold, hold.length)
                else:
                    self._cache.release(hold)
        self._save(path, length)

    def erase(self, flush: Flush) -> None:
        job = Erase(flush.tenant, self._cache.pins.prefixes(flush.tenant))
        self._erases[job] = flush.request_id
        self._new_jobs.append(job)

    def settle(self, copies_finished: int, jobs: Iterable[tuple[StorageJob, int]]) -> list[Event]:
        """Takes note of what has ended, and answers the flushes among it."""
        self.copies_finished = copies_finished
        flushes: list[Event] = []
        for job, filled in jobs:
            if isinstance(job, Load):
                hold = self._loads.pop(job)
                hold.set_fetch(Fetch.SETTLED)
                hold.advance(job.start + filled, loaded=True)
                self._cache.release(hold)
            elif isinstance(job, Save):
                self._cache.release(self._saves.pop(job))
            elif isinstance(job, Locate):
                self._locates.remove(job)
            elif filled == ERASE_REFUSED:
                message = "memory is flushed, but the disk refused to delete its files; see the server's log"
                flushes.append(Failed(self._erases.pop(job), "not_erased", message))
            else:
                flushes.append(Done(self._erases.pop(job)))
        return flushes

    def _load(self, hold: Path) -> None:
        written, _ = hold.frontier()
        hold.set_fetch(Fetch.LOADING)
        load = Load(hold.tip.namespace, hold.tip.prefix(), written, hold.table[written:])
        self._loads[load] = hold
        self._new_jobs.append(load)

    def _save(self, path: Path, length: int) -> None:
        save = Save(path.tip.namespace, path.tip.prefix()[:length], path.table[:length], path.table[:0])
        self._saves[save] = path
        self._new_jobs.append(save)
