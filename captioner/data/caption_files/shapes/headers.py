"""Finding a table's delimiter, its header if it has one, and its first row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from captioner.data.caption_files.cells import kind_of
from captioner.data.caption_files.choosing import names_a_caption, names_an_image
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.contents import Columns
from captioner.data.caption_files.shapes.rows import cells_of_line

_LINES_SEARCHED = 50


@dataclass(frozen=True)
class Layout:
    delimiter: str
    first_row: int  # an index into the file's lines
    headings: list[str] | None = None
    places: tuple[int, int] = (0, 1)  # of the image and the caption, where there is no header


def find_layout(lines: list[str], delimiters: str, into: Collector) -> Layout | None:
    """Any lines above the header, or above the first row that explains itself, are titles."""
    lines, chosen = lines[:_LINES_SEARCHED], into.chosen
    names = {
        n.strip().casefold() for n in (chosen.image, chosen.caption) if n and not n.isdecimal()
    }
    likely = None
    for index, delimiter, cells in _readings(lines, delimiters):
        kinds = [kind_of(cell) for cell in cells]
        if "file" in kinds:
            places = _places(cells, delimiter, chosen)
            if places and kinds[places[0]] == "file" and not (likely and names):
                return likely or _from_first_row(
                    lines, Layout(delimiter, index, None, places), chosen
                )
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
