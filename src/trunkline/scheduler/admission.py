"""Decides which sequences hold KV slots: it admits waiting ones, and preempts running ones."""

from bisect import insort
from collections import Counter
from collections.abc import Collection
from itertools import chain, islice
from typing import NamedTuple

from sortedcontainers import SortedKeyList

from trunkline.cache.path import Path
from trunkline.cache.prefix_cache import PrefixCache
from trunkline.cache.tree import ReuseRecord
from trunkline.scheduler.fair_queue import FairQueue, age_of
from trunkline.scheduler.overtaking import Overtaking
from trunkline.scheduler.sequence import Sequence, Status
from trunkline.scheduler.states import SequenceStates
from trunkline.scheduler.transfers import Transfers

_OVERTAKERS_TRIED = 4  # in a step, shortest first


class OvertakePlan(NamedTuple):
    sequence: Sequence
    victims: list[Sequence]  # to preempt in this order, and only as many as it needs


class Admission:
    """Preempting a sequence releases its path. When it resumes, it finds what is still cached."""

    def __init__(
        self,
        cache: PrefixCache,
        transfers: Transfers,
        states: SequenceStates,
        overtaking: Overtaking,
        tenants: int,
    ) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.cache = cache
        self.transfers = transfers
        self.states = states
        self._overtaking = overtaking
        # Equally long sequences never overtake each other, so one tenant must not fill the whole batch.
        self._max_running_per_tenant = max(1, states.max_running * 3 // 4) if tenants > 1 else None
        self._running_by_tenant: Counter[str] = Counter()
        self._full_tenants: set[str] = set()
        self._preempted: list[Sequence] = []  # oldest first; they go ahead of `_waiting`
        self._waiting = FairQueue()
        self._shortest_first = SortedKeyList(key=lambda s: (overtaking.likely_steps(s), s.age_rank))
        self.queued: Collection[Sequence] = self._shortest_first  # both the preempted and the waiting
        self._congested = False  # whether some were left waiting at the last step
        self._refused: tuple[Sequence, int] | None = None  # the last that did not fit, and the room it had

    def enqueue(self, sequence: Sequence) -> None:
        cached = self.cache.resumable_length(sequence.namespace, sequence.tokens)
        sequence.uncomputed = len(sequence.tokens) - cached
        self._shortest_first.add(sequence)
        if sequence.status is Status.PREEMPTED:
            insort(self._preempted, sequence, key=age_of)
        else:
            self._waiting.add(sequence)

    def withdraw(self, sequence: Sequence) -> Path | None:
        """Returns the path that it held, for the caller to release."""
        path, sequence.path = sequence.path, None
        if path:
            self.running.remove(sequence)
            self._running_by_tenant[tenant := sequence.request.namespace.tenant] -= 1
            self._full_tenants.discard(tenant)
        elif sequence in self._shortest_first:
            self._dequeue(sequence, Status.FINISHING)
        return path

    def admit(self) -> list[Sequence]:
        """Admits in order until one does not fit. Skipping that one could starve it."""
        if not (self._congested or self._shortest_first):
            return []
        admitted = {}
        for sequence in chain(self._preempted, self._waiting.order(self._full_tenants)):
            if not self.states.vacancies(len(self.running)):
                break
            if sequence.request.namespace.tenant in self._full_tenants:
                continue
            if not (path := self._start(sequence)):
                self.transfers.short_of_slots = True
                break
            admitted[sequence] = path.length - path.frontier()[0]
        self._waiting.record(admitted)
        for sequence in admitted:
            self._dequeue(sequence, Status.RUNNING)
        self._congested = bool(self._shortest_first)
        return list(admitted)

    def find_overtaker(self) -> OvertakePlan | None:
        """A waiting sequence that is far shorter than some running one, and can be given room."""
        if not self._congested:
            return None
        fits_without, headroom = self._overtaking.fits_without, self._headroom()
        for sequence in islice(self._shortest_first, _OVERTAKERS_TRIED):
            longer = self._overtaking.far_longer(sequence, self.running)
            if not longer or self._waiting.has_more_urgent(sequence):
                continue
            if self._has_vacancy(sequence) and fits_without(sequence, [], headroom):
                return OvertakePlan(sequence, [])
            victims = self._victims(sequence, longer)
            if victims and fits_without(sequence, victims, headroom):
                return OvertakePlan(sequence, victims)
        return None

    def overtake(self, overtaker: OvertakePlan) -> list[Sequence]:
        sequence, victims = overtaker.sequence, iter(overtaker.victims)
        while not (self._has_vacancy(sequence) and self._start(sequence)):
            if not (victim := next(victims, None)):
                return []
            self.preempt(victim)
        self._dequeue(sequence, Status.RUNNING)
        return [sequence]

    def outgrown_namespace(self) -> list[Sequence]:
        """The sequences that have passed the LongRoPE threshold, and must resume in another namespace."""
        return [s for s in self.running if s.path and s.path.namespace != s.namespace]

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
                    self.cache.extend(path, sequence.tokens[-1], written=False)
            elif sequence.path:
                starved.append(sequence)
        return starved

    def _top_up(self) -> None:
        page = self.cache.page_size
        decoding = [s.path for s in self.running if s.path and s.request.prefilled and s.samples_left >= page]
        self.cache.top_up(decoding)

    def _find_slot(self, sequence: Sequence, path: Path, may_preempt: bool) -> bool:
        """False if there is none, or if the sequence itself has been preempted."""
        while sequence.path and not self.cache.reserve(path, sequence.samples_left):
            self.transfers.short_of_slots = True
            if not may_preempt or len(self.running) == 1 or self.transfers.saving:
                return False
            youngest = self.running[-1]
            longer = self._victims(youngest, self._overtaking.far_longer(youngest, self.running))
            self.preempt(longer[0] if longer else youngest)
        return sequence.path is not None

    def _victims(self, sequence: Sequence, longer: list[Sequence]) -> list[Sequence]:
        """Youngest first. Long sequences keep half of the batch, or a flood of short ones would stop them."""
        rivals, tenant = self.running, sequence.request.namespace.tenant
        if tenant in self._full_tenants:
            rivals = [other for other in rivals if other.namespace.tenant == tenant]
            longer = [other for other in longer if other.namespace.tenant == tenant]
        if 2 * len(longer) <= len(rivals):
            return []
        return [other for other in reversed(longer) if other is not self.running[0]]

    def _has_vacancy(self, sequence: Sequence) -> bool:
        is_full = sequence.request.namespace.tenant in self._full_tenants
        return self.states.vacancies(len(self.running)) > 0 and not is_full

    def _headroom(self) -> int:
        """A slot for everyone's next token, or a newcomer would be preempted at once."""
        return len(self.running) + 1 if self.running else 0

    def _dequeue(self, sequence: Sequence, status: Status) -> None:
        (self._preempted if sequence.status is Status.PREEMPTED else self._waiting).remove(sequence)
        self._shortest_first.remove(sequence)
        sequence.status, self._refused = status, None

    def _start(self, sequence: Sequence) -> Path | None:
        headroom = self._headroom()
        room = self.cache.placement.available(with_pins=False) - headroom
        refused, self._refused = self._refused, (sequence, room)
        if refused and refused[0] is sequence and room <= refused[1] and self.cache.paths:
            return None  # to try again would read its whole prompt at every step
        request = sequence.request
        reuse = request.reuse if request.reuse.open else ReuseRecord()
        if not (path := self.acquire(sequence, reuse, headroom)):
            return None
        insort(self.running, sequence, key=age_of)
        self._running_by_tenant[tenant := request.namespace.tenant] += 1
        if self._running_by_tenant[tenant] == self._max_running_per_tenant:
            self._full_tenants.add(tenant)
        return path

    def acquire(self, sequence: Sequence, reuse: ReuseRecord, headroom: int) -> Path | None:
        """Gives the sequence its path and its working state, if that leaves `headroom` slots."""
        request = sequence.request
        resume_by, checkpoints_at = self.states.wanted_checkpoints(sequence)
        sequence.path = self.cache.acquire(
            sequence.namespace,
            sequence.tokens,
            reuse,
            headroom + self.states.needed_checkpoints(sequence) * self.cache.checkpoint_tokens,
            epoch=request.epoch,
            resumed=sequence.status is Status.PREEMPTED or sequence.choice > 0,
            read_ahead=request.is_read_ahead,
            prefix_length=max((pin.length for pin in request.submit.pins), default=None),
            resume_by=resume_by,
            checkpoints_at=checkpoints_at,
            forks=request.submit.forks,
        )
        if sequence.path:
            self.states.open(sequence, sequence.path, resume_by)
        return sequence.path

    def preempt(self, sequence: Sequence) -> None:
        path = self.withdraw(sequence)
        assert path is not None
        self.cache.release(path)
        self.states.close(sequence)
        sequence.status, sequence.span = Status.PREEMPTED, None
        self.enqueue(sequence)
        self.preemptions += 1
