"""Flushes and named pins, passed between replicas through one hash for each tenant.

Every notice has a stamp, and the later stamp wins. Each replica remembers the latest that it knows and writes
it again wherever the store has less, so a notice outlives eviction, damage, a restart and a lost connection.
"""

import contextlib
import hashlib
import json
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import redis
import xxhash

from trunkline.plan import Erase, FlushNotice, Notice, PinNotice
from trunkline.records import NamedPin, Namespace, Tokens
from trunkline.tiers.disk_folder import private_opener
from trunkline.tiers.shared_link import Link, key_of
from trunkline.tiers.shared_store import SharedStore

_BOARD_SECONDS = 30 * 86400  # after the last replica has left
_REMOVAL_SECONDS = 7 * 86400  # how long a pin's removal is passed on
_SWEEP_PATIENCE_SECONDS = 2.0  # then another replica finishes a flush
_MOST_NOTICES = 2**13
_MOST_DESCRIPTION_BYTES = 2**16
_OLDEST = 1  # the stamp of a pin found on disk, so that any notice overrules it
_STAMPS = f"""
local found = {{}}
for _, name in ipairs(redis.call('HKEYS', KEYS[1])) do
  if #found < 2 * {_MOST_NOTICES} and #name <= 64 and redis.call('HSTRLEN', KEYS[1], name) == 16 then
    found[#found + 1] = name
    found[#found + 1] = redis.call('HGET', KEYS[1], name)
  end
end
redis.call('EXPIRE', KEYS[1], {_BOARD_SECONDS})
return found
"""
_FIELD = "return (redis.call('HGET', KEYS[1], ARGV[1]) or ''):sub(1, tonumber(ARGV[2]))"


def _sealed(name: bytes, stamp: int, body: bytes = b"") -> bytes:
    content = stamp.to_bytes(8, "little") + body
    return xxhash.xxh3_64_digest(name + content) + content


def _stamp_in(name: bytes, value: bytes) -> int:
    """0 if the value is damaged."""
    is_sound = value[:8] == xxhash.xxh3_64_digest(name + value[8:])
    return int.from_bytes(value[8:16], "little", signed=True) if is_sound else 0


@dataclass(slots=True)
class _Tenant:
    flush: int = 0  # the latest stamp known
    keep: list[tuple[Namespace, Tokens]] = field(default_factory=list)  # pinned here at that flush
    owed: int = 0  # flushes made here that the store has yet to carry out
    unapplied: int = 0  # flushes heard of that the engine has yet to carry out
    unswept_since: float | None = None
    progress_at: float = 0.0
    pins: dict[bytes, tuple[int, PinNotice]] = field(default_factory=dict)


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
        self.tenants = {tenant: _Tenant() for tenant in tenants}
        self._link = link
        self._store = store
        self._pin_prefix = b"pin:" + fingerprint.hex()[:16].encode()
        self._most_body_bytes = _MOST_DESCRIPTION_BYTES + 4 * most_tokens
        self._lock = threading.Lock()  # never held across the network
        self._news: deque[Notice] = deque()
        self._record = record
        self._recorded: dict[str, int] = {}
        with contextlib.suppress(OSError, ValueError):  # then the disk is flushed once more
            lines = map(str.split, record.read_text().splitlines()) if record else ()
            self._recorded = {board: int(stamp) for board, stamp in lines}
        self._erased = dict(self._recorded)
        for tenant, state in self.tenants.items():
            state.flush = self._recorded.get(key_of("board", tenant), 0)

    def news(self) -> list[Notice]:
        return [self._news.popleft() for _ in range(len(self._news))]

    def announce(self, notice: PinNotice, *, is_old: bool = False) -> None:
        if (state := self.tenants.get(notice.tenant)) is None:
            return
        name = self._pin_prefix + hashlib.sha256(json.dumps(notice.name).encode()).hexdigest()[:32].encode()
        with self._lock:
            known = state.pins[name][0] if name in state.pins else 0
            if not (is_old and known):
                state.pins[name] = _OLDEST if is_old else max(time.time_ns(), known + 1), notice
            for overruled in [] if is_old else list(self._news):
                if isinstance(overruled, PinNotice) and overruled[:2] == notice[:2]:
                    self._news.remove(overruled)
        self.changed.set()

    def flush(self, job: Erase) -> int:
        """Returns its stamp."""
        state = self.tenants[job.tenant]
        with self._lock:
            state.keep = job.keep
            if job.relayed:
                state.unapplied -= 1
            else:
                state.flush = max(time.time_ns(), state.flush + 1)
                state.owed += 1
                state.progress_at = time.monotonic()
                self.changed.set()
            return state.flush

    def erased_on_disk(self, tenant: str, stamp: int) -> None:
        self._erased[key_of("board", tenant)] = stamp
        self.changed.set()

    def is_usable(self, tenant: str) -> bool:
        state = self.tenants[tenant]
        return self._link.up and not (state.owed or state.unapplied or state.unswept_since)

    def is_current(self, tenant: str, stamp: int) -> bool:
        """Whether the store knows of no flush after `stamp`."""
        value = self._link.call("EVAL", _FIELD, 1, key_of("board", tenant), "flush", 16)
        return _stamp_in(b"flush", value) <= stamp

    def exchange(self) -> None:
        if self._record and (erased := dict(self._erased)) != self._recorded:
            with contextlib.suppress(OSError), open(self._record, "w", opener=private_opener) as file:
                file.writelines(f"{board} {stamp}\n" for board, stamp in erased.items())
            self._recorded = erased
        boards = self._link.run(("EVAL", _STAMPS, 1, key_of("board", tenant)) for tenant in self.tenants)
        for tenant, flat in zip(self.tenants, boards, strict=True):
            stamps = {name: _stamp_in(name, value) for name, value in zip(flat[::2], flat[1::2], strict=True)}
            self._exchange_pins(tenant, stamps)
            self._exchange_flushes(tenant, stamps.get(b"flush", 0), stamps.get(b"swept", 0))
        self._link.up = True

    def _exchange_flushes(self, tenant: str, theirs: int, swept: int) -> None:
        state, now = self.tenants[tenant], time.monotonic()
        with self._lock:
            if theirs > state.flush:
                state.flush = theirs + bool(state.owed)  # ours may be the later, by a slower clock
                state.unapplied += 1
                self._news.append(FlushNotice(tenant))
            stamp, owed = state.flush, state.owed
            is_swept = min(swept, theirs) >= stamp and not owed
            state.unswept_since = None if is_swept else state.unswept_since or now
        if state.unswept_since is None:
            return
        if not owed and theirs == stamp and now - state.unswept_since < _SWEEP_PATIENCE_SECONDS:
            return
        self._write(tenant, b"flush", stamp)  # first, so that a peer's save in progress is taken back
        self._store.erase(tenant, state.keep, _stopwatch(state))
        if self._write(tenant, b"flush", stamp) and self._write(tenant, b"swept", stamp):
            with self._lock:
                state.owed -= owed
                state.unswept_since = None

    def _exchange_pins(self, tenant: str, stamps: dict[bytes, int]) -> None:
        pins, board = self.tenants[tenant].pins, key_of("board", tenant)
        for name, stamp in stamps.items():
            if name.startswith(self._pin_prefix) and stamp > pins.get(name, (0,))[0]:
                self._hear_pin(tenant, name, stamp)
        for name, (stamp, notice) in list(pins.items()):
            lifetime = notice.pin.ttl if notice.pin else 0
            if lifetime is not None and _age_seconds(stamp) > lifetime + _REMOVAL_SECONDS:
                self._link.call("HDEL", board, name, b"body:" + name)
                with self._lock:
                    if pins[name][0] == stamp:
                        del pins[name]
            elif stamp > stamps.get(name, 0):
                self._write(tenant, name, stamp, _encode(notice))

    def _hear_pin(self, tenant: str, name: bytes, stamp: int) -> None:
        pins, board = self.tenants[tenant].pins, key_of("board", tenant)
        value = self._link.call("EVAL", _FIELD, 1, board, b"body:" + name, self._most_body_bytes)
        stamp = _stamp_in(board.encode() + name, value)
        if (notice := _decode(tenant, value[16:]) if stamp else None) is None:
            if len(value) < self._most_body_bytes:  # or it may only be too long for this replica
                self._link.call("HDEL", board, name)  # whoever knows it will write it again
            return
        has_lapsed = notice.pin and notice.pin.ttl is not None and _age_seconds(stamp) > notice.pin.ttl
        with self._lock:
            if stamp > pins.get(name, (0,))[0]:
                pins[name] = stamp, notice
                self._news.append(notice._replace(pin=None) if has_lapsed else notice)

    def _write(self, tenant: str, name: bytes, stamp: int, body: bytes | None = None) -> bool:
        board = key_of("board", tenant)
        fields = [name, _sealed(name, stamp)]
        fields += [b"body:" + name, _sealed(board.encode() + name, stamp, body)] if body else []
        try:
            self._link.run([("HSET", board, *fields), ("EXPIRE", board, _BOARD_SECONDS)])
        except redis.ResponseError as error:  # a full store can still be read, and erased
            self._link.log.report("cannot tell the other replicas yet", type(error).__name__)
            return False
        return True


def _stopwatch(state: _Tenant) -> Callable[[], None]:
    def progress() -> None:
        state.progress_at = time.monotonic()

    return progress


def _age_seconds(stamp: int) -> float:
    return (time.time_ns() - stamp) / 1e9


def _encode(notice: PinNotice) -> bytes:
    pin = notice.pin
    description = [notice.name, pin.namespace.salt, pin.ttl] if pin else [notice.name, "", None]
    return json.dumps(description).encode() + b"\n" + (pin.tokens.tobytes() if pin else b"")


def _decode(tenant: str, body: bytes) -> PinNotice | None:
    description, _, ids = body.partition(b"\n")
    with contextlib.suppress(ValueError, RecursionError):
        tokens = array("i", ids)
        match json.loads(description):
            case [str(name), str(salt), None | int() | float() as ttl] if min(tokens, default=0) >= 0:
                pin = NamedPin(Namespace(tenant, salt), name, tokens, ttl) if tokens else None
                return PinNotice(tenant, name, pin)
    return None
