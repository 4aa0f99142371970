"""What replicas tell each other: each tenant's flushes, in order with its named pins.

A flush is two notices with one stamp: `flush` before the store is swept, and `swept` after. It keeps what is
pinned, so it is written, read and reported after any change to the pins that came before it.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import redis

from trunkline.tier_jobs import ChangePin, Erase, FlushNotice, KeptPrefix, Notice, StoredPin, WriteResult
from trunkline.tiers.shared.connection import key_of
from trunkline.tiers.shared.flush_record import FlushRecord
from trunkline.tiers.shared.notices import Notices, read_stamps, stamp_after
from trunkline.tiers.shared.pins import PinNotices
from trunkline.tiers.shared.store import SharedStore, pins_key

STORE_IS_AWAY = "the shared store is not answering"
_STORE_REFUSED = "the shared store refused it"
_SWEEP_PATIENCE_SECONDS = 2.0  # then another replica finishes a flush
_SILENCE_SECONDS = 3.0  # then a router stops waiting for an exchange
_MOST_PIN_TOKENS = 2**24  # of a model whose context is unknown


@dataclass(slots=True)
class _Tenant:
    flushes: Notices
    pins: PinNotices
    flush: int  # the latest stamp known
    keep: Sequence[KeptPrefix] = ()  # pinned here at that flush
    superseded_by_keep: int = 0  # `pins.superseded`, when `keep` was made
    is_keep_checked: bool = True  # against what the others had unpinned by the time of a flush made here
    awaits_keep: bool = False  # it was out of date, so the engine is flushing again
    owed: int = 0  # flushes made here that the store has yet to carry out
    unapplied: int = 0  # peers' flushes that the engine has yet to carry out
    unswept_since: float | None = None


class ReplicaSync:
    """One thread calls `exchange`. The engine's calls never wait, and only `is_current` uses the network."""

    def __init__(self, store: SharedStore, tenants: list[str], most_tokens: int, record: FlushRecord) -> None:
        self.changed = threading.Event()
        self._exchanging_thread = 0
        self.refused_at = 0.0  # when the store last refused a flush
        self.record = record
        self._exchanged_from = 0.0  # when the last whole exchange began
        self._connection = connection = store.connection
        self.store = store
        self._fingerprint = fingerprint = store.paths.fingerprint
        self._lock = threading.Lock()  # never held across the network
        self._flush_notices: deque[FlushNotice] = deque()
        self._has_news = False
        self._change: WriteResult | None = None  # from its start until the engine has collected it
        self._unwritten_change: ChangePin | None = None
        self._tenants: dict[str, _Tenant] = {}
        record.read()
        for tenant in tenants:
            flushes = Notices(connection, key_of("flushes", tenant))
            pins = PinNotices(Notices(connection, pins_key(tenant, fingerprint)), tenant, most_tokens)
            self._tenants[tenant] = _Tenant(flushes, pins, record.stamps.get(flushes.key, 0))

    @property
    def progress_at(self) -> float:
        """When an exchange last got an answer. A long flush that keeps getting them is not late."""
        return self._connection.answered_at.get(self._exchanging_thread, 0.0)

    def take_notices(self) -> list[Notice]:
        """What the other replicas have done. The engine must follow each flush with a relayed `Erase`."""
        # The engine asks at every step. Its own change's result goes first, since any notice is later.
        if not self._has_news or self._change:
            return []
        self._has_news = False
        flushes = [self._flush_notices.popleft() for _ in range(len(self._flush_notices))]
        pin_notices = [notice for state in self._tenants.values() for notice in state.pins.take_notices()]
        return [*pin_notices, *flushes]

    def offer(self, offer: StoredPin) -> None:
        """Tells the others of a change from an earlier run. For each name, the latest change wins."""
        if state := self._tenants.get(offer.tenant):
            state.pins.offer(offer)
            self._has_news = True
            self.changed.set()

    def next_pin_stamp(self, tenant: str) -> int:
        return stamp_after(self._tenants[tenant].pins.last_stamp)

    def has_exchanged(self, tenant: str, since: float) -> bool | None:
        """Whether all notices up to that monotonic time have passed both ways. None while they still may."""
        if self._exchanged_from > since and self.flush_stamp(tenant) is not None and not self._change:
            return True
        is_silent = time.monotonic() > max(since, self.progress_at) + _SILENCE_SECONDS
        return False if is_silent or self.refused_at > since or not self._connection.up else None

    def change_pin(self, job: ChangePin) -> None:
        """The next exchange writes it, or refuses it."""
        self._change, self._unwritten_change = WriteResult(job), job
        self.changed.set()

    def ended_change(self) -> WriteResult | None:
        if self._unwritten_change:
            return None
        result, self._change = self._change, None
        return result

    def flush(self, job: Erase) -> int:
        """Returns its stamp."""
        state = self._tenants[job.tenant]
        with self._lock:
            state.keep, state.superseded_by_keep = job.keep, state.pins.superseded_in_news
            if job.relayed:
                state.unapplied -= 1
                state.awaits_keep = False
            else:
                state.flush = stamp_after(state.flush)
                state.owed += 1
                state.is_keep_checked = False
            self.changed.set()
            return state.flush

    def owes_flush(self, tenant: str) -> bool:
        return self._tenants[tenant].owed > 0

    def erased_on_disk(self, tenant: str, stamp: int) -> None:
        self.record.stamps[self._tenants[tenant].flushes.key] = stamp
        self.changed.set()

    def flush_stamp(self, tenant: str) -> int | None:
        """The stamp of the last flush. None while the store is away, or any flush is unfinished."""
        state = self._tenants[tenant]
        with self._lock:
            is_quiet = not (state.owed or state.unapplied or state.unswept_since)
            return state.flush if self._connection.up and is_quiet else None

    def is_current(self, tenant: str, flush_stamp: int) -> bool:
        """Whether neither this replica nor the store knows of a later flush."""
        state = self._tenants[tenant]
        return state.flushes.stamp(b"flush") <= flush_stamp == state.flush

    def exchange(self) -> None:
        change, self._exchanging_thread = self._unwritten_change, threading.get_ident()
        try:
            self._exchange(change)
        except Exception as error:
            if change and change is self._unwritten_change:
                is_away = isinstance(error, redis.ConnectionError | redis.TimeoutError)
                self._change = WriteResult(change, STORE_IS_AWAY if is_away else _STORE_REFUSED)
                self._unwritten_change = None
            raise

    def _exchange(self, change: ChangePin | None) -> None:
        began = time.monotonic()
        self._keep_record()
        owed = {tenant: state.owed for tenant, state in self._tenants.items()}
        states = self._tenants.values()
        hashes = (notices for state in states for notices in (state.flushes, state.pins.notices))
        stamps = read_stamps(self._connection, hashes)
        try:
            for state in states:
                state.pins.exchange(stamps[state.pins.notices])
            if change:
                self._write_change(change)
            for tenant, state in self._tenants.items():
                flushed, swept = (stamps[state.flushes].get(name, 0) for name in (b"flush", b"swept"))
                self._exchange_flushes(tenant, owed[tenant], flushed, swept)
        except Exception:
            self.refused_at = time.monotonic()
            raise
        finally:
            self._has_news = True
        self._connection.up = True
        self._exchanged_from = began

    def _write_change(self, job: ChangePin) -> None:
        try:
            others = self._pins_of_other_models(job.tenant).values() if job.all_models else ()
            removed = [pin for pins in (*others, self._tenants[job.tenant].pins) for pin in pins.change(job)]
            self._change = WriteResult(job, removed=removed)
        except redis.ResponseError as error:  # the store may still be read, and erased
            self._connection.log.report("cannot store a pin", type(error).__name__)
            self._change = WriteResult(job, _STORE_REFUSED)
        self._unwritten_change = None

    def _pins_of_other_models(self, tenant: str) -> dict[bytes, PinNotices]:
        """By fingerprint. Reading them also takes the tokens of those that have lapsed out of the store."""
        found = {}
        for model in self.store.models_with_pins(tenant) - {self._fingerprint}:
            notices = Notices(self._connection, pins_key(tenant, model))
            found[model] = PinNotices(notices, tenant, _MOST_PIN_TOKENS)
            found[model].exchange(read_stamps(self._connection, [notices])[notices])
        return found

    def _keep_record(self) -> None:
        """A record that could not be read at first may show that the disk has missed a flush."""
        if not self.record.is_read and self.record.read():
            with self._lock:
                for tenant, state in self._tenants.items():
                    recorded = self.record.stamps.get(state.flushes.key, 0)
                    if recorded < state.flush:
                        self._tell_engine_to_flush(tenant)
                    state.flush = max(state.flush, recorded)
        self.record.write()

    def _tell_engine_to_flush(self, tenant: str) -> None:
        self._tenants[tenant].unapplied += 1
        self._flush_notices.append(FlushNotice(tenant))
        self._has_news = True

    def _exchange_flushes(self, tenant: str, owed: int, theirs: int, swept: int) -> None:
        """`owed` is as it was before the pins were read."""
        state, now = self._tenants[tenant], time.monotonic()
        with self._lock:
            if state.owed != owed:
                return
            if theirs > state.flush:
                state.flush = theirs + bool(owed)  # ours may be the later, by a slower clock
                if self._exchanged_from or self.record.is_read:  # or the disk may have applied it already
                    self._tell_engine_to_flush(tenant)
            if not state.is_keep_checked and state.pins.superseded > state.superseded_by_keep:
                state.awaits_keep = True
                self._tell_engine_to_flush(tenant)
            stamp, state.is_keep_checked = state.flush, True
            is_swept = min(swept, theirs) >= stamp and not owed
            state.unswept_since = None if is_swept else state.unswept_since or now
        if state.unswept_since is None:
            return
        is_anothers = not owed and theirs == stamp
        if (is_anothers or state.awaits_keep) and now - state.unswept_since < _SWEEP_PATIENCE_SECONDS:
            return
        is_told = state.flushes.write(b"flush", stamp)  # first, so that a peer's save is taken back
        by_model = self._pins_of_other_models(tenant) | {self._fingerprint: state.pins}
        pins = [(model, pin) for model, notices in by_model.items() for pin in notices.pins()]
        self.store.erase(tenant, state.keep, pins)
        if is_told and state.flushes.write(b"swept", stamp):
            with self._lock:
                state.owed -= owed
                state.unswept_since = None
        else:
            self.refused_at = time.monotonic()
