"""Who holds memory: admitting waiting sequences, and preempting running ones."""

from bisect import insort
from collections import Counter

from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import Bill
from trunkline.plan import MAX_RUNNING
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.states import States
from trunkline.scheduler.transfers import Transfers
from trunkline.scheduler.turns import Turns


class Admission:
    """Preemption is letting go of a path, and resuming is a look-up."""

    def __init__(self, cache: PrefixCache, transfers: Transfers, states: States | None, tenants: int) -> None:
        self._states = states
        self.running: list[Sequence] = []  # oldest first
        self.waiting: dict[Sequence, None] = {}
        self.preemptions = 0
        self._cache = cache
        self._transfers = transfers
        # Only memory pressure preempts, so one tenant's long replies must not take every place.
        places = states.slots if states else MAX_RUNNING
        self._places_for_a_tenant = places if tenants == 1 else max(1, places * 3 // 4)
        self._turns = Turns()
        self._order: list[Sequence] | None = None  # kept while the head of the queue waits for memory

    def enqueue(self, sequence: Sequence) -> None:
        cached = self._cache.resumable_length(sequence.request.namespace, sequence.tokens)
        sequence.backlog = len(sequence.tokens) - cached
        self.waiting[sequence] = None
        self._order = None

    def withdraw(self, sequence: Sequence) -> Path | None:
        """Returns the path that it held, for the caller to release."""
        path, sequence.path = sequence.path, None
        if path:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            del self.waiting[sequence]
            self._order = None
        return path

    def admit(self) -> list[Sequence]:
        """Admits in order until one does not fit. To pass that one by could starve it."""
        if self._order is None:
            resumed = sorted((s for s in self.waiting if s.preempted), key=lambda s: s.age_rank)
            self._order = resumed + self._turns.order(s for s in self.waiting if not s.preempted)
        if not self._order or self._is_full():
            return []
        admitted = {}
        places = Counter(sequence.request.namespace.tenant for sequence in self.running)
        for sequence in self._order:
            tenant = sequence.request.namespace.tenant
            if places[tenant] == self._places_for_a_tenant or self._is_full():
                continue
            if not self._start(sequence):
                self._transfers.short_of_slots = True
                break
            places[tenant] += 1
            admitted[sequence] = sequence.backlog
        if admitted:
            self._turns.record(self._order, admitted)
            self._order = None
        return list(admitted)

    def grow(self, *, may_preempt: bool) -> list[Sequence]:
        """Finds a slot for each running sequence's next token, and returns those that got none."""
        starved = []
        for sequence in self.running:  # preemption shortens the list from its far end
            path = sequence.path
            assert path is not None
            unplaced = path.length < len(sequence.tokens)
            if not (unplaced or (sequence.draws_in_flight and sequence.draws_left)):
                continue
            while sequence.path and not self._cache.reserve(path, sequence.draws_left):
                self._transfers.short_of_slots = True
                if not may_preempt or len(self.running) == 1 or self._transfers.saving:
                    starved.append(sequence)
                    break
                self._preempt(self.running[-1])
            if unplaced and sequence.path and path.spare:
                self._cache.extend(path, sequence.tokens[-1], written=False)
        return starved

    def _is_full(self) -> bool:
        return self._states.full if self._states else len(self.running) == MAX_RUNNING

    def _start(self, sequence: Sequence) -> bool:
        request = sequence.request
        # Leaves a slot for everyone's next token, or the newcomer would be preempted at once.
        headroom = len(self.running) + 1 if self.running else 0
        found = (request.bill.device, request.bill.host)
        resume_by, marks = self._states.wishes(sequence) if self._states else (0, [])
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
            return False
        if request.started:  # finding its own work again is no hit
            request.bill.device, request.bill.host = found
        sequence.path, path.keep = path, not request.flushed
        sequence.backlog = path.length - path.frontier()[0]
        if self._states:  # rows are then worth loading only as far as a checkpoint
            self._states.open(sequence, path, resume_by)
        else:
            self._transfers.want(sequence, path)
        del self.waiting[sequence]
        insort(self.running, sequence, key=lambda s: s.age_rank)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        path = self.withdraw(sequence)
        assert path is not None
        self._cache.release(path)
        if self._states:
            self._states.close(sequence)
        sequence.preempted = True
        self.enqueue(sequence)
        self.preemptions += 1
