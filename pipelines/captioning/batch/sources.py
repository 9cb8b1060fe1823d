"""What is to be captioned: image files, or the records of a store."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from extract.base.errors import CaptionerError, SettingsError
from extract.base.formats import Json
from extract.images import FoundImage
from extract.images.finding import each_image
from extract.store import FeatureStore
from extract.store.manifest import MANIFEST_NAME
from extract.store.origins import Version, version_of


class Item(NamedTuple):
    position: int  # among all that were named
    name: str  # as the user would write it; or a store's key
    image: FoundImage | None  # None for a record
    digest: str = ""  # of a record

    @property
    def path(self) -> Path:
        return self.image.path if self.image else Path(self.name)

    def version(self, known: Version = Version()) -> Version:  # noqa: B008 (a tuple)
        """As it is now. A file is read only if its stamp is not the `known` one."""
        if not self.image:
            return Version(digest=self.digest)
        if self.image.fault:
            return Version()
        return version_of(self.image.place, {known.stamp: known.digest})


class Outcome(NamedTuple):
    version: Version
    entry: Json | None  # from `Caption.to_json`
    cause: str | None = None  # of there being no entry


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
