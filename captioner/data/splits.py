"""Dividing a caption file's images into train, val and test, with no picture in two."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from pathlib import Path

from captioner.data.caption_files import CaptionedImage, Columns, Split
from captioner.data.caption_files.reader import read_captions
from extract.base.errors import CaptionerError, examples

logger = logging.getLogger(__name__)

Splits = dict[Split, list[CaptionedImage]]

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 5000  # as in the Karpathy split


@dataclass(frozen=True)
class Overlaps:
    """What the names do not show, by each image's `tag`. A run keeps it, to divide alike again."""

    copies: Mapping[str, int] = field(default_factory=dict)  # one number for each repeated picture
    used: Mapping[str, str] = field(default_factory=dict)  # by the --init run: "train" or "val"


def tag(image: CaptionedImage) -> str:
    """Stands for an image of a `Listing`, without giving its name away."""
    name = f"{image.split}:{image.name}".encode(errors="replace")
    return hashlib.blake2b(name, digest_size=8).hexdigest()


class Listing:
    """The images, each in the split that the files give it. If they give none, that is train."""

    def __init__(self, files: Mapping[str, Path], columns: Columns) -> None:
        """`files` has "captions", and perhaps "val" and "test": files that are those splits."""
        read = partial(read_captions, image_column=columns.image, caption_column=columns.caption)
        self._source = files["captions"]
        images = read(self._source).images
        unsplit = all(image.split is None for image in images)
        splits: Splits = {"train": images if unsplit else [], "val": [], "test": []}
        for image in images:
            if image.split:
                splits[image.split].append(image)
        if unused := len(images) - sum(map(len, splits.values())):
            logger.info("%s: %d image(s) are in no split, and are not used", self._source, unused)
        for split in ("val", "test"):
            if split in files:
                splits[split] = read(files[split]).images
        _refuse_overlap(splits, files)
        self._draws_test = unsplit and not splits["test"]
        self.images = [image for split in splits for image in _marked(splits[split], split)]

    def divide(self, seed: int, overlaps: Overlaps, least: int = 0) -> Splits:
        """Where there is no val split, a seeded hash of `least` names or more draws one."""

        def earlier_use(image: CaptionedImage) -> str | None:
            return overlaps.used.get(tag(image)) if overlaps.used else None

        splits: Splits = {"train": [], "val": [], "test": []}
        for image in self._distinct(overlaps.copies) if overlaps.copies else self.images:
            splits[image.split or "train"].append(image)
        if seen := [image.name for image in splits["val"] if earlier_use(image) == "train"]:
            logger.warning(
                "%s: %d val image(s) are left out, since the run of --init trained on them (%s)",
                *(self._source, len(seen), examples(seen)),
            )
            splits["val"] = [image for image in splits["val"] if earlier_use(image) != "train"]
        if splits["val"] or len(splits["train"]) < least:
            return splits

        def shuffled(image: CaptionedImage) -> bytes:
            return hashlib.sha256(f"{seed}:{image.name}".encode(errors="replace")).digest()

        order = sorted(splits["train"], key=shuffled)
        count = max(1, min(round(len(order) * _HELD_OUT_SHARE), _MOST_HELD_OUT))
        drawn: tuple[Split, ...] = ("val", "test") if self._draws_test else ("val",)
        for split in drawn:
            chosen = [image for image in order if earlier_use(image) in (None, split)][:count]
            names = {image.name for image in chosen}
            order = [image for image in order if image.name not in names]
            splits[split] = _marked(chosen, split)
        sizes = " and ".join(f"{len(splits[split])} for {split}" for split in drawn)
        logger.info(
            "%s gives no val split: a seeded hash of the names picked %s", self._source, sizes
        )
        return splits | {"train": order}

    def _distinct(self, copies: Mapping[str, int]) -> list[CaptionedImage]:
        """Copies of a picture become one image. Of two splits, the more held-out one keeps it."""
        images, pictures = dict(enumerate(self.images)), defaultdict(list)
        rank = {"test": 0, "val": 1, "train": 2, None: 2}
        for place in sorted(images, key=lambda at: (rank[images[at].split], images[at].name)):
            if (picture := copies.get(tag(images[place]))) is not None:
                pictures[picture].append(place)
        joined, left_out = [], []
        for first, *others in pictures.values():
            for place in others:
                kept, copy = images[first], images[place]
                if copy.split != kept.split:
                    left_out.append(f"{copy.name} in {copy.split} is {kept.name} in {kept.split}")
                elif copy.split != "train" and isinstance(copy.image_id, int):
                    continue  # A file of results must have every id of a benchmark's split.
                else:
                    joined.append(f"{copy.name} is {kept.name}")
                    captions = tuple(dict.fromkeys(kept.captions + copy.captions))
                    images[first] = replace(kept, captions=captions)
                del images[place]
        for found, fate in [
            (joined, "repeat a picture, and give it their captions"),
            (left_out, "repeat a held-out picture, and are left out"),
        ]:
            if found:
                logger.warning(
                    "%s: %d image(s) %s (%s)", self._source, len(found), fate, examples(found)
                )
        return [*images.values()]


def _marked(images: Collection[CaptionedImage], split: Split) -> list[CaptionedImage]:
    return [
        i if i.split == split else CaptionedImage(i.name, i.image_id, split, i.captions, i.location)
        for i in images
    ]


def _refuse_overlap(splits: Splits, files: Mapping[str, Path]) -> None:
    for first, second in combinations(splits, 2):
        if first in files or second in files:
            earlier = {image.name: image for image in splits[first]}
            if both := [i.name for i in splits[second] if _is_same(i, earlier.get(i.name))]:
                here, there = (files.get(split, files["captions"]) for split in (second, first))
                raise CaptionerError(
                    f"{here}: {len(both):,} of its {second} images ({examples(both)}) are also "
                    f"{first} images in {there}; an image belongs to one split, so remove them "
                    "from one file, or give each name its folder if they are other images"
                )


def _is_same(image: CaptionedImage, namesake: CaptionedImage | None) -> bool:
    if namesake and image.location and namesake.location:
        return image.location == namesake.location
    return namesake is not None
