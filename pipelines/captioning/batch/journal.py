"""What a batch job has done, in SQLite: a commit survives any kill, and memory stays flat."""

import json
import pickle
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from os import fsdecode, fsencode
from pathlib import Path

from extract.base.errors import CaptionerError
from extract.base.formats import Format, Json
from extract.base.outputs import OutputError
from extract.base.paths import sha256_of
from extract.store.origins import Version, locate
from pipelines.captioning.batch.items import NOT_NAMED, Item, Marks, Outcome
from pipelines.captioning.engines.interface import OTHER_FILES

UNEDITED = "unedited"  # in place of a row's digest: nothing is noted, but the whole file was ours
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
_NOTE_ROWS = "UPDATE outcomes SET row_digest = ifnull(?, digest) WHERE cause IS NULL"
_NAME = "INSERT OR IGNORE INTO named VALUES (?, ?, ?, ?, ?)"
_RENAME = "UPDATE OR IGNORE outcomes SET name = ?, path = ? WHERE path IN (?, ?)"
_UNKNOWN = "SELECT name, path, item FROM named WHERE name NOT IN (SELECT name FROM outcomes)"
_NOT_NAMED = """
SELECT iif(digest > '', digest, row_digest) AS known, path FROM outcomes
WHERE known > '' AND name NOT IN (SELECT name FROM named)
"""
_STATE = """
SELECT size, stamp, digest, path, cause, json_extract(entry, '$.figures')
FROM outcomes WHERE name = ?
"""
_FIND = """
SELECT item, state, size, stamp, digest, entry, cause, row_digest, ifnull(row_text, '[]')
FROM outcomes LEFT JOIN named USING (name) WHERE name = ?
"""


def _to_version_2(database: sqlite3.Connection) -> sqlite3.Connection:
    """Version 1 knew no rows, and of a run only the weights. Its times are stamps that fit none."""
    database.execute("ALTER TABLE outcomes RENAME mtime_ns TO stamp")
    for column in ("row_name BLOB", "row_digest TEXT", "row_text TEXT"):
        database.execute(f"ALTER TABLE outcomes ADD {column}")
    database.execute("UPDATE outcomes SET row_name = name")
    journal = Path(database.execute("PRAGMA database_list").fetchone()[2])
    out = journal.with_name(journal.stem[1:])
    for (written,) in database.execute("SELECT value FROM facts WHERE name = 'written'"):
        mark = UNEDITED if out.exists() and sha256_of(out) in written else None
        database.execute(_NOTE_ROWS, [mark])
    if row := database.execute(_FINGERPRINT).fetchone():
        text = re.sub(r"Graphs\(.*?decode=(\{.*?\}), views=.*\)", r"\1", row[0])
        known = json.loads(text.replace('"--preset": "None"', '"--preset": ""'))
        database.execute(_NOTE_FINGERPRINT, [json.dumps(known | {OTHER_FILES: None})])
    return database


JOURNAL = Format("captioner-journal", [_to_version_2], "remove it, to caption all again")


def journal_path(out: Path) -> Path:
    """Beside the file that a link leads to, unless the only one is beside the link."""
    paths = [path.with_name(f".{path.name}.journal") for path in (out.resolve(), out)]
    return max(paths, key=Path.exists)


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
        yield Journal(database, fingerprint if out else {}, (out or Path()).resolve().parent)


def written_rows(out: Path) -> Iterator[tuple[str, Path, Version, Json]]:
    """Of each image: its name in the file, its place, and its entry."""
    query = "SELECT ifnull(row_name, name), path, size, stamp, digest, entry FROM outcomes"
    with open_database(journal_path(out), JOURNAL, _SCHEMA) as database:
        folder = out.resolve().parent
        for name, path, *version, entry in database.execute(query):
            described = json.loads(entry or "{}")
            yield fsdecode(name), folder / fsdecode(path), Version(*version), described


class Journal:
    def __init__(self, database: sqlite3.Connection, fingerprint: Json, folder: Path) -> None:
        """Work that has another `fingerprint` goes only when some new is saved."""
        database.execute(_NAMED)
        self._folder = fsencode(folder / "_")[:-1]  # Paths within it are relative, so it can move.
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

    def take(self, items: Iterable[Item], is_unfinished: Callable[[Item, str], bool]) -> None:
        """Note which images this call is about, each once, and which of them are yet to do.

        An image is known by its file, or else by its name, or else, if it has moved, by its digest.
        """
        with self.database as database:
            for item in items:
                name, whole = fsencode(item.name), fsencode(item.path)
                path = whole.removeprefix(self._folder)
                if database.execute("SELECT 1 FROM named WHERE path = ?", [path]).fetchone():
                    continue
                database.execute(_RENAME, [name, path, path, whole])
                values = item.position, name, path, self._state(item, path, is_unfinished)
                database.execute(_NAME, [*values, pickle.dumps(item)])
            lost = defaultdict(list)
            for digest, path in database.execute(_NOT_NAMED):
                if not self._file(path):
                    lost[digest].append(path)
            for name, path, pickled in database.execute(_UNKNOWN).fetchall() if lost else ():
                if paths := lost.get((item := pickle.loads(pickled)).version().digest):
                    database.execute(_RENAME, [name, path, paths.pop(0), None])
                    state = self._state(item, path, is_unfinished)
                    database.execute("UPDATE named SET state = ? WHERE name = ?", [state, name])

    def _file(self, path: bytes) -> Path | None:
        return file if locate(file := Path(fsdecode(self._folder), fsdecode(path))) else None

    def _state(self, item: Item, path: bytes, is_unfinished: Callable[[Item, str], bool]) -> int:
        if not (row := self.database.execute(_STATE, [name := fsencode(item.name)]).fetchone()):
            return _NEW
        *version, before, cause, figures = row
        now, is_elsewhere = item.version(known := Version(*version)), path != before
        is_same = now.digest and now.digest == known.digest
        if is_elsewhere and not is_same and (other := self._file(before)):
            raise OutputError(
                f"{item.name}: the results have {other} under this name; "
                "name these images by their whole path, or name another --out"
            )
        if is_same and (is_elsewhere or now != known):  # a copy, which need not be read next time
            update = "UPDATE OR REPLACE outcomes SET path = ?, stamp = ? WHERE name = ?"
            self.database.execute(update, [path, now.stamp, name])
        if self.differing or is_unfinished(item, figures):
            return _NEW
        return _TO_RETRY if cause else _DONE if is_same else _NEW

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
        name, path = fsencode(item.name), fsencode(item.path).removeprefix(self._folder)
        self.database.execute("INSERT OR IGNORE INTO outcomes (name) VALUES (?)", [name])
        self.database.execute(
            "UPDATE OR REPLACE outcomes "
            "SET (path, size, stamp, digest, entry, cause) = (?, ?, ?, ?, ?, ?) WHERE name = ?",
            [path, *version, entry and json.dumps(entry), cause, name],
        )

    def find(self, name: str) -> Outcome | None:
        if not (row := self.database.execute(_FIND, [fsencode(name)]).fetchone()):
            return None
        item, state, *version, entry, cause, digest, marks = row
        item = pickle.loads(item) if item else Item(NOT_NAMED, name, None)
        entry, marks = entry and json.loads(entry), dict(json.loads(marks))
        return Outcome(item, Version(*version), entry, cause, state == _DONE, digest, marks)

    def saved(self, but: Container[str] = ()) -> Iterator[Outcome]:
        """Of the images that are named, in their order."""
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

    def note_row(self, name: str, digest: str | None, marks: Marks) -> None:
        """No `digest` means no row. The caller commits."""
        query = "UPDATE outcomes SET (row_name, row_digest, row_text) = (?, ?, ?) WHERE name = ?"
        shown = None if digest is None else fsencode(name)
        self.database.execute(query, [shown, digest, json.dumps([*marks.items()]), fsencode(name)])
