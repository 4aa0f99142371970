"""Keeps the catalog, the payload files and the index consistent, within the size bound.

Once the index has been read, the catalog is the truth. Whatever goes wrong with the other two, `repair` makes
them agree with it again, and starting, erasing and closing are the same operation. Until it has been read,
nothing in the folder is deleted or overwritten.
"""

import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from trunkline.errors import StartupError
from trunkline.records import CHECKPOINT, Namespace, Tokens, key_of_pin
from trunkline.tier_jobs import (
    ChangePin,
    CheckRoom,
    Erase,
    KeptPrefix,
    RecordPins,
    Save,
    StoredPin,
    WriteResult,
)
from trunkline.tiers.disk.catalog import Catalog, CatalogEntry, Stray, footprint
from trunkline.tiers.disk.folder import LOCK_PATIENCE_SECONDS, DiskFolder
from trunkline.tiers.disk.index import LOG_BYTES, Index
from trunkline.tiers.disk.pins import PinChanges, PinId, PinRecord, PinTable, pin_id, undoing
from trunkline.tiers.disk.protection import PinProtection
from trunkline.tiers.fault_log import FaultLog
from trunkline.tiers.finite import FiniteCheck
from trunkline.tiers.interface import KvAccess
from trunkline.tiers.segments import (
    ID_BYTES,
    SEGMENT_TOKENS,
    DamagedPayloadError,
    Segment,
    decode,
    encode,
    owner_of,
    read_ids,
    trim,
)
from trunkline.tiers.stored_paths import SegmentMatch, StoredPaths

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
        finite: FiniteCheck | None = None,
        tenants: int = 1,
    ) -> None:
        """Without `finite`, a prefill in progress is not saved."""
        self.catalog = Catalog()
        self.paths = StoredPaths(self.catalog, fingerprint, checkpoint_tokens)
        self.has_found_pins = False  # set whenever the index has been read
        self._folder = DiskFolder(folder)
        self._index = Index(self._folder.path)
        self._max_bytes = max_bytes - min(LOG_BYTES, max_bytes // 4)
        self._fingerprint = fingerprint
        self._kv = kv
        self._log = log
        self._finite = finite
        self._pins = PinTable({fingerprint})
        self._unwritten_pins: dict[PinId, PinRecord] = {}  # these overrule the index's older ones
        full_segment = Segment.under(b"", 0, bytes(ID_BYTES * SEGMENT_TOKENS))
        segment_bytes = footprint(sum(map(len, encode(full_segment, kv.empty(SEGMENT_TOKENS)))))
        self._protection = PinProtection(self.catalog, self.paths, segment_bytes, self._max_bytes, tenants)
        self._owed_erases: dict[bytes, Sequence[KeptPrefix]] = {}  # what each owner keeps
        self._index_is_read = False
        self._in_sync = False

    @property
    def is_healthy(self) -> bool:
        """False while there is something for `repair` to try again."""
        return self._in_sync and not self._owed_erases

    @property
    def _limit_bytes(self) -> int:
        """For the segments."""
        return self._max_bytes - self._protection.index_bytes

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

    def save(self, job: Save, may_go_on: Callable[[], bool] = lambda: True) -> bool:
        """`may_go_on` is asked before each piece of work, and may take its time. True if all is stored."""
        if self._needs_repair(job.namespace, job.tokens):
            if not may_go_on():
                return False
            self.repair()
        lacking, last_written = self._lacks(job.namespace, job.tokens), None
        kv_tokens = len(job.tokens) - self.paths.checkpoint_tokens * (job.tokens[-1] == CHECKPOINT)
        finite = self._finite if job.in_progress else None
        if job.in_progress and not (finite and self._has_finite_checkpoint(job, kv_tokens, finite)):
            return False
        for segment in lacking:
            if not may_go_on():
                break
            if not self.catalog.covering(segment):  # or a pin has overtaken this save, and stored it
                state = self._read_state(job, segment)
                if finite and not finite.kv([pool[: max(0, kv_tokens - segment.start)] for pool in state]):
                    break
                if not self._put(job.namespace.tenant, segment, state):
                    break
            last_written = segment
        if last_written is not None:
            self.catalog.touch(last_written.key)
            self._commit()
        return not lacking or last_written is lacking[-1]

    def stored_pins(self) -> list[StoredPin]:
        return self._pins.stored_pins(self._fingerprint)

    def check_room(self, job: CheckRoom) -> WriteResult:
        self._read_folder()
        problem = self._protection.why_no_room(pin_id(self._fingerprint, key_of_pin(job.pin)), job.pin)
        return WriteResult(job, problem, is_full=problem is not None)

    def change_pin(self, job: ChangePin) -> WriteResult:
        """If this raises or refuses, the pins are as they were."""
        self._read_folder()
        if job.pin and job.state and (room := self.check_room(CheckRoom(job.pin))).refusal:
            return room._replace(job=job)
        changes = self._pins.changes_for(job, self._fingerprint)
        before = {key: self._pins[key] for key in changes}
        try:
            if job.state:
                self._protection.update(changes)  # first, since the new state may need the old one's room
                if not self.save(job.state):
                    return WriteResult(job, "the disk is full", is_full=True)
            if changes or self._unwritten_pins:
                self._write_pins(changes)
        finally:
            self._protection.update({key: self._pins[key] for key in changes})
        removed = [] if job.pin else [pin for pin, _ in before.values() if pin]
        return WriteResult(job, removed=removed, undo=undoing(job, before, self._fingerprint))

    def record_pins(self, job: RecordPins) -> None:
        """If this raises, a later `repair` writes them."""
        changes = {}
        for key, pin in job.pins.items():
            old = self._pins[stored_key := pin_id(self._fingerprint, key)]
            if (new := PinRecord(pin, job.stamps.get(key, old.stamp))) != old or not self._index_is_read:
                changes[stored_key] = new
        if changes:
            self._pins.update(changes)
            self._unwritten_pins |= changes
            self._protection.update(changes)
            self._read_folder()
            self._write_pins({})

    def erase(self, job: Erase) -> None:
        """If this raises, the tenant's state is not used until a later `repair` has erased it."""
        self._owed_erases[owner := owner_of(job.tenant)] = job.keep
        self.repair()
        if owner in self._owed_erases:
            raise OSError("a file that a pin ends in cannot be cut down to the pin's tokens")

    @contextmanager
    def visiting(self, folder: Path, *, shares_pins: bool) -> Iterator["DiskStore"]:
        """Another folder's store. If an engine has that folder, the block ends at its first use.

        A folder that `shares_pins` first gets our pin changes.
        """
        self._read_folder()
        idle = DiskStore(
            folder, sys.maxsize, self._fingerprint, self._kv, self._log, self.paths.checkpoint_tokens
        )
        idle._pins = self._pins.without_unstamped() if shares_pins else PinTable()
        try:
            with suppress(StartupError):
                yield idle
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

    def _read_state(self, job: Save, segment: Segment) -> list[Tensor]:
        on_device = len(job.device_slots)
        host_slots = job.host_slots[max(segment.start - on_device, 0) : max(segment.end - on_device, 0)]
        return self._kv.read(job.device_slots[segment.start : segment.end], host_slots)

    def _has_finite_checkpoint(self, job: Save, kv_tokens: int, finite: FiniteCheck) -> bool:
        """True also if it has none."""
        slots = job.device_slots[kv_tokens:]
        return not len(slots) or finite.checkpoint(self._kv.read(slots, job.host_slots))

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

    def _write_pins(self, changes: PinChanges) -> None:
        was_in_sync, self._in_sync = self._in_sync, False
        try:
            self._index.update_pins({**self._unwritten_pins, **changes})
        except _FAULTS:
            self._index.rewrite(self.catalog.entries(), self._pins.updated(changes))
        self._pins.update(changes)
        self._unwritten_pins, self._in_sync = {}, was_in_sync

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
        if contents.entries and self._fingerprint in self._pins.models - contents.pins.models:
            pins = len(list(contents.pins))
            cause = f"{len(contents.entries)} segments and {pins} named pins stay for them, unused"
            self._log.report("what is stored was computed with other weights or another dtype", cause)
        self._owed_erases = {owner: [] for owner in self._folder.erase_marks()} | self._owed_erases
        self.catalog.restore(contents.entries)
        self._take_in_strays()
        found, unwritten = contents.pins, self._unwritten_pins.items()
        self._unwritten_pins = {key: ours for key, ours in unwritten if ours.stamp >= found[key].stamp}
        self._pins = self._pins.merged(found).updated(self._unwritten_pins)
        self._protection.clear()
        self._protection.update(self._pins.records)
        if not self.catalog.shrink(self._limit_bytes):
            self._log.report(
                "--disk-cache-size is below the named pins' state", "some will be computed again"
            )
            self._protection.shrink_anyway(self._pins.records, self._limit_bytes)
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
