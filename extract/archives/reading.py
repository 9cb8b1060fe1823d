"""Listing and reading the images of either kind of archive."""

import logging
import os
from functools import lru_cache
from pathlib import Path

from extract.archives import parquet, tars
from extract.archives.members import Archive, ArchiveError, Member, is_parquet, split_path
from extract.base.paths import is_image_name
from extract.base.walking import why_unusable

logger = logging.getLogger(__name__)


def list_images(path: Path) -> list[Member]:
    """In the order in which they are cheapest to read, each once. An empty row has size 0."""
    if not is_parquet(path.name):
        members = tars.scan(path, lambda name: is_image_name(name) or why_unusable(name))[0]
        return sorted(members.values(), key=lambda member: member.position)
    archive, rows = Archive.at(path), enumerate(parquet.scan(path))
    return list(dict.fromkeys(m or Member(archive, f"row-{at + 1}", at, 0, "-") for at, m in rows))


def on_disk(path: Path) -> Path:
    """The archive that `path` leads into, or else `path` itself."""
    parts = split_path(path.as_posix())
    return Path(parts[0]) if parts and os.path.isfile(parts[0]) else path  # noqa: PTH113 (never raises)


def find_member(path: Path) -> Member | None:
    """What `path` names inside an archive, if it can be had."""
    if (archive := on_disk(path)) == path:
        return None
    return _by_name(Archive.at(archive)).get(path.relative_to(archive).as_posix())


@lru_cache(maxsize=64)
def _by_name(archive: Archive) -> dict[str, Member]:
    try:
        return {member.name: member for member in list_images(archive.path)}
    except ArchiveError as error:
        logger.warning("%s", error)
        return {}


class MemberReader:
    """Keeps its place in the last archive, so that reading in order is one pass. For one thread."""

    def __init__(self) -> None:
        self._archive: Archive | None = None
        self._cursor: tars.Cursor | parquet.Cursor | None = None

    def read(self, member: Member) -> bytes:
        path = member.archive.path
        try:
            if self._cursor is None or self._archive != member.archive:
                self.close()
                self._cursor = (parquet if is_parquet(path.name) else tars).Cursor(path)
                self._archive = member.archive
            _check_unchanged(member.archive)
            data = self._cursor.read(member)
            _check_unchanged(member.archive)
        except ArchiveError:
            self.close()
            raise
        return data

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor = None


def _check_unchanged(archive: Archive) -> None:
    if Archive.at(archive.path) != archive:
        raise ArchiveError(f"{archive.path}: has changed since it was listed; run this again")
