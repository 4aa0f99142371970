"""Takes requests in, plans steps, and turns their results into events."""

from collections import deque
from itertools import count
from typing import Literal

from trunkline.cache.miss_diagnosis import MissDiagnoser
from trunkline.cache.path import DISCARD, Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.messages import Abort, Event, Failed, Generated, PlainTokens, Prefilled, Progress, Submit
from trunkline.plan import NOT_FINITE, Accepted, DraftNeeds, Masker, StateNeeds, StepBudget, StepResult
from trunkline.records import CacheUsage, PinRequest, Score
from trunkline.scheduler.admission import Admission
from trunkline.scheduler.checkpointed_states import CheckpointedStates
from trunkline.scheduler.draft_slots import DraftSlotPolicy
from trunkline.scheduler.masks import await_masks
from trunkline.scheduler.overtaking import Overtaking
from trunkline.scheduler.planner import PlannedStep, Planner
from trunkline.scheduler.read_ahead import ReadAheadScheduler
from trunkline.scheduler.sequence import ScheduledRequest, Sequence, Status, in_its_namespace
from trunkline.scheduler.states import SequenceStates
from trunkline.scheduler.transfers import Transfers

_NO_CHECKPOINT = "the device tier cannot hold it together with its checkpoint (--cache-size)"
_RUNNING = Status.RUNNING  # an enum's member is slow to look up, and this one is read for every token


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
            CheckpointedStates(cache, self.transfers, states) if states else SequenceStates(self.transfers)
        )
        self._drafts = DraftSlotPolicy(cache, drafts) if drafts else None
        self._masker = masker
        overtaking = Overtaking(cache, budget.with_decodes)
        self.admission = Admission(cache, self.transfers, self._states, overtaking, tenants)
        self._planner = Planner(self.transfers, budget, self._drafts, self._states)
        self.read_ahead = ReadAheadScheduler(self.admission, self._planner, drafts.slots if drafts else 0)
        self._launched: deque[PlannedStep] = deque()
        self._arrivals = count()

    def count_running(self) -> int:
        """Requests, however many choices each has."""
        return len({sequence.request for sequence in self.admission.running + self._states.closing})

    def submit(self, submit: Submit) -> None:
        submit, checkpoints = in_its_namespace(submit, self.long_rope_after), self.cache.checkpoint_tokens > 0
        arrival = next(self._arrivals)
        request = ScheduledRequest(
            submit, arrival, checkpoints=checkpoints, long_rope_after=self.long_rope_after
        )
        if submit.use_cache:
            request.arrival_match = self.misses.match_on_arrival(submit)
        self.requests[request.id] = request
        if (pin := request.named_pin) and not self._has_room_for(request, pin):
            return self._refuse_pin(request, pin)  # now, rather than after its tokens are computed
        self.admission.enqueue(request.sequences[0])

    def abort(self, abort: Abort) -> None:
        if request := self.requests.get(abort.request_id):
            for sequence in request.sequences:
                if abort.choice is None or (abort.choice == sequence.choice and request.prefilled):
                    self._end(sequence)

    def flush(self, tenant: str) -> None:
        """Starts the tenant's next epoch, and erases what its earlier ones have left in memory."""
        self.cache.epochs[tenant] += 1
        self.erase(tenant)
        self.read_ahead.forget(tenant)

    def erase(self, tenant: str) -> None:
        self.cache.forget(tenant)
        self.misses.history.forget(tenant)
        if self._drafts:
            self._drafts.forget(tenant)

    def plan(self) -> PlannedStep | None:
        self.cache.pins.expire()
        self.transfers.short_of_slots = False
        if not self.read_ahead.give_way() or (skipped := self._grow_and_admit()) is None:
            return None
        running = self.admission.running
        if self._masker:
            unmasked, failures = await_masks(self._masker, running)
            skipped |= unmasked
            for failure in failures:
                self._fail(failure)
        step = self._planner.plan([s for s in running if s not in skipped] if skipped else running)
        self.read_ahead.fill(step)
        if not step.spans:
            return None
        for sequence in running:
            if not sequence.request.prefilled and sequence.path:
                written, _ = sequence.path.frontier()
                if self._states.reached(sequence, written) > sequence.request.reported_tokens:
                    step.progress.append(self._progress(sequence, written))
        if self.transfers.claims.open:
            step.frontiers = self.transfers.claims.frontiers()
        self._launched.append(step)
        return step

    def commit(self, result: StepResult, seconds: float = 0.0) -> None:
        """`seconds` is how long the step took."""
        step = self._launched[0]
        self.prefill_tokens += step.prompt_tokens
        self.events += [progress for progress in step.progress if progress.request_id in self.requests]
        self._states.step_ended(step.owners, result.accepted)
        if self._drafts:
            self._drafts.are_wanted = result.wants_drafts
        for index, found in result.span_scores.items():
            if (prompt_scores := step.owners[index].request.prompt_scores) is not None:
                prompt_scores.extend(found)
        self._take_tokens(step, result)
        self.transfers.claims.publish(step.frontiers)
        for progress in step.progress:
            request = self.requests.get(progress.request_id)
            if request and request.named_pin and not request.prefilled:
                self.transfers.save_progress(request.sequences[0], progress)
        self._finish_step(step, seconds)

    def fail_step(self, error: Exception) -> None:
        """Instead of `commit`, for the only launched step. Its requests fail, and the others go on."""
        (step,) = self._launched
        paths = [sequence.path or dict(step.closed)[sequence] for sequence in step.owners]
        for path, span in zip(paths, step.spans, strict=True):
            if span.write_from < span.end:
                path.rewind(span.write_from)
            taken = {position for position, _ in span.state.checkpoints} if span.state else ()
            self.cache.checkpoints.discard(path, taken)
        for sequence in step.owners:
            if not sequence.ended:
                self._discard(sequence, Failed.internal(sequence.request.id, error))
        self._finish_step(step, 0.0)

    def _finish_step(self, step: PlannedStep, seconds: float) -> None:
        self.read_ahead.step_ended(step, seconds)
        for sequence, path in step.closed:
            self._release(sequence, path)
        self._launched.popleft()
        for path, length in step.deferred_releases:
            self.transfers.save_and_release(path, length)

    def _grow_and_admit(self) -> set[Sequence] | None:
        """Returns the sequences that got no slot, or None to wait for a launched step."""
        admission, may_preempt = self.admission, not (self._launched or self._states.closing)
        for sequence in admission.outgrown_namespace() if self.long_rope_after else ():
            if self._launched:
                return None
            admission.preempt(sequence)
        if starved := admission.grow(may_preempt=may_preempt):
            return None if self._launched else set(starved)
        admitted = []
        if overtaker := admission.find_overtaker():
            if overtaker.victims and self._launched:
                return None
            if may_preempt or not overtaker.victims:
                admitted = admission.overtake(overtaker)
        for sequence in admitted + admission.admit():
            if sequence.request.reported_tokens < 0:
                self.events.append(self._progress(sequence, sequence.request.reuse.device))
        return set()

    def _progress(self, sequence: Sequence, written: int) -> Progress:
        request, reuse = sequence.request, sequence.request.reuse
        # A preempted request may load the same tokens twice.
        found = min(reuse.found, request.prompt_length)
        cached = self._states.reached(sequence, found, reuse.computed)
        request.reported_tokens = max(self._states.reached(sequence, written), cached)
        return Progress(request.id, request.prompt_length, cached, request.reported_tokens)

    def _take_tokens(self, step: PlannedStep, result: StepResult) -> None:
        tokens, scores, accepted = result.tokens, result.sample_scores, result.accepted
        plain, first_event = PlainTokens([], [], []), len(self.events)
        for index, sequence in enumerate(step.owners):
            if (at := step.first_samples[index]) < 0 or sequence.status is not _RUNNING:
                continue
            request, token = sequence.request, tokens[at]
            sequence.samples_in_flight -= 1
            if request.is_read_ahead:
                self._finish_read_ahead(sequence, token)
            elif not request.prefilled:
                samples = range(at, at + request.submit.choices)
                self._finish_prompt(sequence, [tokens[n] for n in samples], [scores.get(n) for n in samples])
            elif token in request.stops or not sequence.samples_left or at in scores or index in accepted:
                self._append(sequence, token, scores.get(at), accepted.get(index))
            else:  # the fast path of `_append`, for an ordinary token
                sequence.tokens.append(token)
                plain.request_ids.append(request.id)
                plain.choices.append(sequence.choice)
                plain.tokens.append(token)
                if sequence.samples_in_flight and sequence.path:
                    self.cache.extend(sequence.path, token, written=True)
        if plain.tokens:
            self.events.insert(first_event, plain)  # before any failure of their requests

    def _finish_prompt(self, sequence: Sequence, tokens: list[int], scores: list[Score | None]) -> None:
        """Each choice has sampled its first token."""
        request, path = sequence.request, sequence.path
        assert path is not None
        if NOT_FINITE in tokens or (request.prompt_scores and request.prompt_scores.has_nan()):
            return self._discard(sequence, Failed.not_finite(request.id))
        is_current = self.cache.epochs.is_current(request)
        for pin in request.pins:
            if pin.keep == "disk":
                self.transfers.hold_pin_state(request.id, path)
            elif (is_current or pin.name is not None) and not self.cache.pins.add(path.tip, pin):
                return self._refuse_pin(request, pin)
        if request.submit.prefix_tokens:
            self.cache.checkpoints.share(path.tip, request.submit.prefix_tokens)
        request.reuse.open = False
        usage = request.prefilled = request.reuse.usage(request.prompt_length, path.pinned_tokens())
        self._states.step_ended([sequence], {})  # releases its pins' checkpoints
        miss = None
        if request.arrival_match and is_current:  # or the diagnosis could quote flushed text
            self.misses.record(request, request.submit.prompt)
            stored = request.reuse.divergence
            miss = self.misses.diagnose(request.submit, request.arrival_match, stored, usage.cached_tokens)
        self.events.append(Prefilled(request.id, usage, request.prompt_scores, miss))
        request.sequences += [Sequence(request, n, sequence.tokens[:]) for n in range(1, len(tokens))]
        for choice, token, score in zip(request.sequences, tokens, scores, strict=True):
            if request.sampling.max_tokens:
                self._append(choice, token, score, None)
            else:
                self.events.append(Generated(request.id, choice.choice, [], [] if score else None, "length"))
                self._end(choice)
            if choice is not sequence and not choice.ended:
                self.admission.enqueue(choice)

    def _finish_read_ahead(self, sequence: Sequence, token: int) -> None:
        """The token was sampled only to show whether the state is finite."""
        if token == NOT_FINITE:
            return self._discard(sequence, Failed.not_finite(sequence.request.id))
        sequence.status, sequence.request.prefilled = Status.FINISHING, CacheUsage()
        self.misses.record(sequence.request, sequence.tokens)

    def _append(
        self, sequence: Sequence, token: int, score: Score | None, more: list[Accepted] | None
    ) -> None:
        """`more` has the tokens that follow this one, if the step verified a draft."""
        request, path = sequence.request, sequence.path
        if (more[-1].token if more else token) == NOT_FINITE:
            return self._discard(sequence, Failed.not_finite(request.id))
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

    def _has_room_for(self, request: ScheduledRequest, pin: PinRequest) -> bool:
        """On the device. The disk has been asked already about a pin that it is to keep."""
        if pin.keep == "disk":
            return (
                request.prompt_length + self.cache.checkpoint_tokens <= self.cache.placement.device.capacity
            )
        tokens = request.submit.prompt[: pin.length]
        return self.cache.pins.room(request.namespace, tokens, pin.name) == len(tokens)

    def _refuse_pin(self, request: ScheduledRequest, pin: PinRequest) -> None:
        if pin.keep == "disk":
            return self._fail(Failed.no_room_on_disk(request.id, request.prompt_length, _NO_CHECKPOINT))
        pins, tenant = self.cache.pins, request.namespace.tenant
        tokens, used, names = min(pin.length, request.prompt_length), pins.charged[tenant], pins.names(tenant)
        self._fail(Failed.over_pin_budget(request.id, tokens, used, pins.budget, names))

    def _discard(self, sequence: Sequence, failure: Failed) -> None:
        """Fails its request and drops its state, except a prefix that has given finite logits before."""
        request, path = sequence.request, sequence.path
        assert path is not None
        finite = self.misses.history.tree.match(path.namespace, request.submit.prompt).length
        # If the whole prompt was finite before and is not now, its cached state is damaged.
        is_kept = finite and (finite < request.prompt_length or request.prefilled)
        hold = self.cache.share(path, self.cache.tree.boundary(path.tip, finite)) if is_kept else None
        request.epoch = path.epoch = DISCARD
        for choice in request.sequences:
            if choice.path:
                choice.path.epoch = DISCARD
        if request.is_read_ahead:
            sequence.status = Status.FINISHING
        else:
            self._fail(failure)
        if hold:  # after the discarded paths, whose release drops whatever nobody holds
            self._launched[-1].deferred_releases.append((hold, 0))

    def _fail(self, failure: Failed) -> None:
        self.events.append(failure)
        self.abort(Abort(failure.request_id))

    def _end(self, sequence: Sequence) -> None:
        """Every sequence ends here. Its path is released only after every step launched so far."""
        if sequence.ended:
            return
        path = self.admission.withdraw(sequence)
        sequence.status = Status.FINISHING
        if sequence.request.arrival_match and sequence.produced > 1:
            self.misses.record(sequence.request, sequence.tokens[:-1])  # the last token is never computed
        if self._drafts:
            self._drafts.remember(sequence)
        is_verifying = sequence.samples_in_flight and self._drafts  # its state may yet move past its path
        if is_verifying or not (path and self._states.defer_close(sequence)):
            self._release(sequence, path)

    def _release(self, sequence: Sequence, path: Path | None) -> None:
        request, sequence.status = sequence.request, Status.FINISHED
        self._states.close(sequence)
        if path:
            saved_length = path.frontier()[0] if request.prefilled and request.submit.use_cache else 0
            if self._launched:
                self._launched[-1].deferred_releases.append((path, saved_length))
            else:
                self.transfers.save_and_release(path, saved_length)
        if all(choice.status is Status.FINISHED for choice in request.sequences):
            del self.requests[request.id]
            request.reuse.open = False
            request.sequences = []  # or the two would keep each other, and their tokens, alive
            if self._masker and request.sampling.masked:
                self._masker.forget(request.id)
            if not request.submit.use_cache:
                for namespace in {request.namespace, request.namespace.with_long_rope()}:
                    self.cache.forget(*namespace)
