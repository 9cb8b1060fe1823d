"""CSV, TSV and lines that begin with an image's name, as programs and people write them."""

import re

from captioner.data.caption_files import Columns
from captioner.data.caption_files.cells import CAPTION_NUMBER, IMAGE_SUFFIX, EntryError, kind_of
from captioner.data.caption_files.choosing import choose_roles
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import Column
from captioner.data.caption_files.markup import FENCE_OR_RULE
from captioner.data.caption_files.shapes.layout import Layout, cells_of_line, find_layout, row_at
from captioner.data.caption_files.source import Source
from extract.base.errors import CaptionerError
from extract.base.safe_text import from_spreadsheet

_DELIMITERS = "\t,;|"
_SEP_LINE = re.compile(r'"?sep=(.)', re.IGNORECASE)
_NUMBER_THEN_CAPTION = re.compile(r"(\d+)\s+(\S.*)")
_NAMES_A_FILE = re.compile(rf"\S{IMAGE_SUFFIX}\b")
_NUMBERED_STEM = re.compile(rf"([^\s#]+){CAPTION_NUMBER}")
_TOKEN = re.compile(rf"^ *([^\t\n,;|#]{{1,4096}}{CAPTION_NUMBER})(?:[\t \xa0]+|$)", re.MULTILINE)
_KEY = re.compile(
    rf"^ *(?:([^\t\n,;|\"]{{1,4096}}?{IMAGE_SUFFIX}) *: *"  # Before a colon, it may hold spaces.
    rf"|([^\s,;|\"]{{1,4096}}?{IMAGE_SUFFIX}|(?=[^\s\d]*\d)[\w./\\-]*\w)"
    r"(?::| +[-:])?[ \xa0]++(?![,;|\t]))",
    re.MULTILINE,
)
_TABLE = re.compile(rf"\t|{IMAGE_SUFFIX}\b")


def read(source: Source, into: Collector) -> str:
    if has_keyed_lines(source):
        return _read_keyed_lines(source, into)
    lines = source.text.split("\n")
    if declared := _SEP_LINE.match(lines[0]):
        lines[0] = ""
    layout = find_layout(lines, declared[1] if declared else _DELIMITERS, into)
    if layout is None:
        raise no_header(lines, into)
    read_table(lines, layout, into)
    return "tsv" if layout.delimiter == "\t" else "csv"


def no_header(lines: list[str], into: Collector) -> CaptionerError:
    first = next((line for line in lines if line.strip()), "")
    advice = "" if into.results else ", or choose with --image-column and --caption-column"
    return CaptionerError(
        f"{into.path}: found no header with an image and a caption column, and it begins "
        f"{first[:60]!r}; add one such as 'image,caption'{advice}"
    )


def read_table(lines: list[str], layout: Layout, into: Collector, place: str = "line") -> None:
    rows: dict[int, list[str]] = {}  # by line number: those neither blank nor the header again
    number = layout.first_row + 1
    try:
        while number <= len(lines):
            cells, line_count = row_at(lines, number - 1, layout.delimiter)
            stripped, line = [cell.strip() for cell in cells], lines[number - 1]
            if any(stripped) and stripped != layout.headings and not FENCE_OR_RULE.fullmatch(line):
                rows[number] = cells
            number += line_count
        if not rows:
            return
        number = max(layout.first_row, 1)
        table = _Table(layout, list(rows.values()), into)
        for number in rows:
            table.roles.collect(dict(enumerate(table.fitted(rows[number]))), into)
        for number, line in enumerate([] if layout.headings else lines[: layout.first_row], 1):  # noqa: B007
            if _NAMES_A_FILE.search(line) or line.count('"') % 2:  # A title does neither.
                raise EntryError(f"unlike the rows below: {line[:60]!r}")
            if line.strip(f' "{layout.delimiter}'):
                into.note("took {} line(s) for a title or header, beginning {}", repr(line[:60]))
    except EntryError as error:
        raise error.at(into.path, f"{place} {number}") from error


class _Table:
    """The roles of a table's columns, and what may be mended in a row of another width."""

    def __init__(self, layout: Layout, rows: list[list[str]], into: Collector) -> None:
        self._layout = layout
        if layout.headings:
            self._width = len(layout.headings)
        else:
            is_chosen = into.chosen != Columns()
            self._width = max(max(layout.places) + 1, len(rows[0]) if is_chosen else 0)
        records = [dict(enumerate(cells)) for cells in rows]
        headings = layout.headings or [""] * self._width
        columns = [
            Column(heading or f"column {at + 1}", (at,), records)
            for at, heading in enumerate(headings)
        ]
        usual = None if layout.headings else Columns(*(str(at + 1) for at in layout.places))
        self.roles = choose_roles(columns, into, usual)
        self.roles.announce(into)
        self._captions = [int(column.keys[0]) for column in self.roles.captions]
        self._images = [int(c.keys[0]) for c in (self.roles.name, self.roles.image_id) if c]
        self._ends_with_caption = self._captions == [self._width - 1]
        self._unnamed = headings[self._captions[-1] + 1 :][:1] == [""]
        self._ragged = len(set(map(len, rows))) > 1

    def fitted(self, cells: list[str]) -> list[str]:
        """One value for each column."""
        at = self._captions[-1]
        while self._unnamed and self._spills(cells):
            cells = [*cells[:at], self._layout.delimiter.join(cells[at : at + 2]), *cells[at + 2 :]]
        if len(cells) != self._width:
            cells = self._narrowed(cells)
            cells = self._widened(cells) if len(cells) < self._width else cells
        cells = [from_spreadsheet(cell.strip()) for cell in cells]
        if not self._layout.headings and (stem := _NUMBERED_STEM.fullmatch(cells[self._images[0]])):
            cells[self._images[0]] = stem[1]
        return cells

    def _spills(self, cells: list[str]) -> bool:
        """Whether the caption runs on into the next cell. In prose, a space follows each comma."""
        caption, following, *_ = *cells[self._captions[-1] :], "", ""
        return following.startswith(" ") and not caption.startswith(" ")

    def _narrowed(self, cells: list[str]) -> list[str]:
        width, delimiter, count = self._width, self._layout.delimiter, len(cells)
        while len(cells) > width and not cells[-1].strip():
            cells = cells[:-1]
        # An empty cell too many may have been pushed out by a delimiter within the caption.
        may_be_cut = count > width and any(c.strip() for c in cells[self._captions[0] + 1 :])
        if len(cells) <= width and not (may_be_cut and (self._spills(cells) or self._ragged)):
            return cells
        may_join = self._ends_with_caption and self._layout.headings and delimiter != "\t"
        if not may_join or any(kind_of(cell) == "file" for cell in cells[width - 1 :]):
            raise EntryError(
                f"{count} cells where {width} were expected; add a header that names "
                f"every column, and quote any caption that holds {delimiter!r}"
            )
        return [*cells[: width - 1], delimiter.join(cells[width - 1 :])]

    def _widened(self, cells: list[str]) -> list[str]:
        # One row of Kaggle's Flickr30k file lacks the pipe between number and caption.
        may_lack_delimiter = self._ends_with_caption and len(cells) == self._width - 1 >= 2
        if may_lack_delimiter and (joined := _NUMBER_THEN_CAPTION.fullmatch(cells[-1].strip())):
            cells = [*cells[:-1], *joined.groups()]
        if len(cells) <= max([self._captions[0], *self._images]):
            raise EntryError(
                f"{len(cells)} cell(s) where {self._width} were expected: "
                f"{self._layout.delimiter.join(cells)[:60]!r}"
            )
        return cells + [""] * (self._width - len(cells))


def has_keyed_lines(source: Source) -> bool:
    """The first line has a token such as `a.jpg#0`; or most, like the first, a name or an id."""
    keyed = [*map(_is_keyed, source.first_lines)]
    return _has_tokens(source) or (keyed[0] and 2 * sum(keyed) > len(keyed))


def _read_keyed_lines(source: Source, into: Collector) -> str:
    """It is a table without a header, once a tab follows each key."""
    tokens = _has_tokens(source)
    text = _TOKEN.sub("\\1\t", source.text) if tokens else _KEY.sub("\\1\\2\t", source.text)
    first = cells_of_line(text.lstrip().partition("\n")[0], "\t")
    caption = 2 if len(first) > 2 and first[1].isdigit() else 1
    read_table(text.split("\n"), Layout("\t", 0, None, (0, caption)), into)
    return "flickr" if tokens else "lines"


def _has_tokens(source: Source) -> bool:
    first = _TOKEN.match(source.text.lstrip())
    return first is not None and kind_of(first[1]) is not None


def _is_keyed(line: str) -> bool:
    key = _KEY.match(line)
    return key is not None and not _TABLE.search(line, key.end())
