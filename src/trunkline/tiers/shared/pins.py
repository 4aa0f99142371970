"""One tenant's named pins, as notices between the replicas of one model.

A removal is never forgotten, since a replica that has the pin may return at any time.
"""

import contextlib
import json
import math
import threading
import time
from array import array

import redis

from trunkline.records import MAX_PIN_CONTENT_BYTES, NamedPin, Namespace
from trunkline.tier_jobs import ChangePin, PinNotice, StoredPin, hash_of_name
from trunkline.tiers.shared.notices import Notices, age_seconds

_MOST_DESCRIPTION_BYTES = 2**16
_OLDEST = 1  # for a pin that was made without a shared tier, so that any notice overrules it
_NO_NAME = ""  # in a removal from a disk, which keeps only the name's hash


class PinNotices:
    """The engine's thread calls `take_notices` and `offer`, which use no network. Another calls the rest."""

    def __init__(self, notices: Notices, tenant: str, most_tokens: int) -> None:
        self.notices = notices
        self.superseded = 0  # how many pins that it knew of, others have removed or replaced
        self.superseded_in_news = 0  # the same, as of the last `take_notices`
        self.last_stamp = 0
        self._tenant = tenant
        self._most_body_bytes = _MOST_DESCRIPTION_BYTES + MAX_PIN_CONTENT_BYTES + 4 * most_tokens
        self._lock = threading.Lock()  # never held across the network
        self._latest: dict[bytes, tuple[int, PinNotice]] = {}
        self._news: dict[bytes, PinNotice] = {}
        self._compared: dict[bytes, int] | None = None  # the store's stamps, if they lacked nothing of ours
        self._next_lapse_at = 0.0

    def take_notices(self) -> list[PinNotice]:
        with self._lock:
            news, self._news = self._news, {}
            self.superseded_in_news = self.superseded
        return list(news.values())

    def offer(self, offer: StoredPin) -> None:
        pin, field, stamp = offer.pin, offer.name_hash, offer.stamp or _OLDEST
        if pin and pin.ttl is not None and not offer.stamp:  # its age is unknown
            return
        with self._lock:
            known_stamp, known = self._latest.get(field, (0, None))
            if stamp > known_stamp:
                self._learn(field, stamp, PinNotice(self._tenant, pin.name if pin else _NO_NAME, pin))
                if known is None:  # the engine has it from the disk, and has heard nothing else
                    self._news.pop(field, None)
            elif stamp < known_stamp and pin and known and known.name == _NO_NAME:
                self._learn(field, known_stamp, known._replace(name=pin.name))

    def pins(self) -> list[NamedPin]:
        return [notice.pin for _, notice in list(self._latest.values()) if notice.pin]

    def exchange(self, theirs: dict[bytes, int]) -> None:
        if theirs is self._compared and time.monotonic() < self._next_lapse_at:
            return
        self._compared, self._next_lapse_at = theirs, math.inf
        try:
            self._compare(theirs)
        except BaseException:
            self._compared = None
            raise

    def change(self, job: ChangePin) -> list[NamedPin]:
        """Returns the pins removed. Call it after an `exchange`. If it raises, the next one undoes it."""
        names = {*job.known_names, *([job.pin.name] if job.pin else [])}
        fields = list(self._latest) if job.name is None else self._latest.keys() & {hash_of_name(job.name)}
        covered = [self._latest[field][1] for field in fields]
        names |= {notice.name for notice in covered if notice.pin or notice.lapsed_ttl is not None}
        removed = [notice.pin for notice in covered if notice.pin and not job.pin]
        notices = {hash_of_name(name): PinNotice(self._tenant, name, job.pin) for name in names}
        changes = {field: (max(job.stamp, self._stamp(field) + 1), new) for field, new in notices.items()}
        self.last_stamp = max([self.last_stamp, *(stamp + 1 for stamp, _ in changes.values())])
        self._compared = None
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
        return removed

    def _compare(self, theirs: dict[bytes, int]) -> None:
        for name, stamp in theirs.items():
            if stamp > self._stamp(name):
                self._read_notice(name)
        for name, (stamp, notice) in list(self._latest.items()):
            if _has_lapsed(stamp, notice):  # no replica will restore it now, so its tokens leave the store
                if self._write(name, stamp, lapsed := _lapsed(notice)):
                    with self._lock:
                        if self._stamp(name) == stamp:
                            self._latest[name] = stamp, lapsed
            elif stamp > theirs.get(name, 0):
                self._write(name, stamp, notice)
            elif notice.pin and notice.pin.ttl is not None:
                lapses_at = time.monotonic() + notice.pin.ttl - age_seconds(stamp)
                self._next_lapse_at = min(self._next_lapse_at, lapses_at)

    def _write(self, name: bytes, stamp: int, notice: PinNotice) -> bool:
        self._compared = None
        return self.notices.write(name, stamp, _encode(notice))

    def _stamp(self, name: bytes) -> int:
        return self._latest[name][0] if name in self._latest else 0

    def _read_notice(self, name: bytes) -> None:
        stamp, body = self.notices.body(name, self._most_body_bytes)
        if (notice := _decode(self._tenant, body) if stamp else None) is None:
            if len(body) < self._most_body_bytes:  # or it may only be too long for this replica
                self.notices.remove(name)  # whoever knows it will write it again
            return
        with self._lock:
            if stamp > self._stamp(name):
                self._learn(name, stamp, notice)

    def _learn(self, field: bytes, stamp: int, notice: PinNotice) -> None:
        """With the lock held."""
        if field in self._latest:
            _, old = self._latest[field]
            self.superseded += old.pin not in (None, notice.pin)
            notice = notice._replace(name=notice.name or old.name)
        self._latest[field] = stamp, notice
        self.last_stamp = max(self.last_stamp, stamp)
        self._compared = None
        if notice.name != _NO_NAME:
            news = _lapsed(notice) if _has_lapsed(stamp, notice) else notice
            self._news[field] = news._replace(stamp=stamp)


def _has_lapsed(stamp: int, notice: PinNotice) -> bool:
    return notice.pin is not None and notice.pin.ttl is not None and age_seconds(stamp) > notice.pin.ttl


def _lapsed(notice: PinNotice) -> PinNotice:
    assert notice.pin is not None
    return notice._replace(pin=None, lapsed_ttl=notice.pin.ttl)


def _encode(notice: PinNotice) -> bytes:
    """A line of JSON, then the pin's content, then its token ids."""
    if (pin := notice.pin) is None:
        return json.dumps([notice.name, "", notice.lapsed_ttl]).encode() + b"\n"
    description = [pin.name, pin.namespace.salt, pin.ttl]
    if pin.content or pin.keep != "device":
        description += [pin.keep, len(pin.content)]
    return json.dumps(description).encode() + b"\n" + pin.content + pin.tokens.tobytes()


def _decode(tenant: str, body: bytes) -> PinNotice | None:
    line, _, rest = body.partition(b"\n")
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        name, salt, ttl, *details = json.loads(line)
        keep, content_bytes = details or ("device", 0)
        content, tokens = rest[:content_bytes], array("i", rest[content_bytes:])
        match name, salt, ttl, keep:
            case str(), str(), None | int() | float(), "device" | "disk" if min(tokens, default=0) >= 0:
                if not tokens:
                    return PinNotice(tenant, name, None, ttl)
                return PinNotice(
                    tenant, name, NamedPin(Namespace(tenant, salt), name, tokens, ttl, keep, content)
                )
    return None
