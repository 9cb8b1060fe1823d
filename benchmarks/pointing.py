"""How often a noun's brightest cell lies on its object: `python -m benchmarks.pointing DATA OUT`.

This is the pointing game (Zhang et al. 2016), with DETR's boxes as the truth.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks.held_out import Validation
from captioner import extract_features
from captioner.data.features import Features
from captioner.data.packing import Sentences
from captioner.decoding.ranking import Hypothesis
from captioner.evaluation.predictor import Predictor
from captioner.metrics.coco_objects import object_called, objects_in
from captioner.text.codec import Word
from extract.base.progress import counted, reporting
from extract.grid import GridNetwork
from extract.networks.hub import Repository
from extract.networks.text_tower import TextTower, unit_length
from extract.regions.detr import REPOSITORY as DETR
from extract.settings import GridSettings
from extract.store import FeatureStore, ViewInfo, ViewRecord
from pipelines.captioning.caption import grid_boxes

CENTRE = "The centre"
_SURE = 0.7  # DETR's score for a box that counts
_SMALL = 0.25  # of the cells
_DRAWS = 2000


def cells_on(boxes: np.ndarray, size: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    """[cells]: whether the middle of each lies in any of the boxes [n, 4]."""
    middles = grid_boxes(*size, shape).reshape(-1, 1, 2, 2).mean(2)  # [cells, 1, 2]
    return ((boxes[:, :2] <= middles) & (middles <= boxes[:, 2:])).all(2).any(1)


def nouns_of(words: list[Word]) -> Iterator[tuple[int, str, str]]:
    """Each mention of one of COCO's objects: its last word's place, its words, and the object."""
    texts, place = [word.text.lower().strip(".,") for word in words], -1
    for mention, thing in objects_in(" ".join(texts)):
        if (last := mention.split()[-1]) in texts[place + 1 :]:
            yield (place := texts.index(last, place + 1)), mention, thing


def gradients(predictor: Predictor, features: Features, best: Hypothesis, word: Word) -> Any:
    """Of the word's log-probability by the cells, and the cells: both [cells, width]."""
    model = predictor.models[0]
    view, decoder = features[model.views[0]], model.directions[best.direction]
    cells = view.rows.clone().requires_grad_()
    sentence = Sentences.of([[best.names.by_rank(best.ids)]], model.special, best.direction)
    memory = model({**features, model.views[0]: view.with_rows(cells)})
    logits = decoder(decoder.prepare(memory), sentence).logits
    chosen = logits.log_softmax(1).gather(1, sentence.targets[:, None])[:-1]
    chosen = chosen if best.direction == "forward" else chosen.flip(0)
    return torch.autograd.grad(chosen[word.tokens].sum(), cells)[0].numpy(), view.rows.numpy()


class Likeness:
    """Each cell goes through SigLIP's head alone, as in MaskCLIP (Zhou et al. 2022)."""

    def __init__(self, view: ViewInfo) -> None:
        name, revision = view.provenance["backbone"], view.provenance["revision"]
        self._head = GridNetwork(GridSettings(backbone=name, revision=revision)).network.head
        self._tower, self._texts = TextTower(Repository.at(name, revision)), dict[str, Any]()

    @torch.no_grad()
    def __call__(self, cells: np.ndarray, noun: str) -> np.ndarray:
        if noun not in self._texts:
            [self._texts[noun]] = unit_length(self._tower([f"a photo of a {noun}."]))
        return unit_length(self._head(torch.from_numpy(cells)[:, None])) @ self._texts[noun]


def play(predictor: Predictor, store: FeatureStore) -> Iterator[tuple[str, np.ndarray, dict]]:
    """For each noun whose object DETR finds: its picture, its cells, and each method's peak."""
    labels = Repository(DETR).read_json("config.json")["id2label"]
    info = predictor.views[predictor.models[0].views[0]]
    assert info.shape
    likeness = Likeness(info)

    def boxes_of(thing: str, found: Any) -> np.ndarray:
        is_it = [object_called(labels[str(number)]) == thing for number in found.class_ids]
        return found.boxes[is_it & (found.scores >= _SURE)]

    for [key], features in counted(predictor.batches(store, [*store], 1), "Pointing", len(store)):
        [[best, *_]], regions = predictor(features), store.read_view(key, "regions")
        [weights], words = predictor.attention(features, [best]), _words(predictor, best)
        attention = np.stack([weights[word.tokens].mean(0) for word in words])  # [words, cells]
        for place, noun, thing in nouns_of(words):
            if len(boxes := boxes_of(thing, regions)):
                slopes, cells = gradients(predictor, features, best, words[place])
                maps = {
                    "Attention": attention[place],
                    "Attention, less the sentence's mean": attention[place] - attention.mean(0),
                    "The gradient's size": np.linalg.norm(slopes, axis=1),
                    "Gradient × input": (slopes * cells).sum(1),
                    "The cell's likeness to the word": likeness(cells, noun),
                }
                peaks = {CENTRE: len(cells) // 2} | {n: its.argmax() for n, its in maps.items()}
                yield key, cells_on(boxes, _size(regions), info.shape), peaks


def _words(predictor: Predictor, best: Hypothesis) -> list[Word]:
    return predictor.runs[0].codec.words(best.ids)


def _size(record: ViewRecord) -> tuple[int, int]:
    assert record.width and record.height
    return record.width, record.height


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--run", default="everyday", show_default=True, help="One on `--preset modern`.")
@click.option("--count", default=200, show_default=True, help="Of validation pictures.")
def main(data: Path, out: Path, run: str, count: int) -> None:
    """DATA holds the folders coco and coco7k. OUT keeps the pictures' features."""
    (pictures := out / "pictures").mkdir(parents=True, exist_ok=True)
    chosen = Validation(data / "coco7k").paths[:count]
    for path in [*data.glob("coco/train2017/*.jpg"), *chosen]:
        shutil.copy(path, pictures)
    with reporting("Pointing"):
        predictor = Predictor.load(run, device="cpu")
        its = {"siglip.backbone": predictor.views["siglip"].provenance["backbone"]}
        extract_features(pictures, out / "store", preset="modern", settings=its, workers=0)
        extract_features(pictures, out / "store", preset="light", views="regions", workers=0)
        keys, on, peaks = zip(*play(predictor, FeatureStore(out / "store")), strict=True)
    shares = np.mean(on, axis=1)
    hits = {"Any cell": shares}
    hits |= {
        n: np.array([c[p[n]] for c, p in zip(on, peaks, strict=True)], float) for n in peaks[0]
    }
    small, (names, picture) = shares < _SMALL, np.unique(keys, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(names), [1 / len(names)] * len(names), _DRAWS)
    click.echo(f"{len(keys)} nouns of {len(names)} pictures; {small.sum()} objects are small")
    click.echo("| Pointing at | Hits | Over the centre (95% interval) | Small objects |")
    click.echo("|---|---|---|---|")
    for name, its in hits.items():
        gains = 100 * (draws[:, picture] @ (its - hits[CENTRE])) / draws[:, picture].sum(1)
        low, high = np.quantile(gains, [0.025, 0.975])
        gain = f"{100 * (its - hits[CENTRE]).mean():+.0f} ({low:+.0f} to {high:+.0f})"
        click.echo(f"| {name} | {its.mean():.0%} | {gain} | {its[small].mean():.0%} |")


if __name__ == "__main__":
    main()
