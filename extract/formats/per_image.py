"""A file an image: a bare .npy array, or the .npz of ImageCaptioning.pytorch or of MILVLG."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from extract.base.errors import ExtractError
from extract.formats.ids import key_for
from extract.formats.source import DAMAGE, Bare, Source, as_rows, image_side, numbers, open_array
from extract.store import ViewInfo, ViewRecord
from extract.store.records import LABELS

ATT, FC, BOX = "_att", "_fc", "_box"  # the endings of the three folders' names

# `z` is the name of the features in the COCO test set that ImageCaptioning.pytorch published.
_LAYOUT_BY_FEATURES = {"feat": "att-npz", "z": "att-npz", "x": "milvlg-npz"}
# Nothing else is opened: MILVLG's `info`, for one, is a pickle.
_WANTED = {*_LAYOUT_BY_FEATURES, "bbox", "image_w", "image_h", "pooled", *LABELS}


def npy_source(paths: Sequence[Path], bare: Bare) -> Source:
    def read(path: Path) -> ViewRecord:
        features = numbers(np.array(as_rows(open_array(path), kind, bare.channels)), "it")
        boxes = _read_boxes(path) if kind == "regions" else None
        return ViewRecord(key_for(path.stem), features, boxes=boxes)

    kind = _first_readable(paths, lambda path: bare.kind_of(open_array(path).shape, path))
    return Source("npy", kind, lambda: ((str(path), partial(read, path)) for path in paths))


def npz_source(paths: Sequence[Path]) -> Source:
    name, arrays = _first_readable(paths, _read_npz)
    layout, kind = _LAYOUT_BY_FEATURES[name], "grid" if arrays[name].ndim == 3 else "regions"
    read = partial(_npz_record, layout, kind)
    return Source(layout, kind, lambda: ((str(path), partial(read, path)) for path in paths))


def _first_readable(paths: Sequence[Path], read: Callable[[Path], Any]) -> Any:
    """It speaks for the folder."""
    faults = []
    for path in paths:
        try:
            return read(path)
        except (ValueError, OSError) as error:
            faults.append(f"{path}: {error}")
    raise ExtractError(faults[0])


def _npz_record(layout: str, kind: str, path: Path) -> ViewRecord:
    name, arrays = _read_npz(path)
    features = arrays[name]
    if _LAYOUT_BY_FEATURES[name] != layout or (features.ndim == 3) != (kind == "grid"):
        raise ValueError(f"its {name} {list(features.shape)} is unlike the folder's first file")
    fields: dict[str, Any] = {name: arrays.get(name) for name in ("pooled", *LABELS)}
    if "image_w" in arrays and "image_h" in arrays:
        fields["width"] = image_side(arrays["image_w"], "image_w")
        fields["height"] = image_side(arrays["image_h"], "image_h")
    if kind == "grid":
        return ViewRecord(key_for(path.stem), as_rows(features, kind), **fields)
    boxes = arrays["bbox"] if "bbox" in arrays else _read_boxes(path)
    if name == "x" and boxes is not None and features.shape[:1] != boxes.shape[:1]:
        features = features.T  # MILVLG's VQA files are [2048, N].
    return ViewRecord(key_for(path.stem), features, boxes=boxes, **fields)


def write_npz_folders(folder: Path, records: Iterable[ViewRecord], info: ViewInfo) -> None:
    """ImageCaptioning.pytorch's folders, inside `folder`. Each record's key is its id."""

    def save(ending: str, name: str, write: Any, *arrays: Any, **named: Any) -> None:
        write(content := io.BytesIO(), *arrays, **named)  # numpy's own writing hides a full disk
        subfolder = folder / f"features{ending}"
        subfolder.mkdir(exist_ok=True)
        if (subfolder / name).exists():
            raise ExtractError(f"{name}: two ids differ only in case, which this disk ignores")
        (subfolder / name).write_bytes(content.getbuffer())

    for record in records:
        features = record.features.astype("<f4")
        save(FC, f"{record.key}.npy", np.save, features.mean(axis=0))
        if record.boxes is not None:
            save(BOX, f"{record.key}.npy", np.save, record.boxes)
        if info.kind == "grid":
            side = math.isqrt(len(features))
            shape = info.shape or (side if side**2 == len(features) else 1, -1)
            features = features.reshape(*shape, info.width)
        extras = {label: getattr(record, label) for label in LABELS}
        extras.update(image_w=record.width, image_h=record.height)
        extras["pooled"] = None if record.pooled is None else record.pooled.astype("<f4")
        extras = {name: value for name, value in extras.items() if value is not None}
        save(ATT, f"{record.key}.npz", np.savez, feat=features, **extras)


def _read_npz(path: Path) -> tuple[str, dict[str, np.ndarray]]:
    """The name of its features, and its arrays."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files if name in _WANTED}
    except DAMAGE as error:
        raise ValueError(f"not a readable npz file ({error})") from error
    if not (features := next((name for name in _LAYOUT_BY_FEATURES if name in arrays), None)):
        raise ValueError("holds no array called feat, z or x; if it is an archive, unpack it first")
    return features, {name: numbers(array, name) for name, array in arrays.items()}


def _read_boxes(features_path: Path) -> np.ndarray | None:
    folder = features_path.absolute().parent
    path = folder.parent / (folder.name.removesuffix(ATT) + BOX) / f"{features_path.stem}.npy"
    if not (folder.name.endswith(ATT) and path.exists()):
        return None
    try:
        return numbers(np.array(open_array(path)), "it")
    except ValueError as error:
        raise ValueError(f"{path} is not a readable array of boxes ({error})") from error
