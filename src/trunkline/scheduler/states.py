"""For a model whose state cannot be rewound: where each sequence gets its state, and leaves copies of it.

A sequence goes on from the deepest state on its way, whoever made it: its own, another's or a checkpoint. So
requests on one document take turns at one piece of work, as they do where there are only rows.
"""

from dataclasses import dataclass

from trunkline.cache.checkpoints import on_the_way
from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Node, slots_of
from trunkline.plan import MAX_SNAPSHOTS, Locate, Span, StateNeeds, StateUse
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.transfers import Transfers


@dataclass(slots=True, eq=False)
class _Working:
    slot: int
    path: Path
    pin_ends: list[int]
    lookup: Locate | None  # storage's answer, until it has been acted on
    position: int = 0  # of the state in the slot, counting what is launched


class States:
    """No step may be running when another is planned."""

    def __init__(self, cache: PrefixCache, transfers: Transfers, needs: StateNeeds) -> None:
        self.closing: list[Sequence] = []  # ended, with their last checkpoint still to be taken
        self.slots = needs.slots
        self.interval = needs.interval
        self._cache = cache
        self._checkpoints = cache.checkpoints
        self._transfers = transfers
        self._free_slots = list(reversed(range(needs.slots)))
        self._working: dict[Sequence, _Working] = {}
        self._unready: set[_Working | Node] = set()  # what the step being planned has yet to write
        self._snapshots = 0

    @property
    def full(self) -> bool:
        return not self._free_slots

    def position(self, sequence: Sequence) -> int:
        """As far as its own state has come, or the checkpoint that it is about to start from."""
        working = self._working[sequence]
        return working.position or max((held.start for held in working.path.checkpoints), default=0)

    def wishes(self, sequence: Sequence) -> tuple[int, list[int]]:
        """The furthest that a sequence may start, and where others are likely to want to."""
        request, last = sequence.request, len(sequence.tokens) - 1
        if request.prefilled:
            return last, []
        pin_ends = self._pin_ends(sequence)
        # Without boundaries to go by, the likeliest sequel is the same prompt again.
        marks = [*(request.submit.boundaries or [last]), *pin_ends] if request.submit.use_cache else []
        if request.submit.choices > 1:
            marks.append(request.prompt_length)
        scored = last if request.prompt_scores is None else request.scored_until
        nodes, matched = self._cache.tree.match(request.namespace, sequence.tokens)
        lacking = [end for end in pin_ends if end > matched or not _has_checkpoint(nodes[-1], end)]
        return min([scored, *lacking, last]), [mark for mark in marks if mark <= request.prompt_length]

    def open(self, sequence: Sequence, path: Path, resume_by: int) -> None:
        found = path.checkpoints[0].start if path.checkpoints else 0
        lookup = self._transfers.locate(sequence, resume_by) if found < resume_by else None
        pin_ends = [] if sequence.request.prefilled else self._pin_ends(sequence)
        self._working[sequence] = _Working(self._free_slots.pop(), path, pin_ends, lookup)

    def close(self, sequence: Sequence) -> None:
        if working := self._working.pop(sequence, None):
            self._free_slots.append(working.slot)

    def linger(self, sequence: Sequence) -> bool:
        """Whether an ended sequence stays for one more step, to leave a checkpoint where it got to."""
        working = self._working[sequence]
        path, position = working.path, working.position
        sound = 0 < position <= path.frontier()[0]
        wanted = sound and path.keep and sequence.request.submit.use_cache
        if not wanted or _has_checkpoint(path.tip, position) or not self._reserve(path, 1):
            return False
        self.closing.append(sequence)
        return True

    def begin_step(self) -> list[tuple[Sequence, Path, Span]]:
        """The spans that take lingering sequences' checkpoints. Each is its sequence's last."""
        self._unready.clear()
        self._snapshots = 0
        spans = []
        for sequence in [s for s in self.closing if self._is_ready(self._working[s].path)]:
            self.closing.remove(sequence)
            working = self._working[sequence]
            path, position, use = working.path, working.position, StateUse(working.slot)
            if not _has_checkpoint(path.tip, position) and self._reserve(path, 1):
                self._take(path, position, use)
            span = Span(path.table[:position], position, sequence.tokens[:0], position, state=use)
            spans.append((sequence, path, span))
        return spans

    def advance(self, sequence: Sequence, start_by: int, most: int) -> tuple[int, int, StateUse] | None:
        """The start, end and state of a sequence's next span; None if it has to wait a step."""
        working = self._working[sequence]
        path = working.path
        if (found := self._source(working, start_by)) is None or self._awaits_storage(sequence, found[0]):
            return None
        start, source = found
        end, due = self._checkpoints_in(sequence, start, sequence.span_end(start, most))
        if not self._is_ready(path):
            return None
        use = StateUse(working.slot, slots_of([source]) if isinstance(source, Node) else source)
        for position in due:
            self._take(path, position, use)
        self._snapshots += sum(start < position < end for position in due)
        working.position = end
        self._unready.add(working)
        return start, end, use

    def ran(self, sequence: Sequence, accepted_tokens: int) -> None:
        """A span is done."""
        if working := self._working.get(sequence):
            working.position += accepted_tokens
            if sequence.request.prefilled:
                working.pin_ends = []
            self._checkpoints.let_go(working.path, but_at=working.pin_ends)

    def _checkpoints_in(self, sequence: Sequence, start: int, end: int) -> tuple[int, list[int]]:
        """Where the span has to end, and the positions of the checkpoints that there is room for."""
        request, working = sequence.request, self._working[sequence]
        # A draft may follow an output token, so the state after it is not known to be kept.
        positions = range(start, end + (not request.prefilled))
        due = self._checkpoints.due(
            working.path, positions, self.interval if request.submit.use_cache else None
        )
        inside = sorted(position for position in due if start < position < end)
        if len(inside) > (left := MAX_SNAPSHOTS - self._snapshots):
            end = inside[left]
        best_first = sorted(
            (at for at in due if at <= end), key=lambda at: (at not in working.pin_ends, not due[at], -at)
        )
        return end, sorted(best_first[: self._reserve(working.path, len(best_first))])

    def _source(self, working: _Working, start_by: int) -> tuple[int, Node | int | None] | None:
        """The deepest state up to `start_by`: a checkpoint, another working slot, or None for its own."""
        path, own = working.path, working.position if working.position <= start_by else 0
        if own == start_by:
            return own, None
        for end in working.pin_ends:  # the only way to a pin's checkpoint is through its position
            if own <= end < start_by and not _has_checkpoint(path.tip, end):
                start_by = end
        start, ahead = own, None
        for other in self._working.values():
            if start < (at := other.position) <= start_by and other.path.table[at - 1] == path.table[at - 1]:
                start, ahead = at, other
        for checkpoint in on_the_way(path.tip, start_by):
            if checkpoint.start <= own or checkpoint.start < start:
                break
            if checkpoint in self._unready or not checkpoint.written:
                return None
            if self._checkpoints.fetch(path, checkpoint, len(self._working)):
                return checkpoint.start, checkpoint
        return None if ahead in self._unready else (start, ahead.slot if ahead else None)

    def _awaits_storage(self, sequence: Sequence, start: int) -> bool:
        working = self._working[sequence]
        path, lookup = working.path, working.lookup
        if lookup is None or self._transfers.is_locating(lookup):
            return lookup is not None
        position = lookup.checkpoint
        if position > start and not _has_checkpoint(path.tip, position) and self._reserve(path, 1):
            if self._is_ready(path):
                working.lookup = None
                self._checkpoints.mark(path.tip, [lookup.matched])
                self._transfers.load_checkpoint(path, position)
            return True
        working.lookup = None
        self._checkpoints.mark(path.tip, [lookup.matched] if lookup.matched > start else [])
        return False

    def _take(self, path: Path, position: int, use: StateUse) -> None:
        checkpoint = self._checkpoints.add(path, position)
        use.checkpoints.append((position, slots_of([checkpoint])))
        self._unready.add(checkpoint)

    def _reserve(self, path: Path, count: int) -> int:
        """Leaves a slot for everyone's next token."""
        reserved = self._checkpoints.reserve(path, count, len(self._working))
        self._transfers.short_of_slots |= reserved < count
        return reserved

    def _is_ready(self, path: Path) -> bool:
        return path.fence <= self._transfers.copies_finished

    def _pin_ends(self, sequence: Sequence) -> list[int]:
        submit, room = sequence.request.submit, self._cache.pins.room
        pins = submit.pins if submit.use_cache else ()
        return sorted(
            {end for pin in pins if (end := room(submit.namespace, submit.prompt[: pin.length], pin.name))}
        )


def _has_checkpoint(node: Node, position: int) -> bool:
    found = next(on_the_way(node, position), None)
    return found is not None and found.start == position
