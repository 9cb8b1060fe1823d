"""The bottom-up TSV files: a line an image, arrays in base64."""

import base64
import binascii
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from extract.base.errors import ExtractError
from extract.formats.ids import key_for, without_decimals
from extract.formats.source import Row, Source, image_side, numbers
from extract.store import ViewRecord

_CAFFE_COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_LXMERT_COLUMNS = (
    *("image_id", "image_h", "image_w"),  # The sides come in the opposite order.
    *("objects_id", "objects_conf", "attrs_id", "attrs_conf", "num_boxes", "boxes", "features"),
)
_LAYOUTS = {"bottom-up-tsv": _CAFFE_COLUMNS, "lxmert-tsv": _LXMERT_COLUMNS}
_LABEL_COLUMNS = {
    "objects_id": ("class_ids", "<i8"),
    "objects_conf": ("scores", "<f4"),
    "attrs_id": ("attribute_ids", "<i8"),
    "attrs_conf": ("attribute_scores", "<f4"),
}
LINES_TO_RECOGNISE = 10
_LONGEST_LINE = 1 << 25  # 30 times a published one


def tsv_source(path: Path) -> Source:
    for _, fields in islice(lines_of(path), LINES_TO_RECOGNISE):
        if any("\0" in field for field in fields):
            raise ExtractError(
                f"{path}: not a TSV (in UTF-8), npy, npz or HDF5 feature file; "
                "if it is an archive, unpack it first"
            )
        for layout, columns in _LAYOUTS.items():
            if len(fields) == len(columns):
                return Source(layout, ("regions",), partial(_rows, path, columns))
    raise ExtractError(
        f"{path}, line 1: not a row of a bottom-up TSV, which has 6 or 10 fields "
        "separated by tabs, or of Oscar's; the file is of another kind, empty or cut short"
    )


def write_tsv(path: Path, records: Iterable[ViewRecord]) -> None:
    """The six-column form, with its CRLF line ends. Each record's key is its id."""
    with path.open("wb") as file:
        for record in records:
            if record.boxes is None or record.width is None:
                raise ExtractError(
                    f"{record.key}: a TSV row needs boxes and the image's size, which this "
                    "record was imported without; export it as npz or hdf5"
                )
            head = f"{record.key}\t{record.width}\t{record.height}\t{len(record.boxes)}".encode()
            arrays = (array.astype("<f4").tobytes() for array in (record.boxes, record.features))
            file.write(b"\t".join([head, *map(base64.b64encode, arrays)]) + b"\r\n")


def lines_of(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        yield from enumerate(map(_fields, iter(partial(file.readline, _LONGEST_LINE), "")), 1)


def _fields(line: str) -> list[str]:
    # Not the csv module: one stray quote would make it take the rest of the file as a field.
    line = line.rstrip()
    return [field.strip(' "') for field in line.split("\t")] if line else []


def _rows(path: Path, columns: tuple[str, ...], _kind: str) -> Iterator[Row]:
    for number, fields in lines_of(path):
        # The published files have no header, but one that a tool has added sets the order.
        names = tuple(field[:20].lower().replace("img_", "image_") for field in fields)
        if sorted(names) == sorted(columns):
            columns = names
        elif fields:
            yield Row(f"{path}, line {number}", partial(_record, fields, columns))


def _record(fields: list[str], columns: tuple[str, ...]) -> ViewRecord:
    if len(fields) != len(columns):
        raise ValueError(f"has {len(fields)} fields, not {len(columns)}; is it cut short?")
    row = dict(zip(columns, fields, strict=True))
    image_id = id_in(row)
    count = count_in(row, "num_boxes")
    labels: dict[str, Any] = {
        name: array_in(row, column, dtype, count, 1)[:, 0]
        for column, (name, dtype) in _LABEL_COLUMNS.items()
        if column in row
    }
    return ViewRecord(
        key_for(image_id),
        array_in(row, "features", "<f4", count),
        boxes=array_in(row, "boxes", "<f4", count, 4),
        width=image_side(count_in(row, "image_w"), "image_w"),
        height=image_side(count_in(row, "image_h"), "image_h"),
        **labels,
    )


def id_in(row: dict[str, str]) -> str:
    if '"' in row["image_id"] or any(char < " " for char in row["image_id"]):
        raise ValueError(f"image_id is {row['image_id'][:40]!r}, with a stray character")
    return without_decimals(row["image_id"])


def count_in(row: dict[str, str], column: str) -> int:
    text = row[column].removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise ValueError(f"{column} is {row[column][:20]!r}, not a positive whole number")
    return int(text)


def array_in(
    row: dict[str, str], column: str, dtype: str, count: int, width: int | None = None
) -> np.ndarray:
    """[count, width]."""
    # The original script, run under Python 3, writes each array as b'...'.
    text = row[column].removeprefix("b'").removesuffix("'")
    try:
        data = binascii.a2b_base64(text, strict_mode=True)
    except ValueError as error:
        raise ValueError(f"{column} is not valid base64; is the line cut short?") from error
    found, remainder = divmod(len(data), count * np.dtype(dtype).itemsize)
    if remainder or not found or found != (width or found):
        raise ValueError(
            f"{column} has {len(data)} bytes, which do not fit {count} boxes; is it cut short?"
        )
    return numbers(np.frombuffer(data, dtype).reshape(count, found), column)
