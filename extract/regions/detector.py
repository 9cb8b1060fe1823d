"""What every detector gives, and the rule that bounds the number of regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from PIL.Image import Image

from extract.settings import Precision, RegionSettings
from extract.weights import Weights


@dataclass(frozen=True)
class Regions:
    features: np.ndarray  # [N, width] float32
    boxes: np.ndarray  # [N, 4] float32: x1, y1, x2, y2 in pixels of the upright image
    scores: np.ndarray  # [N] float32
    class_ids: np.ndarray  # [N] from 0, without the background
    attribute_ids: np.ndarray | None = None  # [N]


class Detector(Protocol):
    def __call__(self, images: Sequence[Image]) -> list[Regions]:
        """Regions of upright RGB images. No image's result depends on the others."""


class DetectorFamily(Protocol):
    """The names that a detector's module defines."""

    WIDTH: int

    def find_weights(self, settings: RegionSettings) -> Weights:
        """Locate, and if need be download, the weights; refuse a set-up that cannot run."""

    def load(
        self,
        settings: RegionSettings,
        weights: Weights,
        device: torch.device,
        precision: Precision = "float32",
    ) -> Detector:
        """Build the network, ready for inference."""

    def gflop(self, settings: RegionSettings) -> float:
        """The work for one typical photograph, from which run times are estimated."""


def select_regions(confidence: torch.Tensor, settings: RegionSettings) -> torch.Tensor:
    """The 10-100 rule: indices of the boxes to keep, given each one's confidence [P].

    Boxes that reach the threshold stay in their order. If they are too few or too many, the
    nearest allowed number of best boxes is taken, by falling confidence.
    """
    passing = torch.nonzero(confidence >= settings.threshold).squeeze(1)
    count = min(max(len(passing), settings.min_boxes), settings.max_boxes)
    if count == len(passing):
        return passing
    return torch.argsort(confidence, descending=True, stable=True)[:count]
