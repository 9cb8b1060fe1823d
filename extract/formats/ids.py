"""Store keys as the image ids of other projects, and back."""

import re
from collections.abc import Callable, Collection
from decimal import Decimal
from pathlib import PurePosixPath
from typing import cast
from urllib.parse import unquote

from extract.base.paths import IMAGE_SUFFIXES
from extract.store.matching import as_key

_COCO_NAME = re.compile(r"(?:COCO_[a-z-]+\d{4}_)?([0-9]{12})")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_AS_FLOAT = re.compile(r"\d+[.,]0+|\d([.,]\d+)?[eE]\+\d{1,2}")
# What would end a TSV field, or make a file or dataset name mean another place.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:"%]|^[. ]| $')


def ids_for(keys: Collection[str], keep_keys: bool) -> dict[str, str]:
    """Each key's id: the first of COCO number, stem and whole key that tells all images apart."""
    namings: list[Callable[[str], str]] = [] if keep_keys else [_coco_number, _stem]
    for naming in namings:
        ids = {key: _escape(naming(key)) for key in keys}
        if all(ids.values()) and len(set(ids.values())) == len(keys):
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
