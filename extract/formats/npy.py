"""A .npy file an image, named after it: a vector, a row for each region, or a map."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from extract.formats.ids import key_for
from extract.formats.npz import read_boxes
from extract.formats.source import DAMAGE, Row, as_rows, first_readable, kind_of_array, numbers
from extract.store import ViewRecord

MAGIC = b"\x93NUMPY"


class NpySource:
    layout = "npy"

    def __init__(self, paths: Sequence[Path], rows_are: str) -> None:
        """`paths` are files of one folder. The first that can be read tells the kind."""
        self._paths = paths
        kind = first_readable(paths, lambda p: kind_of_array(open_array(p).shape, rows_are, p))
        self.kinds: tuple[str, ...] = (kind,)

    def rows(self, kind: str) -> Iterator[Row]:
        return (Row(str(path), partial(_record, path, kind)) for path in self._paths)


def open_array(path: Path) -> np.ndarray:
    """Mapped, so that its shape can be checked before any of it is read."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except DAMAGE as error:
        if "Python objects" in str(error):
            raise ValueError("holds a pickle, which is not opened; save a plain array") from error
        raise ValueError(f"not a readable npy file; is it cut short? ({error})") from error


def _record(path: Path, kind: str) -> ViewRecord:
    features = numbers(np.array(as_rows(open_array(path), kind)), "it")
    boxes = read_boxes(path) if kind == "regions" else None
    return ViewRecord(key_for(path.stem), features, boxes=boxes)
