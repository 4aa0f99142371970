"""For recurrent and sliding-window models: where a sequence gets its state, and where it takes checkpoints.

A sequence continues from the deepest state along its prompt: its own, another sequence's or a checkpoint. So
requests on one document share one prefill, as they do in a model that has only KV.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from trunkline.cache.checkpoints import checkpoints_above, has_checkpoint
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import LoadState, Node, Tier, slots_of
from trunkline.plan import MAX_SPAN_CHECKPOINTS, Accepted, Span, StateNeeds, StateUse
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.states import SequenceStates
from trunkline.scheduler.transfers import Transfers


@dataclass(slots=True, eq=False)
class _WorkingState:
    slot: int
    path: Path
    pin_ends: list[int]  # where its pins need checkpoints
    awaits_storage: bool  # until `Sequence.located` has been acted on
    plain_use: StateUse  # for a decode step, with no checkpoint to restore or take
    position: int = 0  # of the state in the slot, counting what is launched


class CheckpointedStates(SequenceStates):
    """No step may be running when another is planned."""

    def __init__(self, cache: PrefixCache, transfers: Transfers, needs: StateNeeds) -> None:
        super().__init__(transfers)
        self.max_running = needs.slots
        self.interval = self._interval = needs.interval
        self._cache = cache
        self._checkpoints = cache.checkpoints
        self._free_slots = list(reversed(range(needs.slots)))
        self._working: dict[Sequence, _WorkingState] = {}
        self._not_yet_written: set[_WorkingState | Node] = set()  # by the step being planned
        self._mid_span_checkpoints = 0

    def vacancies(self, running: int) -> int:
        return len(self._free_slots)

    def reached(self, sequence: Sequence, tokens: int, computed: int = 0) -> int:
        """No further than its own state has come, or than the checkpoint that it is about to start from."""
        working = self._working[sequence]
        position = working.position or max((held.start for held in working.path.checkpoints), default=0)
        return min(tokens, max(0, position - computed))

    def needed_checkpoints(self, sequence: Sequence) -> int:
        """Others are skipped if there is no room. But a named pin would fail without its own, and a long
        prompt would be computed again without the one that storage may have.
        """
        request, size = sequence.request, self._checkpoints.size
        for_pin = request.named_pin is not None and not request.prefilled
        is_long = sequence.uncomputed > size or request.submit.prefix is not None
        to_load = is_long and self._transfers.has_storage and request.asks_storage
        return min(for_pin + to_load, (self._cache.placement.device.capacity - len(sequence.tokens)) // size)

    def wanted_checkpoints(self, sequence: Sequence) -> tuple[int, list[int]]:
        request, last = sequence.request, len(sequence.tokens) - 1
        if request.prefilled:
            return last, []
        pin_ends = self._pin_ends(sequence)
        # Without boundaries to go by, the likeliest next request is the same prompt again.
        likely = (
            (request.submit.boundaries or [last]) if request.guesses_checkpoints else request.submit.forks
        )
        marks = [*(likely or ()), *pin_ends] if request.submit.use_cache else []
        if request.submit.choices > 1:
            marks.append(request.prompt_length)
        scored = last if request.prompt_scores is None else request.scored_until
        nodes, matched = self._cache.tree.match(sequence.namespace, sequence.tokens)
        lacking = [end for end in pin_ends if end > matched or not has_checkpoint(nodes[-1], end)]
        return min([scored, *lacking, last]), [mark for mark in marks if mark <= request.prompt_length]

    def open(self, sequence: Sequence, path: Path, resume_by: int) -> None:
        """KV is worth loading only as far as a checkpoint, so storage is first asked where one is."""
        found = path.checkpoints[0].start if path.checkpoints else 0
        sequence.located = None
        awaits_storage = found < resume_by and self._transfers.locate(sequence, path, resume_by)
        pin_ends = [] if sequence.request.prefilled else self._pin_ends(sequence)
        wanted = awaits_storage + bool(pin_ends and sequence.request.named_pin)
        self._checkpoints.set_aside(path, min(wanted, self.needed_checkpoints(sequence)))
        slot = self._free_slots.pop()
        self._working[sequence] = _WorkingState(slot, path, pin_ends, awaits_storage, StateUse(slot))

    def close(self, sequence: Sequence) -> None:
        if working := self._working.pop(sequence, None):
            self._free_slots.append(working.slot)

    def defer_close(self, sequence: Sequence) -> bool:
        working = self._working[sequence]
        path, position = working.path, working.position
        is_kept = self._cache.epochs.is_current(path) and sequence.request.guesses_checkpoints
        wanted = is_kept and 0 < position <= path.frontier()[0]
        if not wanted or has_checkpoint(path.tip, position) or not self._reserve(path, 1):
            return False
        self.closing.append(sequence)
        return True

    def begin_step(self) -> list[tuple[Sequence, Path, Span]]:
        self._not_yet_written.clear()
        self._mid_span_checkpoints = 0
        spans = []
        for sequence in self.closing[:]:
            working = self._working[sequence]
            path, position, use = working.path, working.position, StateUse(working.slot)
            has_room = not has_checkpoint(path.tip, position) and self._reserve(path, 1)
            if not self._is_ready(path):  # only now, since the slots just reserved may still be being copied
                continue
            self.closing.remove(sequence)
            if has_room:
                self._take(path, position, use)
            span = Span(path.table[:position], position, sequence.tokens[:0], position, state=use)
            spans.append((sequence, path, span))
        return spans

    def advance(self, sequence: Sequence, start_by: int, most: int) -> tuple[int, int, StateUse] | None:
        working = self._working[sequence]
        path = working.path
        if path.frontier()[1] is not LoadState.NOT_NEEDED:  # an earlier span of this step may have moved it
            return None
        if (found := self._source(working, start_by)) is None or self._awaits_storage(sequence, found[0]):
            return None
        start, source = found
        # Later prompts are known to need this one's checkpoints, so it waits for room that is on its way.
        is_patient = sequence.request.submit.forks is not None and not sequence.request.prefilled
        if is_patient and self._is_making_room():
            return None
        end, due, lacks_room = self._checkpoints_in(sequence, start, sequence.span_end(start, most))
        if is_patient and lacks_room and self._transfers.saving:
            return None
        if not self._is_ready(path) or self._awaits_pin_checkpoint(working, start, end):
            return None
        use = StateUse(working.slot, slots_of([source]) if isinstance(source, Node) else source)
        for position in due:
            self._take(path, position, use)
        self._mid_span_checkpoints += sum(start < position < end for position in due)
        working.position = end
        self._not_yet_written.add(working)
        return start, end, use

    def advance_by_last_token(self, sequence: Sequence, path: Path, span: Span) -> bool:
        working = self._working[sequence]
        in_place = working.position == path.length - 1 and not working.awaits_storage
        # The token lies inside a node, where only a regular checkpoint can be due.
        if not (in_place and working.position % self._interval and path.advance_by_last_token()):
            return False
        span.state = working.plain_use
        working.position += 1
        self._not_yet_written.add(working)
        return True

    def step_ended(self, sequences: Iterable[Sequence], accepted: dict[int, list[Accepted]]) -> None:
        for index, sequence in enumerate(sequences):
            if working := self._working.get(sequence):
                if index in accepted:
                    working.position += len(accepted[index])
                if working.pin_ends and sequence.request.prefilled:
                    working.pin_ends = []
                    working.path.use_set_aside_slots()
                if working.path.checkpoints or working.path.checkpoint_slots:
                    self._checkpoints.release(working.path, except_at=working.pin_ends)

    def _checkpoints_in(self, sequence: Sequence, start: int, end: int) -> tuple[int, list[int], bool]:
        """Where the span has to end, the checkpoints that there is room for, and whether any is left out."""
        request, working = sequence.request, self._working[sequence]
        # A decode span may run on into draft tokens, so the state at its end may never be stored.
        positions = range(start, end + (not request.prefilled))
        interval = self.interval if request.guesses_checkpoints else None
        due = self._checkpoints.due(working.path, positions, interval)
        inside = sorted(position for position in due if start < position < end)
        if len(inside) > (left := MAX_SPAN_CHECKPOINTS - self._mid_span_checkpoints):
            end = inside[left]
        if (pin := request.named_pin) and start <= (at := min(pin.length, request.prompt_length)) <= end:
            due |= self._secure_pin_checkpoint(working, at)
        best_first = [at for at in due if at <= end]
        best_first.sort(key=lambda at: (at not in working.pin_ends, not due[at], -at))
        reserved = self._reserve(working.path, len(best_first))
        return end, sorted(best_first[:reserved]), reserved < len(best_first)

    def _is_making_room(self) -> bool:
        """Whether some checkpoint's slots await a copy to the host. Others would reserve it again."""
        paths = (working.path for working in self._working.values())
        return any(path.checkpoint_slots and not self._is_ready(path) for path in paths)

    def _secure_pin_checkpoint(self, working: _WorkingState, position: int) -> dict[int, bool]:
        """Holds it if the device has it, or else returns it as due, in the slots that were set aside."""
        path = working.path
        if position not in working.pin_ends:
            return {}
        path.use_set_aside_slots()
        found = next(checkpoints_above(path.tip, position), None)
        if found and found.start == position and found.tier is Tier.DEVICE:
            if found.written and found not in self._not_yet_written:  # or the span waits for it
                self._checkpoints.hold(path, found)
            return {}
        return {position: True}

    def _awaits_pin_checkpoint(self, working: _WorkingState, start: int, end: int) -> bool:
        """Whether one in the span is still being loaded or taken for another sequence, which may yet fail."""
        if not any(start <= at <= end for at in working.pin_ends):
            return False
        found = (each for each in checkpoints_above(working.path.tip, end) if each.start in working.pin_ends)
        return any(not each.written or each in self._not_yet_written for each in found)

    def _source(self, working: _WorkingState, start_by: int) -> tuple[int, Node | int | None] | None:
        """The deepest state up to `start_by`: a checkpoint, another working slot, or None for its own."""
        path, own = working.path, working.position if working.position <= start_by else 0
        if own == start_by:
            return own, None
        for end in working.pin_ends:  # a pin's checkpoint can be taken only by running through its position
            if own <= end < start_by and not has_checkpoint(path.tip, end):
                start_by = end
        start, ahead = own, None
        for other in self._working.values():
            if start < (at := other.position) <= start_by and other.path.table[at - 1] == path.table[at - 1]:
                start, ahead = at, other
        for checkpoint in checkpoints_above(path.tip, start_by):
            if checkpoint.start <= own or checkpoint.start < start:
                break
            if checkpoint in self._not_yet_written or not checkpoint.written:
                return None
            if self._checkpoints.fetch(path, checkpoint, len(self._working)):
                return checkpoint.start, checkpoint
        return None if ahead in self._not_yet_written else (start, ahead.slot if ahead else None)

    def _awaits_storage(self, sequence: Sequence, start: int) -> bool:
        working = self._working[sequence]
        if not (working.awaits_storage and sequence.located):
            return working.awaits_storage
        path, position, matched = working.path, sequence.located.end, sequence.located.divergence.known
        path.use_set_aside_slots(leaving=bool(working.pin_ends and sequence.request.named_pin))
        if position > start and not has_checkpoint(path.tip, position) and self._reserve(path, 1):
            if self._is_ready(path):
                working.awaits_storage = False
                self._checkpoints.mark(path.tip, [matched])
                self._transfers.load_checkpoint(path, position)
            return True
        working.awaits_storage = False
        self._checkpoints.mark(path.tip, [matched] if matched > start else [])
        return False

    def _take(self, path: Path, position: int, use: StateUse) -> None:
        checkpoint = self._checkpoints.add(path, position)
        use.checkpoints.append((position, slots_of([checkpoint])))
        self._not_yet_written.add(checkpoint)

    def _reserve(self, path: Path, count: int) -> int:
        """Leaves a slot for everyone's next token."""
        reserved = self._checkpoints.reserve(path, count, len(self._working))
        self._transfers.short_of_slots |= reserved < count
        return reserved

    def _is_ready(self, path: Path) -> bool:
        return path.fence <= self._transfers.copies_finished

    def _pin_ends(self, sequence: Sequence) -> list[int]:
        request, room = sequence.request, self._cache.pins.room
        prompt = request.submit.prompt
        ends = {
            len(prompt) if pin.keep == "disk" else room(request.namespace, prompt[: pin.length], pin.name)
            for pin in request.pins
        }
        return sorted(ends - {0})
