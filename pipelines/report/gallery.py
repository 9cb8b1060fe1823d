"""The gallery's cards: an image, its references, and each run's caption and attention."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from captioner.data.caption_files import ImageId
from captioner.data.features import load_batches
from captioner.decoding import Hypothesis
from captioner.evaluation.evaluator import Evaluation, Evaluator
from extract.base.progress import counted
from extract.store import FeatureStore
from pipelines.captioning.caption import make_caption, place_attention
from pipelines.report.pictures import Pictures

LABELS = {"CIDEr": "CIDEr-D"} | {f"Bleu_{n}": f"BLEU-{n}" for n in (4, 3, 2, 1)}
LABELS |= {"ROUGE_L": "ROUGE-L", "METEOR": "METEOR", "SPICE": "SPICE"}
_BLANK_SIZE = (400, 300)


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
        looked = counted(_stored_attention(evaluator, best), "Tracing attention", len(best))
        view = predictor.models[0].views[0]
        for weights, (image, card), key in zip(looked, self.cards.items(), best, strict=True):
            width, height = store.image_size(key)
            size = (width, height) if width and height else card["size"]
            changed = self._pictures.has_changed(key, store.entries(view)[key].origin)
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
    predictor, keys, size = evaluator.predictor, [*captions], evaluator.batch_size
    if not predictor.models[0].has_attention:
        yield from [None] * len(keys)
        return
    batches = [keys[start : start + size] for start in range(0, len(keys), size)]
    loaded = load_batches(evaluator.records, batches, [*predictor.views], predictor.device)
    for batch, features in zip(batches, loaded, strict=True):
        yield from predictor.attention(features, [captions[key] for key in batch])


def _blank_size(store: FeatureStore, key: str) -> tuple[int, int]:
    width, height = store.image_size(key)
    if width and height:
        return width, height
    regions = [view for view, info in store.views.items() if info.kind == "regions"]
    for record in store.read(key, regions).views.values():
        if record.boxes is not None:
            right, bottom = record.boxes[:, 2:].max(0).clip(1)
            return math.ceil(right), math.ceil(bottom)
    return _BLANK_SIZE
