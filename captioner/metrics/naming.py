"""Against labels alone: how often captions name the labelled thing, and invent a COCO animal."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from captioner.data.caption_files import CaptionFile, Columns, ImageId
from captioner.data.caption_files.choosing import NoSuchColumnError
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.reader import read_source
from captioner.metrics.coco_objects import objects_in, words_of
from captioner.metrics.contract import ImageSet, Metric, NBest, Scorer, Scores
from captioner.names.lists import bundled_rows
from extract.base.errors import CaptionerError, examples
from extract.base.paths import PathLike

logger = logging.getLogger(__name__)

Names = tuple[str, ...]  # of one image's thing, in plain words; its label comes first

_ANIMALS = {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"}
# CHAIR would take each of these for one of those.
_OTHER_THINGS = (
    "panda bear|koala bear|gummy bear|panda|goat|bison|buffalo|sea ?horse|rocking horse|sea cow|"
    "prairie dog|corn dog|elephant seal|zebra crossing|bull shark|bull frog|eagle ray|crow bar"
)


class Naming(Metric):
    """`labels` is a table with the columns image and label, and perhaps also and split."""

    name = "naming"

    def __init__(self, labels: PathLike) -> None:
        self.inputs = [Path(labels)]

    def listed(self) -> CaptionFile:
        return replace(self._file, images=[replace(i, captions=()) for i in self._file.images])

    def prepare(self, scored: ImageSet) -> Scorer:
        from extract.store import KeyMatcher

        listed = {image.name: image.captions for image in self._file.images}
        matcher = KeyMatcher(dict.fromkeys(listed))
        found = [(image, matcher.match(image.name, image.image_id)) for image in scored.images]
        if lacking := [image.name for image, keys in found if len(keys) != 1]:
            raise CaptionerError(
                f"{self.inputs[0]}: {len(lacking):,} of the {len(found):,} images have no label, "
                f"or are not listed just once ({examples(lacking)})"
            )
        names = {image.image_id: listed[key] for image, [key] in found}
        return partial(_score, names, str(self.inputs[0]))

    @cached_property
    def _file(self) -> CaptionFile:
        """Each image has its `Names` for captions."""
        path = self.inputs[0]
        if not (file := _read_column(path, "label")):
            raise CaptionerError(f"{path}: needs a column called 'label', beside the image's")
        also = {i.image_id: i.captions for i in (_read_column(path, "also") or file).images}
        images, bare = [], []
        for image in file.images:
            if labels := _names_in(image.captions):
                names = dict.fromkeys(labels + _names_in(also.get(image.image_id, ())))
                images.append(replace(image, captions=tuple(names)))
            else:
                bare.append(image.name)
        if not images:
            raise CaptionerError(f"{path}: no label is in words; write 'goldfish', not its number")
        if bare:
            logger.warning("%s: %d image(s) have no label (%s)", path, len(bare), examples(bare))
        return replace(file, images=images)


class _Cells(Collector):
    def add_caption(self, image_id: ImageId, caption: object) -> None:
        if caption not in (None, ""):  # as most cells of `also` are
            super().add_caption(image_id, caption)


def _read_column(path: Path, column: str) -> CaptionFile | None:
    try:
        return read_source(_Cells(path, Columns(caption=f"{column}.whole")))
    except CaptionerError as error:
        if not isinstance(error.__cause__, NoSuchColumnError):
            raise
        if path.is_file() and f'"{column}":'.encode() in path.read_bytes():
            raise CaptionerError(f"{path}: give every entry {column!r}, if only empty") from error
        return None


def _names_in(cells: Sequence[str]) -> list[str]:
    """`Bass_(fish)|sea bass` is two names, of which the first is "bass"."""
    parts = re.split("[|,;]", re.sub(r"\(.*?\)|[_*]", " ", "|".join(cells)))
    return [" ".join(words_of(part)) for part in parts if re.search(r"(?<!\w)[^\W\d]+\b", part)]


def _score(names: dict[Any, Names], labels: str, captions: NBest) -> Scores:
    per_image: dict[Any, dict[str, Any]] = {}
    holders, by_label = defaultdict(set), defaultdict(list)  # each word's images; each label's hits
    for image, (caption, *_) in captions.items():
        words, label = words_of(caption), names[image][0]
        named = float(not _last_words(names[image]).isdisjoint(words))
        invented = _invented(" ".join(words), names[image])
        row = {"Named": named, "Invented": float(bool(invented))}
        per_image[image] = row | {"label": label, "invented": invented}
        by_label[label].append(named)
        for word in words:
            holders[word].add(image)
    # Every caption with every image's label: what listing many things would earn.
    pairs = sum(
        count * len(set().union(*(holders[word] for word in _last_words(its))))
        for its, count in Counter(names[image] for image in captions).items()
    )
    summary = {
        "labels": labels,
        "label_count": len(by_label),
        "named_by_label": fmean(map(fmean, by_label.values())),
        "named_by_chance": pairs / len(captions) ** 2,
    }
    overall = {key: fmean(row[key] for row in per_image.values()) for key in ("Named", "Invented")}
    return Scores(overall, per_image, summary=summary)


def _invented(caption: str, names: Names) -> list[str]:
    """The mentions of COCO's animals that no name is a kind of. An elephant seal is no elephant."""
    kinds = [kind for name in names for kind in (name, *_broader().get(name, ()))]
    supported = {found for kind in kinds for words, found in _animals(kind) if kind.endswith(words)}
    phrases = [re.escape(name) for name in names if " " in name]
    return [words for words, found in _animals(caption, *phrases) if found not in supported]


def _animals(text: str, *but_for: str) -> list[tuple[str, str]]:
    for pattern in (_OTHER_THINGS, *but_for):
        text = re.sub(rf"\b({pattern})(e?s)?\b", "it", text)
    return [mention for mention in objects_in(text) if mention[1] in _ANIMALS]


@cache
def _last_words(names: Names) -> frozenset[str]:
    """In the singular and in the plural, such as both "cactuses" and "cacti"."""
    import inflect  # It takes a second or two.

    modern, classical = inflect.engine(), inflect.engine()
    classical.classical()
    turns = modern.plural_noun, classical.plural_noun, modern.singular_noun
    words = [name.split()[-1] for name in names]
    return frozenset([*words, *(turn(word) or word for word in words for turn in turns)])


@cache
def _broader() -> dict[str, list[str]]:
    """For each bundled name, in any of its forms: its gloss, itself, and its broader names."""
    rows, found = {row["name"]: row for row in bundled_rows()}, dict[str, list[str]]()
    for name, row in rows.items():
        kinds = [row["gloss"], name]
        while (wider := rows.get(kinds[-1], {}).get("broader")) and wider not in kinds:
            kinds.append(wider)
        found |= dict.fromkeys(_names_in([name, row["plural"], row["also"]]), _names_in(kinds))
    return found
