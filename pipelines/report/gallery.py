"""The gallery's cards: an image, its references, and each run's caption and attention."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from captioner.data.caption_files import CaptionedImage, ImageId
from captioner.decoding.ranking import Hypothesis
from captioner.evaluation.evaluator import Evaluation, Evaluator
from extract.archives.members import ArchiveError
from extract.archives.reading import sources_of
from extract.base.errors import CaptionerError, examples
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.images.decoding import ImageError, load_image
from extract.images.finding import FoundImage, find_images
from extract.store import FeatureStore, KeyMatcher, Origin
from extract.store.matching import as_key
from extract.store.origins import locate, version_of
from pipelines.captioning.caption import make_caption, place_attention
from pipelines.pages import thumbnail

logger = logging.getLogger(__name__)

LABELS = {"CIDEr": "CIDEr-D"} | {f"Bleu_{n}": f"BLEU-{n}" for n in (4, 3, 2, 1)}
LABELS |= {"ROUGE_L": "ROUGE-L", "METEOR": "METEOR", "SPICE": "SPICE"}
_BLANK_SIZE = (400, 300)
_THUMBNAIL_SIDE = 384

Picture = tuple[str, tuple[int, int]]  # a thumbnail as a data URL, and the original's size


class Pictures:
    """From the folder given, or else from where the store says that they were extracted."""

    def __init__(self, folder: PathLike | None) -> None:
        self._folder = folder
        found = find_images([folder]) if folder else []
        self._found = {as_key(image.relative): image for image in found}
        self._matcher = KeyMatcher({name: image.path for name, image in self._found.items()})
        self._digests: dict[str, str] = {}  # of those shown
        self.missing: dict[str, str] = {}  # each key's cause
        self.changed: dict[str, None] = {}

    def check(self, store: FeatureStore, images: Mapping[str, CaptionedImage]) -> None:
        if self._folder and not any(self._matches(store, *item) for item in images.items()):
            raise CaptionerError(
                f"{self._folder}: holds none of the split's images, such as {next(iter(images))}"
            )

    def read(self, store: FeatureStore, key: str, image: CaptionedImage) -> Picture | None:
        found, original = self._matches(store, key, image), store.image_path(key)
        place = found[0].place if found else not self._folder and original and locate(original)
        if found[1:] or not place:
            twins = " or ".join(str(twin.path) for twin in found[:2])
            self.missing[key] = f"could be {twins}" if found else "not found"
            return None
        try:
            [source] = sources_of([place])
            picture = load_image(source, lambda p: (thumbnail(p, _THUMBNAIL_SIDE), p.size))
        except (ArchiveError, ImageError) as error:
            self.missing[key] = getattr(error, "cause", str(error))
            return None
        self._digests[key] = version_of(place).digest
        return picture

    def has_changed(self, key: str, origin: Origin | None) -> bool:
        """Whether the picture shown is another than the one that some features were made from."""
        if changed := bool(origin and self._digests.get(key, origin.digest) != origin.digest):
            self.changed[key] = None
        return changed

    def warn(self) -> None:
        if self.changed:
            logger.warning(
                "%d image(s) have changed since they were extracted (%s), so their captions and "
                "scores are of the earlier pictures; run extract again",
                *(len(self.changed), examples(self.changed)),
            )
        if self.missing:
            logger.warning(
                "%d image(s) are shown as blanks (%s: %s); name their folder with --images",
                *(len(self.missing), *next(iter(self.missing.items()))),
            )

    def _matches(self, store: FeatureStore, key: str, image: CaptionedImage) -> list[FoundImage]:
        """In the folder. The original's folders tell train/001.jpg from val/001.jpg."""
        original = store.image_path(key)
        names = self._matcher.match(as_key(original.as_posix()) if original else image.name)
        return [self._found[name] for name in names or self._matcher.match(key, image.image_id)]


class Gallery:
    """The first run that is added decides which images are shown."""

    def __init__(self, limit: int, pictures: Pictures) -> None:
        self._limit, self._pictures = limit, pictures
        self.metric = ""  # the score that cards show, if any
        self.cards: dict[ImageId, dict[str, Any]] = {}

    def add_run(self, evaluator: Evaluator, evaluation: Evaluation) -> None:
        predictor, store = evaluator.predictor, evaluator.store
        self.metric = self.metric or next((k for k in LABELS if k in evaluation.scores.overall), "")
        scores = {image: row.get(self.metric) for image, row in evaluation.scores.per_image.items()}
        if not self.cards:
            ranked = sorted(evaluation.captions, key=lambda image: scores.get(image) or 0)[::-1]
            for image in counted(evenly_spaced(ranked, self._limit), "Reading the pictures"):
                self.cards[image] = self._card(evaluator, evaluation.keys[image])
        best = {evaluation.keys[image]: evaluation.candidates[image][0] for image in self.cards}
        maps = counted(_stored_attention(evaluator, best), "Tracing attention", len(best))
        view = predictor.models[0].views[0]
        for weights, (image, card), key in zip(maps, self.cards.items(), best, strict=True):
            width, height = store.image_size(key)
            size = (width, height) if width and height else card["size"]
            changed = self._pictures.has_changed(card["name"], store.entries(view)[key].origin)
            boxes, attention = store.read_view(key, view).boxes, None
            if weights is not None and not changed:
                attention = place_attention(view, store.views[view], weights, boxes, size)
            by_direction: dict[str, Hypothesis] = {}
            for found in evaluation.candidates[image]:
                by_direction.setdefault(found.direction, found)
            caption = make_caption(
                predictor.runs[0].codec, [*by_direction.values()], attention=attention
            )
            shown = {"width": size[0], "height": size[1], "changed": changed}
            card["runs"].append(caption.to_json() | shown | {"score": scores.get(image)})

    def _card(self, evaluator: Evaluator, key: str) -> dict[str, Any]:
        store, image = evaluator.store, evaluator.images[key]
        picture, size = self._pictures.read(store, key, image) or (None, _blank_size(store, key))
        return {
            "name": key,
            "picture": picture,
            "size": size,
            "references": image.captions,
            "runs": [],
        }


def evenly_spaced(ranked: Sequence[ImageId], limit: int) -> list[ImageId]:
    """From the best to the worst, so that a sample flatters no model."""
    places = np.linspace(0, len(ranked) - 1, min(limit, len(ranked)))
    return [ranked[round(place)] for place in places]


def _stored_attention(evaluator: Evaluator, captions: dict[str, Hypothesis]) -> Iterator[Any]:
    """Only the scores say which images are shown. To trace all while decoding would cost more."""
    predictor = evaluator.predictor
    if not predictor.models[0].has_attention:
        yield from [None] * len(captions)
        return
    for keys, features in predictor.batches(evaluator.records, [*captions], evaluator.batch_size):
        yield from predictor.attention(features, [captions[key] for key in keys])


def _blank_size(store: FeatureStore, key: str) -> tuple[int, int]:
    width, height = store.image_size(key)
    if width and height:
        return width, height
    for record in store[key].views.values():
        if record.boxes is not None:
            right, bottom = record.boxes[:, 2:].max(0).clip(1)
            return math.ceil(right), math.ceil(bottom)
    return _BLANK_SIZE
