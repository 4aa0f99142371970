"""What is known of each line, in a temporary SQLite database, so that memory does not grow with the files."""

import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from trunkline.batch.input_file import Place
from trunkline.batch.lines import BatchFileError
from trunkline.batch.results import EarlierResult
from trunkline.records import Tokens, common_length

_SCHEMA = """
PRAGMA journal_mode = OFF;
-- What earlier runs wrote. Here `number` is a line of the output.
CREATE TABLE answers (custom_id TEXT PRIMARY KEY, number INTEGER, digest TEXT);
CREATE TABLE failures (number INTEGER PRIMARY KEY, custom_id TEXT, result BLOB);
-- What this run has found. Here `number` is a line of the input.
CREATE TABLE ids (custom_id TEXT PRIMARY KEY, number INTEGER);
CREATE TABLE refusals (number INTEGER PRIMARY KEY, result BLOB);
CREATE TABLE places (number INTEGER PRIMARY KEY, offset INTEGER, size INTEGER, checksum BLOB, digest TEXT);
CREATE TABLE prompts (salt BLOB, tokens BLOB, number INTEGER, PRIMARY KEY (salt, tokens, number))
    WITHOUT ROWID;
"""
_TOKEN_BYTES = array("i").itemsize


class Answer(NamedTuple):
    number: int
    digest: str | None


class Worklist:
    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(_SCHEMA)
        self._run = database.execute

    def add_earlier(self, number: int, result: EarlierResult, text: bytes) -> None:
        if result.is_answer:
            self._run(
                "INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", (result.custom_id, number, result.digest)
            )
        else:
            self._run("INSERT INTO failures VALUES (?, ?, ?)", (number, result.custom_id, text))

    def answer_to(self, custom_id: str) -> Answer | None:
        row = self._run("SELECT number, digest FROM answers WHERE custom_id = ?", (custom_id,)).fetchone()
        return row and Answer(*row)

    def claim_id(self, custom_id: str, number: int) -> int:
        """Returns the number of the first line that has this id."""
        if self._run("INSERT OR IGNORE INTO ids VALUES (?, ?)", (custom_id, number)).rowcount:
            return number
        return int(self._run("SELECT number FROM ids WHERE custom_id = ?", (custom_id,)).fetchone()[0])

    def has_ids(self) -> bool:
        return self._exists("SELECT 1 FROM ids")

    def is_output_of_another_batch(self) -> bool:
        """Whether it has answers, and none of its results is for an id in the input."""
        return self._exists("SELECT 1 FROM answers") and not self._exists(
            "SELECT 1 FROM answers JOIN ids USING (custom_id) "
            "UNION ALL SELECT 1 FROM failures JOIN ids USING (custom_id)"
        )

    def refuse(self, number: int, result: bytes) -> None:
        self._run("INSERT INTO refusals VALUES (?, ?)", (number, result))

    def stale_failures(self) -> set[int]:
        """The output's lines that hold a failure of this input which this run has not repeated."""
        rows = self._run(
            "SELECT number FROM failures "
            "WHERE (custom_id IS NULL OR custom_id IN (SELECT custom_id FROM ids)) "
            "AND result NOT IN (SELECT result FROM refusals)"
        )
        return {number for (number,) in rows}

    def unwritten_refusals(self) -> Iterator[bytes]:
        query = (
            "SELECT result FROM refusals WHERE result NOT IN (SELECT result FROM failures) ORDER BY number"
        )
        return (result for (result,) in self._run(query))

    def add_place(self, place: Place) -> None:
        self._run("INSERT INTO places VALUES (?, ?, ?, ?, ?)", place)

    def places(self) -> Iterator[Place]:
        return map(Place._make, self._run("SELECT * FROM places ORDER BY number"))

    def place(self, number: int) -> Place:
        return Place(*self._run("SELECT * FROM places WHERE number = ?", (number,)).fetchone())

    def add_prompt(self, number: int, salt: str, tokens: Tokens) -> None:
        self._run("INSERT INTO prompts VALUES (?, ?, ?)", (salt.encode(), tokens.tobytes(), number))

    def sorted_prompts(self) -> Iterator[tuple[int, int]]:
        """Each line's number, and how many tokens it can reuse of the line before it.

        Sorted prompts are a depth-first walk of their trie: all that share a prefix come together.
        """
        last_salt, last_tokens = b"", b""
        for salt, tokens, number in self._run("SELECT * FROM prompts ORDER BY salt, tokens, number"):
            shared = common_length(last_tokens, tokens) if salt == last_salt else 0
            # A prompt's last token always runs, for its logits.
            yield number, min(shared, max(0, len(tokens) // _TOKEN_BYTES - 1))
            last_salt, last_tokens = salt, tokens

    def _exists(self, query: str) -> bool:
        return self._run(f"{query} LIMIT 1").fetchone() is not None


@contextmanager
def open_worklist() -> Iterator[Worklist]:
    """SQLite unlinks a nameless database as it makes it, so not even a kill leaves it behind."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Worklist(database)
    except sqlite3.OperationalError as error:
        raise BatchFileError(
            f"cannot write the temporary file in which prompts are sorted ({error}): "
            "set TMPDIR to a folder with more room"
        ) from None
