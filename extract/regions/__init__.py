"""The `detector` extractor: an image to 10-100 boxes and their features."""

import importlib
from types import ModuleType

import torch

from extract.interface import Description, Network
from extract.networks.weights import Weights
from extract.settings import Precision, RegionSettings as Settings


def find_weights(settings: Settings) -> Weights:
    return _family(settings).find_weights(settings)


def describe(settings: Settings) -> Description:
    weights = find_weights(settings)
    identity = vars(settings) | {"weights": weights.digest}
    del identity["revision"]
    provenance = {key: identity.pop(key) for key in ("backend", "anchors")}
    if settings.anchors == "caffe":  # A view that does not say so has the file's, or detectron2's.
        identity["anchors"] = "caffe"
    return Description(
        kind="regions",
        width=2048,
        identity=identity,
        provenance=weights.provenance(settings.weights) | provenance,
        regions=(settings.min_boxes, settings.max_boxes),
        gflop=_family(settings).gflop(settings),
    )


def build(settings: Settings, device: torch.device, precision: Precision) -> Network:
    return _family(settings).build(settings, device, precision)


def select_regions(confidence: torch.Tensor, settings: Settings) -> torch.Tensor:
    """The 10-100 rule: indices of the boxes to keep, given each one's confidence [P].

    Boxes that reach the threshold stay in their order. If they are too few or too many, the
    nearest allowed number of best boxes is taken, by falling confidence.
    """
    passing = torch.nonzero(confidence >= settings.threshold).squeeze(1)
    count = min(max(len(passing), settings.min_boxes), settings.max_boxes)
    if count == len(passing):
        return passing
    return torch.argsort(confidence, descending=True, stable=True)[:count]


def _family(settings: Settings) -> ModuleType:
    """Imported on first use. It has `find_weights`, `build`, and `gflop` for one photograph."""
    return importlib.import_module(f"{__name__}.{settings.detector.replace('-', '_')}")
