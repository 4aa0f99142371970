"""Keeps the catalog, the payload files and the index in step, within the size bound.

The catalog is the truth. Whatever goes wrong with the other two, `_repair` makes them agree with it again,
and starting, erasing and closing are the same operation.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor

from trunkline.records import NamedPin, Namespace, Tokens, with_checkpoint
from trunkline.tier_jobs import Erase, Save
from trunkline.tiers.catalog import Catalog, Entry, Match, footprint
from trunkline.tiers.disk_folder import Folder
from trunkline.tiers.disk_index import LOG_BYTES, Index
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.interface import Rows
from trunkline.tiers.segments import ID_BYTES, DamagedPayloadError, Segment, cut, decode, encode, owner_of

_LOCK_PATIENCE_SECONDS = 2.0  # a killed server takes a moment to let go


class DiskStore:
    """Blocking. Any thread may call `match`, `locate` and `read`; only one calls the rest."""

    def __init__(
        self,
        folder: Path,
        max_bytes: int,
        fingerprint: bytes,
        rows: Rows,
        log: FaultLog,
        checkpoint_tokens: int,
    ) -> None:
        self._checkpoint_tokens = checkpoint_tokens
        self.catalog = Catalog()
        self._folder = Folder(folder)
        self._index = Index(self._folder.path)
        self._max_bytes = self._limit_bytes = max_bytes - min(LOG_BYTES, max_bytes // 4)
        self._fingerprint = fingerprint
        self._rows = rows
        self._log = log
        self._pins: dict[bytes, list[NamedPin]] = {}  # by fingerprint
        self._owed_erases: dict[str, Erase] = {}  # by tenant, until the disk has carried them out
        self._index_is_read = False
        self._in_step = False

    def open(self) -> None:
        """Only another server on the folder is an error. Any other fault is retried at each save."""
        try:
            self._folder.acquire(_LOCK_PATIENCE_SECONDS)
            for path in self._folder.other_versions():
                self._log.report("leaving another version's cache untouched, outside the size bound", path)
            self._repair()
        except (OSError, sqlite3.Error) as error:
            self._log.report("cannot use the folder, so nothing is saved for now", error)

    def close(self) -> None:
        try:
            self._repair()
        finally:
            self._index.close()
            self._folder.release()

    def match(self, namespace: Namespace, tokens: Tokens) -> list[Match]:
        if namespace.tenant in self._owed_erases:
            return []
        return self.catalog.match(cut(self._fingerprint, namespace, tokens))

    def locate(self, namespace: Namespace, tokens: Tokens) -> tuple[int, int]:
        """Where a request could start, and how far the stored rows match."""
        matched, size = self._matched_length(namespace, tokens), self._checkpoint_tokens
        if not (matched and size):
            return matched, matched
        segments = list(cut(self._fingerprint, namespace, with_checkpoint(tokens[:matched], 1)))
        for segment in reversed(segments):
            for at in self.catalog.checkpoints_in(segment):
                # Eviction may have left only the first part of a checkpoint.
                if self._matched_length(namespace, with_checkpoint(tokens[:at], size)) == at + size:
                    return at, matched
        return 0, matched

    def read(self, entry: Entry, state: list[Tensor]) -> bool:
        """Fills `state` with all of a segment's rows. After False, the catalog no longer lists it."""
        path = self._folder.payload_path(entry.segment.key)
        try:
            with open(path, "rb") as file:
                decode(file, entry.segment, state)
        except (OSError, DamagedPayloadError) as error:
            if self.catalog.discard(entry):  # otherwise it was only evicted or extended meanwhile
                self._log.report("dropping a damaged segment", f"{path}: {error}")
            return False
        return True

    def save(self, job: Save, may_go_on: Callable[[], bool]) -> None:
        """`may_go_on` is asked before each piece of work, and may take its time to answer."""
        if self._needs_repair(job.namespace, job.tokens):
            if not may_go_on():
                return
            self._repair()
        on_device = len(job.device_slots)
        last_written = None
        for segment in self._lacks(job.namespace, job.tokens):
            if not may_go_on():
                break
            host_slots = job.host_slots[max(segment.start - on_device, 0) : max(segment.end - on_device, 0)]
            state = self._rows.read(job.device_slots[segment.start : segment.end], host_slots)
            if not self._put(job.namespace.tenant, segment, state):
                break
            last_written = segment
        if last_written is not None:
            self.catalog.touch(last_written.key)
            self._commit()

    def named_pins(self) -> list[NamedPin]:
        return self._pins.get(self._fingerprint, [])

    def remember_pins(self, pins: list[NamedPin]) -> None:
        self._pins[self._fingerprint] = pins
        self._apply_pins()
        if not (self._in_step and self._folder.is_held()):
            return self._repair()
        self._in_step = False
        self._index.replace_pins(self._pins)
        self._in_step = True

    def erase(self, job: Erase) -> None:
        self._owed_erases[job.tenant] = job
        self._repair()

    def _matched_length(self, namespace: Namespace, tokens: Tokens) -> int:
        path = self.match(namespace, tokens)
        return path[-1].end if path else 0

    def _lacks(self, namespace: Namespace, tokens: Tokens) -> list[Segment]:
        """The segments to `_put`, in order, to hold `tokens`. Counts as a use of those already held."""
        wanted = list(cut(self._fingerprint, namespace, tokens))
        path = self.catalog.match(wanted)
        held = [match for match, segment in zip(path, wanted, strict=False) if match.length == segment.length]
        if held:
            self.catalog.touch(held[-1].entry.segment.key)
        return wanted[len(held) :]

    def _needs_repair(self, namespace: Namespace, tokens: Tokens) -> bool:
        """Looks at one file only, which is enough to notice that someone has emptied the folder."""
        path = self.match(namespace, tokens)
        if path and not os.path.exists(self._folder.payload_path(path[-1].entry.segment.key)):
            return True
        return not (self._in_step and self._folder.is_held())

    def _put(self, tenant: str, segment: Segment, state: list[Tensor]) -> bool:
        """False if there is no room but what its own ancestors and the pins take."""
        pieces = encode(segment, state)
        entry = Entry(segment, owner_of(tenant), sum(map(len, pieces)))
        if not self._make_room(footprint(entry.file_bytes), segment.parent):
            return False
        self._commit()
        self._folder.write(segment.key, pieces)
        return self.catalog.add(entry)

    def _commit(self) -> None:
        """Carries the catalog's changes to the disk."""
        changes = self.catalog.take_changes()
        try:
            for key, entry in changes.items():
                if entry is None:
                    self._folder.remove(key)
            self._index.update(changes)
        except (OSError, sqlite3.Error) as error:
            self._log.report("rebuilding the index after a failed update", error)
            self._repair()

    def _repair(self) -> None:
        self._in_step = False
        if not self._folder.is_held():
            self._folder.acquire(patience_seconds=0)
        if not self._index_is_read:
            self._read_index()
        self._apply_pins()
        heads = [head for job in self._owed_erases.values() for head in self._forget_tenant(job)]
        self._sweep()
        self.catalog.take_changes()
        self._index.rewrite(self.catalog.entries(), {self._fingerprint: []} | self._pins)
        self._owed_erases.clear()
        self._index_is_read = self._in_step = True
        for tenant, segment, state in heads:
            if not any(match.length == segment.length for match in self.catalog.match([segment])):
                self._put(tenant, segment, state)
                self._commit()

    def _read_index(self) -> None:
        contents = self._index.read()
        if contents.damage is not None:
            self._log.report("dropping what cannot be read from the index", contents.damage)
        if contents.entries and self._fingerprint not in contents.pins:
            pins = sum(map(len, contents.pins.values()))
            cause = f"{len(contents.entries)} segments and {pins} named pins stay for them, unused"
            self._log.report("what is stored was computed with other weights or another dtype", cause)
        self.catalog.restore(contents.entries)
        self._pins = contents.pins | self._pins  # what this process was told is the later

    def _apply_pins(self) -> None:
        # A pin with checkpoints is restored from the one before its last token, and used from its end.
        size = self._checkpoint_tokens
        paths = (
            cut(self._fingerprint, pin.namespace, with_checkpoint(tokens, size))
            for pin in self.named_pins()
            for tokens in ([pin.tokens, pin.tokens[:-1]] if size else [pin.tokens])
        )
        self.catalog.set_pinned(segment for path in paths for segment in path)
        pinned_ids = sum(len(pin.tokens) for pins in self._pins.values() for pin in pins)
        self._limit_bytes = self._max_bytes - 2 * ID_BYTES * pinned_ids  # in the index, and again in its log

    def _sweep(self) -> None:
        """Drops entries without a file, then entries past the bound, then files without an entry."""
        sizes = self._folder.payload_sizes()
        for entry in self.catalog.entries():
            if sizes.get(entry.segment.key) != entry.file_bytes and self.catalog.discard(entry):
                path = self._folder.payload_path(entry.segment.key)
                self._log.report("dropping segments that are missing or truncated", path)
        if not self.catalog.shrink(self._limit_bytes):
            self.catalog.shrink(self._limit_bytes, spare_pins=False)
        unlisted = sizes.keys() - {entry.segment.key for entry in self.catalog.entries()}
        if unlisted and len(unlisted) == len(sizes) and not self._index_is_read:
            self._log.report("removing files that the index does not list", f"{len(unlisted)} of them")
        for key in unlisted:
            self._folder.remove(key)
        self._folder.remove_draft()

    def _make_room(self, needed_bytes: int, parent: bytes) -> bool:
        limit_bytes = self._limit_bytes
        if needed_bytes > limit_bytes:
            self._log.report("--disk-cache-size is too small", f"one segment takes {needed_bytes} bytes")
            return False
        if self._folder.spare_bytes() < needed_bytes:
            self._log.report("the disk is full, so the cache has stopped growing", self._folder.path)
            limit_bytes = self.catalog.used_bytes
        return self.catalog.shrink(limit_bytes - needed_bytes, spare=parent)

    def _forget_tenant(self, job: Erase) -> list[tuple[str, Segment, list[Tensor]]]:
        """Returns what to store again: the kept heads of segments that also held other tokens."""
        kept = self._kept_lengths(job.keep)
        heads = []
        for entry, length in kept.items():
            if length < entry.segment.length:
                state = self._rows.empty(entry.segment.length)
                if self.read(entry, state):
                    heads.append((job.tenant, entry.segment.head(length), [pool[:length] for pool in state]))
        owner = owner_of(job.tenant)
        for entry in self.catalog.entries():
            if entry.owner == owner and kept.get(entry) != entry.segment.length:
                self.catalog.discard(entry)
        for fingerprint, pins in self._pins.items():
            if fingerprint != self._fingerprint:  # the tenant has no other way to remove another model's
                pins[:] = [pin for pin in pins if pin.namespace.tenant != job.tenant]
        return heads

    def _kept_lengths(self, keep: Iterable[tuple[Namespace, Tokens]]) -> dict[Entry, int]:
        kept: dict[Entry, int] = {}
        for namespace, tokens in keep:
            for entry, length in self.catalog.match(cut(self._fingerprint, namespace, tokens)):
                kept[entry] = max(length, kept.get(entry, 0))
        return kept
