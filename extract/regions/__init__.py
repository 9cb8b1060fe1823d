"""The `detector` extractor: an image to 10-100 boxes and their features."""

import importlib
from types import ModuleType

import torch

from extract.interface import Description, Network
from extract.networks.weights import Weights
from extract.settings import Precision, RegionSettings as Settings

__all__ = ["Settings", "build", "describe", "find_weights"]

WIDTH = 2048


def find_weights(settings: Settings) -> Weights:
    return _family(settings).find_weights(settings)


def describe(settings: Settings) -> Description:
    weights = find_weights(settings)
    only_recorded = ("revision", "backend")
    identity = {key: value for key, value in vars(settings).items() if key not in only_recorded}
    return Description(
        kind="regions",
        width=WIDTH,
        identity=identity | {"weights": weights.digest},
        provenance=weights.provenance(settings.weights) | {"backend": settings.backend},
        regions=(settings.min_boxes, settings.max_boxes),
        gflop=_family(settings).gflop(settings),
    )


def build(settings: Settings, device: torch.device, precision: Precision) -> Network:
    return _family(settings).build(settings, device, precision)


def _family(settings: Settings) -> ModuleType:
    """Imported on first use. It has `find_weights`, `build`, and `gflop` for one photograph."""
    return importlib.import_module(f"{__name__}.{settings.detector.replace('-', '_')}")
