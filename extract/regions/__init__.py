"""Detectors: an image to 10-100 boxes and their features."""

import importlib
from typing import cast

from extract.regions.detector import Detector, DetectorFamily, Regions

__all__ = ["Detector", "Regions", "detector_family"]


def detector_family(name: str) -> DetectorFamily:
    """The module of the detector that `regions.detector` names, imported on first use."""
    return cast(DetectorFamily, importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))
