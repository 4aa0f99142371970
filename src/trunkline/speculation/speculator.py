"""Stands between the engine and the runner: drafts before each step, and verifies in it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from trunkline.kernels.interface import StateUpdate
from trunkline.plan import MAX_DRAFTED, Span, StepResult
from trunkline.runner.runner import Outputs, Runner
from trunkline.speculation import verify
from trunkline.speculation.interface import Draft, Drafter, DraftToken
from trunkline.speculation.ledger import StepReport
from trunkline.speculation.sizing import Sizer


class _Placed(NamedTuple):
    """Where a planned span went in the step as run."""

    first_span: int
    samples: range  # its own, without those of its draft
    draft: Draft | None
    chains: list[list[DraftToken]]  # one for each of its spans; none if nothing is verified


def _place(spans: Sequence[Span], drafts: Sequence[Draft | None]) -> tuple[list[Span], list[_Placed]]:
    """Replaces each span that has draft tokens to verify with one span for each chain of them."""
    to_run: list[Span] = []
    placed, samples, rows_left = [], 0, MAX_DRAFTED
    for span, draft in zip(spans, drafts, strict=True):
        chains = verify.chains(draft) if draft else []
        if span.state:  # a tree's chains then repeat their common rows, and may be too many
            chains = [chain for chain in chains if (rows_left := rows_left - len(chain)) >= 0]
        placed.append(_Placed(len(to_run), range(samples, samples + len(span.samples)), draft, chains))
        if draft and chains:
            for chain in chains:
                to_run.append(verify.chain_span(draft, chain, samples))
                samples += len(to_run[-1].samples)
            continue
        if draft:
            draft.root.sample = samples
        to_run.append(span)
        samples += len(span.samples)
    return to_run, placed


class Speculator:
    lookahead = 0  # a draft starts from the token that the step before it sampled

    def __init__(self, runner: Runner, drafter: Drafter, sizer: Sizer) -> None:
        self.on_cpu = runner.on_cpu
        self.runner = runner
        self.drafter = drafter
        self.sizer = sizer

    def finish_deferred_writes(self) -> None:
        self.drafter.finish_deferred_writes()

    def launch(self, spans: Sequence[Span]) -> "Verifying":
        began = time.perf_counter()
        self.drafter.before_step(spans, self.sizer.is_crowded)
        decodes = keys = prompt_rows = 0
        was_offered = False
        for span in spans:
            if (rows := len(span.tokens)) == 1:
                decodes += 1
                keys += span.start + 1
                was_offered |= span.draft_slots is not None
            else:
                prompt_rows += rows
        to_run, placed = self._draft(spans) if was_offered else (spans, None)
        outputs = self.runner.launch(to_run)
        self.drafter.after_step(to_run, outputs.trace)
        outputs.await_later_work()
        return Verifying(self, outputs, placed, StepReport(decodes, prompt_rows, keys, was_offered), began)

    def _draft(self, spans: Sequence[Span]) -> tuple[Sequence[Span], list[_Placed]]:
        drafts = [Draft(span, span.draft_slots) if span.draft_slots else None for span in spans]
        growing = [draft for draft in drafts if draft]
        self.sizer.draft(self.drafter, growing, sum(len(span.tokens) for span in spans) - len(growing))
        if self.runner.masker:
            verify.add_masks(growing, self.runner.masker)
        return _place(spans, drafts)


class Verifying:
    def __init__(
        self,
        speculator: Speculator,
        outputs: Outputs,
        placed: list[_Placed] | None,
        report: StepReport,
        began: float,
    ) -> None:
        """`placed` is None if the step ran as it was planned."""
        self._speculator = speculator
        self._outputs = outputs
        self._placed = placed
        self._report = report
        self._began = began

    def ready(self) -> bool:
        return self._outputs.ready()

    def result(self) -> StepResult:
        ran = self._outputs.result()
        result = ran if self._placed is None else self._as_planned(ran, self._placed)
        report = self._report._replace(seconds=time.perf_counter() - self._began)
        result.wants_drafts = self._speculator.sizer.wants_drafts_after(report)
        return result

    def _as_planned(self, ran: StepResult, placed: list[_Placed]) -> StepResult:
        result, state_updates = StepResult([]), []
        for index, (first_span, samples, draft, chains) in enumerate(placed):
            for sample in samples:
                if sample in ran.sample_scores:
                    result.sample_scores[len(result.tokens)] = ran.sample_scores[sample]
                result.tokens.append(ran.tokens[sample])
            if first_span in ran.span_scores:
                result.span_scores[index] = ran.span_scores[first_span]
            if draft is None or not draft.nodes:
                continue
            reached = verify.walk(draft, ran)
            for node in reached:
                self._speculator.sizer.learn(draft, node, verify.sampled_after(node, ran))
            if chains:
                result.accepted[index] = [verify.accepted(node, ran) for node in reached[1:]]
            if chains and (state := draft.span.state):
                through = next(at for at, chain in enumerate(chains, first_span) if reached[-1] in chain)
                first_row = self._outputs.trace.layout.first_rows[through]
                state_updates.append(
                    StateUpdate(first_row, len(reached), draft.span.start, state.slot, state.slot)
                )
        if state_updates and (sequence_state := self._speculator.runner.model.state):
            sequence_state.accept(state_updates)
        return result
