"""Naming files, and knowing them again."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

PathLike = str | os.PathLike[str]

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".bmp", ".tif", ".tiff"}
    | {".webp", ".avif", ".heic", ".heif", ".hif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".j2k"}
)
IMAGE_SUFFIX = rf"\.(?i:{'|'.join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))})"
_IMAGE_NAME = re.compile(rf"{IMAGE_SUFFIX}(\?(?!.*\.(?i:[a-z]+)\Z)[^/]*)?\Z")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def as_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    return [*map(Path, [given] if isinstance(given, str | os.PathLike) else given)]


def printable(path: Path | str) -> str:
    """A file name on one line, even if it is not UTF-8 or holds control characters."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(path))


def is_image_name(name: str) -> bool:
    """`wget` keeps an address's query in the name: `a.jpg?v=1.5`. A sidecar adds a word to that."""
    return bool(_IMAGE_NAME.search(name))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(status: os.stat_result) -> int:
    """A number that changes whenever a name comes to mean other bytes, found without reading them.

    `mv` and `unzip` keep a file's size and time, but not its inode and the time of its last change.
    """
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def cache_folder() -> Path:
    """Where downloads are kept that the user named no place for."""
    if chosen := os.environ.get("CAPTIONER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "captioner"
