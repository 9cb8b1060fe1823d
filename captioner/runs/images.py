"""`images.json`: what a run trained and validated on, so that a score can say what it has seen."""

import hashlib
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from captioner.data.caption_files import CaptionedImage
from captioner.runs.record import read_record
from extract.base.bulk import collector_paused
from extract.base.formats import Format, Json
from extract.base.progress import activity
from extract.store import FeatureStore

IMAGES_NAME = "images.json"
_STRINGS = ("text", "unrecorded", "unrecorded_text")  # the lists beside "train" and "val"


class Fingerprint(NamedTuple):
    key: str
    content: str  # the store's digest of the picture
    captions: int  # their CRC-32

    @classmethod
    def of(cls, key: str, content: str, captions: Iterable[str]) -> "Fingerprint":
        return cls(key, content, zlib.crc32("\n".join(sorted(captions)).encode(errors="replace")))

    def nameless(self) -> "Fingerprint":
        """As it is stored, so that a run can be shared without its pictures' names."""
        return Fingerprint(_digest(self.key), self.content, self.captions)


def fingerprints(store: FeatureStore, images: Mapping[str, CaptionedImage]) -> list[Fingerprint]:
    with activity("Identifying the images"):
        digests = store.digests(images)
        return [Fingerprint.of(key, digests[key], images[key].captions) for key in images]


def _to_version_2(data: Json) -> Json:
    """Version 1 held the keys themselves, and nothing of sentences without images."""
    splits = {s: [Fingerprint(*row).nameless() for row in data[s]] for s in ("train", "val")}
    return data | splits | {"text": [], "unrecorded_text": []}


RUN_IMAGES = Format("captioner-run-images", [_to_version_2])


@dataclass(frozen=True)
class RunImages:
    train: Sequence[Fingerprint] = ()  # nameless
    val: Sequence[Fingerprint] = ()
    text: Sequence[str] = ()  # the `sentence_digest` of each sentence without an image
    unrecorded: Sequence[str] = ()  # names of the runs, itself or its ancestors, with no record
    unrecorded_text: Sequence[str] = ()  # and of those that kept none of their --text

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
            found = cls(train, val, *([*map(str, data[name])] for name in _STRINGS))
        if not found.text and "text" in read_record(run).inputs:
            return found | cls(unrecorded_text=[run.resolve().name])
        return found

    def write(self, run: Path) -> None:
        stored = {name: getattr(self, name) for name in ("train", "val", *_STRINGS)}
        RUN_IMAGES.write(run / IMAGES_NAME, stored, indent=None)

    def __or__(self, other: "RunImages") -> "RunImages":
        both = ([*getattr(self, f.name), *getattr(other, f.name)] for f in fields(self))
        return RunImages(*([*dict.fromkeys(items)] for items in both))

    def use_of(self, image: Fingerprint, captions: Collection[str]) -> str | None:
        """Whether an image was seen in "train" or "val": its content, or its key with its captions.

        The second finds a copy that was resized or recompressed. A key alone proves nothing, since
        many data sets have a 0001.jpg. To read most of its captions as --text is to train on it.
        """
        key, content, crc = image.nameless()
        uses = self._uses.get(content), self._uses.get((key, crc))
        as_text = sum(sentence_digest(text) in self._text for text in captions) if self.text else 0
        if "train" in uses or 2 * as_text > len(captions):
            return "train"
        return "val" if "val" in uses else None

    def has_name(self, key: str) -> bool:
        return _digest(key) in self._keys

    @cached_property
    def _uses(self) -> dict[object, str]:
        uses: dict[object, str] = {}
        for use, images in {"val": self.val, "train": self.train}.items():
            for key, content, crc in images:
                uses[content] = uses[key, crc] = use
        return uses

    @cached_property
    def _keys(self) -> set[str]:
        return {image.key for image in (*self.train, *self.val)}

    @cached_property
    def _text(self) -> set[str]:
        return set(self.text)


def sentence_digest(sentence: str) -> str:
    """The same whatever its case, spacing and punctuation."""
    return _digest("".join(filter(str.isalnum, sentence.casefold())))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
