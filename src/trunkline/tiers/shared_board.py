"""What replicas tell each other: each tenant's flushes, in order with its named pins.

A flush is two notices with one stamp: `flush` before the store is swept, and `swept` after. It spares what is
pinned, so it is written, read and reported after any change to the pins that came before it.
"""

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from trunkline.records import Namespace, Tokens
from trunkline.tier_jobs import Erase, FlushNotice, Notice, PinNotice
from trunkline.tiers.disk_folder import private_opener
from trunkline.tiers.shared_link import Link, key_of
from trunkline.tiers.shared_notices import Notices, read_stamps, stamp_after
from trunkline.tiers.shared_pins import PinNotices
from trunkline.tiers.shared_store import SharedStore, pins_key

_SWEEP_PATIENCE_SECONDS = 2.0  # then another replica finishes a flush


@dataclass(slots=True)
class _Tenant:
    flushes: Notices
    pins: PinNotices
    flush: int  # the latest stamp known
    keep: list[tuple[Namespace, Tokens]] = field(default_factory=list)  # pinned here at that flush
    owed: int = 0  # flushes made here that the store has yet to carry out
    unapplied: int = 0  # flushes heard of that the engine has yet to carry out
    unswept_since: float | None = None


class Board:
    """Implements `Peers`. One thread calls `exchange`; nothing else but `is_current` uses the network."""

    def __init__(
        self,
        link: Link,
        store: SharedStore,
        fingerprint: bytes,
        tenants: list[str],
        most_tokens: int,
        record: Path | None,
    ) -> None:
        """`record` is a file for the flushes that the disk tier has been through."""
        self.changed = threading.Event()
        self.progress_at = 0.0  # when the store last took a step towards a flush
        self.refused_at = 0.0  # or, though it answers, refused one
        self._link = link
        self._store = store
        self._lock = threading.Lock()  # never held across the network
        self._heard: deque[FlushNotice] = deque()
        self._has_news = False
        self._record = record
        self._recorded: dict[str, int] = {}
        with contextlib.suppress(OSError, ValueError):  # then the disk is flushed once more
            lines = map(str.split, record.read_text().splitlines()) if record else ()
            self._recorded = {key: int(stamp) for key, stamp in lines}
        self._erased = dict(self._recorded)
        self._tenants: dict[str, _Tenant] = {}
        for tenant in tenants:
            flushes = Notices(link, key_of("flushes", tenant))
            pins = PinNotices(Notices(link, pins_key(tenant, fingerprint)), tenant, most_tokens)
            self._tenants[tenant] = _Tenant(flushes, pins, self._recorded.get(flushes.key, 0))

    def news(self) -> list[Notice]:
        if not self._has_news:  # the engine asks at every step
            return []
        self._has_news = False
        flushes = [self._heard.popleft() for _ in range(len(self._heard))]
        return [*(notice for state in self._tenants.values() for notice in state.pins.news()), *flushes]

    def announce(self, notice: PinNotice, *, is_old: bool = False) -> None:
        if state := self._tenants.get(notice.tenant):
            state.pins.announce(notice, is_old=is_old)
            self.changed.set()

    def flush(self, job: Erase) -> int:
        """Returns its stamp."""
        state = self._tenants[job.tenant]
        with self._lock:
            state.keep = job.keep
            if job.relayed:
                state.unapplied -= 1
            else:
                state.flush = stamp_after(state.flush)
                state.owed += 1
                self.changed.set()
            return state.flush

    def owes_flush(self, tenant: str) -> bool:
        return self._tenants[tenant].owed > 0

    def erased_on_disk(self, tenant: str, stamp: int) -> None:
        self._erased[self._tenants[tenant].flushes.key] = stamp
        self.changed.set()

    def epoch(self, tenant: str) -> int | None:
        """The stamp of the last flush. None while the store is away, or it or the engine has one to do."""
        state = self._tenants[tenant]
        with self._lock:
            is_settled = not (state.owed or state.unapplied or state.unswept_since)
            return state.flush if self._link.up and is_settled else None

    def is_current(self, tenant: str, epoch: int) -> bool:
        """Whether neither this replica nor the store knows of a later flush."""
        state = self._tenants[tenant]
        return state.flushes.stamp(b"flush") <= epoch == state.flush

    def exchange(self) -> None:
        self._write_record()
        states = self._tenants.values()
        stamps = read_stamps(self._link, (n for state in states for n in (state.flushes, state.pins.notices)))
        self._note_progress()
        try:
            for tenant, state in self._tenants.items():
                owed, flushes = state.owed, stamps[state.flushes]
                state.pins.exchange(stamps[state.pins.notices])
                self._exchange_flushes(tenant, owed, flushes.get(b"flush", 0), flushes.get(b"swept", 0))
        except Exception:
            self.refused_at = time.monotonic()
            raise
        finally:
            self._has_news = True
        self._link.up = True

    def _write_record(self) -> None:
        if self._record and (erased := dict(self._erased)) != self._recorded:
            with contextlib.suppress(OSError), open(self._record, "w", opener=private_opener) as file:
                file.writelines(f"{key} {stamp}\n" for key, stamp in erased.items())
            self._recorded = erased

    def _exchange_flushes(self, tenant: str, owed: int, theirs: int, swept: int) -> None:
        """`owed` is as it was before the pins were written."""
        state, now = self._tenants[tenant], time.monotonic()
        with self._lock:
            if state.owed != owed:
                return
            if theirs > state.flush:
                state.flush = theirs + bool(owed)  # ours may be the later, by a slower clock
                state.unapplied += 1
                self._heard.append(FlushNotice(tenant))
                self._has_news = True
            stamp = state.flush
            is_swept = min(swept, theirs) >= stamp and not owed
            state.unswept_since = None if is_swept else state.unswept_since or now
        if state.unswept_since is None:
            return
        if not owed and theirs == stamp and now - state.unswept_since < _SWEEP_PATIENCE_SECONDS:
            return
        is_told = state.flushes.write(b"flush", stamp)  # first, so that a peer's save is taken back
        self._note_progress()
        self._store.erase(tenant, state.keep, self._note_progress)
        if is_told and state.flushes.write(b"swept", stamp):
            with self._lock:
                state.owed -= owed
                state.unswept_since = None
        else:
            self.refused_at = time.monotonic()

    def _note_progress(self) -> None:
        self.progress_at = time.monotonic()
