"""Keeps the catalog, the payload files and the index consistent, within the size bound.

Once the index has been read, the catalog is the truth. Whatever goes wrong with the other two, `repair` makes
them agree with it again, and starting, erasing and closing are the same operation. Until it has been read,
nothing in the folder is deleted or overwritten.
"""

import os
import sqlite3
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from trunkline.errors import StartupError
from trunkline.records import NamedPin, Namespace, Tokens, with_checkpoint
from trunkline.tier_jobs import (
    ChangePin,
    Erase,
    KeptPrefix,
    PinKey,
    RecordPins,
    Save,
    StoredPin,
    WriteResult,
    key_of_pin,
)
from trunkline.tiers.disk.catalog import Catalog, CatalogEntry, Stray, footprint
from trunkline.tiers.disk.folder import LOCK_PATIENCE_SECONDS, DiskFolder
from trunkline.tiers.disk.index import LOG_BYTES, Index
from trunkline.tiers.disk.pins import PinTable
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.interface import KvAccess
from trunkline.tiers.segments import (
    ID_BYTES,
    DamagedPayloadError,
    Segment,
    cut,
    decode,
    encode,
    owner_of,
    read_ids,
    trim,
)
from trunkline.tiers.stored_paths import SegmentMatch, StoredPaths

_STAMP_BYTES = 320  # of the index: a row, and its name again in the primary key
_FAULTS = (OSError, sqlite3.Error, MemoryError)


class DiskStore:
    """Blocking. Any thread may look up and `read`; only one calls the rest."""

    def __init__(
        self,
        folder: Path,
        max_bytes: int,
        fingerprint: bytes,
        kv: KvAccess,
        log: FaultLog,
        checkpoint_tokens: int,
    ) -> None:
        self.catalog = Catalog()
        self.paths = StoredPaths(self.catalog, fingerprint, checkpoint_tokens)
        self.has_found_pins = False  # set whenever the index has been read
        self._folder = DiskFolder(folder)
        self._index = Index(self._folder.path)
        self._max_bytes = self._limit_bytes = max_bytes - min(LOG_BYTES, max_bytes // 4)
        self._fingerprint = fingerprint
        self._kv = kv
        self._log = log
        self._pins = PinTable({fingerprint: {}})
        self._unwritten_pins: dict[PinKey, NamedPin | None] = {}  # these overrule the index's older ones
        self._owed_erases: dict[bytes, Sequence[KeptPrefix]] = {}  # what each owner keeps
        self._index_is_read = False
        self._in_sync = False

    @property
    def is_healthy(self) -> bool:
        """False while there is something for `repair` to try again."""
        return self._in_sync and not self._owed_erases

    def open(self) -> None:
        """Only another server on the folder is an error. Any other fault is left for a later `repair`."""
        try:
            self._folder.acquire(LOCK_PATIENCE_SECONDS)
            for path in self._folder.other_versions():
                self._log.report("leaving another version's cache untouched, outside the size bound", path)
            self.repair()
        except _FAULTS as error:
            self._log.report("cannot use the folder, so nothing is saved for now", error)

    def close(self) -> None:
        try:
            self.repair()
        finally:
            self._index.close()
            self._folder.release()

    def match(self, namespace: Namespace, tokens: Tokens) -> list[SegmentMatch]:
        if self._owed_erases and owner_of(namespace.tenant) in self._owed_erases:
            return []
        return self.paths.match(namespace, tokens)

    def read(self, segment: Segment, state: list[Tensor]) -> bool:
        """Fills `state` with all of a segment's KV. After False, the catalog no longer lists it.

        Raises if the file cannot be read now, which says nothing against it.
        """
        if (entry := self.catalog.get(segment)) is None:
            return False
        try:
            with open(self._folder.payload_path(segment.key), "rb") as file:
                decode(file, segment, state)
        except (FileNotFoundError, DamagedPayloadError) as error:
            if not self._folder.is_held():  # it may come back, with the file
                raise
            self._drop_damaged(entry, error)
            return False
        return True

    def save(self, job: Save, may_go_on: Callable[[], bool]) -> None:
        """`may_go_on` is asked before each piece of work, and may take its time to answer."""
        if self._needs_repair(job.namespace, job.tokens):
            if not may_go_on():
                return
            self.repair()
        on_device = len(job.device_slots)
        last_written = None
        for segment in self._lacks(job.namespace, job.tokens):
            if not may_go_on():
                break
            host_slots = job.host_slots[max(segment.start - on_device, 0) : max(segment.end - on_device, 0)]
            state = self._kv.read(job.device_slots[segment.start : segment.end], host_slots)
            if not self._put(job.namespace.tenant, segment, state):
                break
            last_written = segment
        if last_written is not None:
            self.catalog.touch(last_written.key)
            self._commit()

    def stored_pins(self) -> list[StoredPin]:
        return self._pins.stored_pins(self._fingerprint)

    def change_pin(self, job: ChangePin) -> WriteResult:
        """If this raises, the pins are as they were."""
        self._read_folder()
        pins = self._pins.after(job, self._fingerprint)
        covered = [(model, pin) for model, pin in self._pins if job.covers(key_of_pin(pin))]
        ours = {key_of_pin(pin): pin for model, pin in covered if model == self._fingerprint}
        keys = [key_of_pin(job.pin)] if job.pin else list(ours)
        stamps = {key: self._pins.stamp(self._fingerprint, key) for key in keys}
        undo = RecordPins({key: ours.get(key) for key in keys}, stamps)
        if job.pin or pins != self._pins or self._unwritten_pins:
            self._write_pins(pins)
        removed = [pin for model, pin in covered if job.all_models or model == self._fingerprint]
        return WriteResult(job, removed=[] if job.pin else removed, undo=undo)

    def record_pins(self, job: RecordPins) -> None:
        """If this raises, a later `repair` writes them."""
        pins = self._pins.with_changes(self._fingerprint, job.pins, job.stamps)
        if pins != self._pins or not self._index_is_read:
            self._pins = pins
            self._unwritten_pins |= job.pins
            self._read_folder()
            self._write_pins(self._pins)

    def erase(self, job: Erase) -> None:
        """If this raises, the tenant's state is not used until a later `repair` has erased it."""
        self._owed_erases[owner := owner_of(job.tenant)] = job.keep
        self.repair()
        if owner in self._owed_erases:
            raise OSError("a file that a pin ends in cannot be cut down to the pin's tokens")

    def erase_idle(self, folder: Path, tenant: str) -> None:
        """Erases in another folder, unless a server has it. That folder first gets our pin changes."""
        self._read_folder()
        idle = DiskStore(
            folder, sys.maxsize, self._fingerprint, self._kv, self._log, self.paths.checkpoint_tokens
        )
        idle._pins = self._pins.without_unstamped()
        try:
            with suppress(StartupError):
                idle.erase(Erase(tenant, []))
        finally:
            idle._index.close()
            idle._folder.release()

    def repair(self) -> None:
        self._in_sync = False
        self._read_folder()
        erased = [owner for owner in self._owed_erases if self._forget(owner)]
        self._sweep()
        self.catalog.take_changes()
        self._index.rewrite(self.catalog.entries(), self._pins)
        self._unwritten_pins = {}
        for owner in erased:
            self._index.remove_copies()
            self._folder.unmark_erase(owner)
            del self._owed_erases[owner]
        self._in_sync = True

    def _lacks(self, namespace: Namespace, tokens: Tokens) -> list[Segment]:
        """The segments to `_put`, in order, to hold `tokens`. Counts as a use of those already held."""
        wanted = list(self.paths.cut(namespace, tokens))
        path = self.catalog.match(namespace.tenant, wanted)
        held = [match for match, segment in zip(path, wanted, strict=False) if match.length == segment.length]
        if held:
            self.catalog.touch(held[-1].segment.key)
        return wanted[len(held) :]

    def _needs_repair(self, namespace: Namespace, tokens: Tokens) -> bool:
        """Looks at one file only, which is enough to notice that someone has emptied the folder."""
        path = self.match(namespace, tokens)
        if path and not os.path.exists(self._folder.payload_path(path[-1].segment.key)):
            return True
        return not (self._in_sync and self._folder.is_held())

    def _put(self, tenant: str, segment: Segment, state: list[Tensor]) -> bool:
        """False if there is no room without evicting its own ancestors or a pin."""
        pieces = encode(segment, state)
        entry = CatalogEntry(segment, owner_of(tenant), sum(map(len, pieces)))
        if not self._make_room(footprint(entry.file_bytes), segment.parent):
            return False
        self._commit()
        self._folder.write(segment.key, pieces)
        return self.catalog.add(entry)

    def _commit(self) -> None:
        """Writes the catalog's changes to the disk."""
        changes = self.catalog.take_changes()
        try:
            for key, entry in changes.items():
                if entry is None:
                    self._folder.remove(key)
            self._index.update(changes)
        except _FAULTS as error:
            self._log.report("rebuilding the index after a failed update", error)
            self.repair()

    def _write_pins(self, pins: PinTable) -> None:
        was_in_sync, self._in_sync = self._in_sync, False
        try:
            self._index.replace_pins(pins)
        except _FAULTS:
            self._index.rewrite(self.catalog.entries(), pins)
        self._pins, self._unwritten_pins, self._in_sync = pins, {}, was_in_sync
        self._protect_pins()

    def _read_folder(self) -> None:
        """Once, and again whenever another folder has taken its place: what is in that one is unknown."""
        if not self._folder.is_held():
            self._index_is_read = self._in_sync = False
            self._folder.acquire(patience_seconds=0)
        for owner in self._owed_erases:
            with suppress(OSError):  # so that the next run finishes the erase, if this one cannot
                self._folder.mark_erase(owner)
        if self._index_is_read:
            return
        contents = self._index.read()
        if contents.damage is not None:
            self._log.report("going on without what cannot be read from the index", contents.damage)
        if contents.entries and self._fingerprint not in contents.pins.by_model:
            pins = len(list(contents.pins))
            cause = f"{len(contents.entries)} segments and {pins} named pins stay for them, unused"
            self._log.report("what is stored was computed with other weights or another dtype", cause)
        self._owed_erases = {owner: [] for owner in self._folder.erase_marks()} | self._owed_erases
        self.catalog.restore(contents.entries)
        self._take_in_strays()
        found = contents.pins
        unwritten = {
            key: pin
            for key, pin in self._unwritten_pins.items()
            if self._pins.stamp(self._fingerprint, key) >= found.stamp(self._fingerprint, key)
        }
        self._pins = self._pins.merged(found).with_changes(self._fingerprint, unwritten, {})
        self._protect_pins()
        if not self.catalog.shrink(self._limit_bytes):
            self._log.report(
                "--disk-cache-size is below the named pins' state", "some will be computed again"
            )
            self.catalog.shrink(self._limit_bytes, keep_pins=False)
        self._index_is_read = self.has_found_pins = True

    def _take_in_strays(self) -> None:
        sizes = self._folder.payload_sizes()
        unlisted = sizes.keys() - self.catalog.keys()
        if unlisted:
            self._log.report("keeping files that the index does not list", f"{len(unlisted)} of them")
        for key in unlisted:
            ids = b""
            with suppress(OSError, DamagedPayloadError), open(self._folder.payload_path(key), "rb") as file:
                ids = read_ids(file)
            self.catalog.add_stray(key, Stray(ids, sizes[key]))

    def _protect_pins(self) -> None:
        """Protects them from eviction. The running model's state may be yet to come, checkpoints included."""
        pinned: list[Segment] = []
        for model, pin in self._pins:
            paths: Iterable[Tokens] = [pin.tokens]
            if model != self._fingerprint:
                paths = self.paths.of_pin(model, pin)
            elif size := self.paths.checkpoint_tokens:
                paths = [with_checkpoint(tokens, size) for tokens in (pin.tokens, pin.tokens[:-1])]
            pinned += [segment for tokens in paths for segment in cut(model, pin.namespace, tokens)]
        self.catalog.set_pinned(pinned)
        pinned_ids = sum(len(pin.tokens) for _, pin in self._pins)
        self._limit_bytes = self._max_bytes - 2 * ID_BYTES * pinned_ids  # in the index, and again in its log
        self._limit_bytes -= _STAMP_BYTES * len(self._pins.stamps)

    def _sweep(self) -> None:
        """Drops entries without a file, then entries past the bound, then files without an entry."""
        sizes = self._folder.payload_sizes()
        for entry in self.catalog.entries():
            if sizes.get(entry.segment.key) != entry.file_bytes and self.catalog.discard(entry):
                path = self._folder.payload_path(entry.segment.key)
                self._log.report("dropping segments that are missing or truncated", path)
        self.catalog.shrink(self._limit_bytes)
        for key in sizes.keys() - self.catalog.keys():
            self._folder.remove(key)
        self._folder.remove_draft()

    def _make_room(self, needed_bytes: int, parent: bytes) -> bool:
        limit_bytes = self._limit_bytes
        if needed_bytes > limit_bytes:
            self._log.report("--disk-cache-size is too small", f"one segment takes {needed_bytes} bytes")
            return False
        if self._folder.usable_bytes() < needed_bytes:
            self._log.report("the disk is full, so the cache has stopped growing", self._folder.path)
            limit_bytes = self.catalog.used_bytes
        return self.catalog.shrink(limit_bytes - needed_bytes, keep=parent)

    def _drop_damaged(self, entry: CatalogEntry, error: Exception) -> None:
        if self.catalog.discard(entry):  # otherwise it was only evicted or extended meanwhile
            path = self._folder.payload_path(entry.segment.key)
            self._log.report("dropping a damaged segment", f"{path}: {error}")

    def _forget(self, owner: bytes) -> bool:
        """Leaves the owner only pinned tokens. False if a segment that also has others cannot be cut now."""
        pins = [(model, pin) for model, pin in self._pins if owner_of(pin.namespace.tenant) == owner]
        kept = self.paths.kept_lengths(self._owed_erases[owner], pins)
        self.catalog.drop_strays()  # any of them may be this owner's
        too_long = {}
        for entry in self.catalog.entries():
            if entry.owner == owner and entry.segment not in kept:
                self.catalog.discard(entry)
            elif entry.owner == owner and kept[entry.segment] < entry.segment.length:
                too_long[entry] = kept[entry.segment]
        if too_long:
            self._sweep()  # which makes room on a full disk
        heads, is_whole = {}, True
        for entry, length in too_long.items():  # each head is written before its segment goes
            try:
                payload = Path(self._folder.payload_path(entry.segment.key)).read_bytes()
                head, pieces = entry.segment.head(length), trim(payload, entry.segment, length)
                self._folder.write(head.key, pieces)
                heads[entry] = CatalogEntry(head, owner, sum(map(len, pieces)))
            except (FileNotFoundError, DamagedPayloadError) as error:
                self._drop_damaged(entry, error)
            except OSError as error:
                self._log.report("cannot cut a segment down to a pin's tokens", error)
                is_whole = False
        for entry in heads:
            self.catalog.discard(entry)
        for new_entry in heads.values():
            self.catalog.add(new_entry)
        return is_whole
