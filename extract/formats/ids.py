"""Other projects' image ids: to and from store keys, and the lists that go with stacked arrays."""

import re
import reprlib
from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any, cast
from urllib.parse import unquote

import numpy as np

from extract.base.errors import ExtractError
from extract.base.paths import IMAGE_SUFFIXES
from extract.base.pickles import read_plain_pickle
from extract.base.text_files import decode_bytes, parse_json
from extract.formats.source import NPY_MAGIC, open_array
from extract.store.matching import as_key

_COCO_NAME = re.compile(r"(?:COCO_[a-z-]+\d{4}_)?([0-9]{12})")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_AS_FLOAT = re.compile(r"\d+[.,]0+|\d([.,]\d+)?[eE]\+\d{1,2}")
# What would end a TSV field, or make a file or dataset name mean another place.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:"%]|^[. ]| $')


def ids_for(keys: Collection[str], keep_keys: bool) -> dict[str, str]:
    """Each key's id: the first of COCO number, stem and whole key that tells all images apart."""
    for naming in () if keep_keys else (_coco_number, _stem):
        ids = {key: _escape(naming(key)) for key in keys}
        misread = any(_IN_THOUSANDS.fullmatch(i) or _AS_FLOAT.fullmatch(i) for i in ids.values())
        if all(ids.values()) and not misread and len(set(ids.values())) == len(keys):
            return ids
    return {key: _escape(key) for key in keys}


def key_for(image_id: str) -> str:
    """The key of an imported id. Only the escapes that `ids_for` writes are undone."""
    if not image_id:
        raise ValueError("the image id is empty")
    plain = unquote(image_id)
    return as_key(plain if _escape(plain) == image_id else image_id)


def without_decimals(image_id: str) -> str:
    """The whole number that pandas or a spreadsheet has written as `391895.0` or `391,895`."""
    if _IN_THOUSANDS.fullmatch(image_id):
        return image_id.replace(",", "")
    if not _AS_FLOAT.fullmatch(image_id):
        return image_id
    number = Decimal(image_id.replace(",", "."))
    if cast(int, number.as_tuple().exponent) > 0:
        raise ValueError(f"the id {image_id} has lost digits in a spreadsheet; save ids as text")
    return str(int(number)) if number == int(number) else image_id


def _stem(key: str) -> str:
    path = PurePosixPath(key)
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


def _coco_number(key: str) -> str:
    stem = _stem(key)
    return str(int(found[1])) if (found := _COCO_NAME.fullmatch(stem)) else stem


def _escape(name: str) -> str:
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name)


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
    return [image_id for line in text.splitlines() if (image_id := line.strip(' \t\xa0,;"'))]


def _as_text(image_id: object) -> str:
    image_id = image_id.item() if isinstance(image_id, np.generic) else image_id
    if isinstance(image_id, bytes):
        image_id = image_id.decode(errors="surrogateescape")
    if isinstance(image_id, float) and image_id.is_integer():
        image_id = int(image_id)
    if type(image_id) not in (int, str):
        raise ValueError(f"expected an image's name or id, found {reprlib.repr(image_id)}")
    return without_decimals(str(image_id).strip())
