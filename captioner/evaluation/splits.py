"""Finding the captions to score a run on, and those that it learned from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioner.data.caption_files import CaptionedImage, CaptionFile, Columns
from captioner.data.caption_files.reader import read_captions, source_digest
from captioner.data.unpaired import read_unpaired
from captioner.metrics.contract import TrainingText
from captioner.metrics.scoring import Metrics, listed_by
from captioner.runs import Run, RunFolder
from captioner.runs.record import input_path
from extract.base.errors import CaptionerError, SettingsError

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")


def read_split(
    run: RunFolder | None, split: Any, captions: Any, columns: Columns, metrics: Metrics
) -> tuple[Path, list[CaptionedImage]]:
    """The run's own file is divided as in training; another without splits is taken whole."""
    if split not in SPLITS:
        raise SettingsError(f"no split is called {split!r}; choose from {', '.join(SPLITS)}")
    captions = captions or listed_by(metrics)
    if file := captions if isinstance(captions, CaptionFile) else None:
        captions, run = file.path, None
    source = run.find_input("captions", captions) if run else Path(captions or "")
    own = run and run.stored.inputs.get("captions")
    if run and (input_path(source) == own or _is_unchanged(run, source)):
        images = run.splits(source, _or_own(columns, run))[split]
    else:
        named = {"image_column": columns.image, "caption_column": columns.caption}
        file = file or read_captions(source, **named)
        images = [image for image in file.images if image.split == split]
        if all(image.split is None for image in file.images):
            images = file.images
            logger.info("%s gives no splits, so all its %d images are used", source, len(images))
    if not images:
        raise CaptionerError(f"{source}: has no {split} split; name another with --split")
    return source, images


def read_training_text(runs: Sequence[Run], given: Path) -> TrainingText:
    """What the runs learned from, or nothing if any of it is gone. `given` may be their file."""
    found: dict[Path, list[Sequence[str]]] = {}
    for run in runs:
        inputs = run.record.inputs
        # A copy for others names no inputs, so it may have learned from text as well.
        places = [inputs["captions"], given] if "captions" in inputs else []
        source = next((path for path in places if path.exists() and _is_unchanged(run, path)), None)
        text = inputs.get("text")
        if source is None or (text and not text.exists()):
            logger.warning("%s: the captions that it was trained on are not at hand", run.path)
            return {}
        splits = run.splits(source, run.record.columns)
        found.setdefault(source, []).extend(image.captions for image in splits["train"])
        if text and text not in found:
            images = (replace(i, split=split) for split, its in splits.items() for i in its)
            found[text] = [*read_unpaired(text, images, run.record.columns)]
    return found


def is_own_data(run: Run, captions: Path, features: Path, columns: Columns) -> bool:
    same_store = features.resolve() == run.record.inputs.get("features")
    same_columns = _or_own(columns, run) == run.record.columns
    return same_store and same_columns and _is_unchanged(run, captions)


def _or_own(columns: Columns, run: RunFolder) -> Columns:
    own = run.stored.columns
    return Columns(columns.image or own.image, columns.caption or own.caption)


def _is_unchanged(run: RunFolder, captions: Path) -> bool:
    return source_digest(captions) == run.stored.captions_digest
