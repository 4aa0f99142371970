"""Reading ahead: prefills a chat's next turn before it arrives, with the capacity that no request wants."""

from typing import NamedTuple

from trunkline.cache.checkpoints import has_checkpoint
from trunkline.cache.path import Path
from trunkline.cache.tree import LoadState, Tier
from trunkline.messages import MAX_READ_AHEADS, ReadAheadRequest, Submit
from trunkline.plan import MAX_SPAN_CHECKPOINTS
from trunkline.records import Sampling
from trunkline.scheduler.admission import Admission
from trunkline.scheduler.planner import PlannedStep, Planner
from trunkline.scheduler.round_robin import RoundRobinQueue
from trunkline.scheduler.sequence import ScheduledRequest, Sequence, Status
from trunkline.scheduler.throttle import ReadAheadThrottle

_MAX_WAITING_TOKENS = 2**22  # for each tenant
_TRIES = 4  # in one step, to find a waiting turn that is still worth starting
_BUDGET_DIVISOR = 8  # beside requests, it takes this fraction of the smaller token budget


class _Current(NamedTuple):
    turn: ReadAheadRequest
    sequence: Sequence
    path: Path


class ReadAheadScheduler:
    """Runs one turn at a time. Its sequence is in no queue or count of requests, so it never delays one."""

    def __init__(self, admission: Admission, planner: Planner, draft_slots: int) -> None:
        self._cache = admission.cache
        self._transfers = admission.transfers
        self._states = admission.states
        self._admission = admission
        self._planner = planner
        self._draft_slots = draft_slots
        self._waiting = RoundRobinQueue[ReadAheadRequest](MAX_READ_AHEADS)
        self._throttle = ReadAheadThrottle()
        self._current: _Current | None = None
        self._launched = 0  # steps that have a span of the current turn

    def __len__(self) -> int:
        return len(self._waiting) + (self._current is not None)

    @property
    def held_tokens(self) -> int:
        """The tokens that it holds and no request does."""
        if self._current is None:
            return 0
        path = self._current.path
        return sum(node.size for node in (*path.tip.upwards(), *path.checkpoints) if node.holders == 1)

    def add(self, turn: ReadAheadRequest) -> None:
        if not self._cache.epochs.is_current(turn):
            return
        self._waiting.add(turn.namespace.tenant, turn)
        turns = self._waiting.by_tenant[turn.namespace.tenant]
        tokens = sum(len(each.prompt) for each in turns)
        while tokens > _MAX_WAITING_TOKENS and len(turns) > 1:
            tokens -= len(turns.popleft().prompt)

    def forget(self, tenant: str) -> None:
        self._waiting.by_tenant.pop(tenant, None)
        if self._current and self._current.turn.namespace.tenant == tenant:
            self._stop()

    def clear(self) -> None:
        self._waiting.by_tenant.clear()
        self._stop()

    def give_way(self) -> bool:
        """Releases whatever requests may want in this step. False if a launched step has to end first."""
        if self._current is None:
            return True
        vacancies = self._states.vacancies(len(self._admission.running) + 1)
        slots = self._cache.placement.available(with_pins=False)
        if len(self._admission.queued) <= vacancies and self._slots_wanted() <= slots:
            return True
        if self._launched:
            return False
        if not self._current.sequence.ended:
            self.add(self._current.turn)  # its finished chunks stay cached
        self._stop()
        return True

    def fill(self, step: PlannedStep) -> None:
        """Adds a span to a step in which the requests have all that they want."""
        if not (self._current or self._waiting.by_tenant) or self._admission.queued:
            return
        if self._current and _is_taken_over(self._current.path):
            self._stop()
        if not (tokens := self._token_budget(step)):
            return
        if self._current is None:
            self._start_next()
        if self._current is None:
            return
        _, sequence, path = self._current
        # If a request holds the whole path too, that request continues the work, at full speed.
        if not sequence.ended and path.tip.holders == 1 and self._planner.add_last(step, sequence, tokens):
            step.reads_ahead = True
            self._launched += 1

    def step_ended(self, step: PlannedStep, seconds: float) -> None:
        if not step.reads_ahead:
            return self._throttle.record_plain_step(seconds)
        self._throttle.record_mixed_step(seconds if len(step.spans) > 1 else 0.0)  # alone, nobody waited
        self._launched -= 1
        if self._current and self._current.sequence.ended:
            self._stop()

    def _token_budget(self, step: PlannedStep) -> int:
        budget = self._planner.budget.with_decodes
        if not (self._admission.running or step.spans):
            return budget  # enough for full speed, and a new request waits for only one short step
        if self._launched or not self._throttle.allows_mixed_step(has_prefill=step.prompt_tokens > 0):
            return 0
        # `prompt_tokens` leaves out the output that is recomputed after a preemption.
        prefill_tokens = max(step.prompt_tokens, sum(len(span.tokens) for span in step.spans) - step.samples)
        return max(0, min(budget - prefill_tokens, max(1, budget // _BUDGET_DIVISOR)))

    def _slots_wanted(self) -> int:
        """The most KV slots that requests may take in one step."""
        running, queued = self._admission.running, self._admission.queued
        if not (running or queued):
            return 0
        slots = (len(running) + len(queued)) * (self._cache.page_size + self._draft_slots + 1)
        slots += sum(len(sequence.tokens) for sequence in queued)
        if size := self._cache.checkpoint_tokens:
            starting = [*queued, *(sequence for sequence in running if not sequence.request.prefilled)]
            marks = sum(len(sequence.request.submit.boundaries) + 1 for sequence in starting)
            # Each may restore one checkpoint and end on another. Decoding takes one only now and then.
            slots += size * (2 * len(starting) + min(marks, MAX_SPAN_CHECKPOINTS) + 1)
        return slots

    def _start_next(self) -> None:
        if not self._states.vacancies(len(self._admission.running)):
            return
        for _ in range(min(_TRIES, len(self._waiting))):
            if self._is_worthwhile(turn := self._waiting.take()):
                if not self._start(turn) and self._cache.paths:  # with nothing held, it will never fit
                    self.add(turn)
                return

    def _is_worthwhile(self, turn: ReadAheadRequest) -> bool:
        """Not if the chat has been evicted meanwhile, or if its next turn has already arrived."""
        if turn.pinned and self._cache.resumable_length(turn.namespace, turn.prompt) < turn.pinned:
            return False
        match = self._cache.tree.match(turn.namespace, turn.prompt)
        present = sum(match.overlap(node) for node in match.nodes if node.tier is not Tier.NOWHERE)
        if present < len(turn.prompt):
            return present >= turn.known
        last = match.nodes[-1]
        return bool(self._cache.checkpoint_tokens) and not (last.holders or has_checkpoint(last, present))

    def _start(self, turn: ReadAheadRequest) -> bool:
        submit = Submit(
            turn.follows,
            turn.prompt,
            Sampling(0, temperature=0),
            namespace=turn.namespace,
            boundaries=(*turn.boundaries, len(turn.prompt)),
            epoch=turn.epoch,
        )
        request = ScheduledRequest(submit, 0, is_read_ahead=True)
        sequence = request.sequences.pop()  # or the two would keep each other alive
        request.reuse.open = False  # tokens of it that a request computes are not that request's hit
        headroom = self._slots_wanted() + self._cache.checkpoint_tokens
        if path := self._admission.acquire(sequence, request.reuse, headroom):
            self._current, sequence.status = _Current(turn, sequence, path), Status.RUNNING
        return path is not None

    def _stop(self) -> None:
        """The path is released once no launched step uses it, and saved only if its logits were finite."""
        if self._current is None:
            return
        _, sequence, path = self._current
        sequence.status = Status.FINISHING
        if not self._launched:
            self._current = None
            self._states.close(sequence)
            self._transfers.save_and_release(path, path.length if sequence.request.prefilled else 0)


def _is_taken_over(path: Path) -> bool:
    """Whether a request has computed the rest of it, or is about to load that from storage."""
    written, load_state = path.frontier()
    return load_state is LoadState.WANTED or (written == path.length and path.tip.holders > 1)
