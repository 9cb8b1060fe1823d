"""Listing and reading the images of either kind of archive."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from extract.archives import parquet, tars
from extract.archives.members import Archive, ArchiveError, Member, is_parquet, split_path
from extract.base.paths import is_image_name
from extract.base.walking import why_unusable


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


def sources_of(places: Iterable[Path | Member]) -> Iterator[Path | bytes]:
    """For `load_image`: each file's path, and each member's bytes."""
    with closing(MemberReader()) as reader:
        yield from (place if isinstance(place, Path) else reader.read(place) for place in places)


class MemberReader:
    """Keeps its place in the last archive, so that reading in order is one pass. For one thread."""

    def __init__(self) -> None:
        self._archive: Archive | None = None
        self._open = ExitStack()

    def read(self, member: Member) -> bytes:
        path = member.archive.path
        if Archive.at(path) == member.archive:
            if self._archive != member.archive:
                self.close()
                kind = parquet if is_parquet(path.name) else tars
                self._read = self._open.enter_context(kind.cursor(path))
            self._archive = None  # A failure loses the place.
            data, self._archive = self._read(member), member.archive
            if Archive.at(path) == member.archive:
                return data
        raise ArchiveError(f"{path}: has changed since it was listed; run this again")

    def close(self) -> None:
        self._archive = None
        self._open.close()
