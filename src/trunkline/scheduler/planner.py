"""Fills a step with spans. A cold prompt, a hit and decoding differ only in how many tokens lack KV."""

from array import array
from dataclasses import dataclass, field

from trunkline.cache.path import Path
from trunkline.cache.tree import LoadState
from trunkline.messages import Progress
from trunkline.plan import MAX_RUNNING, SampleRequest, Span, StepBudget, awaited_token
from trunkline.records import Slots
from trunkline.scheduler.draft_slots import DraftSlotPolicy
from trunkline.scheduler.fair_queue import FairQueue
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.states import SequenceStates
from trunkline.scheduler.transfers import Transfers
from trunkline.tier_jobs import Claim


@dataclass(slots=True)
class PlannedStep:
    spans: list[Span] = field(default_factory=list)
    owners: list[Sequence] = field(default_factory=list)  # of each span
    first_samples: list[int] = field(default_factory=list)  # of each span; -1 if it has none
    samples: int = 0
    prompt_tokens: int = 0
    reads_ahead: bool = False  # in its last span
    progress: list[Progress] = field(default_factory=list)  # to report once the step has ended
    frontiers: list[tuple[Claim, int]] = field(default_factory=list)  # to publish then
    closed: list[tuple[Sequence, Path]] = field(default_factory=list)  # they only take a last checkpoint
    # Paths of sequences that ended while this step ran, each with how many tokens are worth saving.
    deferred_releases: list[tuple[Path, int]] = field(default_factory=list)

    def add(self, sequence: Sequence, span: Span, samples: int) -> None:
        self.spans.append(span)
        self.owners.append(sequence)
        self.first_samples.append(self.samples if samples else -1)
        if samples:
            sequence.samples_left -= 1
            sequence.samples_in_flight += 1
            sequence.sample_index = self.samples
            self.samples += samples


class Planner:
    def __init__(
        self,
        transfers: Transfers,
        budget: StepBudget,
        drafts: DraftSlotPolicy | None,
        states: SequenceStates,
    ) -> None:
        self._transfers = transfers
        self.budget = budget
        self._drafts = drafts
        self._states = states
        self._prefilling = FairQueue()  # filled anew for each step
        self._reserved_samples = 0  # for a prompt whose choices' first tokens did not fit in the last step

    def plan(self, sequences: list[Sequence]) -> PlannedStep:
        step = PlannedStep()
        if self._reserved_samples:  # the youngest decoding sequences skip this step
            decoding = [sequence for sequence in sequences if sequence.request.prefilled]
            skipped = set(decoding[MAX_RUNNING - self._reserved_samples :])
            sequences, self._reserved_samples = [s for s in sequences if s not in skipped], 0
        for sequence, held, last_span in self._states.begin_step():
            step.add(sequence, last_span, 0)
            step.closed.append((sequence, held))
        states, drafts, copies_finished = self._states, self._wanted_drafts(), self._transfers.copies_finished
        for sequence in sequences:
            path = sequence.path
            assert path is not None
            if drafts:
                drafts.reserve(sequence, path)
            if not sequence.samples_left or path.fence > copies_finished:
                continue
            if sequence.samples_in_flight:
                _add_awaited_span(step, sequence, path)
            elif (
                not drafts and (span := sequence.span) and states.advance_by_last_token(sequence, path, span)
            ):
                _reuse_span(step, sequence, span, path.table, path.length - 1, sequence.tokens[-1])
            else:
                self._decode_or_queue(step, sequence, path)
        if self._prefilling:
            self._add_prefill_chunks(step)
        return step

    def add_last(self, step: PlannedStep, sequence: Sequence, most: int) -> bool:
        """Adds a span of up to `most` tokens to a finished plan, unless the sequence has to wait."""
        path = sequence.path
        assert path is not None
        if not sequence.samples_left or step.samples >= MAX_RUNNING or self._reserved_samples:
            return False
        if path.fence > self._transfers.copies_finished or path.frontier()[1] is not LoadState.NOT_NEEDED:
            return False
        return self._add_chunk(step, sequence, path, most) > 0

    def _wanted_drafts(self) -> DraftSlotPolicy | None:
        return self._drafts if self._drafts and self._drafts.are_wanted else None

    def _decode_or_queue(self, step: PlannedStep, sequence: Sequence, path: Path) -> None:
        """A sequence that lacks one token decodes now. Any other waits for a share of the prefill budget."""
        if (written := self._transfers.runnable_from(path)) is None:
            return
        start = self._states.reached(sequence, _resume_point(sequence, path, written))
        sequence.uncomputed = path.length - start
        if sequence.request.prefilled and sequence.uncomputed == 1:
            self._add_chunk(step, sequence, path, 1)
        else:
            self._prefilling.add(sequence)

    def _add_prefill_chunks(self, step: PlannedStep) -> None:
        served: dict[Sequence, int] = {}
        used = 0
        for sequence in self._prefilling.order():
            # A step that someone's token is waiting on stays short.
            left = (self.budget.with_decodes if step.samples else self.budget.alone) - used
            if left <= 0:
                break
            if step.samples + _sample_count(sequence) > MAX_RUNNING:
                self._reserved_samples = _sample_count(sequence)
                break
            assert sequence.path is not None
            if tokens := self._add_chunk(step, sequence, sequence.path, left):
                served[sequence] = tokens
                used += tokens
        self._prefilling.record(served)
        self._prefilling.clear()

    def _add_chunk(self, step: PlannedStep, sequence: Sequence, path: Path, most: int) -> int:
        """Adds a span of up to `most` known tokens, and returns its length."""
        request = sequence.request
        written, load_state = path.frontier()  # an earlier span of this step may have moved it
        if load_state is LoadState.LOADING:  # and a sequence that shares the path has begun a load from there
            return 0
        if not (found := self._states.advance(sequence, _resume_point(sequence, path, written), most)):
            return 0
        start, end, state = found
        span = Span(path.table[:end], start, sequence.tokens[start:end], min(written, end))
        span.context, span.state = sequence.tokens, state
        span.long_rope = path.namespace.long_rope
        if (top := request.sampling.prompt_logprobs) is not None and start == request.scored_until:
            span.score_targets, span.score_top = request.submit.prompt[start + 1 : end + 1], top
            request.scored_until = min(end, request.prompt_length - 1)
        path.advance(end)
        path.reuse.computed += span.write_from - start
        step.prompt_tokens += max(0, min(end, request.prompt_length) - start)
        _add(step, sequence, span, _sample_count(sequence) if end == path.length else 0)
        if request.prefilled and start == path.length - 1:
            if drafts := self._wanted_drafts():
                span.draft_slots = drafts.slots_for(sequence, path, self._states.interval)
            else:
                _keep_for_reuse(sequence, span)
        return end - start


def _sample_count(sequence: Sequence) -> int:
    request = sequence.request
    return 1 if request.prefilled else request.submit.choices


def _resume_point(sequence: Sequence, path: Path, written: int) -> int:
    """Logits are not stored, so the positions whose logits are wanted run even if their KV exists."""
    request = sequence.request
    scoring = request.prompt_scores is not None and not request.prefilled
    return min(written, request.scored_until if scoring else path.length - 1)


def _add_awaited_span(step: PlannedStep, sequence: Sequence, path: Path) -> None:
    """For the token that the running step will sample. Its KV goes in a reserved slot until it is known."""
    start, tip = path.length, path.tip
    request = sequence.request
    if tip.written < len(tip.tokens) or request.sampling.masked:  # its mask needs the token
        return
    if start == request.long_rope_after:  # the token belongs in another namespace
        return
    path.set_slot(start, path.reserved_slots[-1])
    token = awaited_token(sequence.sample_index)
    if sequence.span:
        return _reuse_span(step, sequence, sequence.span, path.table, start, token)
    span = Span(path.table[: start + 1], start, array("i", [token]), start, long_rope=tip.namespace.long_rope)
    _add(step, sequence, span, 1)
    _keep_for_reuse(sequence, span)


def _keep_for_reuse(sequence: Sequence, span: Span) -> None:
    sampling = sequence.request.sampling
    is_short = span.end - sequence.request.prompt_length < sampling.min_tokens
    if not (sampling.penalized or sampling.masked or is_short):  # these need a new sample for each token
        sequence.span = span


def _add(step: PlannedStep, sequence: Sequence, span: Span, samples: int) -> None:
    request = sequence.request
    history = sequence.tokens[: span.start] + span.tokens if samples and request.sampling.penalized else None
    mask = None
    if samples and sequence.mask:
        mask, sequence.mask = sequence.mask.result(), None
    produced = span.end - request.prompt_length
    tokens_owed = request.sampling.min_tokens - produced
    for choice in range(sequence.choice, sequence.choice + samples):
        uniform, owner = request.uniform(choice, produced), (request.id, choice)
        span.samples.append(
            SampleRequest(
                request.sampling,
                uniform,
                history,
                request.prompt_length,
                owner,
                mask=mask,
                tokens_owed=tokens_owed,
            )
        )
    step.add(sequence, span, samples)


def _reuse_span(
    step: PlannedStep, sequence: Sequence, span: Span, table: Slots, position: int, token: int
) -> None:
    """Updates the last decode span in place, which is much cheaper than making one for each token."""
    request, end = sequence.request, position + 1
    span.slots = table[:end]
    span.start = span.write_from = position
    span.tokens[0] = token
    if request.sampling.temperature:
        span.samples[0].uniform = request.uniform(sequence.choice, end - request.prompt_length)
    step.add(sequence, span, 1)
