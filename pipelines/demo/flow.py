"""Draw, extract, train, caption scenes that the model has not seen, and write a report."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from captioner.training.job import train
from extract.base.errors import CaptionerError
from extract.base.files import atomic_write, holds_other_files
from extract.base.outputs import claim_output, free_stem
from extract.base.progress import counted
from pipelines.captioning.captioner import Captioner
from pipelines.demo.scenes import Scene, draw_scene
from pipelines.extraction import extract_features
from pipelines.report.job import write_report

logger = logging.getLogger(__name__)

SPLITS = ["train"] * 300 + ["val"] * 100 + ["test"] * 20  # of each scene
SETTINGS = {
    "model.decoder_layers": 1,
    "model.grid_dropout": 0.0,  # A shape covers only a few cells.
    "xe.epochs": 20,
    "xe.learning_rate": 2e-3,
    "decode.max_words": 9,
}
_MARKER = ".demo"


@dataclass(frozen=True)
class CaptionedScene:
    image: Path
    caption: str
    truth: str
    right: bool


@dataclass(frozen=True)
class DemoResult:
    run: Path
    scenes: list[CaptionedScene]
    report: Path


def run_demo(out: Path, *, workers: int | None = None, device: str = "auto") -> DemoResult:
    """Run again in the same folder, it resumes."""
    if holds_other_files(out) and not (out / _MARKER).exists():
        raise CaptionerError(f"{out}: holds other files; name a new folder with --out")
    with claim_output(out, kind="folder"):
        (out / _MARKER).touch()
        return _run_in(out, workers, device)


def _run_in(out: Path, workers: int | None, device: str) -> DemoResult:
    logger.info("1/5 Drawing %d scenes in %s", len(SPLITS), out)
    images, features, captions = out / "images", out / "features", out / "captions.jsonl"
    _write_captions(captions, scenes := _draw(images))
    unseen = dict([*scenes.items()][SPLITS.index("test") :])

    logger.info("2/5 Extracting their grid and region features")
    extract_features(images, features, preset="light", workers=workers, device=device)

    logger.info("3/5 Training BiTMulV")
    run = train(features, captions, out / "run", size="small", settings=SETTINGS, device=device).run

    logger.info("4/5 Captioning the unseen scenes")
    found = Captioner.load(run, device=device).caption_all(unseen)
    results = [
        CaptionedScene(path, caption.text, scene.captions()[0], scene.is_described_by(caption.text))
        for (path, scene), caption in zip(counted(unseen.items(), "Captioning"), found, strict=True)
    ]

    logger.info("5/5 Writing the report")
    report = write_report(run, Path(f"{free_stem(out / 'report', ['.html'])}.html"), device=device)
    return DemoResult(run, results, report.path)


def _draw(folder: Path) -> dict[Path, Scene]:
    folder.mkdir(exist_ok=True)
    scenes = {folder / f"scene-{seed:03d}.png": draw_scene(seed) for seed in range(len(SPLITS))}
    for path, scene in counted(scenes.items(), "Drawing"):
        scene.image.save(path)
    return scenes


def _write_captions(path: Path, scenes: dict[Path, Scene]) -> None:
    with atomic_write(path) as file:
        for split, (image, scene) in zip(SPLITS, scenes.items(), strict=True):
            for caption in scene.captions():
                row = {"image": image.name, "caption": caption, "split": split}
                file.write(json.dumps(row).encode() + b"\n")
