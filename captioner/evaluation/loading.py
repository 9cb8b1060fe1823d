"""The options with which every command loads a run, and scores it. Needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from captioner.metrics.scoring import Metrics
from captioner.runs.folder import ModelFiles
from extract.base.paths import PathLike, as_paths


class LoadOptions(TypedDict, total=False):
    """The keywords of `Predictor.load`, which the functions above it hand on whole."""

    stage: str | None  # by default, the better on validation
    device: str
    settings: Mapping[str, Any] | None  # what `--set` takes
    model_file: ModelFiles
    allow_edited: bool  # though that code has changed since training
    relations: PathLike | None  # for a model with a semantic graph; by default, the run's own
    names: PathLike | None  # a file of the user's own things, for a model that has names
    only_names: bool  # in place of the run's list, and not beside it


def files_named(options: Mapping[str, Any]) -> list[Path]:
    """The files among `LoadOptions`, which no output may replace."""
    keys = "model_file", "relations", "names"
    return [path for key in keys for path in as_paths(options.get(key) or ())]


class DataOptions(LoadOptions, total=False):
    """With the images to score. Each is by default the first run's own."""

    captions: PathLike | None
    features: PathLike | None
    image_column: str | None
    caption_column: str | None
    language: str | None


class EvaluateOptions(DataOptions, total=False):
    """The keywords of `Evaluator.open`."""

    metrics: Metrics
    allow_seen: bool  # score a test split with images that a run trained or validated on


class ScoringOptions(EvaluateOptions, total=False):
    prompt: str | None  # for `hf:NAME`
