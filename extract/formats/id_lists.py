"""Which image each row of a stacked array belongs to."""

import reprlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from extract.base.errors import ExtractError
from extract.base.pickles import read_plain_pickle
from extract.base.text_files import decode_bytes, parse_json
from extract.formats.ids import without_decimals
from extract.formats.source import NPY_MAGIC, open_array


def ids_beside(path: Path) -> Path | None:
    """`train36_imgid2idx.pkl` or `train36_ids.txt`, for `train36.hdf5`."""
    for ending in ("_imgid2idx.json", "_imgid2idx.pkl", "_ids.txt", "_ids.json", "_ids.npy"):
        if (found := path.with_name(path.stem + ending)).is_file():
            return found
    return None


def read_ids(path: Path, count: int) -> dict[int, str]:
    """The ids of `count` rows, from a list in their order or a mapping from id to row."""
    try:
        return ids_by_row(_parsed(path), count)
    except (ValueError, OSError) as error:
        raise ExtractError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def ids_by_row(ids: Any, count: int) -> dict[int, str]:
    if isinstance(ids, np.ndarray):
        if ids.dtype.kind == "f" and (ids >= 2 ** (np.finfo(ids.dtype).nmant + 1)).any():
            raise ValueError(f"the ids are {ids.dtype}, which has rounded the large ones")
        ids = ids.ravel().tolist()
    if not isinstance(ids, list | dict):
        raise ValueError(f"expected a list of ids, found {reprlib.repr(ids)}")
    if len(ids) != count:
        raise ValueError(f"{len(ids):,} ids ({reprlib.repr(ids)}) for {count:,} images' features")
    if isinstance(ids, list):
        return dict(enumerate(map(_as_text, ids)))
    ids = {key: row.item() if isinstance(row, np.integer) else row for key, row in ids.items()}
    uses = Counter(row for row in ids.values() if type(row) is int)
    for image_id, row in ids.items():
        if type(row) is not int or not 0 <= row < count or uses[row] > 1:
            raise ValueError(
                f"the id {image_id} is given row {reprlib.repr(row)}; "
                f"each needs its own, from 0 to {count - 1}"
            )
    return dict(sorted((row, _as_text(image_id)) for image_id, row in ids.items()))


def _parsed(path: Path) -> Any:
    data = path.read_bytes()
    if data.startswith(NPY_MAGIC):
        return open_array(path)
    if data.startswith((b"\x80", b"(dp", b"(lp")):
        return read_plain_pickle(path)
    text = decode_bytes(data, path)
    if text.lstrip().startswith(("[", "{")):
        return parse_json(text, path)
    ids = [line.strip(' \t\xa0,;"') for line in text.splitlines()]
    return list(filter(None, ids))


def _as_text(image_id: object) -> str:
    image_id = image_id.item() if isinstance(image_id, np.generic) else image_id
    if isinstance(image_id, bytes):
        image_id = image_id.decode(errors="surrogateescape")
    if isinstance(image_id, float) and image_id.is_integer():
        image_id = int(image_id)
    if type(image_id) not in (int, str):
        raise ValueError(f"expected an image's name or id, found {reprlib.repr(image_id)}")
    return without_decimals(str(image_id).strip())
