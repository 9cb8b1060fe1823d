"""What is known of a file inside an archive, and how it is named."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from extract.base.errors import CaptionerError, ExtractError
from extract.base.paths import stamp_of

_SUFFIX = r"\.(?i:tar|tar\.gz|tgz|parquet)"
_ARCHIVE = re.compile(rf"{_SUFFIX}\Z")
_WITHIN = re.compile(rf"{_SUFFIX}(?=/)")


class ArchiveError(CaptionerError, ExtractError):
    """An archive cannot be read, whether for its captions or for its images."""


class Archive(NamedTuple):
    """One version of the file. Its members' positions hold for that version alone."""

    path: Path
    stamp: int

    @classmethod
    def at(cls, path: Path) -> "Archive":
        try:
            return cls(path, stamp_of(path.stat()))
        except OSError as error:
            raise ArchiveError(f"{path}: {error.strerror}") from error


class Member(NamedTuple):
    archive: Archive
    name: str  # with "/"
    position: int  # a tar's byte, once decompressed, or a Parquet file's row
    size: int
    digest: str | None  # known where listing it meant reading it

    @property
    def stamp(self) -> int:
        return hash((self.archive.stamp, self.position))


def is_archive(name: str) -> bool:
    return _ARCHIVE.search(name) is not None


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def split_path(path: str) -> tuple[str, str] | None:
    """The archive and the member that `path` would name, going by its spelling alone."""
    ends = [found.end() for found in _WITHIN.finditer(path)]
    return (path[: ends[-1]], path[ends[-1] + 1 :]) if ends else None


def member_name(path: str) -> str:
    """As it would be unpacked: below the archive, whatever it begins with."""
    return "/".join(part for part in re.split(r"[/\\]", path) if part not in ("", ".", ".."))


def digest_of_bytes(data: bytes) -> str:
    """The same as a store records for a file with these contents."""
    return hashlib.sha256(data).hexdigest()[:32]
