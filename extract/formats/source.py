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

from extract.store import ViewRecord

# Arrays of a region record that only our own npz and HDF5 exports hold, under these names.
LABELS = ("scores", "class_ids", "attribute_ids", "attribute_scores")
# What NumPy raises on a damaged file.
DAMAGE = (
    *(ValueError, EOFError, MemoryError, NotImplementedError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)
NPY_MAGIC = np.lib.format.MAGIC_PREFIX
_LARGEST_SIDE = 1 << 20
_MOST_ROWS = 1 << 14  # of one image

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """One image in a source. A row that cannot be read does not stop the others."""

    place: str  # for messages: the file, and the line or dataset
    read: Callable[[], ViewRecord]  # raises ValueError or OSError, with the cause


class Source(NamedTuple):
    layout: str  # becomes the imported view's extractor identity
    kinds: tuple[str, ...]
    rows: Callable[[str], Iterator[Row]]  # of a kind, in a fixed order, one in memory at a time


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


def kind_of_array(shape: tuple[int, ...], rows_are: str, path: Path) -> str:
    """Of one image's bare array. A map is a grid; mere rows could be either, so `rows_are` says."""
    rows, width = as_rows(np.broadcast_to(0, shape), "grid").shape
    kind = "grid" if len(_without_batch(shape)) == 3 else rows_are
    said = f"{path}: {list(shape)} is read as {kind}, {rows} row(s) of {width} values an image"
    if rows > width:
        logger.warning("%s; if it is the other way round, transpose it", said)
    else:
        logger.info("%s", said)
    return kind


def as_rows(array: np.ndarray, kind: str) -> np.ndarray:
    """[rows, width] from a vector, rows, or a map with its channels first or last."""
    given, shape = list(array.shape), _without_batch(array.shape)
    if not 0 < len(shape) <= (3 if kind == "grid" else 2) or 0 in shape:
        raise ValueError(f"has shape {given}, which is not that of one image's {kind}")
    array = array.reshape(shape)
    if len(shape) == 3 and shape[0] > max(shape[1:]):
        array = np.moveaxis(array, 0, -1)
    if math.prod(array.shape[:-1]) > _MOST_ROWS:
        raise ValueError(f"has shape {given}; if that is many images, name them with --ids FILE")
    return array.reshape(-1, array.shape[-1])


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return shape
