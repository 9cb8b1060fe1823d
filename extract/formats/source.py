"""What the readers and writers of all layouts share."""

import logging
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from extract.base.errors import SettingsError
from extract.store import ViewRecord

# What NumPy raises on a damaged file.
DAMAGE = (
    *(ValueError, EOFError, MemoryError, NotImplementedError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)
NPY_MAGIC = np.lib.format.MAGIC_PREFIX
_LARGEST_SIDE = 1 << 20
_MOST_ROWS = 1 << 14  # of one image

# One image: its place, for messages, and what reads it or raises ValueError or OSError.
Row = tuple[str, Callable[[], ViewRecord]]

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    layout: str  # becomes the imported view's extractor identity
    kind: str
    rows: Callable[[], Iterator[Row]]  # in a fixed order, one in memory at a time


class Bare(NamedTuple):
    """How to read an array that comes with nothing else."""

    kind: str  # of mere rows
    channels: str  # "first", "last" or "auto"

    def kind_of(self, shape: tuple[int, ...], path: Path) -> str:
        """Of one image's array. A map is a grid; mere rows could be either."""
        rows, width = as_rows(np.broadcast_to(0, shape), "grid", self.channels).shape
        is_map = len(_without_batch(shape)) == 3
        if rows > width and not is_map and self.channels == "auto":
            raise SettingsError(
                f"{path}: {list(shape)} could be either way round; pass --set channels=first for "
                f"{width} vectors of {rows} values, or channels=last for {rows} of {width}; "
                "if it is many images, name them with --ids FILE"
            )
        kind = "grid" if is_map else self.kind
        logger.info("%s: %s is read as %s, %d x %d an image", path, list(shape), kind, rows, width)
        return kind


def open_array(path: Path) -> np.ndarray:
    """Mapped, so that its shape can be checked before any of it is read."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except DAMAGE as error:
        if "Python objects" in str(error):
            raise ValueError("holds a pickle, which is not opened; save a plain array") from error
        raise ValueError(f"not a readable npy file; is it cut short? ({error})") from error


def numbers(array: object, name: str) -> np.ndarray:
    """The array, if it holds nothing but finite numbers."""
    array = np.asarray(array)
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{name} holds {array.dtype}, not numbers")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return array


def image_side(value: object, name: str) -> int:
    side = numbers(value, name)
    if side.size != 1 or not 0 < side.item() <= _LARGEST_SIDE:
        raise ValueError(f"{name} is {side.tolist()!s:.40}, which is no size in pixels")
    return round(side.item())


def as_rows(array: np.ndarray, kind: str, channels: str = "auto") -> np.ndarray:
    """[rows, width] from a vector, rows, or a map. `channels` says where the width is."""
    given, shape = list(array.shape), _without_batch(array.shape)
    if not 0 < len(shape) <= (3 if kind == "grid" else 2) or 0 in shape:
        raise ValueError(f"has shape {given}, which is not that of one image's {kind}")
    array = array.reshape(shape)
    seems_first = len(shape) == 3 and shape[0] > max(shape[1:])
    if channels == "first" or (channels == "auto" and seems_first):
        array = np.moveaxis(array, 0, -1)
    if math.prod(array.shape[:-1]) > _MOST_ROWS:
        raise ValueError(f"has shape {given}; if that is many images, name them with --ids FILE")
    return array.reshape(-1, array.shape[-1])


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return shape
