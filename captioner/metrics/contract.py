"""What a metric is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from captioner.data.caption_files import CaptionedImage, CaptionFile
from captioner.metrics.cider import CiderD
from captioner.text.languages import ENGLISH

NBest = Mapping[Any, Sequence[str]]  # each image's raw captions, best first
TrainingText = Mapping[Path, Sequence[Sequence[str]]]  # by file, each image's raw captions


@dataclass(frozen=True)
class Scores:
    """Keys and scale are pycocoevalcap's: `Bleu_4`, `ROUGE_L`, `CIDEr`; 1.0, not 100."""

    overall: dict[str, float]
    per_image: dict[Any, dict[str, Any]]
    failures: dict[str, str] = field(default_factory=dict)
    """Why a Java metric that was asked for, such as "meteor", has no score."""
    statistics: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    """For "bleu", "meteor" and "chair", which are not means: a row for each of `per_image`."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Figures of the whole set, such as `vocabulary`, and what the scores were taken against."""

    def __or__(self, other: "Scores") -> "Scores":
        """Both, where `other` is of the same images."""
        return Scores(
            self.overall | other.overall,
            {image: row | other.per_image.get(image, {}) for image, row in self.per_image.items()},
            self.failures | other.failures,
            self.statistics | other.statistics,
            self.summary | other.summary,
        )


@dataclass(frozen=True)
class ImageSet:
    """All that is known of the images to score before they are captioned."""

    images: Sequence[CaptionedImage]  # with their references, if any
    language: str = ENGLISH
    features: Path | None = None  # a store that holds them
    training: Callable[[], TrainingText] = dict  # empty if that is not known
    frequencies: CiderD[str] | None = None  # by default those of its own references
    timeout: float | None = None  # in seconds, for each Java metric


Scorer = Callable[[NBest], Scores]


class Metric:
    """A metric with settings of its own, which stands in `metrics` in place of its name."""

    name: str
    needs_references = False
    inputs: Sequence[Path] = ()  # which no output may replace

    def check(self, language: str) -> None:
        """Raise if it cannot score this language."""

    def listed(self) -> CaptionFile | None:
        """Any images that it knows of, which are the ones to score if no captions are given."""

    def prepare(self, scored: ImageSet) -> Scorer:
        """Read and check all that needs no captions, so that a fault costs no decoding."""
        raise NotImplementedError
