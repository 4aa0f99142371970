"""One tenant's named pins, as notices between the replicas of one model."""

import contextlib
import hashlib
import json
import threading
from array import array

from trunkline.records import NamedPin, Namespace
from trunkline.tier_jobs import PinNotice
from trunkline.tiers.shared_notices import Notices, age_seconds, stamp_after

_REMOVAL_SECONDS = 7 * 86400  # how long a removal is passed on
_MOST_REMOVALS = 512  # every replica reads every stamp at each exchange
_MOST_DESCRIPTION_BYTES = 2**16
_OLDEST = 1  # the stamp of a pin found on disk, so that any notice overrules it


class PinNotices:
    """One thread calls `exchange`. The other methods are for the engine's, and use no network."""

    def __init__(self, notices: Notices, tenant: str, most_tokens: int) -> None:
        self.notices = notices
        self._tenant = tenant
        self._most_body_bytes = _MOST_DESCRIPTION_BYTES + 4 * most_tokens
        self._lock = threading.Lock()  # never held across the network
        self._latest: dict[bytes, tuple[int, PinNotice]] = {}
        self._news: dict[bytes, PinNotice] = {}

    def news(self) -> list[PinNotice]:
        with self._lock:
            news, self._news = self._news, {}
        return list(news.values())

    def announce(self, notice: PinNotice, *, is_old: bool) -> None:
        name = hashlib.sha256(json.dumps(notice.name).encode()).hexdigest()[:32].encode()
        with self._lock:
            if is_old:
                self._latest.setdefault(name, (_OLDEST, notice))
            else:
                self._latest[name] = stamp_after(self._stamp(name)), notice
                self._news.pop(name, None)

    def exchange(self, theirs: dict[bytes, int]) -> None:
        for name, stamp in theirs.items():
            if stamp > self._stamp(name):
                self._hear(name)
        for name in self._forget_old_removals():
            self.notices.remove(name)
        for name, (stamp, notice) in list(self._latest.items()):
            if _has_lapsed(stamp, notice):  # nobody will take it up now, so its tokens leave the store
                notice = notice._replace(pin=None)
                if self.notices.write(name, stamp, _encode(notice)):
                    with self._lock:
                        if self._stamp(name) == stamp:
                            self._latest[name] = stamp, notice
            elif stamp > theirs.get(name, 0):
                self.notices.write(name, stamp, _encode(notice))

    def _stamp(self, name: bytes) -> int:
        return self._latest[name][0] if name in self._latest else 0

    def _hear(self, name: bytes) -> None:
        stamp, body = self.notices.body(name, self._most_body_bytes)
        if (notice := _decode(self._tenant, body) if stamp else None) is None:
            if len(body) < self._most_body_bytes:  # or it may only be too long for this replica
                self.notices.remove(name)  # whoever knows it will write it again
            return
        with self._lock:
            if stamp > self._stamp(name):
                self._latest[name] = stamp, notice
                self._news[name] = notice._replace(pin=None) if _has_lapsed(stamp, notice) else notice

    def _forget_old_removals(self) -> list[bytes]:
        with self._lock:
            removals = [(stamp, name) for name, (stamp, notice) in self._latest.items() if not notice.pin]
            old = [
                name
                for rank, (stamp, name) in enumerate(sorted(removals, reverse=True))
                if rank >= _MOST_REMOVALS or age_seconds(stamp) > _REMOVAL_SECONDS
            ]
            for name in old:
                del self._latest[name]
        return old


def _has_lapsed(stamp: int, notice: PinNotice) -> bool:
    return notice.pin is not None and notice.pin.ttl is not None and age_seconds(stamp) > notice.pin.ttl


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
