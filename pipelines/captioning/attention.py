"""Where in its picture a model looked, for a view of any name and shape."""

import math
from dataclasses import dataclass

import numpy as np

from extract.store import ViewInfo

Shape = tuple[int, int]  # rows and columns


@dataclass(frozen=True)
class Attention:
    view: str  # its name
    boxes: np.ndarray  # [n, 4]: x1, y1, x2, y2 in pixels of the upright image
    weights: np.ndarray  # [words, n], in reading order; each row sums to 1
    shape: Shape | None = None  # of a grid, whose cells the boxes are, row by row


def place_attention(
    view: str, info: ViewInfo, weights: np.ndarray, boxes: np.ndarray | None, size: tuple[int, int]
) -> Attention | None:
    """None for imported features that do not say where in the image they are from."""
    if info.kind != "grid":
        return None if boxes is None else Attention(view, boxes, weights)
    side = math.isqrt(weights.shape[1])
    shape = info.shape or ((side, side) if side * side == weights.shape[1] else None)
    return Attention(view, grid_boxes(*size, shape), weights, shape) if shape else None


def grid_boxes(width: float, height: float, shape: Shape) -> np.ndarray:
    """[rows x columns, 4]: the grid's cells, row by row."""
    rows, columns = shape
    row, column = np.divmod(np.arange(rows * columns), columns)
    corners = np.stack([column, row, column + 1, row + 1], 1) / [columns, rows, columns, rows]
    return (corners * [width, height, width, height]).astype(np.float32)
