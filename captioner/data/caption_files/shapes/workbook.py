"""Excel and OpenDocument workbooks. A sheet is read as the table that it would be saved as."""

import zipfile
from typing import Any

from captioner.data.caption_files.cells import split_called
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.shapes.layout import find_layout
from captioner.data.caption_files.shapes.tables import no_header, read_table
from captioner.data.caption_files.source import Source
from extract.base.errors import CaptionerError

_EXCEL_DIGITS = 15  # It turns any further digits of a number into zeros.


def recognises(source: Source) -> bool:
    if not source.head.startswith(b"PK\x03\x04"):
        return False
    try:
        with zipfile.ZipFile(source.path) as archive:
            return not {"xl/workbook.xml", "content.xml"}.isdisjoint(archive.namelist())
    except zipfile.BadZipFile as error:
        raise CaptionerError(f"{source.path}: a damaged workbook or archive ({error})") from error


def read(source: Source, into: Collector) -> str:
    """The one sheet that holds captions, or several that are named for splits."""
    sheets = _sheets(source)
    paths = [name for name in (into.chosen.image, into.chosen.caption) if name]
    named = [sheet for sheet in sheets if any(path.startswith(f"{sheet}.") for path in paths)]
    with into.choosing_within(sheets):
        layouts = {name: find_layout(sheets[name], "\t", into) for name in named or sheets}
        found = {name: layout for name, layout in layouts.items() if layout}
        if not found:
            raise no_header([line for lines in sheets.values() for line in lines], into)
        if len(found) > 1 and not all(map(split_called, found)):
            raise CaptionerError(
                f"{source.path}: the sheets {', '.join(map(repr, found))} could all hold the "
                f"captions; choose one, as in --caption-column '{next(iter(found))}.caption'"
            )
        for name in sorted(layouts.keys() - found.keys()):
            into.note("found no captions in {} other sheet(s), such as {}", repr(name))
        for name, layout in found.items():
            into.split = split_called(name) if len(found) > 1 else None
            read_table(sheets[name], layout, into, f"sheet {name!r}, row")
    into.columns["sheet"] = ", ".join(found)
    return "workbook"


def _sheets(source: Source) -> dict[str, list[str]]:
    try:
        import python_calamine as calamine
    except ImportError as error:
        raise CaptionerError(
            f"{source.path}: needs the 'excel' extra, or: pip install python-calamine"
        ) from error
    try:
        with source.path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
            sheets = {name: _lines(book.get_sheet_by_name(name)) for name in book.sheet_names}
    except calamine.CalamineError as error:
        raise CaptionerError(f"{source.path}: the workbook cannot be read ({error})") from error
    return {name: lines for name, lines in sheets.items() if lines}


def _lines(sheet: Any) -> list[str]:
    """A line for each row, with tabs between the cells."""
    if sheet.start is None:
        return []
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        # A cell merged downwards, as an image is beside its captions, belongs to each row.
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return ["\t".join(map(_cell, row[sheet.start[1] :])) for row in rows]


def _cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value) if abs(value) < 10**_EXCEL_DIGITS else f"{value:E}"
    text = str(value).replace("\t", " ").replace("\r", " ").replace("\n", " ")
    return '"' + text.replace('"', '""') + '"' if '"' in text else text
