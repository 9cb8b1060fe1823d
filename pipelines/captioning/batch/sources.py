"""What is to be captioned: image files, or the records of a store."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from extract.archives import ArchiveError
from extract.base.errors import CaptionerError, SettingsError
from extract.images import FoundImage
from extract.images.finding import each_image
from extract.store import FeatureStore, Origin
from extract.store.manifest import MANIFEST_NAME
from extract.store.origins import digest_of, is_unchanged


class Version(NamedTuple):
    size: int = 0
    mtime_ns: int = 0
    digest: str = ""


class Item(NamedTuple):
    position: int  # among all that were named
    name: str  # as the user would write it; or a store's key
    image: FoundImage | None  # None for a record
    digest: str = ""  # of a record

    @property
    def path(self) -> Path:
        return self.image.path if self.image else Path(self.name)

    def version(self) -> Version:
        """As it is now. A file that cannot be read has none."""
        if not self.image:
            return Version(digest=self.digest)
        try:
            if member := self.image.member:
                return Version(member.size, member.archive.mtime_ns, digest_of(member))
            status = self.path.stat()
            digest = digest_of(self.path) if self.path.is_file() else ""
        except (OSError, ArchiveError):
            return Version()
        return Version(status.st_size, status.st_mtime_ns, digest)

    def is_at(self, version: Version) -> bool:
        if not self.image:
            return self.digest == version.digest
        return is_unchanged(self.image.member or self.path, Origin(0, "", *version))


@dataclass(frozen=True)
class Job:
    """The unit of work, retry and resume."""

    images: list[Item]


def store_among(paths: Sequence[Path]) -> Path | None:
    stores = [path for path in paths if os.path.isfile(path / MANIFEST_NAME)]  # noqa: PTH113 (never raises)
    if stores and len(paths) > 1:
        raise SettingsError(f"{stores[0]}: is a store, which is captioned on its own")
    return stores[0] if stores else None


def list_items(paths: Sequence[Path]) -> Iterator[Item]:
    """In order. A file that is named twice comes twice."""
    if not (path := store_among(paths)):
        images = enumerate(each_image(paths))
        yield from (Item(position, str(image.given), image) for position, image in images)
        return
    if not len(store := FeatureStore(path)):
        raise CaptionerError(f"{path}: holds no images")
    digests = sorted(store.digests(store).items())
    yield from (Item(position, key, None, digest) for position, (key, digest) in enumerate(digests))
