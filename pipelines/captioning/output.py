"""Captions as text, JSON, JSON Lines, CSV or COCO results, and such a file's rows again."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path, PurePath
from typing import Any

from extract.base.errors import CaptionerError, SettingsError
from extract.base.formats import Json
from extract.base.paths import printable
from extract.base.safe_text import from_spreadsheet, spreadsheet_text
from extract.base.text_files import parse_json, read_text
from extract.store.matching import coco_id

Row = dict[str, Any]  # a record, or a line's cells, as the file has them

FORMATS = ("text", "jsonl", "json", "csv", "coco")
_BY_SUFFIX = {".txt": "text", ".tsv": "text", ".jsonl": "jsonl", ".json": "json", ".csv": "csv"}
_METADATA = ("metadata.jsonl", "metadata.csv")  # of an `imagefolder`, for `datasets`
_SCORES = ("logprob", "confidence")
_DETAILS = (*_SCORES, "direction", "score", "words", "probabilities", "candidates", "names")  # JSON
_IN_QUOTES = re.compile(r'"([^"]|"")*"')
_NO = re.compile(r"[0.,]*(e[-+]0+)?|false|no", re.IGNORECASE)  # as a spreadsheet may save it
_NUMBER = re.compile(r"[-\d.e]*")


@dataclass
class Layout:
    format: str | None = None  # by default, that of the file's suffix
    n_best: int = 1
    min_confidence: float | None = None
    has_scores: bool = True
    out: Path | None = None
    flags_unasked: bool = False  # whether the engine has a threshold of its own

    def __post_init__(self) -> None:
        out, flagging = self.out, self.min_confidence is not None
        self.format = self.format or (_BY_SUFFIX.get(out.suffix.lower()) if out else "text")
        if self.format not in FORMATS:
            raise SettingsError(f"{out}: name its --format, which is one of {', '.join(FORMATS)}")
        if self.n_best < 1 or not 0 <= (self.min_confidence or 0) <= 1:
            raise SettingsError("--n-best must be at least 1, and --min-confidence from 0 to 1")
        if flagging and not self.has_scores:
            raise SettingsError("--min-confidence needs scores, and this model gives none")
        if flagging and out and self.format == "text":
            raise SettingsError(f"{out}: has no column for --min-confidence; write .csv or .jsonl")
        if self.format == "coco" and self.n_best > 1:
            raise SettingsError("--n-best is above the 1 on offer; COCO results hold one")
        self.flagged: set[str] = set()  # images, of the rows written
        self.image_key = "image_id" if self.format == "coco" else "image"
        if out and out.name in _METADATA and out.suffix == f".{self.format}":
            self.image_key = "file_name"
        self.lists_candidates = self.format in ("json", "jsonl")
        details = _DETAILS if self.lists_candidates else _SCORES * (self.format == "csv")
        self.own_keys = {self.image_key, "caption", "needs_review", *details}
        scores = _SCORES if self.has_scores else ()
        flagging = flagging or self.flags_unasked
        self._columns = [self.image_key, "caption", *scores, *["needs_review"] * flagging]

    def check_ids(self, names: Iterable[str]) -> None:
        [(image, count)] = Counter(map(self.image, names)).most_common(1)
        if count > 1:
            raise CaptionerError(f"two images have the COCO id {image}; use --format jsonl")

    def image(self, name: str) -> int | str:
        """What a row calls the image. In COCO results, any number in its file name."""
        number = coco_id(PurePath(name).stem) if self.format == "coco" else None
        return self.cell(printable(name)) if number is None else number

    def cell(self, text: str) -> str:
        """So that it stays one cell of text, in a spreadsheet and on a terminal."""
        if self.format == "text":
            text = spreadsheet_text(printable(text)) if self.out else printable(text)
            return _quoted(text) if self.out and text.startswith('"') else text
        return spreadsheet_text(text) if self.format == "csv" else text

    def text(self, cell: object) -> str:
        """The inverse of `cell`."""
        text = "" if cell is None else str(cell)
        if self.format == "text" and _IN_QUOTES.fullmatch(text):
            text = text[1:-1].replace('""', '"')
        return from_spreadsheet(text) if self.format in ("text", "csv") else text

    def add_columns(self, headings: Iterable[str]) -> None:
        self._columns = [*dict.fromkeys([*self._columns, *filter(None, headings)])]

    def rows(self, name: str, entry: Json | None, n_before: int = 1) -> list[Row]:
        """`entry` is from `Caption.to_json`. A table has a row for each of the n best."""
        if not entry:
            return []
        distinct: dict[str, Json] = {}  # Two directions or two spellings can give one sentence.
        for found in entry["candidates"]:
            distinct.setdefault(found["caption"].casefold(), found)
        best = [*distinct.values()][: (n_best := max(self.n_best, n_before))]
        row, least = {self.image_key: self.image(name)}, self.min_confidence
        flag = {} if least is None else {"needs_review": entry["confidence"] < least}
        if not flag and "needs_review" in entry:
            if self.format not in ("text", "coco"):
                flag = {"needs_review": entry["needs_review"]}
            elif entry["needs_review"]:  # Other programs read these as two columns.
                self.flagged.add(name)
        if self.format == "coco":
            return [row | {"caption": entry["caption"]} | flag]
        if self.lists_candidates:
            apart = "candidates", "figures", "needs_review"
            row |= {key: entry[key] for key in entry if key not in apart}
            return [row | ({"candidates": best} if n_best > 1 else {}) | flag]
        return [
            row
            | {"caption": self.cell(found["caption"])}
            | {key: round((entry | found)[key], 4) for key in _SCORES if key in entry}
            | {key: int(value) for key, value in flag.items()}
            for found in best
        ]

    def lines(self, rows: Iterable[Row]) -> Iterator[str]:
        """The output, piece by piece."""
        rows = map(self._count, rows)
        if self.format in ("json", "coco"):
            yield "["
            yield from (", " * bool(n) + json.dumps(row) for n, row in enumerate(rows))
            yield "]\n"
        elif self.format == "jsonl":
            yield from (json.dumps(row) + "\n" for row in rows)
        elif self.format == "text":
            for row in rows:
                more = row.get("added") or "needs review" * row.get("needs_review", 0)
                yield "\t".join([row["image"], row["caption"], *[more] * bool(more)]) + "\n"
        else:
            first = [*islice(rows, 1)]  # By then, an earlier file's columns have been added.
            yield ",".join(c if c.isidentifier() else _quoted(c) for c in self._columns) + "\n"
            for row in chain(first, rows):
                image, caption, *others = (str(row.get(key, "")) for key in self._columns)
                others = [cell if _NUMBER.fullmatch(cell) else _quoted(cell) for cell in others]
                yield ",".join([_quoted(image), _quoted(caption), *others]) + "\n"

    def _count(self, row: Row) -> Row:
        if is_marked(row, "needs_review"):
            self.flagged.add(str(row[self.image_key]))
        return row

    def read(self, path: Path) -> Iterator[Row]:
        """What `lines` wrote, as an editor or a spreadsheet has saved it since."""
        rows: Iterable[tuple[int, Any]]
        text = read_text(path)
        lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        if self.format == "csv":
            rows = self._csv_rows(text, path)
        elif self.format == "text":
            keys = "image", "caption", "added"
            rows = ((n, dict(zip(keys, line.split("\t", 2), strict=False))) for n, line in lines)
        elif self.format == "jsonl":
            rows = ((n, parse_json(line, path, n)) for n, line in lines)
        else:
            listed = parse_json(text.strip() or "[]", path)
            rows = enumerate(listed if isinstance(listed, list) else [None], 1)
        for number, row in rows:
            if isinstance(row, dict) and self.image_key not in row:
                row = dict(zip(self._respelt([*row]), row.values(), strict=True))
            if not (isinstance(row, dict) and row.keys() >= {self.image_key, "caption"}):
                cause = f"has no {self.image_key} and caption as {self.format}"
                raise _unreadable(path, number, cause)
            yield row

    def _respelt(self, keys: list[str]) -> list[str]:
        """A metadata file may have been written with `image`, like any other."""
        is_due = self.image_key == "file_name" and "file_name" not in keys
        return ["file_name" if is_due and key == "image" else key for key in keys]

    def _csv_rows(self, text: str, path: Path) -> Iterator[tuple[int, Row]]:
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        filled = (cells for cells in reader if any(map(str.strip, cells)))
        try:
            headings = [heading.strip() for heading in next(filled, [])]
            respelt = {*self.own_keys, "reviewed"}.difference(headings)
            headings = [h.lower() if h.lower() in respelt else h for h in headings]
            self.add_columns(headings := self._respelt(headings))
            for cells in filled:
                named = [pair for pair in zip_longest(headings, cells, fillvalue="") if any(pair)]
                if "" in (row := dict(named)) or len(row) < len(named):
                    raise csv.Error("has a cell without a heading of its own")
                yield reader.line_num, row
        except csv.Error as error:
            raise _unreadable(path, reader.line_num, str(error)) from error


def is_marked(row: Row, key: str) -> bool:
    return not _NO.fullmatch(str(row.get(key) or "").strip())


def _unreadable(path: Path, number: int, cause: str) -> CaptionerError:
    return CaptionerError(f"{path}, row {number}: {cause}; mend it, or name another file")


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
