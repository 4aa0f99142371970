"""Who holds memory: admitting waiting sequences, and preempting running ones."""

from bisect import insort
from collections import Counter
from collections.abc import Collection
from itertools import chain, islice
from typing import NamedTuple

from sortedcontainers import SortedKeyList  # type: ignore[import-untyped]

from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import ReuseRecord
from trunkline.scheduler.fair_queue import FairQueue, age_of
from trunkline.scheduler.overtaking import Overtaking
from trunkline.scheduler.sequence import Sequence
from trunkline.scheduler.states import NoSequenceStates
from trunkline.scheduler.transfers import Transfers

_OVERTAKERS_TRIED = 4  # in a step, shortest first


class Overtaker(NamedTuple):
    sequence: Sequence
    displaces: list[Sequence]  # in this order, and only as many as it needs


class Admission:
    """Preemption is letting go of a path, and resuming is a look-up."""

    def __init__(
        self,
        cache: PrefixCache,
        transfers: Transfers,
        states: NoSequenceStates,
        overtaking: Overtaking,
        tenants: int,
    ) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._cache = cache
        self._transfers = transfers
        self._states = states
        self._overtaking = overtaking
        # Nobody overtakes an equal, so one tenant's long replies must not take every place.
        self._places_for_a_tenant = states.places if tenants == 1 else max(1, states.places * 3 // 4)
        self._places: Counter[str] = Counter()
        self._full_tenants: set[str] = set()
        self._preempted: list[Sequence] = []  # oldest first, and ahead of all that have yet to run
        self._waiting = FairQueue()
        self._shortest_first = SortedKeyList(
            key=lambda s: (overtaking.likely_steps(s), s.age_rank)
        )  # of both
        self._congested = False  # whether some had to go on waiting at the last step
        self._refused: tuple[Sequence, int] | None = None  # the last that did not fit, and the room then

    @property
    def queued(self) -> Collection[Sequence]:
        """All that wait, preempted or new."""
        queued: Collection[Sequence] = self._shortest_first
        return queued

    def enqueue(self, sequence: Sequence) -> None:
        cached = self._cache.resumable_length(sequence.namespace, sequence.tokens)
        sequence.backlog, sequence.queued = len(sequence.tokens) - cached, True
        self._shortest_first.add(sequence)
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
            if not self._states.free_places(len(self.running)):
                break
            if sequence.request.namespace.tenant in self._full_tenants:
                continue
            if not (path := self._start(sequence)):
                self._transfers.short_of_slots = True
                break
            admitted[sequence] = path.length - path.frontier()[0]
        self._waiting.record(admitted)
        for sequence in admitted:
            self._dequeue(sequence)
        self._congested = bool(self._shortest_first)
        return list(admitted)

    def find_overtaker(self) -> Overtaker | None:
        """A waiting sequence that is far shorter than some running one, and can be given room."""
        fits_without, headroom = self._overtaking.fits_without, self._headroom()
        for sequence in islice(self._shortest_first if self._congested else (), _OVERTAKERS_TRIED):
            longer = self._overtaking.far_longer(sequence, self.running)
            if not longer or self._waiting.has_more_urgent(sequence):
                continue
            if self._has_place(sequence) and fits_without(sequence, [], headroom):
                return Overtaker(sequence, [])
            victims = self._victims(sequence, longer)
            if victims and fits_without(sequence, victims, headroom):
                return Overtaker(sequence, victims)
        return None

    def overtake(self, overtaker: Overtaker) -> list[Sequence]:
        sequence, victims = overtaker.sequence, iter(overtaker.displaces)
        while not (self._has_place(sequence) and self._start(sequence)):
            if not (victim := next(victims, None)):
                return []
            self.preempt(victim)
        self._dequeue(sequence)
        return [sequence]

    def outgrown(self) -> list[Sequence]:
        """Those that have left their path's namespace. Preempted, they resume in the new one."""
        return [s for s in self.running if s.path and s.path.tip.namespace != s.namespace]

    def grow(self, *, may_preempt: bool) -> list[Sequence]:
        """Finds a slot for each running sequence's next token, and returns those that got none."""
        starved, topped_up = [], False
        for sequence in self.running[:]:
            if not (path := sequence.path):  # it has just been preempted
                continue
            unplaced = path.length < len(sequence.tokens)
            if not (unplaced or (sequence.samples_in_flight and sequence.samples_left)):
                continue
            if not (path.reserved_slots or topped_up):
                topped_up = True
                self._top_up()
            if path.reserved_slots or self._find_slot(sequence, path, may_preempt):
                if unplaced:
                    self._cache.extend(path, sequence.tokens[-1], written=False)
            elif sequence.path:
                starved.append(sequence)
        return starved

    def _top_up(self) -> None:
        page = self._cache.page_size
        decoding = [s.path for s in self.running if s.path and s.request.prefilled and s.samples_left >= page]
        self._cache.top_up(decoding)

    def _find_slot(self, sequence: Sequence, path: Path, may_preempt: bool) -> bool:
        """False if there is none, or if the sequence itself has been preempted."""
        while sequence.path and not self._cache.reserve(path, sequence.samples_left):
            self._transfers.short_of_slots = True
            if not may_preempt or len(self.running) == 1 or self._transfers.saving:
                return False
            youngest = self.running[-1]
            longer = self._victims(youngest, self._overtaking.far_longer(youngest, self.running))
            self.preempt(longer[0] if longer else youngest)
        return sequence.path is not None

    def _victims(self, sequence: Sequence, longer: list[Sequence]) -> list[Sequence]:
        """Youngest first. The long keep half of the places, or a flood of short ones would stop them all."""
        rivals, tenant = self.running, sequence.request.namespace.tenant
        if tenant in self._full_tenants:
            rivals = [other for other in rivals if other.namespace.tenant == tenant]
            longer = [other for other in longer if other.namespace.tenant == tenant]
        if 2 * len(longer) <= len(rivals):
            return []
        return [other for other in reversed(longer) if other is not self.running[0]]

    def _has_place(self, sequence: Sequence) -> bool:
        is_full = sequence.request.namespace.tenant in self._full_tenants
        return self._states.free_places(len(self.running)) > 0 and not is_full

    def _headroom(self) -> int:
        """A slot for everyone's next token, or a newcomer would be preempted at once."""
        return len(self.running) + 1 if self.running else 0

    def _dequeue(self, sequence: Sequence) -> None:
        sequence.queued, self._refused = False, None
        (self._preempted if sequence.preempted else self._waiting).remove(sequence)
        self._shortest_first.remove(sequence)

    def _start(self, sequence: Sequence) -> Path | None:
        headroom = self._headroom()
        room = self._cache.placement.available(with_pins=False) - headroom
        refused, self._refused = self._refused, (sequence, room)
        if refused and refused[0] is sequence and room <= refused[1] and self._cache.paths:
            return None  # to try again would read its whole prompt at every step
        request = sequence.request
        found = (request.reuse.device, request.reuse.host)
        resume_by, marks = self._states.wanted_checkpoints(sequence)
        path = self._cache.acquire(
            sequence.namespace,
            sequence.tokens,
            request.reuse if request.reuse.open else ReuseRecord(),
            headroom,
            resumed=request.started,
            prefix_length=max((pin.length for pin in request.submit.pins), default=None),
            resume_by=resume_by,
            marks=marks,
        )
        if path is None:
            return None
        if request.started:  # finding its own work again is no hit
            request.reuse.device, request.reuse.host = found
        sequence.path, path.keep = path, not request.flushed
        self._states.open(sequence, path, resume_by)
        insort(self.running, sequence, key=age_of)
        self._places[tenant := request.namespace.tenant] += 1
        if self._places[tenant] == self._places_for_a_tenant:
            self._full_tenants.add(tenant)
        return path

    def preempt(self, sequence: Sequence) -> None:
        path = self.withdraw(sequence)
        assert path is not None
        self._cache.release(path)
        self._states.close(sequence)
        sequence.preempted, sequence.span = True, None
        self.enqueue(sequence)
        self.preemptions += 1
