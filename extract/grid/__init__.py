"""Backbones: an image to a 7x7 grid of features."""

from extract.grid.backbone import GRID_SIDE, GridBackbone, feature_width, find_weights

__all__ = ["GRID_SIDE", "GridBackbone", "feature_width", "find_weights"]
