"""What a batch job has done, in SQLite: a commit survives any kill, and memory stays flat."""

import json
import pickle
import re
import sqlite3
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from os import fsdecode, fsencode
from pathlib import Path

from extract.base.errors import CaptionerError
from extract.base.formats import Format, Json
from extract.store.origins import Version
from pipelines.captioning.batch.items import Item, Outcome
from pipelines.captioning.engines.interface import OTHER_FILES

_NEW, _TO_RETRY, _DONE = range(3)

_SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE outcomes (
    name BLOB PRIMARY KEY, path BLOB UNIQUE,
    size INTEGER, stamp INTEGER, digest TEXT, entry TEXT, cause TEXT,
    row_name BLOB, row_digest TEXT, row_text TEXT
);
"""
# This call's images. The table is never in the file, so only our own pickles are read.
_NAMED = """
CREATE TEMP TABLE named (
    position INTEGER PRIMARY KEY, name BLOB UNIQUE, path BLOB UNIQUE, state INTEGER, item BLOB
)
"""
_FINGERPRINT = "SELECT value FROM facts WHERE name = 'fingerprint'"
_NOTE_FINGERPRINT = "REPLACE INTO facts VALUES ('fingerprint', ?)"
_FIND = """
SELECT item, state, size, stamp, digest, entry, cause, row_text, row_digest
FROM named JOIN outcomes USING (name) WHERE name = ?
"""


def _to_version_2(database: sqlite3.Connection) -> sqlite3.Connection:
    """Version 1 knew no rows, and of a run only the weights. Its times are stamps that fit none."""
    database.execute("ALTER TABLE outcomes RENAME mtime_ns TO stamp")
    for column in ("row_name BLOB", "row_digest TEXT", "row_text TEXT"):
        database.execute(f"ALTER TABLE outcomes ADD {column}")
    database.execute("UPDATE outcomes SET row_name = name")
    if row := database.execute(_FINGERPRINT).fetchone():
        text = re.sub(r"Graphs\(.*?decode=(\{.*?\}), views=.*\)", r"\1", row[0])
        known = json.loads(text.replace('"--preset": "None"', '"--preset": ""'))
        database.execute(_NOTE_FINGERPRINT, [json.dumps(known | {OTHER_FILES: None})])
    return database


JOURNAL = Format("captioner-journal", [_to_version_2], "remove it, to caption all again")


def journal_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.journal")


@contextmanager
def open_database(path: Path | None, format: Format, schema: str) -> Iterator[sqlite3.Connection]:
    """In today's version, which is SQLite's `user_version`. With no `path`, it is temporary."""
    try:
        with closing(sqlite3.connect(path or "")) as database:
            database.execute("PRAGMA trusted_schema = OFF")
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) != format.version:
                with database:
                    database.executescript("BEGIN;" + schema * (not version))
                    format.upgraded(database, version or format.version, path or Path())
                    database.execute(f"PRAGMA user_version = {format.version}")
            yield database
    except sqlite3.Error as error:
        damaged = type(error) is sqlite3.DatabaseError
        advice = format.remedy if damaged else "what it has saved is intact"
        raise CaptionerError(f"{path or 'a temporary file'}: {error}; {advice}") from error


@contextmanager
def open_journal(out: Path | None, fingerprint: Json) -> Iterator["Journal"]:
    with open_database(out and journal_path(out), JOURNAL, _SCHEMA) as database:
        yield Journal(database, fingerprint if out else {})


class Journal:
    def __init__(self, database: sqlite3.Connection, fingerprint: Json) -> None:
        """Work that has another `fingerprint` goes only when some new is saved."""
        database.execute(_NAMED)
        row = database.execute(_FINGERPRINT).fetchone()
        earlier = json.loads(row[0]) if row else {}  # None is what was not recorded
        self.database, self._fingerprint, self.is_new = database, fingerprint, not earlier
        self.differing = [
            key
            for key in earlier | fingerprint
            if earlier.get(key, "") not in (None, fingerprint.get(key, ""))
        ]
        if None in earlier.values() and not self.differing:
            with database:
                database.execute(_NOTE_FINGERPRINT, [json.dumps(fingerprint)])

    def take(self, items: Iterable[Item], is_unfinished: Callable[[Item], bool]) -> None:
        """Note which images this call is about, each once, and which of them are yet to do."""
        with self.database as database:
            for item in items:
                name, path = fsencode(item.name), fsencode(item.path)
                if database.execute("SELECT 1 FROM named WHERE path = ?", [path]).fetchone():
                    continue
                # The same file may have been named in another way.
                database.execute("UPDATE OR IGNORE outcomes SET name=? WHERE path=?", [name, path])
                state = _NEW if self.differing or is_unfinished(item) else self._state(item)
                values = item.position, name, path, state, pickle.dumps(item)
                database.execute("INSERT OR IGNORE INTO named VALUES (?, ?, ?, ?, ?)", values)

    def _state(self, item: Item) -> int:
        query = "SELECT size, stamp, digest, cause FROM outcomes WHERE name = ?"
        if not (row := self.database.execute(query, [name := fsencode(item.name)]).fetchone()):
            return _NEW
        if row[3]:
            return _TO_RETRY
        now = item.version(known := Version(*row[:3]))
        if not now.digest or now.digest != known.digest:
            return _NEW
        if now != known:  # a copy, which need not be read next time
            update = "UPDATE OR REPLACE outcomes SET path = ?, stamp = ? WHERE name = ?"
            self.database.execute(update, [fsencode(item.path), now.stamp, name])
        return _DONE

    def counts(self) -> tuple[int, int]:
        """Images that are named, and those of them to do."""
        query = "SELECT count(*), count(nullif(state, ?)) FROM named"
        return self.database.execute(query, [_DONE]).fetchone()

    def jobs(self, size: int) -> Iterator[list[Item]]:
        """Jobs are saved whole, and retries are kept apart, so a resumed call has the very batches
        of an undisturbed one. The last bits of a probability depend on the batch."""
        for state in (_NEW, _TO_RETRY):
            query = "SELECT item FROM named WHERE state = ? ORDER BY position"
            rows = self.database.execute(query, [state])
            while items := [pickle.loads(item) for (item,) in islice(rows, size)]:
                yield items

    def save(self, outcomes: Iterable[Outcome]) -> None:
        with self.database as database:
            if self.differing:
                database.execute("UPDATE outcomes SET stamp = 0, digest = '', cause = NULL")
                database.execute(_NOTE_FINGERPRINT, [json.dumps(self._fingerprint)])
            for outcome in outcomes:
                self.put(outcome)
        self.differing = []

    def put(self, outcome: Outcome) -> None:
        """The caller commits."""
        item, version, entry, cause, *_ = outcome
        name = fsencode(item.name)
        self.database.execute("INSERT OR IGNORE INTO outcomes (name) VALUES (?)", [name])
        self.database.execute(
            "UPDATE OR REPLACE outcomes "
            "SET (path, size, stamp, digest, entry, cause) = (?, ?, ?, ?, ?, ?) WHERE name = ?",
            [fsencode(item.path), *version, entry and json.dumps(entry), cause, name],
        )

    def find(self, name: str) -> Outcome | None:
        """If it is named, and has one."""
        if not (row := self.database.execute(_FIND, [fsencode(name)]).fetchone()):
            return None
        item, state, *version, entry, cause, text, digest = row
        item, entry = pickle.loads(item), entry and json.loads(entry)
        return Outcome(item, Version(*version), entry, cause, state == _DONE, text, digest)

    def saved(self, but: Container[str | None] = ()) -> Iterator[Outcome]:
        """All such, in their order."""
        rows = self.database.execute("SELECT name FROM named ORDER BY position")
        names = (fsdecode(name) for (name,) in rows)
        return filter(None, (self.find(name) for name in names if name not in but))

    def names(self) -> Iterator[tuple[str, str]]:
        """Of each image that is named or has a row: its name in the file, and its name now."""
        rows = self.database.execute(
            "SELECT coalesce(row_name, name), name FROM named LEFT JOIN outcomes USING (name) "
            "UNION SELECT row_name, name FROM outcomes WHERE row_name NOT NULL"
        )
        return ((fsdecode(shown), fsdecode(name)) for shown, name in rows)

    def note_row(self, name: str, digest: str | None, text: str | None) -> None:
        """No `digest` means no row. The caller commits."""
        query = "UPDATE outcomes SET (row_name, row_digest, row_text) = (?, ?, ?) WHERE name = ?"
        shown = None if digest is None else fsencode(name)
        self.database.execute(query, [shown, digest, text, fsencode(name)])
