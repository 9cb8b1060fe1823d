"""The options with which every command loads a run. Needs no torch."""

from collections.abc import Mapping
from typing import Any, TypedDict

from captioner.runs.folder import ModelFiles
from extract.base.paths import PathLike


class LoadOptions(TypedDict, total=False):
    """The keywords of `Predictor.load`, which the functions above it hand on whole."""

    stage: str | None  # by default, the better on validation
    device: str
    settings: Mapping[str, Any] | None  # what `--set` takes
    model_file: ModelFiles
    relations: PathLike | None  # for a model with a semantic graph; by default, the run's own
