"""Keeping users' text as text, in a spreadsheet and on a terminal."""

import re

# Apostrophes before a formula are guarded as well, so that every guard can be taken off again.
_FORMULA = re.compile(r"'* *[=+\-@\t\r\n]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_spreadsheet(cell: str) -> str:
    """The inverse of `spreadsheet_text`."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def terminal_text(text: str) -> str:
    """With control characters spelt out, except tabs and line feeds."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
