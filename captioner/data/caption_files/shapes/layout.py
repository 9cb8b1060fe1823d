"""How delimited text is laid out: its delimiter, its header, and where its rows and cells end.

A quote may be CSV's or the caption's own.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from captioner.data.caption_files import Columns
from captioner.data.caption_files.cells import MAX_CAPTION_CHARACTERS, EntryError, kind_of
from captioner.data.caption_files.choosing import names_a_caption, names_an_image
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.source import LINES_SEARCHED


@dataclass(frozen=True)
class Layout:
    delimiter: str
    first_row: int  # an index into the file's lines
    headings: list[str] | None = None
    places: tuple[int, int] = (0, 1)  # of the image and the caption, where there is no header


def find_layout(lines: list[str], delimiters: str, into: Collector) -> Layout | None:
    """Any lines above the header, or above the first row that explains itself, are titles."""
    lines, chosen = lines[:LINES_SEARCHED], into.chosen
    names = {n.strip().casefold() for n in astuple(chosen) if n and not n.isdecimal()}
    likely = None
    for index, delimiter, cells in _readings(lines, delimiters):
        kinds = [kind_of(cell) for cell in cells]
        if "file" in kinds:
            places = _places(cells, delimiter, chosen)
            if places and kinds[places[0]] == "file" and not (likely and names):
                found = Layout(delimiter, index, None, places)
                return likely or _from_first_row(lines, found, chosen)
        elif names and names <= {cell.casefold() for cell in cells}:
            return Layout(delimiter, index + 1, cells)
        elif certainty := _header_certainty(cells):
            if certainty == "sure":
                return Layout(delimiter, index + 1, cells)
            likely = likely or Layout(delimiter, index + 1, cells)
    layout = likely or _by_ids(lines, delimiters, chosen)
    for index, line in enumerate([] if layout or into.needs_images else lines):
        if names_a_caption(line):  # Mere sentences may have a column to themselves.
            delimiter = max(delimiters, key=lambda d: (d in line, d == ","))
            return Layout(delimiter, index + 1, cells_of_line(line, delimiter))
    return layout


def _readings(lines: list[str], delimiters: str) -> Iterator[tuple[int, str, list[str]]]:
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = cells_of_line(line, delimiter)
            if len(cells) > 1 and (delimiter == "\t" or "\t" not in cells[0]):
                yield index, delimiter, cells


def _header_certainty(cells: list[str]) -> str | None:
    image = any(names_an_image(cell, vaguely=True) for cell in cells)
    if image and any(map(names_a_caption, cells)):
        return "sure"
    if image and any(names_a_caption(cell, vaguely=True) for cell in cells):
        return "likely"
    names_one = any(names_an_image(cell) or names_a_caption(cell) for cell in cells)
    is_row = any(map(kind_of, cells[:1])) or sum(map(bool, cells)) < 2
    return "likely" if names_one and not is_row else None


def _places(cells: list[str], delimiter: str, chosen: Columns) -> tuple[int, int] | None:
    """Where the image and the caption are, if the row's contents tell."""
    while len(cells) > 2 and not cells[-1]:
        cells = cells[:-1]
    kinds = [kind_of(cell) for cell in cells]
    if (chosen.image or "").isdecimal() and (chosen.caption or "").isdecimal():
        image, caption = int(chosen.image or 0) - 1, int(chosen.caption or 0) - 1
        fits = min(image, caption) >= 0 and max(image, caption) < len(cells) and kinds[image]
        return (image, caption) if fits else None
    caption = 2 if len(cells) > 2 and cells[1].isdigit() else 1
    if len(cells) < 2:
        return None
    if kinds[0] == "file":
        return 0, caption
    names_image = kinds[1] in ("file", "url") or (kinds[1] == "code" and delimiter == "\t")
    if len(cells) == 2 and names_image and not kinds[0]:
        return 1, 0
    is_id = kinds[0] or (delimiter == "\t" and re.fullmatch(r"\S+", cells[0]))
    is_prose = not kinds[caption] and (" " in cells[caption] or not cells[caption].isascii())
    return (0, caption) if is_id and is_prose else None


def _from_first_row(lines: list[str], found: Layout, chosen: Columns) -> Layout:
    """Rows just above the first file name may name their images without a suffix."""
    first = found.first_row
    for index in reversed(range(first)):
        cells = cells_of_line(lines[index], found.delimiter)
        if any(cells):
            places = _places(cells, found.delimiter, chosen)
            if places != found.places or not kind_of(cells[found.places[0]]):
                break
            first = index
    return Layout(found.delimiter, first, None, found.places)


def _by_ids(lines: list[str], delimiters: str, chosen: Columns) -> Layout | None:
    """Without a header or a file name, most rows must have an id in the same place."""
    for delimiter in delimiters:
        rows = {i: cells for i, _, cells in _readings(lines, delimiter) if any(cells)}
        places = {index: _places(cells, delimiter, chosen) for index, cells in rows.items()}
        fitting = [index for index, found in places.items() if found]
        if 2 * len(fitting) <= sum(bool(line.strip(f" {delimiter}")) for line in lines):
            continue
        usual = places[fitting[-1]] or (0, 1)
        # Among ids with digits, a first row that has none is a header in other words.
        with_digits = [i for i, cells in rows.items() if any(map(kind_of, cells[usual[0] :][:1]))]
        first = with_digits[0] if 2 * len(with_digits) > len(rows) else fitting[0]
        return Layout(delimiter, first, None, usual)
    return None


def cells_of_line(line: str, delimiter: str) -> list[str]:
    """Its cells, as well as they can be told without the lines that follow."""
    line = line[:MAX_CAPTION_CHARACTERS]
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    if len(cells) == 1 and line.count('"') % 2:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def row_at(lines: list[str], index: int, delimiter: str) -> tuple[list[str], int]:
    """The cells of the row that starts at `lines[index]`, and how many lines it takes."""
    line = lines[index]
    as_typed = line.split(delimiter)
    if '"' not in line or not any(cell.lstrip().startswith('"') for cell in as_typed):
        return as_typed, 1
    rest = (lines[i].rstrip(" ") + "\n" for i in range(index, len(lines)))
    # Kaggle's Flickr30k file has a space after each pipe, and quotes that belong to the caption.
    reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "|")
    try:
        cells = next(reader)
        if reader.line_num == 1 or not _swallows_rows(cells, delimiter):
            return cells, reader.line_num
    except csv.Error:
        pass  # Not CSV's quoting, so the quotes may be part of the text: "Stop" on a sign.
    if delimiter in ",;" and line.count('"') % 2:
        raise EntryError("a quote opens a cell and is not closed")
    return _badly_quoted(line, delimiter) if line.startswith('"') else as_typed, 1


def _badly_quoted(line: str, delimiter: str) -> list[str]:
    """The cells of a row whose writer may quote them all, but does not double the quotes within."""
    cells = line.rstrip()[1:-1].split(f'"{delimiter}"')
    if len(cells) > 1 and line.rstrip().endswith('"'):
        cells = [cell.replace('""', '"') for cell in cells]
    elif len(cells := cells_of_line(line, delimiter)) < 2:
        return line.split(delimiter)
    if any(f'"{delimiter}' in cell or f'{delimiter}"' in cell for cell in cells):
        raise EntryError("a quote opens a cell and is not closed")
    return cells


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a line within a quoted cell is like the row itself, and so is a row of its own."""
    for at, cell in enumerate(cells):
        lines = [line.split(delimiter) for line in cell.split("\n")]
        # The cells before this one recur at the start of each later line, and those after it at
        # the end of each earlier one.
        later = (line for line in lines[1:] if len(line) > max(at, 1))
        earlier = (line for line in lines[:-1] if len(line) >= max(len(cells) - at, 2))
        if (
            any(kind_of(line[0].strip()) == "file" for line in lines[1:] if len(line) > 1)
            or any(_alike(cells[:at], line[:at], line[at]) for line in later)
            or any(_alike(cells[:at:-1], line[::-1], line[-1]) for line in earlier)
        ):
            return True
    return False


def _alike(ours: list[str], theirs: list[str], after_delimiter: str) -> bool:
    """Whether two rows' cells are of the same kinds. In prose, a space follows each comma."""
    pairs = [(a.strip(), b.strip()) for a, b in zip(ours, theirs, strict=False) if a.strip()]
    kinds = [(kind_of(a), kind_of(b)) for a, b in pairs]
    if any(a for a, _ in kinds):
        return all(bool(b) and (a == "file") == (b == "file") for a, b in kinds if a)
    same_shape = any(re.sub(r"\d+", "0", a) == re.sub(r"\d+", "0", b) for a, b in pairs)
    one_word = any(len(a.split()) == len(b.split()) == 1 for a, b in pairs)
    return same_shape or (one_word and not after_delimiter.startswith(" "))
