"""Batch jobs on an engine that has scores, other sentences and names, all read from the picture."""

from pathlib import Path

from PIL import Image

from pipelines.captioning.caption import Candidate, Caption
from tests.support.engines import Reader
from tests.support.pages import MARKUP

NAMES = ["violin", "music stand", MARKUP]


class Guesser(Reader):
    """Of picture n it says "a thing n", and the higher n is, the less sure it is."""

    has_scores, most_candidates = True, 3

    def captions(self, images, attention, steering):
        return [self._caption(image.inputs) for image in images]

    def _caption(self, n):
        texts = [f"{self._opening}a thing {n}", f"an item {n}", f"some object {n}"]
        found = tuple(Candidate(text, -1.0 - rank) for rank, text in enumerate(texts))
        names = tuple((name, 0.9 - rank / 10) for rank, name in enumerate(NAMES))
        return Caption(texts[0], -1.0, candidates=found, confidence=0.9 - n / 300, names=names)


def paint_photos(count, folder="photos"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for n in range(count):
        Image.new("RGB", (8, 6), (n % 256, 90, 140)).save(f"{folder}/{n:02d}.bmp")


def use_guesser(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for module in ("batch.job", "captioner"):
        monkeypatch.setattr(f"pipelines.captioning.{module}.open_engine", Guesser)
