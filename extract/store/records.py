"""Records, and their form as bytes."""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32  # the same values as zlib's, faster: every read checks one

from extract.base.errors import StoreError

_UINT32 = struct.Struct("<I")
_ALIGNMENT = 8
# What a region may have besides its features, each with its stored type.
LABELS = {"scores": "<f4", "class_ids": "<i4", "attribute_ids": "<i4", "attribute_scores": "<f4"}
_SIDE_ARRAYS = {"boxes": "<f4", **LABELS}


class Origin(NamedTuple):
    """The image file that a record was made from, and which version of it."""

    source: int  # index into the store's source folders
    path: str  # relative to that folder, spelt as on disk
    size: int
    stamp: int  # while the file has it, it has this digest
    digest: str
    is_dim: bool = False  # it uses few of its 16 bits, so not all views decode it alike


@dataclass(frozen=True, eq=False)
class ViewRecord:
    """One view of one image, as it is written. Imported ones may hold features alone."""

    key: str
    features: np.ndarray  # [N, width]
    boxes: np.ndarray | None = None  # [N, 4]: x1, y1, x2, y2 in pixels of the upright image
    scores: np.ndarray | None = None  # [N]
    class_ids: np.ndarray | None = None  # [N]
    attribute_ids: np.ndarray | None = None  # [N]
    attribute_scores: np.ndarray | None = None  # [N]
    width: int | None = None
    height: int | None = None
    origin: Origin | None = None
    pooled: np.ndarray | None = None  # [pooled width]: one vector for the whole image

    def __eq__(self, other: object) -> bool:
        """A dataclass's own raises on arrays."""
        return type(other) is type(self) and all(
            np.array_equal(ours, getattr(other, name)) for name, ours in vars(self).items()
        )


class Entry(NamedTuple):
    """What is known of a record without reading it."""

    key: str
    rows: int
    width: int | None
    height: int | None
    origin: Origin | None
    shard: str  # relative to the store
    position: int  # in the shard, which may hold a key twice


@dataclass(frozen=True)
class Record:
    """Everything stored for one image. Properties are of the views `grid` and `regions`."""

    key: str
    views: Mapping[str, ViewRecord]
    width: int | None
    height: int | None

    @property
    def grid(self) -> np.ndarray | None:
        """[cells, width], row by row."""
        return self.views["grid"].features if "grid" in self.views else None

    @property
    def regions(self) -> np.ndarray | None:
        """[N, width]."""
        return self.views["regions"].features if "regions" in self.views else None

    def __getattr__(self, name: str) -> np.ndarray | None:
        """`boxes`, `scores` and the other arrays that go with the regions."""
        if name not in _SIDE_ARRAYS:
            raise AttributeError(f"a record has no {name}")
        return getattr(self.views.get("regions"), name, None)


def _as_stored(key: str, features: np.ndarray, dtype: str) -> np.ndarray:
    """Features in the store's precision, refusing what it cannot hold."""
    if features.ndim != 2 or 0 in features.shape:
        raise StoreError(f"{key}: features have shape {features.shape}, not [rows, width]")
    with np.errstate(over="ignore"):
        stored = features.astype(np.dtype(dtype).newbyteorder("<"), copy=False)
    if not np.isfinite(stored).all():
        if np.isfinite(features).all():
            raise StoreError(f"{key}: features overflow {dtype}; make a float32 store instead")
        raise StoreError(f"{key}: features hold NaN or infinity")
    return stored


def rounded(record: ViewRecord, dtype: str) -> ViewRecord:
    """The record with its features and pooled vector as a store would keep them."""
    pooled = record.pooled
    if pooled is not None:
        pooled = _as_stored(record.key, pooled[None], dtype)[0]
    return replace(record, features=_as_stored(record.key, record.features, dtype), pooled=pooled)


def encode(record: ViewRecord, dtype: str) -> bytes:
    """CRC-32 of the rest, header length, JSON header, then the arrays, each 8-byte aligned."""
    record = rounded(record, dtype)
    arrays = {"features": record.features}
    if record.pooled is not None:
        arrays["pooled"] = record.pooled
    rows = len(record.features)
    for name, side_dtype in _SIDE_ARRAYS.items():
        if (array := getattr(record, name)) is not None:
            expected = (rows, 4) if name == "boxes" else (rows,)
            if array.shape != expected:
                raise StoreError(f"{record.key}: {name} have shape {array.shape}, not {expected}")
            arrays[name] = array.astype(side_dtype)
    layout = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = _padded(json.dumps({"key": record.key, "arrays": layout}).encode(), b" ")
    parts = [_padded(array.tobytes(), b"\0") for array in arrays.values()]
    body = b"".join([_UINT32.pack(len(header)), header, *parts])
    return _UINT32.pack(crc32(body)) + body


def decode(data: bytes, entry: Entry) -> ViewRecord:
    """Its arrays are read-only views of `data`. ValueError says what is wrong."""
    if len(data) < 8 or crc32(memoryview(data)[4:]) != _UINT32.unpack_from(data)[0]:
        raise ValueError("fails its checksum")
    offset = features_offset(data)
    header = json.loads(data[8:offset])
    if header["key"] != entry.key:
        raise ValueError(f"holds {header['key']} instead")
    arrays = {}
    for name, dtype, shape in header["arrays"]:
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes + -arrays[name].nbytes % _ALIGNMENT
    return ViewRecord(
        entry.key, **arrays, width=entry.width, height=entry.height, origin=entry.origin
    )


def features_offset(start: bytes) -> int:
    """Where the first array begins, from a record's first eight bytes."""
    return 8 + _UINT32.unpack_from(start, 4)[0]


def _padded(data: bytes, filler: bytes) -> bytes:
    return data + filler * (-len(data) % _ALIGNMENT)
