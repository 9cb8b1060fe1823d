"""The `detector` extractor: an image to 10-100 boxes and their features."""

import importlib
from typing import cast

import torch

from extract.interface import Description, Regions
from extract.regions.detector import Detector, DetectorFamily
from extract.settings import Precision, RegionSettings as Settings

__all__ = ["Detector", "Regions", "Settings", "build", "describe", "detector_family"]


def detector_family(name: str) -> DetectorFamily:
    """The module of the detector that `regions.detector` names, imported on first use."""
    return cast(DetectorFamily, importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))


def describe(settings: Settings) -> Description:
    family = detector_family(settings.detector)
    weights = family.find_weights(settings)
    identity = {
        "detector": settings.detector,
        "weights": weights.digest,
        "min_size": settings.min_size,
        "max_size": settings.max_size,
        "proposals": settings.proposals,
        "threshold": settings.threshold,
        "min_boxes": settings.min_boxes,
        "max_boxes": settings.max_boxes,
    }
    return Description(
        kind="regions",
        width=family.WIDTH,
        identity=identity,
        provenance=weights.provenance(settings.weights) | {"backend": settings.backend},
        regions=(settings.min_boxes, settings.max_boxes),
        gflop=family.gflop(settings),
    )


def build(settings: Settings, device: torch.device, precision: Precision) -> Detector:
    family = detector_family(settings.detector)
    return family.load(settings, family.find_weights(settings), device, precision)
