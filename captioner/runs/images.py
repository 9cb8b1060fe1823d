"""`images.json`: what a run trained and validated on, so that a score can say what it has seen."""

import hashlib
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from captioner.data.caption_files import CaptionedImage, Split
from extract.base.bulk import collector_paused
from extract.base.errors import examples
from extract.base.formats import Format, Json
from extract.base.progress import activity
from extract.store import FeatureStore

logger = logging.getLogger(__name__)

IMAGES_NAME = "images.json"


class Fingerprint(NamedTuple):
    key: str
    content: str  # the store's digest of the picture
    captions: int  # their CRC-32

    def nameless(self) -> "Fingerprint":
        """As it is stored, so that a run can be shared without its pictures' names."""
        return Fingerprint(_name_digest(self.key), self.content, self.captions)


def _to_version_2(data: Json) -> Json:
    """Version 1 held the keys themselves."""
    return data | {s: [Fingerprint(*row).nameless() for row in data[s]] for s in ("train", "val")}


RUN_IMAGES = Format("captioner-run-images", [_to_version_2])


class ImageSet:
    """Holds a picture if it has its content, or else both its key and its captions.

    The second finds a copy that was resized or recompressed. A key alone proves nothing, since
    many data sets have a 0001.jpg.
    """

    def __init__(self, nameless: Sequence[Fingerprint]) -> None:
        self._contents = {image.content for image in nameless}
        self._captioned = {(image.key, image.captions) for image in nameless}
        self.keys = {image.key for image in nameless}

    def __contains__(self, image: Fingerprint) -> bool:
        key, content, captions = image.nameless()
        return content in self._contents or (key, captions) in self._captioned

    def has_name(self, key: str) -> bool:
        return _name_digest(key) in self.keys


@dataclass(frozen=True)
class RunImages:
    train: Sequence[Fingerprint] = ()  # nameless
    val: Sequence[Fingerprint] = ()
    unrecorded: Sequence[str] = ()  # names of the runs, itself or its ancestors, with no record

    @classmethod
    @collector_paused()
    def read(cls, run: Path) -> "RunImages":
        path = run / IMAGES_NAME
        if not path.exists():
            return cls(unrecorded=[run.resolve().name])
        with RUN_IMAGES.reading(path) as data:
            train, val = (
                [Fingerprint(str(key), str(content), int(crc)) for key, content, crc in data[split]]
                for split in ("train", "val")
            )
            return cls(train, val, [str(name) for name in data["unrecorded"]])

    @classmethod
    def of(cls, splits: Mapping[Split | None, Sequence[Fingerprint]]) -> "RunImages":
        return cls(*([image.nameless() for image in splits[split]] for split in ("train", "val")))

    def write(self, run: Path) -> None:
        fields = {"unrecorded": self.unrecorded, "train": self.train, "val": self.val}
        RUN_IMAGES.write(run / IMAGES_NAME, fields, indent=None)

    def __or__(self, other: "RunImages") -> "RunImages":
        return RunImages(
            [*dict.fromkeys([*self.train, *other.train])],
            [*dict.fromkeys([*self.val, *other.val])],
            [*dict.fromkeys([*self.unrecorded, *other.unrecorded])],
        )


def record_images(
    run: Path, store: FeatureStore, images: Mapping[str, CaptionedImage], parent: Path | None
) -> None:
    """For a new run. `images` are those of every split, by key; `parent` gave its first weights."""
    splits = _by_split(store, images)
    _warn_of_duplicates(splits)
    inherited = RunImages.read(parent) if parent else RunImages()
    if parent:
        trained_on = ImageSet(inherited.train)
        if seen := [i.key for i in (*splits["val"], *splits["test"]) if i in trained_on]:
            logger.warning(
                "%s trained on %d of this run's val and test images (%s); their scores will be "
                "too high",
                *(parent, len(seen), examples(seen)),
            )
    (inherited | RunImages.of(splits)).write(run)


def update_images(run: Path, store: FeatureStore, images: Mapping[str, CaptionedImage]) -> None:
    """For a resumed run, whose store may have changed.

    A run without a record gets none: nothing shows that these are the images that it began with.
    """
    if not (run / IMAGES_NAME).exists():
        return
    before = RunImages.read(run)
    splits = _by_split(store, images)
    if (after := before | RunImages.of(splits)) != before:
        after.write(run)


def fingerprints(store: FeatureStore, images: Mapping[str, CaptionedImage]) -> list[Fingerprint]:
    with activity("Identifying the images"):
        digests = store.digests(images)
        return [Fingerprint(key, digests[key], _crc(images[key].captions)) for key in images]


@collector_paused()
def _by_split(
    store: FeatureStore, images: Mapping[str, CaptionedImage]
) -> dict[Split | None, list[Fingerprint]]:
    """Sorted, and without the images that have no captions: training passes those over."""
    captioned = {key: images[key] for key in sorted(images) if images[key].captions}
    splits = defaultdict(list)
    for image in fingerprints(store, captioned):
        splits[images[image.key].split].append(image)
    return splits


def _warn_of_duplicates(splits: Mapping[Split | None, list[Fingerprint]]) -> None:
    first: dict[str, tuple[str, str]] = {}
    pairs = []
    for split in ("train", "val", "test"):
        for key, content, _ in splits[split]:
            other_split, other = first.setdefault(content, (split, key))
            if other_split != split:
                pairs.append(f"{key} in {split} is {other} in {other_split}")
    if pairs:
        logger.warning(
            "%d picture(s) are in two splits (%s); their scores will be too high",
            *(len(pairs), examples(pairs)),
        )


def _crc(captions: Iterable[str]) -> int:
    return zlib.crc32("\n".join(sorted(captions)).encode(errors="replace"))


def _name_digest(key: str) -> str:
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=8).hexdigest()
