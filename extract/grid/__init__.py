"""Grid features: a backbone's last map, by timm, by transformers or by our own SigLIP."""

from extract.grid.backbone import GridBackbone, build, describe, feature_width, find_weights
from extract.settings import GRID_SIDE, GridSettings as Settings

__all__ = [
    "GRID_SIDE",
    "GridBackbone",
    "Settings",
    "build",
    "describe",
    "feature_width",
    "find_weights",
]
