"""The `backbone` extractor: a network's last map, by timm, by transformers or by our own SigLIP."""

from extract.grid.backbone import GridBackbone as build, describe, find_weights
from extract.settings import GridSettings as Settings

__all__ = ["Settings", "build", "describe", "find_weights"]
