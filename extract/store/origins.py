"""Whether an image file is still the one that a result was made from."""

import logging
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from extract.archives.members import Archive, ArchiveError, Member, digest_of_bytes
from extract.archives.reading import MemberReader, list_images, on_disk
from extract.base.errors import StoreError
from extract.base.formats import Format
from extract.base.paths import sha256_of, stamp_of
from extract.store.records import Origin

_STAMPS_NAME = "stamps.json"
_STAMPS = Format("captioner-stamps", remedy="remove it", error=StoreError)

logger = logging.getLogger(__name__)


class Version(NamedTuple):
    """Results are keyed by the digest. The stamp only saves reading the file again."""

    size: int = 0
    stamp: int = 0
    digest: str = ""


def version_of(image: Path | Member, known: Mapping[int, str] = {}) -> Version:
    """As it is now; empty if it cannot be read. `known` has digests by stamp."""
    try:
        if isinstance(image, Path):
            size, stamp = (status := image.stat()).st_size, stamp_of(status)
        else:
            size, stamp = image.size, image.stamp
        return Version(size, stamp, known.get(stamp) or _digest(image))
    except (OSError, ArchiveError):
        return Version()


def is_unchanged(image: Path | Member, origin: Origin | Version) -> bool:
    return version_of(image, {origin.stamp: origin.digest}).digest == origin.digest


def read_stamps(store: Path) -> dict[str, Version]:
    """By key: files that were last seen with another stamp than their records', such as copies."""
    if not (store / _STAMPS_NAME).exists():
        return {}
    with _STAMPS.reading(store / _STAMPS_NAME) as data:
        return {key: Version(*version) for key, version in data["images"].items()}


def write_stamps(store: Path, stamps: dict[str, Version]) -> None:
    _STAMPS.write(store / _STAMPS_NAME, {"images": stamps}, indent=None)


def locate(path: Path) -> Path | Member | None:
    """The file at `path`, or the member of an archive that it names. None if there is neither."""
    if (archive := on_disk(path)) == path:
        return path if path.exists() else None
    return _by_name(Archive.at(archive)).get(path.relative_to(archive).as_posix())


@lru_cache(maxsize=64)
def _by_name(archive: Archive) -> dict[str, Member]:
    try:
        return {member.name: member for member in list_images(archive.path)}
    except ArchiveError as error:
        logger.warning("%s", error)
        return {}


def _digest(image: Path | Member) -> str:
    if isinstance(image, Path):
        return sha256_of(image)[:32] if image.is_file() else ""  # A pipe would never end.
    with closing(MemberReader()) as reader:
        return image.digest or digest_of_bytes(reader.read(image))
