"""The one owner of the named pins. The cache holds their nodes, and the tiers persist what they are told.

A change is made, and answered, only once storage has accepted it. A pin that is kept on disk holds no nodes:
its state is stored with it, and ordinary requests load that.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from trunkline.engine.pin_lifetimes import PinLifetimes
from trunkline.engine.pin_progress import PinProgressLog
from trunkline.messages import Abort, Event, Failed, Generated, Pins, Submit, Unpin
from trunkline.records import NamedPin, PinKey, PinRequest, Sampling, first_of_each_name, key_of_pin
from trunkline.scheduler.scheduler import Scheduler
from trunkline.scheduler.sequence import in_its_namespace
from trunkline.tier_jobs import ChangePin, CheckRoom, PinNotice, RecordPins, Save, WriteResult
from trunkline.tiers.interface import Storage
from trunkline.tiers.shared.sync import ReplicaSync


@dataclass(slots=True, eq=False)
class _NamedPinRequest:
    """A request that computes a named pin's tokens."""

    submit: Submit
    pin: NamedPin
    is_for_storage: bool  # False for a pin of `--pin`, and for one that is stored already
    is_restore: bool = False
    is_checking: bool = False  # whether the disk has yet to say that it has room
    is_aborted: bool = False  # meanwhile
    log: PinProgressLog | None = None
    is_storing: bool = False
    last_events: list[Event] = field(default_factory=list)  # held back, since they tell the client of success


class NamedPins:
    """Requests for one name run in turn, and changes go to storage one at a time."""

    def __init__(
        self,
        scheduler: Scheduler,
        storage: Storage | None,
        peers: ReplicaSync | None,
        can_restore: Callable[[NamedPin], bool],
        finish_writes: Callable[[], None],
    ) -> None:
        """`finish_writes` completes the slots that steps have filled, before storage reads them."""
        self._finish_writes = finish_writes
        self._scheduler = scheduler
        self._held = scheduler.cache.pins
        self._storage = storage
        self._peers = peers
        self._can_restore = can_restore
        self._own_ids = count(-1, -1)  # the front end's are not negative, so it ignores these requests
        self._stored: dict[PinKey, NamedPin] = {}  # what a restart would give
        self._unrecorded: set[PinKey] = set()  # expired or changed by a peer, and not yet sent to the disk
        self._peer_stamps: dict[PinKey, int] = {}  # for those of them that a peer changed
        self._lifetimes = PinLifetimes(self._held.clock)
        self._unreported: set[PinKey] = set()  # changed, and the front end has not been told
        self._requests: dict[PinKey, deque[_NamedPinRequest]] = {}  # the first of each is with the scheduler
        self._to_restore: deque[NamedPin] = deque()
        self._changes: deque[tuple[int, ChangePin]] = deque()  # each with its request's id
        self._open_change: ChangePin | None = None  # the first of those, while storage has it
        self._open_records = 0
        self._take_found_pins()

    @property
    def busy(self) -> bool:
        return any((self._requests, self._to_restore, self._changes, self._open_records, self._unrecorded))

    @property
    def dormant(self) -> list[NamedPin]:
        """Stored pins that this run does not hold (its cache is smaller, say). They stay for a later one."""
        return [pin for key, pin in self._stored.items() if pin.keep == "device" and not self._held.has(*key)]

    def all(self) -> list[tuple[PinKey, NamedPin]]:
        """Every pin that a request may name. One of `--pin` hides the stored one of its name."""
        self._take_lapsed()
        return list((self._stored | self._held.named()).items())

    def take_changes(self) -> list[tuple[PinKey, NamedPin | None]]:
        """How `all` has changed since the last call."""
        if not self._unreported:
            return []
        keys, self._unreported = self._unreported, set()
        return [(key, self._held.get(key) or self._stored.get(key)) for key in keys]

    def is_restoring(self, tenant: str) -> bool:
        started = [
            request.pin for queue in self._requests.values() for request in queue if request.is_restore
        ]
        return any(pin.namespace.tenant == tenant for pin in (*self._to_restore, *started))

    def is_unpinning(self, tenant: str) -> bool:
        return any(job.tenant == tenant and not job.pin for _, job in self._changes)

    def submit(self, submit: Submit, wanted: PinRequest) -> None:
        pin = wanted.named_pin(
            in_its_namespace(submit, self._scheduler.long_rope_after).namespace, submit.prompt
        )
        is_for_storage = wanted.stored and self._storage is not None
        assert is_for_storage or pin.keep == "device"
        self._enqueue(_NamedPinRequest(submit, pin, is_for_storage))

    def restore(self, pin: NamedPin) -> None:
        """Brings a stored pin into the cache by an ordinary request, which loads its KV or computes it."""
        if pin.keep == "device":
            self._to_restore.append(pin)

    def carry_over(self, pin: NamedPin) -> None:
        """Holds a pin that no tier stores, and that the model had when it was last unloaded."""
        self._enqueue(_NamedPinRequest(self._own_submit(pin), pin, is_for_storage=False))

    def renew(self, key: PinKey) -> None:
        """Counts a use of a pin that the cache does not hold, and so cannot see being used."""
        if key in self._lifetimes:
            self._lifetimes.start(key, self._stored[key].ttl)

    def abort(self, abort: Abort) -> None:
        """Drops a request that waits for its turn. A pin that has been computed is stored all the same."""
        for queue in self._requests.values():
            for request in list(queue):
                if request.submit.request_id == abort.request_id and abort.choice is None:
                    request.is_aborted = True
                    if request is not queue[0]:
                        queue.remove(request)

    def unpin(self, command: Unpin) -> None:
        job = ChangePin(command.tenant, command.name, all_models=command.all_models)
        if self._storage:
            self._changes.append((command.request_id, job))
        else:
            self._unpinned(command.request_id, job, ())

    def apply_notice(self, notice: PinNotice) -> None:
        """Another replica's change. A new pin is dormant until a request has restored it."""
        self._take_lapsed()
        key, pin = (notice.tenant, notice.name), notice.pin
        ours = self._stored.get(key)
        if ours and notice.lapsed_ttl is not None and ours.ttl == notice.lapsed_ttl:
            return  # its ttl runs from its last use here
        if pin is None or pin != ours:
            self._held.remove(*key)
        self._set_stored(key, pin)
        self._unrecorded.add(key)
        self._peer_stamps[key] = notice.stamp
        if pin:
            self.restore(pin)
            self._lifetimes.start(key, pin.ttl)

    def advance(self) -> bool:
        """Call after a step, and before its events are reported. True if it started a restore."""
        for key in list(self._requests):
            self._advance_request(key)
        if not self._storage:
            self._take_lapsed()
            return False
        if not self._changes:  # or the disk may have a pin that the shared store is about to refuse
            for pin in self._take_found_pins():
                if not self._held.has(*key_of_pin(pin)):
                    self.restore(pin)
        self.record_changes()
        if self._changes and not self._open_change:
            _, job = self._changes[0]
            self._open_change = replace(job, known_names=[name for _, name in self._stored_keys(job)])
            self._storage.submit(self._open_change)
        # One a step, since a peer may bring hundreds. An unpin goes first, as it may remove this pin.
        if self._to_restore and not self.is_unpinning(self._to_restore[0].namespace.tenant):
            self._start_restore(self._to_restore.popleft())
            return True
        return False

    def job_ended(self, result: WriteResult) -> None:
        if isinstance(result.job, RecordPins):
            self._open_records -= 1
            return
        if isinstance(result.job, CheckRoom):
            return self._room_checked(key_of_pin(result.job.pin), result)
        self._take_lapsed()
        (request_id, job), self._open_change = self._changes.popleft(), None
        if not result.refusal:  # it is later than the peers' changes, and the disk has its stamp
            self._peer_stamps = {key: at for key, at in self._peer_stamps.items() if not job.covers(key)}
        if job.pin:
            self._pinned(key_of_pin(job.pin), result)
        elif result.refusal:
            self._scheduler.events.append(Failed.not_stored(request_id, result.refusal))
        else:
            self._unpinned(request_id, job, result.removed)
        self.record_changes()

    def close(self) -> None:
        """Starts no more requests."""
        self._can_restore = lambda pin: False
        self._requests = {key: deque([queue[0]]) for key, queue in self._requests.items()}
        for (request,) in self._requests.values():
            request.is_aborted = True

    def _start_restore(self, pin: NamedPin) -> None:
        if self._stored.get(key_of_pin(pin)) is pin and self._can_restore(pin):
            self._enqueue(_NamedPinRequest(self._own_submit(pin), pin, is_for_storage=False, is_restore=True))

    def _own_submit(self, pin: NamedPin) -> Submit:
        pins = (PinRequest(len(pin.tokens), pin.ttl, pin.name, content=pin.content),)
        epoch = self._scheduler.cache.epochs[pin.namespace.tenant]
        return Submit(next(self._own_ids), pin.tokens, Sampling(0), 1, pin.namespace, pins=pins, epoch=epoch)

    def _enqueue(self, request: _NamedPinRequest) -> None:
        queue = self._requests.setdefault(key_of_pin(request.pin), deque())
        queue.append(request)
        if len(queue) == 1:
            self._start(request)

    def _start(self, request: _NamedPinRequest) -> None:
        if request.pin.keep == "disk" and self._storage:  # refused now, rather than after hours of prefill
            request.is_checking = True
            self._storage.submit(CheckRoom(request.pin))
        else:
            self._compute(request)

    def _room_checked(self, key: PinKey, result: WriteResult) -> None:
        request = self._requests[key][0]
        request.is_checking = False
        if result.refusal:
            self._refuse(request, result)
        elif not request.is_aborted:
            self._compute(request)

    def _compute(self, request: _NamedPinRequest) -> None:
        submit = request.submit
        if size := self._scheduler.cache.checkpoint_tokens:
            positions = filter(None, request.pin.checkpoint_positions(size))
            submit = replace(submit, boundaries=tuple(sorted({*submit.boundaries, *positions})))
        request.log = PinProgressLog(request.pin.name, len(submit.prompt))
        self._scheduler.submit(submit)

    def _advance_request(self, key: PinKey) -> None:
        request = self._requests[key][0]
        request_id = request.submit.request_id
        if request.is_restore and request.pin is not self._stored.get(key):  # changed meanwhile
            self._scheduler.abort(Abort(request_id))
            if key in self._held.staged:
                self._held.withdraw(key)
        scheduled = self._scheduler.requests.get(request_id)
        is_computed = key in self._held.staged or request_id in self._scheduler.transfers.pin_states
        if request.log and is_computed:
            request.log.finish()
        elif request.log and scheduled:
            request.log.update(
                scheduled.reported_tokens, min(scheduled.reuse.found, scheduled.reported_tokens)
            )
        if not is_computed:
            if not (scheduled or request.is_checking):
                self._next_request(key)
        elif request.is_for_storage:
            self._hold_last_events(request)
            if not request.is_storing:
                request.is_storing = True
                self._changes.append((request_id, self._change_for(request)))
        else:
            self._confirm(key)
            self._lifetimes.start(key, None)
            self._next_request(key)

    def _change_for(self, request: _NamedPinRequest) -> ChangePin:
        key = key_of_pin(request.pin)
        if (path := self._scheduler.transfers.pin_states.get(request.submit.request_id)) is None:
            return ChangePin(*key, self._held.staged[key].named)
        self._finish_writes()
        return ChangePin(
            *key, request.pin, state=Save(path.namespace, path.tip.prefix(), path.table, path.table[:0])
        )

    def _next_request(self, key: PinKey) -> None:
        queue = self._requests[key]
        ended = queue.popleft()
        if queue:
            self._start(queue[0])
        else:
            del self._requests[key]
        is_stored = (
            (ended.is_for_storage or ended.is_restore) and key in self._stored and self._held.has(*key)
        )
        if is_stored and not self._scheduler.cache.epochs.is_current(ended.submit):
            # A request from before a flush saves nothing. A new one finds the KV in memory, and saves it.
            self.restore(self._stored[key])

    def _hold_last_events(self, request: _NamedPinRequest) -> None:
        events, request_id = self._scheduler.events, request.submit.request_id
        for event in list(events):
            if isinstance(event, Generated) and event.finish_reason and event.request_id == request_id:
                events.remove(event)
                request.last_events.append(event)

    def _pinned(self, key: PinKey, result: WriteResult) -> None:
        request = self._requests[key][0]
        if path := self._scheduler.transfers.pin_states.pop(request.submit.request_id, None):
            self._scheduler.cache.release(path)
            if not result.refusal:
                self._held.remove(*key)
        elif result.refusal:
            self._held.withdraw(key)
        else:
            self._confirm(key)
        if result.refusal:
            self._refuse(request, result)
        else:
            self._set_stored(key, self._held.get(key) or request.pin)
            self._scheduler.events += request.last_events
        self._next_request(key)

    def _confirm(self, key: PinKey) -> None:
        self._held.confirm(key)
        self._unreported.add(key)

    def _refuse(self, request: _NamedPinRequest, result: WriteResult) -> None:
        request_id, cause = request.submit.request_id, str(result.refusal)
        if result.is_full:
            self._scheduler.events.append(Failed.no_room_on_disk(request_id, len(request.pin.tokens), cause))
        else:
            self._scheduler.events.append(Failed.not_stored(request_id, cause))
        self._scheduler.abort(Abort(request_id))

    def _stored_keys(self, job: ChangePin) -> list[PinKey]:
        if job.name is None:
            return list(filter(job.covers, self._stored))
        return [(job.tenant, job.name)] if (job.tenant, job.name) in self._stored else []

    def _unpinned(self, request_id: int, job: ChangePin, from_storage: Iterable[NamedPin]) -> None:
        removed = self._held.remove(job.tenant, job.name)
        self._unreported.update(map(key_of_pin, removed))
        for key in self._stored_keys(job):
            removed.append(self._stored[key])
            self._set_stored(key, None)
        self._scheduler.events.append(Pins(request_id, first_of_each_name([*removed, *from_storage])))

    def record_changes(self) -> None:
        """Tells the disk of the changes that nobody waits for, unless an open job may overrule them."""
        self._take_lapsed()
        if not (self._storage and self._unrecorded):
            return
        change = self._open_change
        if keys := {key for key in self._unrecorded if not (change and change.covers(key))}:
            self._unrecorded -= keys
            stamps = {key: self._peer_stamps.pop(key) for key in keys & self._peer_stamps.keys()}
            self._open_records += 1
            self._storage.submit(RecordPins({key: self._stored.get(key) for key in keys}, stamps))

    def _set_stored(self, key: PinKey, pin: NamedPin | None) -> None:
        self._unreported.add(key)
        self._stored.pop(key, None)
        if pin:
            self._stored[key] = pin
        self._lifetimes.start(key, pin.ttl if pin and pin.keep == "disk" else None)

    def _take_found_pins(self) -> list[NamedPin]:
        """The stored pins that are new to this run: at its start, or when the disk becomes readable."""
        if not (self._storage and (found := self._storage.found_pins())):
            return []
        if self._peers:
            for stored in found:
                self._peers.offer(stored)
        known = self._stored.keys() | self._unrecorded
        new = [stored.pin for stored in found if stored.pin and key_of_pin(stored.pin) not in known]
        for pin in new:
            self._set_stored(key_of_pin(pin), pin)
        return new

    def _take_lapsed(self) -> None:
        """A pin that has expired here may be in use elsewhere, so the other replicas are not told."""
        if not (self._held.lapsed or self._lifetimes):
            return
        self._unreported.update(map(key_of_pin, self._held.lapsed))
        lapsed = [key_of_pin(pin) for pin in self._held.lapsed if self._stored.get(key_of_pin(pin)) == pin]
        self._held.lapsed.clear()
        # The cache runs the ttl of a pin that it has come to hold.
        lapsed += [key for key in self._lifetimes.take_ended() if self._held.get(key) != self._stored[key]]
        for key in lapsed:
            self._set_stored(key, None)
            self._unrecorded.add(key)
