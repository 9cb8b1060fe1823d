"""Whether an image file is still the one that a result was made from."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from extract.archives import ArchiveError, Member, MemberReader, find_member
from extract.archives.members import digest_of_bytes
from extract.base.paths import sha256_of, stamp_of
from extract.store.records import Origin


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


def locate(path: Path) -> Path | Member | None:
    """The file at `path`, or the member of an archive that it names. None if there is neither."""
    return path if path.exists() else find_member(path)


def _digest(image: Path | Member) -> str:
    if isinstance(image, Path):
        return sha256_of(image)[:32] if image.is_file() else ""  # A pipe would never end.
    with closing(MemberReader()) as reader:
        return image.digest or digest_of_bytes(reader.read(image))
