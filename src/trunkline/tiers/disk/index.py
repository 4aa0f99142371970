"""The catalog and the named pins as SQLite keeps them between runs."""

import json
import os
import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from trunkline.records import NamedPin, Namespace
from trunkline.tier_jobs import key_of_pin
from trunkline.tiers.disk.catalog import CatalogEntry
from trunkline.tiers.disk.folder import private_opener, sync
from trunkline.tiers.disk.pins import PinTable, StampKey
from trunkline.tiers.segments import Segment

LOG_BYTES = 2**18  # about the most that the write-ahead log takes

# SQLite does not notice a flipped bit inside a value, so each row ends in a checksum.
_SCHEMA = """
CREATE TABLE segments (key PRIMARY KEY, parent, start, ids, owner, file_bytes, used, checksum);
CREATE TABLE fingerprints (fingerprint, checksum);
CREATE TABLE pins (fingerprint, description, ids, checksum);
CREATE TABLE stamps (name PRIMARY KEY, stamp, is_pinned, checksum);
"""
_PUT_SEGMENT = "INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_PUT_PIN = "INSERT INTO pins VALUES (?, ?, ?, ?)"
_PUT_STAMP = "INSERT OR REPLACE INTO stamps VALUES (?, ?, ?, ?)"
# Any other error, such as a lock, a lack of memory or of descriptors, says nothing about the file.
_DAMAGE_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG}


@dataclass(slots=True)
class IndexContents:
    entries: list[CatalogEntry] = field(default_factory=list)
    pins: PinTable = field(default_factory=PinTable)  # with an entry for each fingerprint that has been used
    damage: str | None = None  # why some or all of the rows are missing


class Index:
    """For one thread at a time, in the process that has locked the folder. `rewrite` opens it for updates.

    Another program's lock on the file stops nothing: `read` takes no lock, and `rewrite` makes a new file.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "index.sqlite"
        self._draft = folder / "index.partial"
        self._successor = folder / "index.next"  # a complete draft, which overrules the index and its log
        self._damaged = folder / "index.damaged"
        self._is_damaged = False
        self._connection: sqlite3.Connection | None = None
        self._last_seen: tuple[int, ...] = ()
        self._written_stamps: dict[StampKey, tuple[int, bool]] = {}

    def read(self) -> IndexContents:
        """The rows that are intact. Raises if the file cannot be read now, which is not damage."""
        self.close()
        path = self._successor if self._successor.exists() else self._path
        contents = _read(path) if path.exists() else IndexContents()
        if contents.damage is not None:
            # SQLite reports an I/O error as corruption, so the bytes must be readable and fail again.
            for file in filter(Path.exists, [path, _log_of(path)]):
                file.read_bytes()
            contents = _read(path)
        self._is_damaged = contents.damage is not None
        return contents

    def rewrite(self, entries: list[CatalogEntry], table: PinTable) -> None:
        """Swaps in a new file, so that neither damage nor a trace of a removed row survives."""
        stamps = _stamps_of(table)
        self.close()
        self._draft.unlink(missing_ok=True)
        os.close(private_opener(self._draft, os.O_CREAT | os.O_WRONLY))  # SQLite's log copies this mode
        try:
            with closing(_connect(self._draft)) as connection, connection:
                connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;" + _SCHEMA)
                fingerprints = [(fingerprint, _checksum((fingerprint,))) for fingerprint in table.by_model]
                connection.executemany("INSERT INTO fingerprints VALUES (?, ?)", fingerprints)
                connection.executemany(_PUT_PIN, _pin_rows(table))
                connection.executemany(_PUT_STAMP, map(_stamp_row, stamps.items()))
                connection.executemany(_PUT_SEGMENT, map(_segment_row, entries))
            sync(self._draft)
            self._draft.replace(self._successor)
        finally:
            self._draft.unlink(missing_ok=True)
        sync(self._path.parent)
        self._written_stamps = stamps
        with suppress(OSError, sqlite3.Error):  # it is stored; the next update fails, and leads back here
            self._install_successor()
            self._open()

    def remove_copies(self) -> None:
        """Removes the old files that a `rewrite` may leave, since they hold an erased tenant's ids."""
        if self._successor.exists():
            self._install_successor()
        for path in (self._damaged, _log_of(self._damaged)):
            path.unlink(missing_ok=True)

    def update(self, changes: dict[bytes, CatalogEntry | None]) -> None:
        with self._transaction("NORMAL") as connection:
            for key, entry in changes.items():
                if entry is None:
                    connection.execute("DELETE FROM segments WHERE key = ?", [key])
                else:
                    connection.execute(_PUT_SEGMENT, _segment_row(entry))

    def replace_pins(self, table: PinTable) -> None:
        """Once this returns, they outlast a power cut."""
        stamps, written = _stamps_of(table), self._written_stamps
        with self._transaction("FULL") as connection:
            connection.execute("DELETE FROM pins")
            connection.executemany(_PUT_PIN, _pin_rows(table))
            for key in written.keys() - stamps.keys():
                connection.execute("DELETE FROM stamps WHERE name = ?", [_stamp_name(key)])
            connection.executemany(_PUT_STAMP, map(_stamp_row, stamps.items() - written.items()))
        self._written_stamps = stamps

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _install_successor(self) -> None:
        if self._is_damaged:  # kept, since other tools may get more out of it
            for path, aside in [(self._path, self._damaged), (_log_of(self._path), _log_of(self._damaged))]:
                with suppress(FileNotFoundError):
                    path.replace(aside)
            self._is_damaged = False
        for path in (_log_of(self._path), Path(f"{self._path}-shm"), Path(f"{self._path}-journal")):
            path.unlink(missing_ok=True)
        self._successor.replace(self._path)
        sync(self._path.parent)

    def _open(self) -> None:
        connection = _connect(self._path)
        try:
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 48; BEGIN IMMEDIATE; COMMIT;"
            )
            self._last_seen = self._look()
        except BaseException:
            connection.close()
            raise
        self._connection = connection

    @contextmanager
    def _transaction(self, synchronous: str) -> Iterator[sqlite3.Connection]:
        # SQLite would go on writing to a file that has been removed or overwritten, and report success.
        if self._connection is None or self._look() != self._last_seen:
            raise sqlite3.OperationalError("the index is not open, or another program has changed it")
        self._connection.execute(f"PRAGMA synchronous = {synchronous}")
        with self._connection:
            yield self._connection
        self._last_seen = self._look()

    def _look(self) -> tuple[int, ...]:
        files = self._path.stat(), _log_of(self._path).stat()
        return tuple(fact for file in files for fact in (file.st_ino, file.st_size, file.st_mtime_ns))


def _log_of(path: Path) -> Path:
    return Path(f"{path}-wal")


def _connect(target: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(target, timeout=0, check_same_thread=False, uri=True)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # does without a shared-memory file
    return connection


def _read(path: Path) -> IndexContents:
    contents = IndexContents()
    # Neither takes a lock or writes. Only the first reads a log, and it would create one.
    options = "mode=ro&vfs=unix-none" if _log_of(path).exists() else "immutable=1"
    with _noting_damage(contents), closing(_connect(f"{path.as_uri()}?{options}")) as connection:
        connection.text_factory = lambda text: text.decode(errors="replace")
        connection.execute("PRAGMA writable_schema = ON")  # or SQLite refuses all of a truncated file
        pins = contents.pins.by_model
        pins |= {row[0]: {} for row in _valid_rows(connection, "fingerprints", contents)}
        for fingerprint, description, ids in _valid_rows(connection, "pins", contents):
            namespace, name, ttl = json.loads(description)
            pin = NamedPin(Namespace(*namespace), name, array("i", ids), ttl)
            pins.setdefault(fingerprint, {})[key_of_pin(pin)] = pin
        for *segment, owner, file_bytes, used in _valid_rows(connection, "segments", contents):
            contents.entries.append(CatalogEntry(Segment(*segment), owner, file_bytes, used))
        if connection.execute("PRAGMA table_info(stamps)").fetchall():  # the first release has no such table
            pinned = contents.pins.by_stamp_key()
            for name, stamp, is_pinned in _valid_rows(connection, "stamps", contents):
                model, tenant, name_hash = json.loads(name)
                key = StampKey(bytes.fromhex(model), tenant, name_hash.encode())
                if is_pinned == (key in pinned):  # a pin's lost row must not be taken for its removal
                    contents.pins.stamps[key] = stamp
    return contents


@contextmanager
def _noting_damage(contents: IndexContents) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:  # SQLite's message may quote damaged bytes
        contents.damage = str(error)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGE_CODES:
            raise
        contents.damage = str(error)


def _checksum(values: tuple[object, ...]) -> bytes:
    return xxhash.xxh3_64_digest(repr(values).encode())


def _segment_row(entry: CatalogEntry) -> tuple[object, ...]:
    values = (*entry.segment, entry.owner, entry.file_bytes, entry.used)
    return (*values, _checksum(values))


def _pin_rows(table: PinTable) -> Iterator[tuple[object, ...]]:
    for fingerprint, pin in table:
        values = (fingerprint, json.dumps([pin.namespace, pin.name, pin.ttl]), pin.tokens.tobytes())
        yield (*values, _checksum(values))


def _stamps_of(table: PinTable) -> dict[StampKey, tuple[int, bool]]:
    pinned = table.by_stamp_key()
    return {key: (stamp, key in pinned) for key, stamp in table.stamps.items()}


def _stamp_name(key: StampKey) -> str:
    return json.dumps([key.model.hex(), key.tenant, key.name_hash.decode()])


def _stamp_row(item: tuple[StampKey, tuple[int, bool]]) -> tuple[object, ...]:
    key, (stamp, is_pinned) = item
    values = (_stamp_name(key), stamp, int(is_pinned))
    return (*values, _checksum(values))


def _valid_rows(connection: sqlite3.Connection, table: str, contents: IndexContents) -> list[tuple[Any, ...]]:
    """A broken page ends a scan, so the rows behind it are then read from the other end."""
    rows: dict[tuple[Any, ...], None] = {}
    for order in ("ASC", "DESC"):
        with _noting_damage(contents):
            for row in connection.execute(f"SELECT * FROM {table} ORDER BY rowid {order}"):
                if row[-1] == _checksum(row[:-1]):
                    rows[row[:-1]] = None
                else:
                    contents.damage = "a row fails its checksum"
            break
    return list(rows)
