"""Flat HDF5 files of `<id>_<part>` datasets: meshed-memory-transformer, RSTNet and DLCT."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from extract.base.errors import ExtractError
from extract.formats.ids import key_for
from extract.formats.source import Row, Source, as_rows, image_side, numbers
from extract.store.records import LABELS, ViewRecord

DAMAGE = (OSError, RuntimeError, KeyError, TypeError)  # what h5py raises on a damaged file
_PARTS = {"regions": "features", "grid": "grids"}  # that hold each kind's features
_CLASSES_WITH_BACKGROUND = 1601


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:  # Shared disks often refuse locks.
            yield file
    except DAMAGE as error:
        raise ExtractError(f"{path}: damaged or cut short ({error})") from error


def hdf5_sources(path: Path, names: list[str]) -> list[Source]:
    def rows(kind: str) -> Iterator[Row]:
        with open_hdf5(path) as file:
            for name in held[kind]:
                yield f"{path}, {name}", partial(_record, file, name.rpartition("_")[0], kind)

    held = {kind: [n for n in names if n.endswith(f"_{part}")] for kind, part in _PARTS.items()}
    return [Source("hdf5", kind, partial(rows, kind)) for kind in held if held[kind]]


def write_hdf5(path: Path, records_by_kind: Mapping[str, Iterable[ViewRecord]]) -> None:
    """Each record's key is its id."""
    with path.open("w+b") as raw:
        target = _DeferringErrors(raw)
        try:
            with h5py.File(target, "w") as file:
                for kind, records in records_by_kind.items():
                    for record in records:
                        _write_record(file, record, _PARTS[kind])
                        target.check()
        finally:
            target.check()


def _write_record(file: h5py.File, record: ViewRecord, features_part: str) -> None:
    parts = {name: getattr(record, name) for name in ("boxes", *LABELS)}
    parts[features_part] = record.features.astype("<f4")
    if record.pooled is not None:
        parts[f"{features_part}_pooled"] = record.pooled.astype("<f4")
    if record.width and f"{record.key}_size" not in file:
        parts["size"] = np.array([[record.height, record.width]])
    for part, array in parts.items():
        if array is not None:
            file[f"{record.key}_{part}"] = array


class _DeferringErrors:
    """A file that never fails HDF5, which cannot close one after that, and loses the cause."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: OSError | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._file, name)

        def call(*arguments: Any) -> Any:
            try:
                return 0 if self._error else method(*arguments)
            except OSError as error:
                self._error = error
                return 0

        return call

    def check(self) -> None:
        if self._error:
            raise self._error


def _record(file: h5py.File, image_id: str, kind: str) -> ViewRecord:
    def read(part: str) -> np.ndarray | None:
        name = f"{image_id}_{part}"
        try:
            return numbers(file[name][()], name) if name in file else None
        except (TypeError, KeyError, RuntimeError, MemoryError) as error:
            raise ValueError(f"{name} is not a readable dataset ({error})") from error

    if (features := read(_PARTS[kind])) is None:
        raise ValueError("the dataset is listed but absent")
    fields: dict[str, Any] = {"pooled": read(f"{_PARTS[kind]}_pooled")}
    if (size := read("size")) is not None:
        if size.size != 2:
            raise ValueError(f"{image_id}_size has shape {list(size.shape)}, not [1, 2]")
        fields["height"], fields["width"] = (image_side(side, "size") for side in size.flat)
    if kind == "grid":
        return ViewRecord(key_for(image_id), as_rows(features, kind), **fields)
    fields.update({name: read(name) for name in ("boxes", *LABELS)})
    probabilities = read("cls_prob")
    if probabilities is not None and probabilities.shape[1:] == (_CLASSES_WITH_BACKGROUND,):
        objects = probabilities[:, 1:]  # Caffe's background comes first.
        fields.update(scores=objects.max(axis=1), class_ids=objects.argmax(axis=1))
    return ViewRecord(key_for(image_id), features, **fields)
