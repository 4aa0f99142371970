"""One tenant's named pins, as notices between the replicas of one model."""

import contextlib
import hashlib
import json
import threading
from array import array

import redis

from trunkline.records import NamedPin, Namespace
from trunkline.tier_jobs import ChangePin, PinNotice
from trunkline.tiers.shared_notices import Notices, age_seconds, stamp_after

_REMOVAL_SECONDS = 7 * 86400  # how long a removal is passed on
_MOST_REMOVALS = 512  # every replica reads every stamp at each exchange
_MOST_DESCRIPTION_BYTES = 2**16
_OLDEST = 1  # the stamp of a pin found on disk, so that any notice overrules it


class PinNotices:
    """`news` and `offer` are for the engine's thread, and use no network. One other thread calls the rest."""

    def __init__(self, notices: Notices, tenant: str, most_tokens: int) -> None:
        self.notices = notices
        self.superseded = 0  # how many pins that it knew of, others have removed or replaced
        self.superseded_in_news = 0  # the same, as of the last `news`
        self._tenant = tenant
        self._most_body_bytes = _MOST_DESCRIPTION_BYTES + 4 * most_tokens
        self._lock = threading.Lock()  # never held across the network
        self._latest: dict[bytes, tuple[int, PinNotice]] = {}
        self._news: dict[bytes, PinNotice] = {}

    def news(self) -> list[PinNotice]:
        with self._lock:
            news, self._news = self._news, {}
            self.superseded_in_news = self.superseded
        return list(news.values())

    def offer(self, pin: NamedPin) -> None:
        with self._lock:
            self._latest.setdefault(_field_of(pin.name), (_OLDEST, PinNotice(self._tenant, pin.name, pin)))

    def pins(self) -> list[NamedPin]:
        return [notice.pin for _, notice in list(self._latest.values()) if notice.pin]

    def exchange(self, theirs: dict[bytes, int]) -> None:
        for name, stamp in theirs.items():
            if stamp > self._stamp(name):
                self._hear(name)
        for name in self._forget_old_removals():
            self.notices.remove(name)
        for name, (stamp, notice) in list(self._latest.items()):
            if _has_lapsed(stamp, notice):  # nobody will take it up now, so its tokens leave the store
                notice = _lapsed(notice)
                if self.notices.write(name, stamp, _encode(notice)):
                    self._latest[name] = stamp, notice
            elif stamp > theirs.get(name, 0):
                self.notices.write(name, stamp, _encode(notice))

    def change(self, job: ChangePin) -> None:
        """Follows an `exchange`. If this raises, the pins are as they were, or will be after the next."""
        names = {*job.known_names, *([job.pin.name] if job.pin else [])}
        for _, notice in list(self._latest.values()):
            if job.covers((self._tenant, notice.name)) and (notice.pin or notice.lapsed_ttl is not None):
                names.add(notice.name)
        removed = [pin for pin in self.pins() if pin.name in names and not job.pin]
        notices = {_field_of(name): PinNotice(self._tenant, name, job.pin) for name in names}
        changes = {field: (stamp_after(self._stamp(field)), notice) for field, notice in notices.items()}
        try:
            self.notices.write_all({field: (stamp, _encode(new)) for field, (stamp, new) in changes.items()})
        except (redis.ConnectionError, redis.TimeoutError):  # it may have arrived, so it must be overruled
            with self._lock:
                for field, (stamp, new) in changes.items():
                    _, old = self._latest.get(field, (0, new._replace(pin=None)))
                    self._latest[field] = stamp + 1, old
            raise
        with self._lock:
            self._latest |= changes
            for field in changes:
                self._news.pop(field, None)
        job.removed += removed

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
                if name in self._latest and self._latest[name][1].pin not in (None, notice.pin):
                    self.superseded += 1
                self._latest[name] = stamp, notice
                self._news[name] = _lapsed(notice) if _has_lapsed(stamp, notice) else notice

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


def _field_of(name: str) -> bytes:
    return hashlib.sha256(json.dumps(name).encode()).hexdigest()[:32].encode()


def _has_lapsed(stamp: int, notice: PinNotice) -> bool:
    return notice.pin is not None and notice.pin.ttl is not None and age_seconds(stamp) > notice.pin.ttl


def _lapsed(notice: PinNotice) -> PinNotice:
    assert notice.pin is not None
    return notice._replace(pin=None, lapsed_ttl=notice.pin.ttl)


def _encode(notice: PinNotice) -> bytes:
    pin = notice.pin
    description = [notice.name, pin.namespace.salt, pin.ttl] if pin else [notice.name, "", notice.lapsed_ttl]
    return json.dumps(description).encode() + b"\n" + (pin.tokens.tobytes() if pin else b"")


def _decode(tenant: str, body: bytes) -> PinNotice | None:
    description, _, ids = body.partition(b"\n")
    with contextlib.suppress(ValueError, RecursionError):
        tokens = array("i", ids)
        match json.loads(description):
            case [str(name), str(salt), None | int() | float() as ttl] if min(tokens, default=0) >= 0:
                if not tokens:
                    return PinNotice(tenant, name, None, ttl)
                return PinNotice(tenant, name, NamedPin(Namespace(tenant, salt), name, tokens, ttl))
    return None
