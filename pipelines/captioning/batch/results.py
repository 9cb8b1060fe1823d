"""The file of `--out`. Its rows keep their order, and only our unchanged cells are written anew."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

from extract.base.files import atomic_write
from extract.base.outputs import OutputError
from extract.base.progress import counted
from extract.base.safe_text import from_spreadsheet
from pipelines.captioning.batch.items import NOT_NAMED, Marks, Outcome, Tally, stamp_if_any
from pipelines.captioning.batch.journal import UNEDITED, Journal
from pipelines.captioning.output import Layout, Row, is_marked


class Results:
    def __init__(self, path: Path, layout: Layout, journal: Journal, tally: Tally) -> None:
        self._path, self._layout, self._journal, self._tally = path, layout, journal, tally

    def recognise(self) -> None:
        """Before new captions are saved: which rows are ours, and can the others be kept?"""
        with self._journal.database:
            for name, rows in self._earlier().items():
                if self._journal.is_new and any("logprob" not in row for row in rows.values()):
                    raise OutputError(f"{self._path}: was not written by `caption`; name another")
                saved = self._journal.find(name)
                if saved and saved.item.position != NOT_NAMED and (ours := self._ours(saved, rows)):
                    self._journal.note_row(name, saved.version.digest, ours)

    def corrections(self) -> dict[str, str]:
        """By image, the caption that a person has settled on; "" if they have taken it away."""
        journal, text = self._journal, self._layout.text
        if "corrections" in self._tally.discard or not (earlier := self._earlier()):
            return {}
        found = {saved.item.name: "" for saved in journal.saved(but=earlier) if _had_row(saved)}
        for name, rows in earlier.items():
            if not (saved := journal.find(name)) or self._ours(saved, rows) is None:
                texts = filter(None, (text(row["caption"]).strip() for row in rows.values()))
                ours = saved.row_marks if saved else {}  # which come last, among the n best
                found[name] = min(texts, key=ours.__contains__, default="")
        return found

    def write(self) -> None:
        # The rows are noted after the rename. Until then they are known by their captions.
        with self._journal.database:
            write_rows(self._path, self._layout, counted(self._merged(), "Writing", unit="rows"))

    def _merged(self) -> Iterator[Row]:
        earlier, placed = self._earlier(), dict[int, list[Row]]()
        for name, rows in earlier.items():
            placed |= self._updated(name, rows)
        for number in sorted(placed):
            yield from placed[number]
        for saved in self._journal.saved(but=earlier):
            if saved.entry and not (
                earlier and _had_row(saved) and self._tally.keeps("corrections")
            ):
                yield from self._renewed(saved, {}, {})[0]

    def _earlier(self) -> dict[str, dict[int, Row]]:
        """Each image's rows by their numbers. Those that the journal does not know are under ""."""
        layout, known = self._layout, [*self._journal.names()]
        images: dict[str, dict[int, Row]] = defaultdict(dict)
        # By its name now as well, since a kill may have come between the rename and the note.
        renamed = [(name, name) for shown, name in known if shown != name]
        names = {_plain(layout.image(shown)): name for shown, name in renamed + known}
        for number, row in enumerate(layout.read(self._path) if self._path.exists() else ()):
            images[names.get(_plain(row[layout.image_key]), "")][number] = row
        return images

    def _updated(self, name: str, rows: dict[int, Row]) -> dict[int, list[Row]]:
        """What takes the place of each of an image's rows."""
        tally, journal, layout = self._tally, self._journal, self._layout
        saved = journal.find(name)
        ours = self._ours(saved, rows) if saved else {}
        if not saved or saved.item.position == NOT_NAMED:
            is_held = ours is None and "other-rows" in tally.discard and tally.keeps("corrections")
            kept = {n: [row] for n, row in rows.items() if is_held or tally.keeps("other-rows")}
            if not kept:
                journal.note_row(name, None, {})
            return kept
        if ours is not None:
            return self._renewed(saved, rows, ours)
        if not tally.keeps("corrections"):
            for row in rows.values():
                row.pop("needs_review", None)
                row.pop("reviewed", None)
            return self._renewed(saved, rows, dict.fromkeys(saved.row_marks, ""))
        if saved.row_digest not in (None, "", UNEDITED, saved.version.digest):
            tally.outdated.add(name)
        journal.note_row(name, saved.version.digest, saved.row_marks)
        return {n: [row | {layout.image_key: layout.image(name)}] for n, row in rows.items()}

    def _ours(self, saved: Outcome, rows: dict[int, Row]) -> Marks | None:
        """What we wrote in these rows, unless a person has changed or accepted it."""
        if any(is_marked(row, "reviewed") for row in rows.values()):
            return None
        found, noted = _marks(rows.values()), saved.row_marks
        if found == noted:
            return noted
        # Rows that are not noted yet are known by being what we would write.
        fresh = self._fresh(saved, len(noted or found), noted)
        due = _marks(fresh if noted else fresh[: len(found)], noted)
        if saved.row_digest == UNEDITED and found.keys() == due.keys():
            return found
        for ours in (noted, due):
            # A mark that we neither wrote nor would write now is like any cell that was added.
            if found.keys() == ours.keys() and all(
                mark == ours[text] or not (ours[text] or (mark and any(due.values())))
                for text, mark in found.items()
            ):
                return ours
        return None

    def _renewed(self, saved: Outcome, rows: dict[int, Row], ours: Marks) -> dict[int, list[Row]]:
        """The nth best caption takes the row of the nth best, wherever that has been sorted to."""
        layout, name = self._layout, saved.item.name
        listed = [row.get("candidates", ()) for row in rows.values() if layout.lists_candidates]
        fresh = self._fresh(saved, max(map(len, [ours, *listed])), ours)
        self._journal.note_row(name, saved.version.digest if fresh else "", _marks(fresh, ours))
        ranks = defaultdict(lambda: len(ours), {text: rank for rank, text in enumerate(ours)})
        numbers = sorted(rows, key=lambda number: ranks[_plain(rows[number]["caption"])])
        marked = {_plain(row["caption"]): row for row in rows.values() if "needs_review" in row}
        for row in fresh:
            if old := marked.get(_plain(row["caption"])):
                row.setdefault("needs_review", old["needs_review"])
        placed: dict[int, list[Row]] = {number: [] for number in [*rows] or [0]}
        blank = {layout.image_key: layout.image(name), "caption": ""}
        for number, row in zip(numbers, chain(fresh, repeat(blank)), strict=False):
            theirs = {key: cell for key, cell in rows[number].items() if key not in layout.own_keys}
            if row is not blank or any(cell != "" for cell in theirs.values()):
                placed[number] = [row | theirs]
        placed[max(placed)] += fresh[len(rows) :]
        return placed

    def _fresh(self, saved: Outcome, n_best: int, ours: Marks) -> list[Row]:
        """The run's own threshold does not replace a mark that is there."""
        rows = self._layout.rows(saved.item.name, saved.entry, n_best)
        for row in rows if self._layout.min_confidence is None else ():
            if ours.get(_plain(row["caption"])):
                row.pop("needs_review", None)
        return rows


def write_rows(path: Path, layout: Layout, rows: Iterable[Row]) -> None:
    """`rows` reads the file only as it is consumed, so that no edit goes unnoticed."""
    before = stamp_if_any(path)
    with atomic_write(path) as file:
        file.writelines(line.encode(errors="replace") for line in layout.lines(rows))
        if stamp_if_any(path) != before:
            raise OutputError(f"{path}: was edited as it was being written; run again")


def _had_row(saved: Outcome) -> bool:
    return bool(saved.entry) and saved.row_digest == saved.version.digest


def _marks(rows: Iterable[Row], noted: Marks = {}) -> Marks:  # noqa: B006 (only read)
    """A row that has no `needs_review` takes the `noted` one."""
    cells = ((_plain(row["caption"]), row) for row in rows)
    return {text: str(row.get("needs_review", noted.get(text, ""))) for text, row in cells if text}


def _plain(cell: object) -> str:
    """A spreadsheet may save a cell with its guard or without."""
    return from_spreadsheet(str(cell))
