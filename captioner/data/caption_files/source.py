"""The file that a shape's `recognises` and `read` are given."""

import re
from functools import cached_property
from itertools import islice
from pathlib import Path

from captioner.data.caption_files.cells import IMAGE_SUFFIX
from extract.base.errors import CaptionerError
from extract.base.text_files import read_text

LINES_SEARCHED = 50  # for a file's layout
_RETURN_BEFORE_ENTRY = re.compile(rf'\r(?=\{{"|\S{{0,255}}{IMAGE_SUFFIX}"?[#\t,;|])')


class Source:
    """One file, read no further than its reader asks."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def head(self) -> bytes:
        """The first bytes. A pipe can be read only once, so it has none and is taken for text."""
        try:
            if not self.path.is_file():
                return b""
            with self.path.open("rb") as file:
                return file.read(512)
        except OSError as error:
            raise CaptionerError(f"{self.path}: {error.strerror}") from error

    @cached_property
    def text(self) -> str:
        text = with_line_feeds(read_text(self.path, newlines=False))
        if not text or text.isspace():
            raise CaptionerError(f"{self.path}: the file is empty")
        return text

    @cached_property
    def first_lines(self) -> list[str]:
        """Of those that are not blank."""
        return [line[0] for line in islice(re.finditer(r"\S.*", self.text), LINES_SEARCHED)]


def with_line_feeds(text: str) -> str:
    """A bare carriage return ends a line in old Mac files; in others it is inside a caption."""
    if "\r" not in text:
        return text
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
    # Excel for the Mac ends rows with a return, and keeps line feeds for breaks within a cell.
    mostly_returns = text.count("\r") > text.count("\n") and not text.endswith("\n")
    if mostly_returns or "\n" not in text.rstrip("\n"):
        return text.replace("\r", "\n")
    return _RETURN_BEFORE_ENTRY.sub("\n", text).replace("\r", " ")
