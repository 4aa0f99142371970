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
from trunkline.tiers.disk.catalog import CatalogEntry
from trunkline.tiers.disk.folder import private_opener, sync
from trunkline.tiers.disk.pins import PinChanges, PinId, PinRecord, PinTable, pin_id
from trunkline.tiers.segments import Segment

LOG_BYTES = 2**18  # about the most that the write-ahead log takes

# SQLite does not notice a flipped bit inside a value, so each row ends in a checksum.
_SCHEMA = """
CREATE TABLE segments (key PRIMARY KEY, parent, start, ids, owner, file_bytes, used, checksum);
CREATE TABLE fingerprints (fingerprint, checksum);
CREATE TABLE pins (fingerprint, description, ids, checksum);
CREATE TABLE pin_details (name PRIMARY KEY, keep, content, checksum);
CREATE TABLE stamps (name PRIMARY KEY, stamp, is_pinned, checksum);
"""
_PUT_SEGMENT = "INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_PUT_PIN = "INSERT INTO pins VALUES (?, ?, ?, ?)"
_PUT_DETAILS = "INSERT INTO pin_details VALUES (?, ?, ?, ?)"
_PUT_STAMP = "INSERT INTO stamps VALUES (?, ?, ?, ?)"
# Any other error, such as a lock, a lack of memory or of descriptors, says nothing about the file.
_DAMAGE_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG}


@dataclass(slots=True)
class IndexContents:
    entries: list[CatalogEntry] = field(default_factory=list)
    pins: PinTable = field(default_factory=PinTable)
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
        self._pin_rows: dict[PinId, int] = {}  # their row ids, since that table has no other key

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
        self.close()
        self._draft.unlink(missing_ok=True)
        os.close(private_opener(self._draft, os.O_CREAT | os.O_WRONLY))  # SQLite's log copies this mode
        try:
            with closing(_connect(self._draft)) as connection, connection:
                connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;" + _SCHEMA)
                connection.executemany("INSERT INTO fingerprints VALUES (?, ?)", map(_row, table.models))
                pin_rows = _insert_pins(connection, table.records)
                connection.executemany(_PUT_SEGMENT, map(_segment_row, entries))
            sync(self._draft)
            self._draft.replace(self._successor)
        finally:
            self._draft.unlink(missing_ok=True)
        sync(self._path.parent)
        self._pin_rows = pin_rows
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

    def update_pins(self, changes: PinChanges) -> None:
        """Once this returns, they outlast a power cut."""
        with self._transaction("FULL") as connection:
            for key in changes:
                connection.execute("DELETE FROM pins WHERE rowid = ?", [self._pin_rows.get(key)])
                connection.execute("DELETE FROM pin_details WHERE name = ?", [_row_name(key)])
                connection.execute("DELETE FROM stamps WHERE name = ?", [_row_name(key)])
            pin_rows = _insert_pins(connection, changes)
        for key in changes:
            self._pin_rows.pop(key, None)
        self._pin_rows |= pin_rows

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
        _read_pins(connection, contents)
        for *segment, owner, file_bytes, used in _valid_rows(connection, "segments", contents):
            contents.entries.append(CatalogEntry(Segment(*segment), owner, file_bytes, used))
    return contents


def _read_pins(connection: sqlite3.Connection, contents: IndexContents) -> None:
    def rows_by_name(name: str) -> dict[PinId, list[Any]]:
        """An index of an earlier release may lack the table."""
        exists = connection.execute(f"PRAGMA table_info({name})").fetchall()
        rows = _valid_rows(connection, name, contents) if exists else []
        return {_read_row_name(key): values for key, *values in rows}

    table, details = contents.pins, rows_by_name("pin_details")
    table.models |= {model for (model,) in _valid_rows(connection, "fingerprints", contents)}
    for model, description, ids in _valid_rows(connection, "pins", contents):
        namespace, name, ttl = json.loads(description)
        key = pin_id(model, (namespace[0], name))
        pin = NamedPin(Namespace(*namespace), name, array("i", ids), ttl, *details.get(key, ()))
        table.records[key] = PinRecord(pin)
        table.models.add(model)
    for key, (stamp, is_pinned) in rows_by_name("stamps").items():
        if is_pinned == (key in table.records):  # a pin's lost row must not be taken for its removal
            table.records[key] = PinRecord(table[key].pin, stamp)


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


def _row(*values: object) -> tuple[object, ...]:
    return (*values, _checksum(values))


def _segment_row(entry: CatalogEntry) -> tuple[object, ...]:
    return _row(*entry.segment, entry.owner, entry.file_bytes, entry.used)


def _insert_pins(connection: sqlite3.Connection, records: PinChanges) -> dict[PinId, int]:
    """Returns the ids of the new rows in `pins`."""
    row_ids = {}
    for key, (pin, stamp) in records.items():
        if pin:
            row = _row(key.model, json.dumps([pin.namespace, pin.name, pin.ttl]), pin.tokens.tobytes())
            row_ids[key] = connection.execute(_PUT_PIN, row).lastrowid or 0
            connection.execute(_PUT_DETAILS, _row(_row_name(key), pin.keep, pin.content))
        if stamp:
            connection.execute(_PUT_STAMP, _row(_row_name(key), stamp, int(pin is not None)))
    return row_ids


def _row_name(key: PinId) -> str:
    return json.dumps([key.model.hex(), key.tenant, key.name_hash.decode()])


def _read_row_name(name: str) -> PinId:
    model, tenant, name_hash = json.loads(name)
    return PinId(bytes.fromhex(model), tenant, name_hash.encode())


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
