"""The scheduler's side of the tiers: which copies to ask for, and whose KV is still on its way."""

from dataclasses import replace
from functools import partial

from trunkline.cache.checkpoints import checkpoints_above
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import LoadState, Tier
from trunkline.messages import Progress
from trunkline.scheduler.claims import Claims
from trunkline.scheduler.sequence import Sequence
from trunkline.tier_jobs import Claim, Load, Locate, ReadResult, Save, StorageJob

_SAVED_CHECKPOINTS = 8  # at the end of each request; the others wait for shutdown


class Transfers:
    """A load or a save holds a path of its own until it ends, whatever becomes of its request."""

    def __init__(self, cache: PrefixCache, *, has_storage: bool) -> None:
        self.has_storage = has_storage
        self.progress_tokens = 1024  # the least that is worth saving before a prefill ends
        self.copies_finished = 0
        self.short_of_slots = False  # whether a request lacked slots in the step planned last
        self.claims = Claims(cache, partial(self._save, in_progress=True))
        self.new_jobs: list[StorageJob] = []  # for the engine to take
        self.pin_states: dict[int, Path] = {}  # by request, for the engine to store and release
        self._cache = cache
        self._loads: dict[Load, tuple[Path, Path]] = {}  # its own path, and its request's
        self._saves: dict[Save, Path] = {}
        self._locates: dict[Locate, tuple[Sequence, Path]] = {}

    @property
    def saving(self) -> bool:
        return bool(self._saves or self.pin_states)

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._saves or self._locates or self.claims.open)

    def plan_loads(self, sequence: Sequence, path: Path) -> None:
        """Marks the nodes that a new path added, to be loaded once the frontier reaches them."""
        # The last token runs anyway, so alone it is not worth asking for.
        lacking = path.length - path.frontier()[0]
        worthwhile = self.has_storage and sequence.request.asks_storage and lacking > 1
        for node in path.unwritten():
            if node.holders == 1:
                node.load_state = LoadState.WANTED if worthwhile else LoadState.NOT_NEEDED

    def locate(self, sequence: Sequence, path: Path, by: int) -> bool:
        """Asks storage for its deepest checkpoint up to `by`, unless False. Sets `sequence.located` later."""
        if self.has_storage and sequence.request.asks_storage:
            self._locate(Locate(sequence.namespace, sequence.tokens[:by], may_claim=True), sequence, path)
            return True
        return False

    def load_checkpoint(self, path: Path, position: int) -> None:
        """Into slots that the path has reserved, together with the KV that is missing before it."""
        checkpoint = self._cache.checkpoints.add(path, position, to_load=True)
        self._load(self._cache.share(path, checkpoint), path)
        others = {held.start for held in path.checkpoints} - {position}
        self._cache.checkpoints.release(path, except_at=others)

    def runnable_from(self, path: Path) -> int | None:
        """The path's frontier, or None while it waits for storage."""
        written, load_state = path.frontier()
        if load_state is LoadState.WANTED:
            self._load(self._cache.share(path), path)
        return written if load_state is LoadState.NOT_NEEDED else None

    def save_and_release(self, path: Path, length: int) -> None:
        is_wanted = self.has_storage and length and self._cache.epochs.is_current(path)
        if not is_wanted or path.fence > self.copies_finished:
            return self._cache.release(path)
        self._cache.checkpoints.release(path)
        if self._cache.checkpoint_tokens:
            found = [c for c in checkpoints_above(path.tip, length) if c.tier is Tier.DEVICE and c.written]
            found.sort(key=lambda checkpoint: -(checkpoint.tokens_saved or length))
            for checkpoint in found[:_SAVED_CHECKPOINTS]:
                self._save(self._cache.share(path, checkpoint), checkpoint.end)
        self._save(path, length)

    def save_progress(self, sequence: Sequence, progress: Progress) -> None:
        """Saves what a restart could go on from, now and then. `progress` is from a step that has ended."""
        request, path, length = sequence.request, sequence.path, progress.processed
        if not (self.has_storage and path and self._cache.epochs.is_current(path)):
            return
        checkpoint = None
        if self._cache.checkpoint_tokens:
            found = (
                each
                for each in checkpoints_above(path.tip, length)
                if each.tier is Tier.DEVICE and each.written
            )
            checkpoint = next(found, None)
            length = checkpoint.start if checkpoint else 0
        is_behind = any(job.in_progress and not job.claim for job in self._saves)
        if length >= max(request.saved_tokens, progress.cached) + self.progress_tokens and not is_behind:
            request.saved_tokens = length
            hold = self._cache.share(path, checkpoint or self._cache.tree.boundary(path.tip, length))
            self._save(hold, hold.length, in_progress=True)

    def hold_pin_state(self, request_id: int, path: Path) -> None:
        """Holds what a pin that is kept on disk has to store: its tokens, and any checkpoint after them."""
        end = path.tip.checkpoint if self._cache.checkpoint_tokens else path.tip
        assert end is not None
        assert (end.tier, end.written) == (Tier.DEVICE, end.size)
        self.pin_states[request_id] = self._cache.share(path, end)

    def save_ended(self, job: Save) -> None:
        self._cache.release(self._saves.pop(job))
        if job.claim:
            self.claims.open[job.claim].saving -= 1

    def read_ended(self, result: ReadResult) -> None:
        job = result.job
        path = self._load_ended(job, result) if isinstance(job, Load) else self._locate_ended(job, result)
        # A job that may not claim is for a checkpoint, whose tokens are not the prompt's.
        if job.may_claim and result.divergence.known >= path.reuse.divergence.known:
            path.reuse.divergence = result.divergence
        if result.claim:
            self.claims.add(result.claim, path)

    def _load_ended(self, job: Load, result: ReadResult) -> Path:
        hold, path = self._loads.pop(job)
        if hold.frontier()[0] >= job.start:  # or the step that was to write the KV before it has failed
            hold.advance(result.end - result.shared, loaded=True)
            hold.advance(result.end, shared=True)
        hold.set_load_state(LoadState.WANTED if result.peer_is_computing else LoadState.NOT_NEEDED)
        if hold.tip.is_checkpoint and not hold.unwritten() and path in self._cache.paths:
            self._cache.checkpoints.hold(path, hold.tip)  # or it could be evicted before it is used
        self._cache.release(hold)
        return path

    def _locate_ended(self, job: Locate, result: ReadResult) -> Path:
        sequence, path = self._locates.pop(job)
        if path in self._cache.paths and result.peer_is_computing:
            self._locate(job, sequence, path)
        elif path is sequence.path:
            sequence.located = result
        return path

    def _locate(self, job: Locate, sequence: Sequence, path: Path) -> None:
        job = replace(job, start=path.checkpoints[0].start if path.checkpoints else 0)
        self._locates[job] = sequence, path
        self.new_jobs.append(job)

    def _load(self, hold: Path, path: Path) -> None:
        written, _ = hold.frontier()
        hold.set_load_state(LoadState.LOADING)
        may_claim = not hold.tip.is_checkpoint
        load = Load(hold.namespace, hold.tip.prefix(), written, hold.table[written:], may_claim)
        self._loads[load] = hold, path
        self.new_jobs.append(load)

    def _save(
        self, hold: Path, length: int, claim: Claim | None = None, *, in_progress: bool = False
    ) -> bool:
        if hold.fence > self.copies_finished:
            self._cache.release(hold)
            return False
        tokens, slots = hold.tip.prefix()[:length], hold.table[:length]
        save = Save(hold.namespace, tokens, slots, slots[:0], in_progress, claim)
        self._saves[save] = hold
        self.new_jobs.append(save)
        return True
