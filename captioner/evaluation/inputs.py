"""The data to score a run on: its own, or what the caller gives in its place."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from captioner.data.caption_files import CaptionedImage, Columns
from captioner.data.caption_files.reader import read_captions, source_digest
from captioner.data.unpaired import read_unpaired
from captioner.metrics.contract import TrainingText
from captioner.runs import Run
from captioner.runs.record import input_path
from extract.base.errors import CaptionerError

logger = logging.getLogger(__name__)


def read_split(run: Run, split: Any, source: Path, columns: Columns) -> list[CaptionedImage]:
    """The run's own file is divided as in training; another without splits is taken whole."""
    inputs = run.record.inputs
    if input_path(source) == inputs.get("captions") or _is_unchanged(run, source):
        images = run.splits(source, _or_own(columns, run))[split]
    else:
        file = read_captions(source, image_column=columns.image, caption_column=columns.caption)
        images = [image for image in file.images if image.split == split]
        if all(image.split is None for image in file.images):
            images = file.images
            logger.info("%s gives no splits, so all its %d images are used", source, len(images))
    if not images:
        raise CaptionerError(f"{source}: has no {split} split")
    return images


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
        images = read_split(run, "train", source, Columns())
        found.setdefault(source, []).extend(image.captions for image in images)
        if text and text not in found:
            found[text] = [*read_unpaired(text, ())]
    return found


def is_own_data(run: Run, captions: Path, features: Path, columns: Columns) -> bool:
    same_store = features.resolve() == run.record.inputs.get("features")
    same_columns = _or_own(columns, run) == run.record.columns
    return same_store and same_columns and _is_unchanged(run, captions)


def _or_own(columns: Columns, run: Run) -> Columns:
    own = run.record.columns
    return Columns(columns.image or own.image, columns.caption or own.caption)


def _is_unchanged(run: Run, captions: Path) -> bool:
    return source_digest(captions) == run.record.captions_digest
