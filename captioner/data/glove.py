"""Word vectors in GloVe's text format, streamed from a plain, zipped or gzipped file."""

import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from extract.base.errors import CaptionerError

_PAPER_SIZE = "300d"  # glove.6B.zip holds four sizes.


def read_glove(path: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    """The float32 vectors of those `words` that the file has.

    A word that a cased file has only with capitals gets the first such vector. A path may go
    on into a zip file, as in `glove.6B.zip/glove.6B.100d.txt`.
    """
    in_archive = path.parent.is_file()
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context((path.parent if in_archive else path).open("rb"))
            if in_archive or stream.peek(4).startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(_member(archive, path, in_archive)))
            elif stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            lines = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "replace")
            return _read_vectors(lines, frozenset(words), path)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"damaged or cut short ({error})"
        raise CaptionerError(f"{path}: {cause}") from error


def _member(archive: zipfile.ZipFile, path: Path, is_named: bool) -> str:
    files = [n for n in archive.namelist() if not (n.startswith("__MACOSX/") or n.endswith("/"))]
    if is_named:
        chosen = [name for name in files if Path(name).name == path.name]
    else:
        chosen = files if len(files) == 1 else [name for name in files if _PAPER_SIZE in name]
    if len(chosen) != 1:
        zip_path = path.parent if is_named else path
        raise CaptionerError(f"{path}: name one of {', '.join(files[:8])}, as {zip_path}/NAME")
    return chosen[0]


def _read_vectors(lines: Iterable[str], words: frozenset[str], path: Path) -> dict[str, np.ndarray]:
    exact: dict[str, np.ndarray] = {}
    recased: dict[str, np.ndarray] = {}
    width = 0
    for number, line in enumerate(lines, 1):
        if not (head := line.split(maxsplit=1)):
            continue
        place = f"{path}, line {number}"
        if not width:
            fields = line.split()
            if len(fields) == 2 and all(map(str.isdecimal, fields)):  # word2vec: count and width
                width = int(fields[1])
                continue
            # The first field is the word, even if that is a number.
            if not (width := len([*takewhile(_is_number, fields[:0:-1])])):
                raise CaptionerError(f"{place}: expected a word and its numbers")
        # Most lines are of no interest, and their first word is enough to tell.
        if normalize("NFC", head[0]).lower() not in words and head[0] not in words:
            continue
        token, vector = _parse(line, width, place)
        if token in words:
            exact.setdefault(token, vector)
        elif token.lower() in words:
            recased.setdefault(token.lower(), vector)
    if not width:
        raise CaptionerError(f"{path}: it holds no word vectors")
    return recased | exact


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _parse(line: str, width: int, place: str) -> tuple[str, np.ndarray]:
    # From the right, because a token may hold spaces: glove.840B has "at name@domain.com".
    token, *values = line.strip().rsplit(maxsplit=width)
    has_extra_number = any(map(_is_number, token.replace("\t", " ").split(" ")[1:]))
    if len(values) != width or has_extra_number or not all(map(_is_number, values)):
        raise CaptionerError(f"{place}: expected a word and {width} numbers")
    with np.errstate(over="ignore"):
        vector = np.array(values, dtype=np.float32)
    if not np.isfinite(vector).all():
        raise CaptionerError(f"{place}: the vector of {token!r} is not finite")
    return normalize("NFC", token), vector
