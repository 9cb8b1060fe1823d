"""What an extractor is. Ours and an outsider's are alike: a module with three names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import torch
from PIL.Image import Image

from extract.settings import Precision


@dataclass(frozen=True, kw_only=True)
class Description:
    """The view that some settings give.

    An entry of `identity` or `provenance` that is named after a setting becomes its value when the
    network is built again from a store or a run; `provenance` has the last word.
    """

    kind: Literal["grid", "regions"]
    width: int
    identity: dict[str, Any]  # whatever decides the values, weights included: compared
    provenance: dict[str, Any] = field(default_factory=dict)  # such as paths: never compared
    shape: tuple[int, int] | None = None  # a grid's rows and columns
    pooled: int = 0  # the width of the pooled vector, if there is one
    # For estimates of disk and time:
    regions: tuple[int, int] = (1, 100)  # the fewest and the most in an image
    gflop: float = 20  # for one photograph


@dataclass(frozen=True)
class Grid:
    features: np.ndarray  # [rows x columns, width] float32, row by row
    pooled: np.ndarray | None = None  # [pooled width] float32


@dataclass(frozen=True)
class Regions:
    features: np.ndarray  # [N, width] float32
    boxes: np.ndarray  # [N, 4] float32: x1, y1, x2, y2 in pixels of the upright image
    scores: np.ndarray  # [N] float32
    class_ids: np.ndarray  # [N] from 0, without the background
    attribute_ids: np.ndarray | None = None  # [N]
    pooled: np.ndarray | None = None  # [pooled width] float32


class Network(Protocol):
    def prepare(self, image: Image) -> Any:
        """An upright RGB picture as the network's input, on the CPU.

        Several threads call it at once. Its result waits for a batch, so it should be small.
        """

    def run(self, inputs: Sequence[Any]) -> Sequence[Grid] | Sequence[Regions]:
        """A result for each input. None may depend on the others."""


class ExtractorModule(Protocol):
    Settings: type  # a dataclass with defaults, whose fields `--set VIEW.FIELD=...` changes

    def describe(self, settings: Any) -> Description:
        """Find the weights, downloading them if need be; refuse settings that cannot work."""

    def build(self, settings: Any, device: torch.device, precision: Precision) -> Network:
        """Ready for inference."""
