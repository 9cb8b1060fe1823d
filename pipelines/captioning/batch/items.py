"""A job's items, which are image files or the records of a store, and what became of them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from extract.archives.reading import MemberReader
from extract.base.errors import CaptionerError, SettingsError
from extract.base.formats import Json
from extract.base.paths import printable, stamp_of
from extract.base.progress import Task
from extract.images.finding import FoundImage, each_image
from extract.store import FeatureStore
from extract.store.manifest import MANIFEST_NAME
from extract.store.origins import Version, version_of
from pipelines.captioning.captioner import Named

Marks = dict[str, str]  # what a person corrects: an image's captions, each with its `needs_review`

NOT_NAMED = -1  # the position of an image that only an earlier call named
KINDS = {
    "other-rows": "row(s) of images that were not named",
    "corrections": "corrected, accepted or deleted row(s)",
    "sidecars": "sidecar(s) that may be your own",
}


class Item(NamedTuple):
    position: int  # among all that were named
    name: str  # as the user would write it; or a store's key
    image: FoundImage | None  # None for a record
    digest: str = ""  # of a record

    @property
    def path(self) -> Path:
        return self.image.path if self.image else Path(self.name)

    def source(self, reader: MemberReader) -> Named:
        return (str(self.path), self.image.contents(reader)) if self.image else (self.name, None)

    def version(self, known: Version = Version()) -> Version:  # noqa: B008 (a tuple)
        """As it is now. A file is read only if its stamp is not the `known` one."""
        if not self.image:
            return Version(digest=self.digest)
        if self.image.fault:
            return Version()
        return version_of(self.image.place, {known.stamp: known.digest})


class Outcome(NamedTuple):
    item: Item
    version: Version
    entry: Json | None  # from `Caption.to_json`
    cause: str | None = None  # of there being no entry
    # Only a journal knows the rest.
    is_current: bool = True
    row_digest: str | None = None  # of the picture, when we last wrote its row
    row_marks: Marks = {}  # noqa: RUF012 (only read)


class Tally:
    """What is not the job's own to replace stays, unless `discard` names its kind."""

    def __init__(self, discard: str | Iterable[str]) -> None:
        self.discard = {discard} if isinstance(discard, str) else set(discard)
        if unknown := self.discard - KINDS.keys():
            raise SettingsError(f"cannot discard {min(unknown)!r}; choose from {', '.join(KINDS)}")
        self.kept, self.discarded = Counter[str](), Counter[str]()
        self.skipped: dict[str, str] = {}  # each with its cause
        self.outdated: set[str] = set()  # images that have changed under a person's caption

    def keeps(self, kind: str) -> bool:
        """Count one of that kind."""
        (self.discarded if kind in self.discard else self.kept)[kind] += 1
        return kind not in self.discard

    def count(self, outcomes: Iterable[Outcome], task: Task) -> Iterator[Outcome]:
        for outcome in outcomes:
            if outcome.cause:
                self.skipped[printable(outcome.item.name)] = outcome.cause
            task.advance()
            yield outcome


def stamp_if_any(path: Path) -> int:
    return stamp_of(path.stat()) if path.exists() else 0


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


def named_from(out: Path, item: Item) -> Item:
    """As `datasets` wants it in a metadata file: a plain file, by its path within that folder."""
    paths = ((item.name, out.parent), (item.path, out.parent.resolve()))  # Either may be a link.
    inside = (name for pair in paths if not (name := os.path.relpath(*pair)).startswith("../"))
    if not item.image or item.image.member or not (name := next(inside, "")):
        raise SettingsError(
            f"{item.name}: a {out.name} lists image files within its own folder; "
            "write it there, or name another --out"
        )
    return item._replace(name=name)
