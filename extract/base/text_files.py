"""Text and JSON files, in the encodings and line endings that editors and spreadsheets write."""

import json
import logging
import math
import re
import reprlib
from pathlib import Path
from typing import Any

from extract.base.errors import CaptionerError

logger = logging.getLogger(__name__)

# Among more code pages, or by a sample of over one character, short files are guessed wrongly.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_GARBLED = re.compile(r"Ã[\xa0-\xbf]|â€|(?:([^\0-\x7f])(?!\1)){7}")


def read_text(path: Path, *, newlines: bool = True) -> str:
    """The text of a Unicode or Windows-1252 file. With `newlines`, lines end in line feeds."""
    try:
        text = decode_bytes(path.read_bytes(), path)
    except OSError as error:
        raise CaptionerError(f"{path}: {error.strerror}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n") if newlines else text


def decode_bytes(data: bytes, path: Path) -> str:
    """The text of the file at `path`, whose contents are `data`."""
    from charset_normalizer import from_bytes

    match = from_bytes(
        data, 1, 1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise CaptionerError(f"{path}: not a text file; unpack an archive, or save text as UTF-8")
    if match.encoding == "cp1252":
        if garbled := _GARBLED.search(text):
            line = text.count("\n", 0, garbled.start()) + 1
            raise CaptionerError(
                f"{path}, line {line}: not all UTF-8 or all Windows-1252; save the file as UTF-8"
            )
        logger.warning("%s is not UTF-8, so it was read as Windows-1252", path)
    # Files joined end to end carry their marks along, and DOS tools close with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a")


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse `text`, which starts at `first_line` of the file at `path`."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        cause = "it ends too early" if error.pos >= len(text.rstrip()) else error.msg
        raise CaptionerError(f"{path}, {place}: not valid JSON ({cause})") from error
    except (ValueError, RecursionError) as error:
        place = "" if "\n" in text.strip() else f", line {first_line}"
        cause = "the JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise CaptionerError(f"{path}{place}: {cause}") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if value is not members[key] and value != members[key]:
                both = f"{reprlib.repr(value)} and {reprlib.repr(members[key])}"
                raise ValueError(f"an object has the key {key!r} twice, with {both}")
    return members


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)
