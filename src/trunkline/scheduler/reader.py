"""Reads ahead, one turn at a time, with the memory, the place and the rows that no request wants."""

from dataclasses import replace

from trunkline.cache.checkpoints import has_checkpoint
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Fetch, Tier
from trunkline.messages import ReadAheadRequest, Submit
from trunkline.plan import MAX_SNAPSHOTS, StepBudget
from trunkline.records import Sampling
from trunkline.scheduler.admission import Admission
from trunkline.scheduler.backlog import Backlog
from trunkline.scheduler.pace import Pace
from trunkline.scheduler.planner import PlannedStep, Planner
from trunkline.scheduler.sequence import ScheduledRequest, Sequence
from trunkline.scheduler.states import NoSequenceStates
from trunkline.scheduler.transfers import Transfers

_LOOK_UPS = 4  # in one step, for a reading that is still worth starting
_BUDGET_DIVISOR = 8  # of the shared budget, for the rows beside requests


class Reader:
    """Its sequence is in no queue and in no count of requests, so nothing that they do depends on it."""

    def __init__(
        self,
        cache: PrefixCache,
        transfers: Transfers,
        states: NoSequenceStates,
        admission: Admission,
        planner: Planner,
        budget: StepBudget,
        draft_slots: int,
    ) -> None:
        self._cache = cache
        self._transfers = transfers
        self._states = states
        self._admission = admission
        self._planner = planner
        self._budget = budget
        self._draft_slots = draft_slots
        self._backlog = Backlog()
        self._pace = Pace()
        self._current: tuple[ReadAheadRequest, Sequence, Path] | None = None
        self._launched = 0  # steps that have a span of the current one

    def __len__(self) -> int:
        return len(self._backlog) + (self._current is not None)

    @property
    def held_tokens(self) -> int:
        """Those that nobody else holds."""
        if self._current is None:
            return 0
        path = self._current[2]
        return sum(node.size for node in (*path.tip.upwards(), *path.checkpoints) if node.holders == 1)

    def add(self, reading: ReadAheadRequest) -> None:
        self._backlog.add(reading)

    def forget(self, tenant: str) -> None:
        self._backlog.forget(tenant)
        if self._current and self._current[0].namespace.tenant == tenant:
            self._stop()

    def clear(self) -> None:
        self._backlog.clear()
        self._stop()

    def give_way(self) -> bool:
        """Lets go of whatever requests may want in this step. False if a launched step has to end first."""
        if self._current is None:
            return True
        reading, sequence, _ = self._current
        places = self._states.free_places(len(self._admission.running) + 1)
        slots = self._cache.placement.available(with_pins=False)
        if len(self._admission.queued) <= places and self._slots_wanted() <= slots:
            return True
        if self._launched:
            return False
        if not sequence.ended:
            self._backlog.add(reading)  # its finished chunks stay cached
        self._stop()
        return True

    def fill(self, step: PlannedStep) -> None:
        """Adds a span to a step whose requests have had all that they want."""
        if not self or self._admission.queued:
            return
        if self._current and _is_taken_over(self._current[2]):
            self._stop()
        if not (rows := self._spare_rows(step)):
            return
        if self._current is None:
            self._start_next()
        if self._current is None:
            return
        _, sequence, path = self._current
        # A request that holds all of it goes on with the work, at a request's speed.
        if not sequence.ended and path.tip.holders == 1 and self._planner.add_reading(step, sequence, rows):
            step.reads = True
            self._launched += 1

    def ran(self, step: PlannedStep, seconds: float) -> None:
        if not step.reads:
            return self._pace.rested(seconds)
        self._pace.read(seconds if len(step.spans) > 1 else 0.0)
        self._launched -= 1
        if self._current and self._current[1].ended:
            self._stop()

    def _spare_rows(self, step: PlannedStep) -> int:
        if not (self._admission.running or step.spans):
            return self._budget.shared  # enough for full speed, and a newcomer waits for one short step
        if self._launched or not self._pace.is_due(beside_prompts=step.prompt_tokens > 0):
            return 0
        rows = sum(len(span.tokens) for span in step.spans)  # a preempted reply's are not prompt tokens
        unused = self._budget.shared - max(step.prompt_tokens, rows - step.samples)
        return max(0, min(unused, max(1, self._budget.shared // _BUDGET_DIVISOR)))

    def _slots_wanted(self) -> int:
        """The most that requests may take in one step."""
        running, queued = self._admission.running, self._admission.queued
        if not (running or queued):
            return 0
        slots = (len(running) + len(queued)) * (self._cache.page_size + self._draft_slots + 1)
        slots += sum(len(sequence.tokens) for sequence in queued)
        if size := self._cache.checkpoint_tokens:
            starting = [*queued, *(sequence for sequence in running if not sequence.request.prefilled)]
            marks = sum(len(sequence.request.submit.boundaries) + 1 for sequence in starting)
            # Each may fetch one and end on one, and a decoding sequence takes one only now and then.
            slots += size * (2 * len(starting) + min(marks, MAX_SNAPSHOTS) + 1)
        return slots

    def _start_next(self) -> None:
        if not self._states.free_places(len(self._admission.running)):
            return
        for _ in range(min(_LOOK_UPS, len(self._backlog))):
            reading = self._backlog.take()
            if not self._is_worthwhile(reading):
                continue
            if not self._start(reading) and self._cache.paths:  # with nothing held, it will never fit
                self._backlog.add(reading)
            return

    def _is_worthwhile(self, reading: ReadAheadRequest) -> bool:
        """Not if the chat has been evicted meanwhile, or if its next turn has come."""
        match = self._cache.tree.match(reading.namespace, reading.prompt)
        present = sum(match.overlap(node) for node in match.nodes if node.tier is not Tier.NOWHERE)
        if present < len(reading.prompt):
            return present >= reading.known
        last = match.nodes[-1]
        return bool(self._cache.checkpoint_tokens) and not (last.holders or has_checkpoint(last, present))

    def _start(self, reading: ReadAheadRequest) -> bool:
        prompt = reading.prompt
        submit = Submit(-1, prompt, Sampling(0, temperature=0), namespace=reading.namespace)
        request = ScheduledRequest(
            replace(submit, boundaries=(*reading.boundaries, len(prompt))), 0, is_reading=True
        )
        sequence = request.sequences.pop()  # or the two would keep each other alive
        request.reuse.open = False  # what a request computes of it is no hit
        resume_by, marks = self._states.wanted_checkpoints(sequence)
        headroom = self._slots_wanted() + self._cache.checkpoint_tokens
        path = self._cache.acquire(
            reading.namespace, prompt, request.reuse, headroom, ahead=True, resume_by=resume_by, marks=marks
        )
        if path is None:
            return False
        sequence.path = path
        self._states.open(sequence, path, resume_by)
        self._current = reading, sequence, path
        return True

    def _stop(self) -> None:
        """The path is released once no launched step uses it, and saved only if it proved finite."""
        if self._current is None:
            return
        _, sequence, path = self._current
        sequence.ended = True
        if not self._launched:
            self._current = None
            self._states.close(sequence)
            self._transfers.save_and_release(path, path.length if sequence.request.prefilled else 0)


def _is_taken_over(path: Path) -> bool:
    """Whether a request has finished it, or has wished for storage to."""
    written, fetch = path.frontier()
    return fetch is Fetch.WANTED or (written == path.length and path.tip.holders > 1)
