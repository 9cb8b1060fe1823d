"""All images in one array, with a list of their ids: an HDF5 file, or a .npy file."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from extract.base.errors import ExtractError, examples
from extract.formats.hdf5 import DAMAGE, open_hdf5
from extract.formats.ids import ids_beside, ids_by_row, key_for, read_ids
from extract.formats.source import Bare, Row, Source, as_rows, image_side, numbers, open_array
from extract.store import ViewRecord

logger = logging.getLogger(__name__)

# What each array is called. The first that a file has is taken.
_NAMES = {
    "features": ("image_features", "features", "feats", "feat"),
    "boxes": ("image_bb", "boxes", "bboxes"),
    "spans": ("pos_boxes",),  # each image's first and end row, where all regions are in one table
    "counts": ("num_boxes",),  # of each image's rows that are not padding
    "width": ("widths", "image_w"),
    "height": ("heights", "image_h"),
    "ids": ("image_ids", "image_id", "img_ids", "ids", "filenames", "names", "keys"),
}
_SIDES = ("width", "height")

Arrays = dict[str, Any]  # by their part in _NAMES; none is read until it is indexed


def is_stacked(file: h5py.File) -> bool:
    """Not a file of `<id>_features`, though one of those may have an image called `image`."""
    if any(name in file for name in (*_NAMES["ids"], *_NAMES["spans"])):
        return True
    if getattr(file.get("image_features"), "ndim", 0) > 2:
        return True
    return not any(str(name).endswith(("_features", "_grids")) for name in file)


def stacked_source(path: Path, ids_file: Path | None, bare: Bare) -> Source:
    try:
        with _opened(path) as arrays:
            count = _image_count(arrays)
            if not ids_file and "ids" in arrays:
                ids = ids_by_row(arrays["ids"][()], count)
            elif ids_file := ids_file or ids_beside(path):
                ids = read_ids(ids_file, count)
                logger.info("%s: the ids are those of %s", path, ids_file)
            else:
                raise ValueError(f"holds {count:,} images but not their ids; pass --ids FILE")
            detected, shape = "boxes" in arrays or "spans" in arrays, arrays["features"].shape[1:]
            kind = "regions" if detected else bare.kind_of(shape, path)
            if kind == "regions" and "counts" not in arrays:
                logger.info("%s: any last rows of zeros are taken for padding", path)
    except ValueError as error:
        raise ExtractError(f"{path}: {error}") from error

    def read(arrays: Arrays, row: int) -> ViewRecord:
        try:
            features, boxes = _features(arrays, row, kind, "last" if detected else bare.channels)
            sides: Arrays = {p: image_side(arrays[p][row], p) for p in _SIDES if p in arrays}
        except DAMAGE as error:
            raise ValueError(f"cannot be read ({error})") from error
        return ViewRecord(key_for(ids[row]), features, boxes, **sides if len(sides) == 2 else {})

    def rows() -> Iterator[Row]:
        with _opened(path) as arrays:
            for row in ids:
                yield f"{path}, row {row}", partial(read, arrays, row)

    return Source("stacked-hdf5" if h5py.is_hdf5(path) else "npy", kind, rows)


@contextmanager
def _opened(path: Path) -> Iterator[Arrays]:
    if h5py.is_hdf5(path):
        with open_hdf5(path) as file:
            yield _by_part(file)
    else:
        yield {"features": open_array(path)}


def _by_part(file: Mapping[str, Any]) -> Arrays:
    arrays = {}
    for part, names in _NAMES.items():
        if found := [file[name] for name in names if isinstance(file.get(name), h5py.Dataset)]:
            arrays[part] = found[0]
    if "features" not in arrays:
        others = (v for v in file.values() if all(v != known for known in arrays.values()))
        tables = [v for v in others if getattr(v, "ndim", 0) > 1 and v.dtype.kind == "f"]
        if len(tables) != 1:
            raise ValueError(
                "holds no dataset called <id>_features, <id>_grids or features, "
                f"but {examples(list(file)) or 'nothing'}"
            )
        arrays["features"] = tables[0]
    return arrays


def _image_count(arrays: Arrays) -> int:
    """Checks that every array is as long as it should be."""
    if arrays["features"].ndim < 2:
        raise ValueError(f"the features have shape {list(arrays['features'].shape)}")
    if "spans" in arrays and arrays["spans"].shape[1:] != (2,):
        raise ValueError(f"pos_boxes has shape {list(arrays['spans'].shape)}, not [images, 2]")
    count = len(arrays["spans" if "spans" in arrays else "features"])
    for part in arrays.keys() - {"features", "ids"}:
        expected = len(arrays["features"]) if part == "boxes" else count
        if (array := arrays[part]).shape[:1] != (expected,):
            raise ValueError(f"{array.name[1:]} has shape {list(array.shape)}, not {expected} rows")
    return count


def _features(arrays: Arrays, row: int, kind: str, channels: str) -> tuple[np.ndarray, Any]:
    """Features [N, width], and boxes [N, 4] or None."""
    at: int | slice = row
    if "spans" in arrays:
        start, end = map(int, numbers(arrays["spans"][row], "pos_boxes"))
        if not 0 <= start < end <= len(arrays["features"]):
            raise ValueError(f"pos_boxes gives it the rows from {start} to {end}")
        at = slice(start, end)
    features = np.array(arrays["features"][at])
    boxes = arrays["boxes"][at] if "boxes" in arrays else None
    if boxes is not None and boxes.shape[1:] != (4,) and boxes.shape[:1] == (4,):
        features, boxes = features.T, boxes.T  # stored with a column for each region
    features = as_rows(features, kind, channels)
    count = len(features)
    if "counts" in arrays and "spans" not in arrays:
        count = int(numbers(arrays["counts"][row], "num_boxes").item())
        if not 0 < count <= len(features):
            raise ValueError(f"num_boxes is {count}, of {len(features)} rows")
    elif kind == "regions" and not features[-1].any():
        count = int(np.nonzero(features)[0].max(initial=-1)) + 1
    boxes = None if boxes is None else numbers(boxes[:count], "boxes")
    return numbers(features[:count], "features"), boxes
