"""Held-out photographs, and what captions of them score."""

import csv
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from captioner import Naming, Scores, read_captions, score_captions


def copied(pictures: Iterable[Path], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for picture in pictures:
        shutil.copy2(picture, folder)
    return folder


class Validation:
    def __init__(self, data: Path) -> None:
        images = [i for i in read_captions(data / "dataset_coco7k.json").images if i.split == "val"]
        self._references = {Path(image.name).name: image.captions for image in images}
        self.paths = [data / "images" / name for name in self._references]

    def score(self, captions: Mapping[str, str]) -> Scores:
        """`captions` are by file name."""
        return score_captions(captions, self._references, ["cider"])


class Things:
    """The labelled pictures of things that COCO has no class for."""

    def __init__(self, data: Path, split: str) -> None:
        with (data / "objects/labels.csv").open(encoding="utf-8") as file:
            rows = csv.DictReader(file)
            self.rows = [row for row in rows if (row["split"], row["in_coco"]) == (split, "0")]
        self.paths = [data / "objects" / row["image"] for row in self.rows]

    def write_labels(self, path: Path) -> Path:
        keys = "image", "label", "also"
        path.write_text(json.dumps([{key: row[key] for key in keys} for row in self.rows]))
        return path

    def score(self, captions: Mapping[str, str]) -> Scores:
        """`captions` are by file name."""
        texts = {row["image"]: captions[Path(row["image"]).name] for row in self.rows}
        with tempfile.TemporaryDirectory() as scratch:
            return score_captions(texts, {}, [Naming(self.write_labels(Path(scratch, "l.json")))])
