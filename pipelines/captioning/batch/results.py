"""The file of `--out`. Its rows keep their order, and only our unchanged ones are written anew."""

import json
from collections.abc import Iterator
from itertools import chain, groupby, repeat
from pathlib import Path

from extract.base.files import atomic_write
from extract.base.outputs import OutputError
from extract.base.paths import stamp_of
from extract.base.progress import counted
from extract.base.safe_text import from_spreadsheet
from pipelines.captioning.batch.items import Outcome, Tally
from pipelines.captioning.batch.journal import Journal
from pipelines.captioning.output import OUR_KEYS, Layout, Row, distinct_candidates


class Results:
    def __init__(self, path: Path, layout: Layout, journal: Journal, tally: Tally) -> None:
        self._path, self._layout, self._journal, self._tally = path, layout, journal, tally

    def recognise(self) -> None:
        """Before new captions are saved: which rows are ours, and can the others be kept?"""
        with self._journal.database:
            for _, saved, rows in self._earlier():
                if self._journal.is_new and "logprob" not in rows[0]:
                    raise OutputError(f"{self._path}: was not written by `caption`; name another")
                if saved and self._is_ours(saved, rows):
                    self._note(saved, _text(rows))

    def write(self) -> None:
        before = self._stamp()
        # The rows are noted after the rename. Until then they are known by their captions.
        with self._journal.database, atomic_write(self._path) as file:
            rows = counted(self._merged(), "Writing", unit="rows")
            file.writelines(line.encode(errors="replace") for line in self._layout.lines(rows))
            if self._stamp() != before:
                raise OutputError(f"{self._path}: was edited as it was being written; run again")

    def _merged(self) -> Iterator[Row]:
        tally, seen = self._tally, set()
        for name, saved, rows in self._earlier():
            is_first = name not in seen  # Sorting may have parted an image's rows.
            seen.add(name)
            if not saved:
                kept = [row for row in rows if tally.keeps("other-rows")]
                if name and not kept:
                    self._journal.note_row(name, None, None)
                yield from kept
            elif (is_first and self._is_ours(saved, rows)) or not tally.keeps("corrections"):
                fresh = self._fresh(saved) if is_first else []
                for row, old in zip(fresh, chain(rows, repeat({})), strict=False):
                    yield row | {key: value for key, value in old.items() if key not in OUR_KEYS}
            else:
                if saved.row_digest not in (None, saved.version.digest):
                    tally.outdated.add(saved.item.name)
                self._note(saved, saved.row_text)
                image = {self._layout.image_key: self._layout.image(saved.item.name)}
                yield from (row | image for row in rows)
        for saved in self._journal.saved(but=seen):
            deleted = seen and saved.row_digest == saved.version.digest
            if not (deleted and tally.keeps("corrections")):
                yield from self._fresh(saved)

    def _earlier(self) -> Iterator[tuple[str | None, Outcome | None, list[Row]]]:
        """Each image's rows, with its name if the journal knows it, and more if it is named."""
        if not self._path.exists():
            return
        layout = self._layout
        known = [*self._journal.names()]
        # By its name now as well, since a kill may have come between the rename and the note.
        renamed = [(name, name) for shown, name in known if shown != name]
        names = {_plain(layout.image(shown)): name for shown, name in renamed + known}
        for image, rows in groupby(layout.read(self._path), lambda r: _plain(r[layout.image_key])):
            name = names.get(image)
            yield name, self._journal.find(name) if name else None, [*rows]

    def _is_ours(self, saved: Outcome, rows: list[Row]) -> bool:
        if _text(rows) == saved.row_text:
            return True
        if not (entry := saved.entry):
            return False
        if saved.row_text:
            return _text(rows) == _text(self._layout.rows(saved.item.name, entry))
        best = (self._layout.cell(found["caption"]) for found in distinct_candidates(entry))
        return [_plain(row["caption"]) for row in rows] == [*map(_plain, best)][: len(rows)]

    def _fresh(self, saved: Outcome) -> list[Row]:
        if not (entry := saved.entry):
            self._journal.note_row(saved.item.name, None, None)
            return []
        rows = self._layout.rows(saved.item.name, entry)
        self._note(saved, _text(rows))
        return rows

    def _note(self, saved: Outcome, text: str | None) -> None:
        self._journal.note_row(saved.item.name, saved.version.digest, text)

    def _stamp(self) -> int | None:
        return stamp_of(self._path.stat()) if self._path.exists() else None


def _text(rows: list[Row]) -> str:
    """What a person corrects: the captions, and the marks that they need it."""
    return json.dumps([[_plain(row["caption"]), str(row.get("needs_review", ""))] for row in rows])


def _plain(cell: object) -> str:
    """A spreadsheet may save a cell with its guard or without."""
    return from_spreadsheet(str(cell))
