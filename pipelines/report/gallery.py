"""The gallery's cards: an image, its references, and each run's caption and attention."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from captioner.data.caption_files import ImageId
from captioner.data.features import load_batches
from captioner.decoding import Hypothesis
from captioner.evaluation.evaluator import Evaluation, Evaluator
from captioner.evaluation.predictor import Predictor
from extract.base.progress import counted
from extract.store import FeatureStore
from pipelines.captioning.caption import Attention, Caption, make_caption, place_attention
from pipelines.report.pictures import Pictures

LABELS = {"CIDEr": "CIDEr-D"} | {f"Bleu_{n}": f"BLEU-{n}" for n in (4, 3, 2, 1)}
LABELS |= {"ROUGE_L": "ROUGE-L", "METEOR": "METEOR", "SPICE": "SPICE"}
_BLANK_SIZE = (400, 300)


class Gallery:
    """The first run that is added decides which images are shown."""

    def __init__(self, limit: int, pictures: Pictures) -> None:
        self._limit, self._pictures = limit, pictures
        self._images: list[ImageId] | None = None
        self.metric = ""  # the score that cards show, if any
        self.cards: list[dict[str, Any]] = []

    def add_run(self, evaluator: Evaluator, evaluation: Evaluation) -> None:
        predictor, store = evaluator.predictor, evaluator.store
        if self._images is None:
            self.metric = next((key for key in LABELS if key in evaluation.scores.overall), "")
            ranked = sorted(evaluation.captions, key=lambda i: self._score(evaluation, i) or 0)
            self._images = evenly_spaced(ranked[::-1], self._limit)
            reading = counted(self._images, "Reading the gallery's pictures")
            self.cards = [self._card(evaluator, evaluation.keys[image]) for image in reading]
        keys = [evaluation.keys[image] for image in self._images]
        best = [evaluation.candidates[image][0] for image in self._images]
        looked = counted(_stored_attention(evaluator, keys, best), "Tracing attention", len(keys))
        view = predictor.models[0].views[0]
        for weights, image, card, key in zip(looked, self._images, self.cards, keys, strict=True):
            found = evaluation.candidates[image]
            width, height = store.image_size(key)
            size = (width, height) if width and height else card["size"]
            changed = self._pictures.has_changed(key, store.entries(view)[key].origin)
            boxes, attention = store.read_view(key, view).boxes, None
            if weights is not None and not changed:
                attention = place_attention(view, store.views[view], weights, boxes, size)
            shown = _best_of_each_direction(predictor, found, attention).to_json()
            shown |= {"width": size[0], "height": size[1], "changed": changed}
            card["runs"].append(shown | {"score": self._score(evaluation, image)})

    def _card(self, evaluator: Evaluator, key: str) -> dict[str, Any]:
        picture = self._pictures.read(evaluator.store, key, evaluator.images[key])
        return {
            "name": key,
            "picture": picture.thumbnail if picture else None,
            "size": picture.size if picture else _size_without_picture(evaluator.store, key),
            "references": evaluator.images[key].captions,
            "runs": [],
        }

    def _score(self, evaluation: Evaluation, image: ImageId) -> float | None:
        return evaluation.scores.per_image.get(image, {}).get(self.metric)


def evenly_spaced(ranked: Sequence[ImageId], limit: int) -> list[ImageId]:
    """From the best to the worst, so that a sample flatters no model."""
    places = np.linspace(0, len(ranked) - 1, min(limit, len(ranked)))
    return [ranked[round(place)] for place in places]


def _stored_attention(
    evaluator: Evaluator, keys: list[str], captions: list[Hypothesis]
) -> Iterator[np.ndarray | None]:
    """Only the scores say which images are shown. To trace all while decoding would cost more."""
    predictor, store, size = evaluator.predictor, evaluator.records, evaluator.batch_size
    if not (model := predictor.models[0]).has_attention:
        yield from [None] * len(keys)
        return
    spans = [slice(start, start + size) for start in range(0, len(keys), size)]
    groups = [keys[span] for span in spans]
    batches = load_batches(store, groups, model.stored_views, predictor.device)
    for span, features in zip(spans, batches, strict=True):
        yield from predictor.attention(features, captions[span])


def _size_without_picture(store: FeatureStore, key: str) -> tuple[int, int]:
    width, height = store.image_size(key)
    if width and height:
        return width, height
    regions = [view for view, info in store.views.items() if info.kind == "regions"]
    for record in store.read(key, regions).views.values():
        if record.boxes is not None:
            right, bottom = record.boxes[:, 2:].max(0).clip(1)
            return math.ceil(right), math.ceil(bottom)
    return _BLANK_SIZE


def _best_of_each_direction(
    predictor: Predictor, found: Sequence[Hypothesis], attention: Attention | None
) -> Caption:
    best = {h.direction: h for h in reversed(found)}
    kept = [h for h in found if best[h.direction] is h]
    return make_caption(predictor.runs[0].codec, kept, attention=attention)
