"""Takes requests in, plans steps, and turns their results into events."""

from collections import deque
from itertools import count
from typing import Literal

from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.messages import (
    Abort,
    Done,
    Event,
    Failed,
    Flush,
    Generated,
    PlainTokens,
    Prefilled,
    Progress,
    ReadAheadRequest,
    Submit,
)
from trunkline.plan import NOT_FINITE, Accepted, DraftNeeds, Masker, StateNeeds, StepBudget, StepResult
from trunkline.records import PinRequest, Score
from trunkline.scheduler.admission import Admission
from trunkline.scheduler.draft_slots import DraftSlotPolicy
from trunkline.scheduler.masks import await_masks
from trunkline.scheduler.misses import MissDiagnoser
from trunkline.scheduler.overtaking import Overtaking
from trunkline.scheduler.planner import PlannedStep, Planner
from trunkline.scheduler.reader import Reader
from trunkline.scheduler.sequence import ScheduledRequest, Sequence, in_its_namespace
from trunkline.scheduler.sequence_states import SequenceStates
from trunkline.scheduler.states import NoSequenceStates
from trunkline.scheduler.transfers import Transfers


class Scheduler:
    """`plan` may run one step ahead of `commit`. Steps are committed in the order planned."""

    def __init__(
        self,
        cache: PrefixCache,
        budget: StepBudget,
        *,
        has_storage: bool = False,
        tenants: int = 1,
        drafts: DraftNeeds | None = None,
        states: StateNeeds | None = None,
        masker: Masker | None = None,
        long_rope_after: int | None = None,
    ) -> None:
        self.cache = cache
        self.long_rope_after = long_rope_after
        self.transfers = Transfers(cache, has_storage=has_storage)
        self.requests: dict[int, ScheduledRequest] = {}
        self.events: list[Event | PlainTokens] = []  # for the engine to take
        self.misses = MissDiagnoser(cache)
        self.prefill_tokens = 0  # since start-up
        self._states = (
            SequenceStates(cache, self.transfers, states) if states else NoSequenceStates(self.transfers)
        )
        self._drafts = DraftSlotPolicy(cache, drafts) if drafts else None
        self._masker = masker
        overtaking = Overtaking(cache, budget.shared)
        self._admission = Admission(cache, self.transfers, self._states, overtaking, tenants)
        self._planner = Planner(self.transfers, budget, self._drafts, self._states)
        draft_slots = drafts.slots if drafts else 0
        self.reader = Reader(
            cache, self.transfers, self._states, self._admission, self._planner, budget, draft_slots
        )
        self._launched: deque[PlannedStep] = deque()
        self._arrivals = count()
        self._highest_id = -1
        self._highest_id_at_flush: dict[str, int] = {}  # by tenant

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    def count_running(self) -> int:
        """Requests, however many choices each has."""
        return len({sequence.request for sequence in self._admission.running + self._states.closing})

    def submit(self, submit: Submit) -> None:
        submit, checkpoints = in_its_namespace(submit, self.long_rope_after), self.cache.checkpoint_tokens > 0
        arrival = next(self._arrivals)
        request = ScheduledRequest(
            submit, arrival, checkpoints=checkpoints, long_rope_after=self.long_rope_after
        )
        self._highest_id = max(self._highest_id, request.id)
        if submit.use_cache:
            request.arrival_match = self.misses.match_on_arrival(submit)
        self.requests[request.id] = request
        for pin in submit.pins:  # refused now, rather than after its tokens are computed
            if pin.name is None:
                continue
            tokens = submit.prompt[: pin.length]
            if self.cache.pins.room(request.namespace, tokens, pin.name) < len(tokens):
                return self._refuse_pin(request, pin)
        self._admission.enqueue(request.sequences[0])

    def read_ahead(self, reading: ReadAheadRequest) -> None:
        if reading.repeats > self._highest_id_at_flush.get(reading.namespace.tenant, -1):
            self.reader.add(in_its_namespace(reading, self.long_rope_after))

    def abort(self, abort: Abort) -> None:
        if request := self.requests.get(abort.request_id):
            for sequence in request.sequences:
                if abort.choice is None or (abort.choice == sequence.choice and request.prefilled):
                    self._end(sequence)

    def flush(self, flush: Flush, spared_requests: set[int]) -> None:
        for request in self.requests.values():
            if request.namespace.tenant == flush.tenant and request.id not in spared_requests:
                request.leave_no_trace()
        self._highest_id_at_flush[flush.tenant] = self._highest_id
        self.reader.forget(flush.tenant)
        self.cache.forget(flush.tenant)
        self.misses.history.forget(flush.tenant)
        if self._drafts:
            self._drafts.forget(flush.tenant)
        if self.transfers.has_storage:
            self.transfers.erase(flush)
        else:
            self.events.append(Done(flush.request_id))

    def plan(self) -> PlannedStep | None:
        self.cache.pins.expire()
        self.transfers.short_of_slots = False
        if not self.reader.give_way() or (resting := self._share_memory()) is None:
            return None
        running = self._admission.running
        if self._masker:
            unmasked, failures = await_masks(self._masker, running)
            resting |= unmasked
            for failure in failures:
                self._fail(failure)
        step = self._planner.plan([s for s in running if s not in resting] if resting else running)
        self.reader.fill(step)
        if not step.spans:
            return None
        for sequence in running:
            if not sequence.request.prefilled and sequence.path:
                written, _ = sequence.path.frontier()
                if self._states.reached(sequence, written) > sequence.request.reported_tokens:
                    step.progress.append(self._progress(sequence, written))
        step.frontiers = self.transfers.claims.frontiers()
        self._launched.append(step)
        return step

    def commit(self, result: StepResult, seconds: float = 0.0) -> None:
        """`seconds` is how long the step took."""
        step = self._launched[0]
        self.prefill_tokens += step.prompt_tokens
        self.events += [progress for progress in step.progress if progress.request_id in self.requests]
        self._states.ran(step.owners, result.accepted)
        for index, found in result.span_scores.items():
            if (prompt_scores := step.owners[index].request.prompt_scores) is not None:
                prompt_scores.extend(found)
        self._take_tokens(step, result)
        self.reader.ran(step, seconds)
        self.transfers.claims.publish(step.frontiers)
        for sequence, path in step.closed:
            self._release(sequence, path)
        self._launched.popleft()
        for path, length in step.retired:
            self.transfers.save_and_release(path, length)

    def _share_memory(self) -> set[Sequence] | None:
        """Returns the sequences that got no slot, or None if a launched step's slots are wanted."""
        admission, may_preempt = self._admission, not (self._launched or self._states.closing)
        for sequence in admission.outgrown() if self.long_rope_after else ():
            if self._launched:
                return None
            admission.preempt(sequence)
        if starved := admission.grow(may_preempt=may_preempt):
            return None if self._launched else set(starved)
        admitted = []
        if overtaker := admission.find_overtaker():
            if overtaker.displaces and self._launched:
                return None
            if may_preempt or not overtaker.displaces:
                admitted = admission.overtake(overtaker)
        for sequence in admitted + admission.admit():
            if not sequence.request.started:
                sequence.request.started = True
                self.events.append(self._progress(sequence, sequence.request.reuse.device))
        return set()

    def _progress(self, sequence: Sequence, written: int) -> Progress:
        request, reuse = sequence.request, sequence.request.reuse
        # A preempted request may load the same tokens twice.
        found = min(reuse.device + reuse.host + reuse.disk + reuse.shared, request.prompt_length)
        cached = self._states.reached(sequence, found, reuse.computed)
        request.reported_tokens = max(self._states.reached(sequence, written), cached)
        return Progress(request.id, request.prompt_length, cached, request.reported_tokens)

    def _take_tokens(self, step: PlannedStep, result: StepResult) -> None:
        tokens, scores, accepted = result.tokens, result.sample_scores, result.accepted
        plain, place = PlainTokens([], [], []), len(self.events)
        for index, sequence in enumerate(step.owners):
            if (at := step.first_samples[index]) < 0 or sequence.ended:
                continue
            request, token = sequence.request, tokens[at]
            sequence.samples_in_flight -= 1
            if request.is_reading:
                self._finish_reading(sequence, token)
            elif not request.prefilled:
                samples = range(at, at + request.submit.choices)
                self._finish_prompt(sequence, [tokens[n] for n in samples], [scores.get(n) for n in samples])
            elif (
                token in request.last_tokens or not sequence.samples_left or at in scores or index in accepted
            ):
                self._append(sequence, token, scores.get(at), accepted.get(index))
            else:  # `_append`, for a token that has nothing special about it
                sequence.tokens.append(token)
                plain.request_ids.append(request.id)
                plain.choices.append(sequence.choice)
                plain.tokens.append(token)
                if sequence.samples_in_flight and sequence.path:
                    self.cache.extend(sequence.path, token, written=True)
        if plain.tokens:
            self.events.insert(place, plain)  # before any failure of their requests

    def _finish_prompt(self, sequence: Sequence, tokens: list[int], scores: list[Score | None]) -> None:
        """Each choice has drawn its first token."""
        request, path = sequence.request, sequence.path
        assert path is not None
        if NOT_FINITE in tokens or (request.prompt_scores and request.prompt_scores.has_nan()):
            return self._fail_not_finite(request)
        for pin in request.pins:
            if not self.cache.pins.add(path.tip, pin):
                return self._refuse_pin(request, pin)
        request.prefilled, request.reuse.open = True, False
        self._states.ran([sequence], {})  # lets go of its pins' checkpoints
        usage = request.cache_usage(path.pinned_tokens())
        miss = self.misses.prefilled(request, usage.cached_tokens)
        self.events.append(Prefilled(request.id, usage, request.prompt_scores, miss))
        request.sequences += [Sequence(request, n, sequence.tokens[:]) for n in range(1, len(tokens))]
        for choice, token, score in zip(request.sequences, tokens, scores, strict=True):
            if request.sampling.max_tokens:
                self._append(choice, token, score, None)
            else:
                self.events.append(Generated(request.id, choice.choice, [], [] if score else None, "length"))
                self._end(choice)
            if choice is not sequence and not choice.ended:
                self._admission.enqueue(choice)

    def _finish_reading(self, sequence: Sequence, token: int) -> None:
        """Its draw only shows whether its state is finite."""
        request, path = sequence.request, sequence.path
        assert path is not None
        sequence.ended = True
        if token != NOT_FINITE:
            request.prefilled = True
            self.misses.history.add(request.namespace, request.submit.prompt)
            return
        if hold := self._hold_sound_prefix(request, path):
            self._launched[-1].retired.append((hold, 0))
        path.keep = False

    def _append(
        self, sequence: Sequence, token: int, score: Score | None, more: list[Accepted] | None
    ) -> None:
        """`more` are the tokens that the runner got beyond this one, if it tried."""
        request, path = sequence.request, sequence.path
        if (more[-1].token if more else token) == NOT_FINITE:
            return self._fail_not_finite(request)
        tokens, scores = [token], [score] if score else None
        sequence.tokens.append(token)
        for slot, token, score in more or ():
            assert path is not None
            path.put_next(slot)
            self.cache.extend(path, tokens[-1], written=True)
            sequence.tokens.append(token)
            sequence.samples_left -= 1
            tokens.append(token)
            if scores and score:
                scores.append(score)
        stopped = token in request.sampling.stop_tokens
        full = not (sequence.samples_left or sequence.samples_in_flight)
        reason: Literal["stop", "length"] | None = "stop" if stopped else "length" if full else None
        self.events.append(Generated(request.id, sequence.choice, tokens, scores, reason, more is not None))
        if reason:
            self._end(sequence)
        elif sequence.samples_in_flight and path:  # a launched step is already computing this token
            self.cache.extend(path, token, written=True)

    def _refuse_pin(self, request: ScheduledRequest, pin: PinRequest) -> None:
        pins, tenant = self.cache.pins, request.namespace.tenant
        tokens, used, names = min(pin.length, request.prompt_length), pins.charged[tenant], pins.names(tenant)
        self._fail(Failed.over_pin_budget(request.id, tokens, used, pins.budget, names))

    def _fail_not_finite(self, request: ScheduledRequest) -> None:
        """Its state is dropped, but for a prefix from which some draw has had finite logits."""
        request.arrival_match = None
        paths = [sequence.path for sequence in request.sequences if sequence.path]
        hold = self._hold_sound_prefix(request, paths[0])
        for path in paths:
            path.keep = False
        self._fail(Failed.not_finite(request.id))
        if hold:
            self._launched[-1].retired.append((hold, 0))

    def _hold_sound_prefix(self, request: ScheduledRequest, path: Path) -> Path | None:
        sound = self.misses.history.tree.match(path.tip.namespace, request.submit.prompt).length
        if not sound or (sound == request.prompt_length and not request.prefilled):
            return None  # a prompt that was finite before has met damaged state
        return self.cache.share(path, self.cache.tree.boundary(path.tip, sound))

    def _fail(self, failure: Failed) -> None:
        self.events.append(failure)
        self.abort(Abort(failure.request_id))

    def _end(self, sequence: Sequence) -> None:
        """The one way out. A path is released only after every step launched so far."""
        if sequence.ended:
            return
        sequence.ended = True
        self.misses.ended(sequence)
        if self._drafts:
            self._drafts.remember(sequence)
        path = self._admission.withdraw(sequence)
        unsettled = sequence.samples_in_flight and self._drafts  # its state may yet move past its path
        if unsettled or not (path and self._states.linger(sequence)):
            self._release(sequence, path)

    def _release(self, sequence: Sequence, path: Path | None) -> None:
        request, sequence.released = sequence.request, True
        self._states.close(sequence)
        if path:
            checked = path.frontier()[0] if request.prefilled and request.submit.use_cache else 0
            if self._launched:
                self._launched[-1].retired.append((path, checked))
            else:
                self.transfers.save_and_release(path, checked)
        if all(choice.released for choice in request.sequences):
            del self.requests[request.id]
            request.reuse.open = False
            request.sequences = []  # or the two would keep each other, and their tokens, alive
            if self._masker and request.sampling.masked:
                self._masker.forget(request.id)
            if not request.submit.use_cache:
                for namespace in {request.namespace, request.namespace.with_long_rope()}:
                    self.cache.forget(*namespace)
