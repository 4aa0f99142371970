"""The one owner of the named pins. A change is made, and answered, only once storage has taken it."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trunkline.messages import Abort, Event, Failed, Generated, Pins, Submit, Unpin
from trunkline.records import NamedPin, PinRequest, Sampling
from trunkline.scheduler.scheduler import Scheduler
from trunkline.tier_jobs import ChangePin, PinJob, PinKey, PinNotice, RecordPins, key_of_pin
from trunkline.tiers.interface import Peers, Storage


@dataclass(slots=True, eq=False)
class _PinRequest:
    """A request that computes a named pin's tokens."""

    submit: Submit
    is_for_storage: bool  # False for a pin of `--pin`, and for one that is stored already
    restores: NamedPin | None = None
    is_storing: bool = False
    met_flush: bool = False  # then the scheduler saves none of its state
    last_events: list[Event] = field(default_factory=list)  # they would tell the client of success


@dataclass(slots=True, eq=False)
class _Change:
    request_id: int
    job: ChangePin


class NamedPins:
    """Requests for one name run in turn, and changes go to storage one at a time."""

    def __init__(
        self,
        scheduler: Scheduler,
        storage: Storage | None,
        peers: Peers | None,
        can_restore: Callable[[NamedPin], bool],
        own_ids: Iterator[int],
    ) -> None:
        self._scheduler = scheduler
        self._book = scheduler.cache.pins
        self._storage = storage
        self._peers = peers
        self._can_restore = can_restore
        self._own_ids = own_ids
        self._stored: dict[PinKey, NamedPin] = {}  # what a restart would give
        self._unrecorded: set[PinKey] = set()  # changed in `_stored` unasked, so the disk has yet to hear
        self._heard_stamps: dict[PinKey, int] = {}  # for those of them that a peer changed
        self._lapses_at: dict[PinKey, float] = {}  # for dormant pins that came from a peer with a ttl
        self._requests: dict[PinKey, deque[_PinRequest]] = {}  # the first of each is with the scheduler
        self._changes: deque[_Change] = deque()
        self._jobs: set[PinJob] = set()  # with storage
        self._take_found_pins()

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._changes or self._jobs or self._unrecorded)

    @property
    def dormant(self) -> list[NamedPin]:
        """Stored pins that this run does not hold (its cache is smaller, say). They stay for a later one."""
        return [pin for key, pin in self._stored.items() if not self._book.has(*key)]

    def of(self, tenant: str) -> list[NamedPin]:
        self._take_lapsed()
        return self._book.named(tenant) + [pin for pin in self.dormant if pin.namespace.tenant == tenant]

    def is_restoring(self, tenant: str) -> bool:
        queues = (queue for (owner, _), queue in self._requests.items() if owner == tenant)
        return any(request.restores for queue in queues for request in queue)

    def is_unpinning(self, tenant: str) -> bool:
        return any(change.job.tenant == tenant and not change.job.pin for change in self._changes)

    def submit(self, submit: Submit, pin: PinRequest) -> None:
        assert pin.name is not None
        request = _PinRequest(submit, pin.stored and self._storage is not None)
        self._enqueue((submit.namespace.tenant, pin.name), request)

    def restore(self, pin: NamedPin) -> None:
        """By an ordinary request: its rows are loaded, or computed if they are gone."""
        if self._can_restore(pin):
            pins = (PinRequest(len(pin.tokens), pin.ttl, pin.name),)
            submit = Submit(next(self._own_ids), pin.tokens, Sampling(0), 1, pin.namespace, pins=pins)
            self._enqueue(key_of_pin(pin), _PinRequest(submit, is_for_storage=False, restores=pin))

    def abort(self, abort: Abort) -> None:
        """Drops a request that waits for its turn. A pin that has been computed is stored all the same."""
        for queue in self._requests.values():
            for request in list(queue)[1:]:
                if request.submit.request_id == abort.request_id and abort.choice is None:
                    queue.remove(request)

    def unpin(self, command: Unpin) -> None:
        job = ChangePin(command.tenant, command.name, all_models=command.all_models)
        if self._storage:
            self._changes.append(_Change(command.request_id, job))
        else:
            self._unpinned(command.request_id, job)

    def hear(self, notice: PinNotice) -> None:
        """Another replica's change. A new pin is dormant until a request has brought its state."""
        self._take_lapsed()
        key, pin = (notice.tenant, notice.name), notice.pin
        ours = self._stored.get(key)
        if ours and notice.lapsed_ttl is not None and ours.ttl == notice.lapsed_ttl:
            return  # its ttl runs from its last use here
        if pin is None or pin != ours:
            self._book.remove(*key)
        self._set_stored(key, pin)
        self._unrecorded.add(key)
        self._heard_stamps[key] = notice.stamp
        if pin:
            self.restore(pin)
            if pin.ttl is not None:
                self._lapses_at[key] = time.monotonic() + pin.ttl

    def before_flush(self, tenant: str) -> set[int]:
        """Returns the requests to spare: a restore that has yet to start holds nothing to erase."""
        self._record()  # since storage spares the pins that it knows of
        spared = set()
        for (owner, _), (request, *_) in self._requests.items():
            scheduled = self._scheduler.requests.get(request.submit.request_id)
            if owner != tenant or not scheduled:
                continue
            if request.restores and not scheduled.started:
                spared.add(scheduled.id)
            else:
                request.met_flush = request.is_for_storage or request.restores is not None
        return spared

    def advance(self) -> None:
        """After a step, and before its events are reported."""
        for key in list(self._requests):
            self._advance_request(key)
        if not self._storage:
            return self._book.lapsed.clear()
        if not self._changes:  # or the disk may have a pin that the shared store is about to refuse
            for pin in self._take_found_pins():
                if not self._book.has(*key_of_pin(pin)):
                    self.restore(pin)
        self._record()
        if self._changes and (job := self._changes[0].job) not in self._jobs:
            job.known_names = [name for tenant, name in self._stored if job.covers((tenant, name))]
            self._submit(job)

    def ended(self, job: PinJob) -> None:
        self._jobs.remove(job)
        if isinstance(job, RecordPins):
            return
        self._take_lapsed()
        if not job.refusal:  # it is later than what was heard, and the disk has its stamp
            self._heard_stamps = {key: at for key, at in self._heard_stamps.items() if not job.covers(key)}
        request_id = self._changes.popleft().request_id
        if job.pin:
            self._pinned(job.pin, job.refusal)
        elif job.refusal:
            self._scheduler.events.append(Failed.not_stored(request_id, job.refusal))
        else:
            self._unpinned(request_id, job)
        self._record()

    def close(self) -> None:
        """Starts no more requests."""
        self._can_restore = lambda pin: False
        self._requests = {key: deque([queue[0]]) for key, queue in self._requests.items()}

    def _enqueue(self, key: PinKey, request: _PinRequest) -> None:
        queue = self._requests.setdefault(key, deque())
        queue.append(request)
        if len(queue) == 1:
            self._scheduler.submit(request.submit)

    def _advance_request(self, key: PinKey) -> None:
        request = self._requests[key][0]
        request_id = request.submit.request_id
        if request.restores and request.restores is not self._stored.get(key):  # overruled on its way
            self._scheduler.abort(Abort(request_id))
            if key in self._book.staged:
                self._book.withdraw(key)
        if key not in self._book.staged:
            if request_id not in self._scheduler.requests:
                self._next_request(key)
        elif request.is_for_storage:
            self._hold_last_events(request)
            if not request.is_storing:
                request.is_storing = True
                self._changes.append(_Change(request_id, ChangePin(*key, self._book.staged[key].named())))
        else:
            self._book.confirm(key)
            self._lapses_at.pop(key, None)
            self._next_request(key)

    def _next_request(self, key: PinKey) -> None:
        queue = self._requests[key]
        ended = queue.popleft()
        if queue:
            self._scheduler.submit(queue[0].submit)
        else:
            del self._requests[key]
        if ended.met_flush and key in self._stored and self._book.has(*key):
            self.restore(self._stored[key])  # it finds the state in memory, and has it saved

    def _hold_last_events(self, request: _PinRequest) -> None:
        events, request_id = self._scheduler.events, request.submit.request_id
        for event in list(events):
            if isinstance(event, Generated) and event.finish_reason and event.request_id == request_id:
                events.remove(event)
                request.last_events.append(event)

    def _pinned(self, pin: NamedPin, refusal: str | None) -> None:
        request = self._requests[key := key_of_pin(pin)][0]
        if refusal:
            self._book.withdraw(key)
            self._scheduler.events.append(Failed.not_stored(request.submit.request_id, refusal))
            self._scheduler.abort(Abort(request.submit.request_id))
        else:
            self._book.confirm(key)
            self._set_stored(key, pin)
            self._scheduler.events += request.last_events
        self._next_request(key)

    def _unpinned(self, request_id: int, job: ChangePin) -> None:
        removed = self._book.remove(job.tenant, job.name)
        for key in [key for key in self._stored if job.covers(key)]:
            removed.append(self._stored[key])
            self._set_stored(key, None)
        by_name: dict[str, NamedPin] = {}
        for pin in removed + job.removed:
            by_name.setdefault(pin.name, pin)
        self._scheduler.events.append(Pins(request_id, list(by_name.values())))

    def _record(self) -> None:
        """Tells the disk of the changes that nobody waits for, unless an open job may overrule them."""
        self._take_lapsed()
        if not (self._storage and self._unrecorded):
            return
        changing = [job for job in self._jobs if isinstance(job, ChangePin)]
        if keys := {key for key in self._unrecorded if not any(job.covers(key) for job in changing)}:
            self._unrecorded -= keys
            stamps = {key: self._heard_stamps.pop(key) for key in keys & self._heard_stamps.keys()}
            self._submit(RecordPins({key: self._stored.get(key) for key in keys}, stamps))

    def _set_stored(self, key: PinKey, pin: NamedPin | None) -> None:
        self._lapses_at.pop(key, None)
        self._stored.pop(key, None)
        if pin:
            self._stored[key] = pin

    def _take_found_pins(self) -> list[NamedPin]:
        """Those that are new to this run: at its start, or when a disk that could not be read can be."""
        found = self._storage.found_pins() if self._storage else []
        known = self._stored.keys() | self._unrecorded if found else ()
        new = [pin for pin in found if key_of_pin(pin) not in known]
        for pin in new:
            self._stored[key_of_pin(pin)] = pin
        if self._storage and self._peers:
            for offer in self._storage.found_offers():
                self._peers.offer(offer)
        return new

    def _take_lapsed(self) -> None:
        """One that has expired here may be in use elsewhere, so the other replicas are not told."""
        if not (self._book.lapsed or self._lapses_at):
            return
        now = time.monotonic()
        lapsed = [key for key, at in self._lapses_at.items() if at < now and not self._book.has(*key)]
        lapsed += [key_of_pin(pin) for pin in self._book.lapsed if self._stored.get(key_of_pin(pin)) == pin]
        self._book.lapsed.clear()
        for key in lapsed:
            self._set_stored(key, None)
            self._unrecorded.add(key)

    def _submit(self, job: PinJob) -> None:
        assert self._storage is not None
        self._jobs.add(job)
        self._storage.submit(job)
