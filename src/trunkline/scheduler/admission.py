"""Who holds memory: admitting waiting sequences, and preempting running ones."""

from bisect import insort
from collections import Counter
from itertools import chain

from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Bill
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.states import States
from trunkline.scheduler.transfers import Transfers
from trunkline.scheduler.turns import Turns, age_of


class Admission:
    """Preemption is letting go of a path, and resuming is a look-up."""

    def __init__(self, cache: PrefixCache, transfers: Transfers, states: States, tenants: int) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._cache = cache
        self._transfers = transfers
        self._states = states
        # Only memory pressure preempts, so one tenant's long replies must not take every place.
        self._places_for_a_tenant = states.places if tenants == 1 else max(1, states.places * 3 // 4)
        self._places: Counter[str] = Counter()
        self._full_tenants: set[str] = set()
        self._preempted: list[Sequence] = []  # oldest first, and ahead of all that have yet to run
        self._waiting = Turns()
        self._refused: tuple[Sequence, int] | None = None  # the last that did not fit, and the room then

    def enqueue(self, sequence: Sequence) -> None:
        cached = self._cache.resumable_length(sequence.request.namespace, sequence.tokens)
        sequence.backlog, sequence.queued = len(sequence.tokens) - cached, True
        if sequence.preempted:
            insort(self._preempted, sequence, key=age_of)
        else:
            self._waiting.add(sequence)

    def withdraw(self, sequence: Sequence) -> Path | None:
        """Returns the path that it held, for the caller to release."""
        path, sequence.path = sequence.path, None
        if path:
            self.running.remove(sequence)
            self._places[tenant := sequence.request.namespace.tenant] -= 1
            self._full_tenants.discard(tenant)
        elif sequence.queued:
            self._dequeue(sequence)
        return path

    def admit(self) -> list[Sequence]:
        """Admits in order until one does not fit. To pass that one by could starve it."""
        admitted = {}
        for sequence in chain(self._preempted, self._waiting.order(self._full_tenants)):
            if not self._states.has_place(len(self.running)):
                break
            if (tenant := sequence.request.namespace.tenant) in self._full_tenants:
                continue
            if not (path := self._start(sequence)):
                self._transfers.short_of_slots = True
                break
            admitted[sequence] = path.length - path.frontier()[0]
            self._places[tenant] += 1
            if self._places[tenant] == self._places_for_a_tenant:
                self._full_tenants.add(tenant)
        self._waiting.record(admitted)
        for sequence in admitted:
            self._dequeue(sequence)
        return list(admitted)

    def grow(self, *, may_preempt: bool) -> list[Sequence]:
        """Finds a slot for each running sequence's next token, and returns those that got none."""
        starved, topped_up = [], False
        for sequence in self.running:  # preemption shortens the list from its far end
            path = sequence.path
            assert path is not None
            unplaced = path.length < len(sequence.tokens)
            if not (unplaced or (sequence.draws_in_flight and sequence.draws_left)):
                continue
            if not (path.spare or topped_up):
                topped_up = True
                self._top_up()
            if path.spare or self._find_slot(sequence, path, may_preempt):
                if unplaced:
                    self._cache.extend(path, sequence.tokens[-1], written=False)
            elif sequence.path:
                starved.append(sequence)
        return starved

    def _top_up(self) -> None:
        page = self._cache.page_size
        decoding = [s.path for s in self.running if s.path and s.request.prefilled and s.draws_left >= page]
        self._cache.top_up(decoding)

    def _find_slot(self, sequence: Sequence, path: Path, may_preempt: bool) -> bool:
        """False if there is none, or if the sequence itself has been preempted."""
        while sequence.path and not self._cache.reserve(path, sequence.draws_left):
            self._transfers.short_of_slots = True
            if not may_preempt or len(self.running) == 1 or self._transfers.saving:
                return False
            self._preempt(self.running[-1])
        return sequence.path is not None

    def _dequeue(self, sequence: Sequence) -> None:
        sequence.queued, self._refused = False, None
        (self._preempted if sequence.preempted else self._waiting).remove(sequence)

    def _start(self, sequence: Sequence) -> Path | None:
        # Leaves a slot for everyone's next token, or the newcomer would be preempted at once.
        headroom = len(self.running) + 1 if self.running else 0
        room = self._cache.placement.available(with_pins=False) - headroom
        refused, self._refused = self._refused, (sequence, room)
        if refused and refused[0] is sequence and room <= refused[1] and self._cache.paths:
            return None  # to try again would read its whole prompt at every step
        request = sequence.request
        found = (request.bill.device, request.bill.host)
        resume_by, marks = self._states.wishes(sequence)
        path = self._cache.acquire(
            request.namespace,
            sequence.tokens,
            request.bill if request.bill.open else Bill(),
            headroom,
            resumed=request.started,
            prefix_length=max((pin.length for pin in request.submit.pins), default=None),
            resume_by=resume_by,
            marks=marks,
        )
        if path is None:
            return None
        if request.started:  # finding its own work again is no hit
            request.bill.device, request.bill.host = found
        sequence.path, path.keep = path, not request.flushed
        self._states.open(sequence, path, resume_by)
        insort(self.running, sequence, key=age_of)
        return path

    def _preempt(self, sequence: Sequence) -> None:
        path = self.withdraw(sequence)
        assert path is not None
        self._cache.release(path)
        self._states.close(sequence)
        sequence.preempted = True
        self.enqueue(sequence)
        self.preemptions += 1
