"""What a batch job has done, in SQLite: a commit survives any kill, and memory stays flat."""

import json
import os
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from extract.base.errors import CaptionerError
from pipelines.captioning.batch.sources import Item, Job, Version
from pipelines.captioning.batch.worker import Outcome

VERSION = 1
_NEW, _TO_RETRY, _DONE = range(3)

_SCHEMA = """
PRAGMA trusted_schema = OFF;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS outcomes (
    name BLOB PRIMARY KEY, path BLOB UNIQUE,
    size INTEGER, mtime_ns INTEGER, digest TEXT, entry TEXT, cause TEXT
);
-- This call's images. The table is never in the file, so only our own pickles are read.
CREATE TEMP TABLE named (
    position INTEGER PRIMARY KEY, name BLOB, path BLOB UNIQUE, state INTEGER, item BLOB
);
"""


def journal_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.journal")


@contextmanager
def open_journal(path: Path | None) -> Iterator["Journal"]:
    """With no `path`, it lasts as long as this call."""
    try:
        with closing(sqlite3.connect(path or "")) as database:
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise CaptionerError(f"{path}: written by a later release of captioner; upgrade")
            database.executescript(_SCHEMA + f"PRAGMA user_version = {VERSION};" * (not version))
            yield Journal(database)
    except sqlite3.Error as error:
        damaged = type(error) is sqlite3.DatabaseError
        advice = "remove it, to caption all again" if damaged else "what it has saved is intact"
        raise CaptionerError(f"{path or 'a temporary file'}: {error}; {advice}") from error


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._fingerprint: Any = None  # of a job that is starting over

    def fact(self, name: str) -> Any:
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return row and json.loads(row[0])

    def note(self, name: str, value: Any) -> None:
        with self._database as database:
            database.execute("REPLACE INTO facts VALUES (?, ?)", [name, json.dumps(value)])

    def start_over(self, fingerprint: Any) -> None:
        """The earlier work goes only when some of the new is saved, so a typo costs nothing."""
        self._fingerprint = fingerprint

    def take(self, items: Iterable[Item], is_unfinished: Callable[[Item], bool]) -> None:
        """Note which images this call is about, each once, and which of them are yet to do."""
        with self._database as database:
            for item in items:
                name, path = os.fsencode(item.name), os.fsencode(item.path)
                if database.execute("SELECT 1 FROM named WHERE path = ?", [path]).fetchone():
                    continue
                # The same file may have been named in another way.
                database.execute("UPDATE OR IGNORE outcomes SET name=? WHERE path=?", [name, path])
                state = _NEW if self._fingerprint or is_unfinished(item) else self._state(item)
                values = item.position, name, path, state, pickle.dumps(item)
                database.execute("INSERT INTO named VALUES (?, ?, ?, ?, ?)", values)

    def _state(self, item: Item) -> int:
        query = "SELECT size, mtime_ns, digest, cause FROM outcomes WHERE name = ?"
        if not (row := self._database.execute(query, [os.fsencode(item.name)]).fetchone()):
            return _NEW
        return _TO_RETRY if row[3] else _DONE if item.is_at(Version(*row[:3])) else _NEW

    def counts(self) -> tuple[int, int, int]:
        """Images that are named, those of them to do, and captions of others."""
        named, todo = self._database.execute(
            "SELECT count(*), total(state != ?) FROM named", [_DONE]
        ).fetchone()
        [others] = self._database.execute(
            "SELECT count(*) FROM outcomes WHERE entry NOT NULL "
            "AND name NOT IN (SELECT name FROM named)"
        ).fetchone()
        return named, int(todo), others

    def items(self) -> Iterator[Item]:
        rows = self._database.execute("SELECT item FROM named ORDER BY position")
        return (pickle.loads(item) for (item,) in rows)

    def jobs(self, size: int) -> Iterator[Job]:
        """Jobs are saved whole, and retries are kept apart, so a resumed call has the very batches
        of an undisturbed one. The last bits of a probability depend on the batch."""
        for state in (_NEW, _TO_RETRY):
            query = "SELECT item FROM named WHERE state = ? ORDER BY position"
            rows = self._database.execute(query, [state])
            while items := [pickle.loads(item) for (item,) in islice(rows, size)]:
                yield Job(items)

    def save(self, job: Job, outcomes: Sequence[Outcome]) -> None:
        rows = [
            (
                os.fsencode(item.name),
                os.fsencode(item.path),
                *version,
                entry and json.dumps(entry),
                cause,
            )
            for item, (version, entry, cause) in zip(job.images, outcomes, strict=True)
        ]
        with self._database as database:
            if self._fingerprint:
                database.execute("DELETE FROM outcomes")
                fact = json.dumps(self._fingerprint)
                database.execute("REPLACE INTO facts VALUES ('fingerprint', ?)", [fact])
            database.executemany("REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        self._fingerprint = None

    def outcomes(self) -> Iterator[tuple[Item, Outcome]]:
        """Of the images that are named, in their order."""
        for item, *version, entry, cause in self._database.execute(
            "SELECT item, size, mtime_ns, digest, entry, cause "
            "FROM named JOIN outcomes USING (name) ORDER BY position"
        ):
            yield pickle.loads(item), Outcome(Version(*version), entry and json.loads(entry), cause)
