"""The catalog and the named pins as SQLite keeps them between runs."""

import json
import os
import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from trunkline.records import NamedPin, Namespace
from trunkline.tiers.catalog import Entry
from trunkline.tiers.disk_folder import private_opener
from trunkline.tiers.segments import Segment

LOG_BYTES = 2**18  # about the most that the write-ahead log takes

# SQLite does not notice a flipped bit inside a value, so each row ends in a checksum.
_SCHEMA = """
CREATE TABLE segments (key PRIMARY KEY, parent, start, ids, owner, file_bytes, used, checksum);
CREATE TABLE fingerprints (fingerprint, checksum);
CREATE TABLE pins (fingerprint, description, ids, checksum);
"""
_PUT_SEGMENT = "INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_PUT_PIN = "INSERT INTO pins VALUES (?, ?, ?, ?)"


@dataclass(slots=True)
class Contents:
    entries: list[Entry] = field(default_factory=list)
    pins: dict[bytes, list[NamedPin]] = field(default_factory=dict)  # for each fingerprint that has been used
    damage: str | None = None  # why some or all of the rows are missing


class Index:
    """For one thread at a time. `rewrite` opens it for updates."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "index.sqlite"
        self._draft = folder / "index.partial"
        self._connection: sqlite3.Connection | None = None

    def read(self) -> Contents:
        """Whatever rows are sound."""
        contents = Contents()
        if not self._path.exists():
            return contents
        try:
            with closing(_connect(self._path)) as connection:
                contents.pins = {row[0]: [] for row in _sound_rows(connection, "fingerprints", contents)}
                for fingerprint, description, ids in _sound_rows(connection, "pins", contents):
                    namespace, name, ttl = json.loads(description)
                    pin = NamedPin(Namespace(*namespace), name, array("i", ids), ttl)
                    contents.pins.setdefault(fingerprint, []).append(pin)
                for *segment, owner, file_bytes, used in _sound_rows(connection, "segments", contents):
                    contents.entries.append(Entry(Segment(*segment), owner, file_bytes, used))
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote damaged bytes
            contents.damage = str(error)
        return contents

    def rewrite(self, entries: list[Entry], pins: dict[bytes, list[NamedPin]]) -> None:
        """Swaps in a new file, so that neither damage nor a trace of a removed row survives."""
        self.close()
        self._draft.unlink(missing_ok=True)
        os.close(private_opener(self._draft, os.O_CREAT | os.O_WRONLY))  # SQLite's log copies this mode
        try:
            with closing(_connect(self._draft)) as connection, connection:
                connection.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
                fingerprints = [(fingerprint, _checksum((fingerprint,))) for fingerprint in pins]
                connection.executemany("INSERT INTO fingerprints VALUES (?, ?)", fingerprints)
                connection.executemany(_PUT_PIN, _pin_rows(pins))
                connection.executemany(_PUT_SEGMENT, map(_segment_row, entries))
            Path(f"{self._path}-wal").unlink(missing_ok=True)
            self._draft.replace(self._path)
        finally:
            self._draft.unlink(missing_ok=True)
        self._connection = _connect(self._path)
        self._connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 48;"
        )

    def update(self, changes: dict[bytes, Entry | None]) -> None:
        assert self._connection is not None
        with self._connection as connection:
            for key, entry in changes.items():
                if entry is None:
                    connection.execute("DELETE FROM segments WHERE key = ?", [key])
                else:
                    connection.execute(_PUT_SEGMENT, _segment_row(entry))

    def replace_pins(self, pins: dict[bytes, list[NamedPin]]) -> None:
        assert self._connection is not None
        with self._connection as connection:
            connection.execute("DELETE FROM pins")
            connection.executemany(_PUT_PIN, _pin_rows(pins))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # does without a shared-memory file
    return connection


def _checksum(values: tuple[object, ...]) -> bytes:
    return xxhash.xxh3_64_digest(repr(values).encode())


def _segment_row(entry: Entry) -> tuple[object, ...]:
    values = (*entry.segment, entry.owner, entry.file_bytes, entry.used)
    return (*values, _checksum(values))


def _pin_rows(pins: dict[bytes, list[NamedPin]]) -> Iterator[tuple[object, ...]]:
    for fingerprint, models_pins in pins.items():
        for pin in models_pins:
            values = (fingerprint, json.dumps([pin.namespace, pin.name, pin.ttl]), pin.tokens.tobytes())
            yield (*values, _checksum(values))


def _sound_rows(connection: sqlite3.Connection, table: str, contents: Contents) -> Iterator[tuple[Any, ...]]:
    for row in connection.execute(f"SELECT * FROM {table}"):
        if row[-1] == _checksum(row[:-1]):
            yield row[:-1]
        else:
            contents.damage = "a row fails its checksum"
