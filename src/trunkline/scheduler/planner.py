"""Fills a step with spans. A cold prompt, a hit and decoding differ only in how far the frontier lags."""

from array import array
from dataclasses import dataclass, field

from trunkline.cache.path import Path
from trunkline.cache.tree import Fetch
from trunkline.messages import Progress
from trunkline.plan import MAX_RUNNING, Span, StepBudget, awaited_token
from trunkline.scheduler.drafts import DraftRooms
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.states import States
from trunkline.scheduler.transfers import Transfers
from trunkline.scheduler.turns import Turns


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    owners: list[Sequence] = field(default_factory=list)  # of each span
    draws: int = 0
    prompt_tokens: int = 0
    progress: list[Progress] = field(default_factory=list)  # true once the step is done
    closed: list[tuple[Sequence, Path]] = field(
        default_factory=list
    )  # had ended, but for a span in this step
    # Paths of sequences that ended while this step ran, each with how many tokens are worth saving.
    retired: list[tuple[Path, int]] = field(default_factory=list)


class Planner:
    def __init__(
        self, transfers: Transfers, budget: StepBudget, drafts: DraftRooms | None, states: States | None
    ) -> None:
        self._transfers = transfers
        self._budget = budget
        self._drafts = drafts
        self._states = states
        self._turns = Turns()

    def plan(self, sequences: list[Sequence]) -> Step:
        step = Step()
        for sequence, held, span in self._states.begin_step() if self._states else ():
            _add(step, sequence, span, 0)
            step.closed.append((sequence, held))
        lagging = []
        for sequence in sequences:
            path = sequence.path
            assert path is not None
            if self._drafts:
                self._drafts.reserve(sequence, path)
            if not sequence.draws_left or (written := self._transfers.runnable_from(path)) is None:
                continue
            sequence.backlog = path.length - _resume_point(sequence, path, written)
            if self._states:  # it may have more to replay than its rows say
                sequence.backlog = max(sequence.backlog, path.length - self._states.position(sequence))
            if sequence.draws_in_flight:
                # A grammar has to see each token before the next is drawn.
                if written == path.length and sequence.request.sampling.grammar is None:
                    _run_ahead(step, sequence, path)
            elif sequence.request.prefilled and sequence.backlog == 1:
                self._catch_up(step, sequence, path, 1)
            else:
                lagging.append(sequence)
        if lagging:
            self._share_budget(step, lagging)
        return step

    def _share_budget(self, step: Step, lagging: list[Sequence]) -> None:
        order = self._turns.order(lagging)
        served: dict[Sequence, int] = {}
        used = 0
        for sequence in order:
            # A step that someone's token is waiting on stays short.
            left = (self._budget.shared if step.draws else self._budget.alone) - used
            if left <= 0 or step.draws + _draw_count(sequence) > MAX_RUNNING:
                break
            assert sequence.path is not None
            if tokens := self._catch_up(step, sequence, sequence.path, left):
                served[sequence] = tokens
                used += tokens
        self._turns.record(order, served)

    def _catch_up(self, step: Step, sequence: Sequence, path: Path, most: int) -> int:
        """Adds a span of up to `most` known tokens, and returns its length."""
        request = sequence.request
        written, fetch = path.frontier()  # an earlier span of this step may have moved it
        start, state = _resume_point(sequence, path, written), None
        if self._states:
            if fetch is not Fetch.SETTLED or not (found := self._states.advance(sequence, start, most)):
                return 0
            start, end, state = found
        else:
            end = sequence.span_end(start, most)
        span = Span(path.table[:end], start, sequence.tokens[start:end], min(written, end))
        span.context, span.state = sequence.tokens, state
        if (top := request.sampling.prompt_logprobs) is not None and start == request.scored_until:
            span.score_targets, span.score_top = request.submit.prompt[start + 1 : end + 1], top
            request.scored_until = min(end, request.prompt_length - 1)
        path.advance(end)
        path.bill.computed += span.write_from - start
        step.prompt_tokens += max(0, min(end, request.prompt_length) - start)
        _add(step, sequence, span, _draw_count(sequence) if end == path.length else 0)
        if self._drafts and request.prefilled and start == path.length - 1:
            span.room = self._drafts.room(sequence, path, self._states.interval if self._states else None)
        return end - start


def _draw_count(sequence: Sequence) -> int:
    request = sequence.request
    return 1 if request.prefilled else request.submit.choices


def _resume_point(sequence: Sequence, path: Path, written: int) -> int:
    """Logits are not stored, so the positions whose logits are wanted run even if their rows exist."""
    request = sequence.request
    scoring = request.prompt_scores is not None and not request.prefilled
    return min(written, request.scored_until if scoring else path.length - 1)


def _run_ahead(step: Step, sequence: Sequence, path: Path) -> None:
    """Adds a span for the token that the running step will draw. It goes in a private slot until then."""
    start = path.length
    path.set_slot(start, path.spare[-1])
    token = array("i", [awaited_token(sequence.draw_index)])
    _add(step, sequence, Span(path.table[: start + 1], start, token, start), 1)


def _add(step: Step, sequence: Sequence, span: Span, draws: int) -> None:
    step.spans.append(span)
    step.owners.append(sequence)
    if not draws:
        return
    request = sequence.request
    history = sequence.tokens[: span.start] + span.tokens if request.sampling.needs_history else None
    produced = span.end - request.prompt_length
    span.draws = [request.draw(sequence.choice + offset, produced, history) for offset in range(draws)]
    sequence.draws_in_flight += 1
    sequence.draw_index = step.draws
    step.draws += draws
