"""Takes requests in, plans steps, and turns their results into events."""

from collections import deque
from itertools import count
from typing import Literal

from trunkline.cache.path import Path
from trunkline.cache.pins import MAX_NAMES
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Tier
from trunkline.messages import (
    Abort,
    Done,
    Event,
    Failed,
    Flush,
    Generated,
    Prefilled,
    Progress,
    Stats,
    Submit,
)
from trunkline.plan import NOT_FINITE, Accepted, Claim, DraftNeeds, StateNeeds, StepBudget, StepResult
from trunkline.records import PinRequest, Score, Speculation
from trunkline.scheduler.admission import Admission
from trunkline.scheduler.drafts import DraftRooms
from trunkline.scheduler.planner import Planner, Step
from trunkline.scheduler.sequence import Request, Sequence
from trunkline.scheduler.states import States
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
    ) -> None:
        self.cache = cache
        self.transfers = Transfers(cache, has_storage=has_storage)
        self.requests: dict[int, Request] = {}
        self.events: list[Event] = []  # for the engine to take
        self._states = States(cache, self.transfers, states) if states else None
        self._admission = Admission(cache, self.transfers, self._states, tenants)
        self._drafts = DraftRooms(cache, drafts) if drafts else None
        self._planner = Planner(self.transfers, budget, self._drafts, self._states)
        self._launched: deque[Step] = deque()
        self._frontiers: deque[list[tuple[Claim, int]]] = deque()  # after each launched step
        self._arrivals = count()
        self._prefill_tokens = 0
        self._speculation = Speculation()

    def submit(self, submit: Submit) -> None:
        request = self.requests[submit.request_id] = Request(submit, next(self._arrivals))
        for pin in submit.pins:  # refused now, rather than after its tokens are computed
            if pin.name is None:
                continue
            tokens = submit.prompt[: pin.length]
            if self.cache.pins.room(request.namespace, tokens, pin.name) < len(tokens):
                return self._refuse_pin(request, pin)
        self._admission.enqueue(request.sequences[0])

    def abort(self, abort: Abort) -> None:
        if request := self.requests.get(abort.request_id):
            for sequence in request.sequences:
                if abort.choice is None or (abort.choice == sequence.choice and request.prefilled):
                    self._end(sequence)

    def flush(self, flush: Flush) -> None:
        for request in self.requests.values():
            request.flushed |= request.started and request.namespace.tenant == flush.tenant
        self.cache.forget(lambda namespace: namespace.tenant == flush.tenant)
        if self._drafts:
            self._drafts.forget(flush.tenant)
        if self.transfers.has_storage:
            self.transfers.erase(flush)
        else:
            self.events.append(Done(flush.request_id))

    def plan(self) -> Step | None:
        self.cache.pins.expire()
        self.transfers.short_of_slots = False
        starved = self._admission.grow(may_preempt=not (self._launched or self._closing))
        if starved and self._launched:
            return None  # a launched step's slots cannot be taken, so let it end first
        for sequence in [] if starved else self._admission.admit():
            if not sequence.request.started:
                sequence.request.started = True
                self.events.append(self._progress(sequence, sequence.request.bill.device))
        running = self._admission.running
        step = self._planner.plan([s for s in running if s not in starved] if starved else running)
        if not step.spans:
            return None
        for sequence in running:
            if not sequence.request.prefilled and sequence.path:
                written, _ = sequence.path.frontier()
                if self._reached(sequence, written) > sequence.request.reported_tokens:
                    step.progress.append(self._progress(sequence, written))
        self._launched.append(step)
        self._frontiers.append(self.transfers.claims.frontiers())
        return step

    def commit(self, result: StepResult) -> None:
        step = self._launched[0]
        self._prefill_tokens += step.prompt_tokens
        self.events += [progress for progress in step.progress if progress.request_id in self.requests]
        first_draw = 0
        for index, (span, sequence) in enumerate(zip(step.spans, step.owners, strict=True)):
            if index in result.span_scores and sequence.request.prompt_scores is not None:
                sequence.request.prompt_scores += result.span_scores[index]
            draws = range(first_draw, first_draw + len(span.draws))
            first_draw = draws.stop
            if self._states:
                self._states.ran(sequence, len(result.accepted.get(index, ())))
            if draws and not sequence.ended:
                drawn = [(result.tokens[at], result.draw_scores.get(at)) for at in draws]
                self._accept(sequence, drawn, result.accepted.get(index))
        self.transfers.claims.publish(self._frontiers.popleft())
        for sequence, path in step.closed:
            self._release(sequence, path)
        self._launched.popleft()
        for path, length in step.retired:
            self.transfers.save_and_release(path, length)

    def stats(self) -> Stats:
        placement = self.cache.placement
        running = len({sequence.request for sequence in self._admission.running + self._closing})
        return Stats(
            prefill_tokens=self._prefill_tokens,
            preemptions=self._admission.preemptions,
            speculation=self._speculation,
            running=running,
            waiting=len(self.requests) - running,
            locked_tokens=placement.held_tokens,
            device_tokens=placement.tokens[Tier.DEVICE],
            host_tokens=placement.tokens[Tier.HOST],
            pinned_tokens=self.cache.pins.charged.total(),
        )

    @property
    def _closing(self) -> list[Sequence]:
        return self._states.closing if self._states else []

    def _reached(self, sequence: Sequence, tokens: int) -> int:
        """How many of the leading `tokens` that have rows need not run again."""
        return min(tokens, self._states.position(sequence)) if self._states else tokens

    def _progress(self, sequence: Sequence, written: int) -> Progress:
        request, bill = sequence.request, sequence.request.bill
        # A preempted request may load the same tokens twice.
        found = min(bill.device + bill.host + bill.disk + bill.shared, request.prompt_length)
        cached = (
            min(found, max(0, self._states.position(sequence) - bill.computed)) if self._states else found
        )
        request.reported_tokens = max(self._reached(sequence, written), cached)
        return Progress(request.id, request.prompt_length, cached, request.reported_tokens)

    def _accept(
        self, sequence: Sequence, drawn: list[tuple[int, Score | None]], accepted: list[Accepted] | None
    ) -> None:
        request = sequence.request
        sequence.draws_in_flight -= 1
        if any(token == NOT_FINITE for token, _ in drawn) or (accepted and accepted[-1].token == NOT_FINITE):
            return self._fail_not_finite(request)
        if request.prefilled:
            return self._append(sequence, *drawn[0], accepted)
        if not self._finish_prompt(sequence):
            return
        request.sequences += [
            Sequence(request, choice, sequence.tokens[:]) for choice in range(1, len(drawn))
        ]
        for choice, (token, score) in zip(request.sequences, drawn, strict=True):
            self._append(choice, token, score)
            if choice is not sequence and not choice.ended:
                self._admission.enqueue(choice)

    def _finish_prompt(self, sequence: Sequence) -> bool:
        request, path = sequence.request, sequence.path
        assert path is not None
        for pin in request.submit.pins if request.submit.use_cache else ():
            if not self.cache.pins.add(path.tip, pin):
                self._refuse_pin(request, pin)
                return False
        request.prefilled, request.bill.open = True, False
        if self._states:
            self._states.ran(sequence, 0)  # lets go of its pins' checkpoints
        self.events.append(
            Prefilled(request.id, request.cache_usage(path.pinned_tokens()), request.prompt_scores)
        )
        return True

    def _append(
        self, sequence: Sequence, token: int, score: Score | None, accepted: list[Accepted] | None = None
    ) -> None:
        request, sampling, path = sequence.request, sequence.request.sampling, sequence.path
        if not sampling.max_tokens:
            self.events.append(Generated(request.id, sequence.choice, [], [] if score else None, "length"))
            return self._end(sequence)
        tokens, scores = [token], [score] if score else []
        for slot, token, score in accepted or ():
            assert path is not None
            path.put_next(slot)
            self.cache.extend(path, tokens[-1], written=True)
            tokens.append(token)
            scores += [score] if score else []
        sequence.tokens.extend(tokens)
        if verified := accepted is not None:
            self._speculation += Speculation(1, len(tokens))
        stopped, full = token in sampling.stop_tokens, sequence.produced == sampling.max_tokens
        reason: Literal["stop", "length"] | None = "stop" if stopped else "length" if full else None
        self.events.append(Generated(request.id, sequence.choice, tokens, scores or None, reason, verified))
        if reason:
            self._end(sequence)
        elif sequence.draws_in_flight and path:  # a launched step is already computing this token
            self.cache.extend(path, token, written=True)

    def _refuse_pin(self, request: Request, pin: PinRequest) -> None:
        pins, tenant = self.cache.pins, request.namespace.tenant
        message = (
            f"a pin of {min(pin.length, request.prompt_length)} tokens does not fit: "
            f"{pins.charged[tenant]} of the pin budget's {pins.budget} tokens are in use, by named pins "
            f"({pins.names(tenant)} of at most {MAX_NAMES}) or by those of prefix_length and cache_control"
        )
        self.events.append(Failed(request.id, "pin_budget", message))
        self.abort(Abort(request.id))

    def _fail_not_finite(self, request: Request) -> None:
        message = (
            "the model's logits were not finite; --dtype bfloat16 or float32 has more range than float16"
        )
        self.events.append(Failed(request.id, "not_finite", message))
        for sequence in request.sequences:
            if sequence.path:
                sequence.path.keep = False
        self.abort(Abort(request.id))

    def _end(self, sequence: Sequence) -> None:
        """The one way out. A path is released only after every step launched so far."""
        if sequence.ended:
            return
        sequence.ended = True
        if self._drafts:
            self._drafts.remember(sequence)
        path = self._admission.withdraw(sequence)
        unsettled = sequence.draws_in_flight and self._drafts  # its state may yet move past its path
        if unsettled or not (path and self._states and self._states.linger(sequence)):
            self._release(sequence, path)

    def _release(self, sequence: Sequence, path: Path | None) -> None:
        request, sequence.released = sequence.request, True
        if self._states:
            self._states.close(sequence)
        if path:
            checked = path.frontier()[0] if request.prefilled and request.submit.use_cache else 0
            if self._launched:
                self._launched[-1].retired.append((path, checked))
            else:
                self.transfers.save_and_release(path, checked)
        if all(choice.released for choice in request.sequences):
            del self.requests[request.id]
            request.bill.open = False
            if not request.submit.use_cache:
                self.cache.forget(lambda namespace: namespace == request.namespace)
