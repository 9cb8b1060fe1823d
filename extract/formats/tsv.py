"""TSV files, a line an image with arrays in base64: bottom-up's, and Oscar's or VinVL's."""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from extract.base.errors import ExtractError
from extract.base.text_files import read_text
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
# Oscar's JSON, as published. pandas, which people use, prints a dict or doubles the quotes.
_MEMBER = re.compile(
    r"""["'](num_boxes|features|width|height)["']+\s*:\s*(?:b?["']+)?([^"',} ]*)"""
)
_BASE64 = re.compile(r"(b')?[A-Za-z0-9+/]{16}")
_HEADINGS = re.compile(r"(ima?ge?_?)?(id|key)", re.IGNORECASE)
_LINES_TO_RECOGNISE = 10
_LONGEST_LINE = 1 << 25  # 30 times a published one


def tsv_source(path: Path) -> Source:
    if is_oscar(path):
        return _oscar_source(path)
    for _, fields in islice(_lines_of(path), _LINES_TO_RECOGNISE):
        if any("\0" in field for field in fields):
            raise ExtractError(
                f"{path}: not a TSV (in UTF-8), npy, npz or HDF5 feature file; "
                "if it is an archive, unpack it first"
            )
        for layout, columns in _LAYOUTS.items():
            if len(fields) == len(columns):
                return Source(layout, "regions", partial(_rows, path, columns))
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


def _lines_of(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        # Not the csv module: one stray quote would make it take the rest of the file as a field.
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if line := line.rstrip():
                yield number, [field.strip(' "') for field in line.split("\t")]


def _rows(path: Path, columns: tuple[str, ...]) -> Iterator[Row]:
    for number, fields in _lines_of(path):
        # The published files have no header, but one that a tool has added sets the order.
        names = tuple(field[:20].lower().replace("img_", "image_") for field in fields)
        if sorted(names) == sorted(columns):
            columns = names
        else:
            yield f"{path}, line {number}", partial(_record, fields, columns)


def _record(fields: list[str], columns: tuple[str, ...]) -> ViewRecord:
    if len(fields) != len(columns):
        raise ValueError(f"has {len(fields)} fields, not {len(columns)}; is it cut short?")
    row = dict(zip(columns, fields, strict=True))
    image_id = _id_in(row)
    count = _count_in(row, "num_boxes")
    labels: dict[str, Any] = {
        name: _array_in(row, column, dtype, count, 1)[:, 0]
        for column, (name, dtype) in _LABEL_COLUMNS.items()
        if column in row
    }
    return ViewRecord(
        key_for(image_id),
        _array_in(row, "features", "<f4", count),
        boxes=_array_in(row, "boxes", "<f4", count, 4),
        width=image_side(_count_in(row, "image_w"), "image_w"),
        height=image_side(_count_in(row, "image_h"), "image_h"),
        **labels,
    )


def _id_in(row: dict[str, str]) -> str:
    if '"' in row["image_id"] or any(char < " " for char in row["image_id"]):
        raise ValueError(f"image_id is {row['image_id'][:40]!r}, with a stray character")
    return without_decimals(row["image_id"])


def _count_in(row: dict[str, str], column: str) -> int:
    text = row[column].removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise ValueError(f"{column} is {row[column][:20]!r}, not a positive whole number")
    return int(text)


def _array_in(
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


def is_oscar(path: Path) -> bool:
    return any(
        {"num_boxes", "features"} <= (row := _named(fields)).keys()
        and _BASE64.match(row["features"])
        for _, fields in islice(_lines_of(path), _LINES_TO_RECOGNISE)
    )


def _oscar_source(path: Path) -> Source:
    # train.hw.tsv is beside train.feature.tsv, and hw.tsv beside features.tsv.
    beside = path.with_name(re.sub(r"features?(?=\.tsv$)", "hw", path.name))
    sizes = {}
    if beside != path and beside.is_file():
        for line in read_text(beside).split("\n"):
            image_id, _, size = line.partition("\t")
            sizes[image_id.strip(' "').removesuffix(".0")] = dict(_MEMBER.findall(size))

    def rows() -> Iterator[Row]:
        for number, fields in _lines_of(path):
            if not (_HEADINGS.fullmatch(fields[0]) and len(fields[-1]) < 16):
                yield f"{path}, line {number}", partial(_oscar_record, fields, sizes)

    return Source("oscar-tsv", "regions", rows)


def _oscar_record(fields: list[str], sizes: dict[str, dict[str, str]]) -> ViewRecord:
    row = _named(fields)
    if not {"num_boxes", "features"} <= row.keys():
        raise ValueError("has no num_boxes and features; is it cut short?")
    image_id = _id_in(row)
    features = _array_in(row, "features", "<f4", _count_in(row, "num_boxes"))
    size = sizes.get(image_id, {})
    if not {"width", "height"} <= size.keys():
        return ViewRecord(key_for(image_id), features)
    width, height = (image_side(_count_in(size, side), side) for side in ("width", "height"))
    corners = _corners(features)
    boxes = None if corners is None else corners * np.array([width, height] * 2, np.float32)
    return ViewRecord(key_for(image_id), features, boxes=boxes, width=width, height=height)


def _named(fields: list[str]) -> dict[str, str]:
    """From an id and an object, or from an id, a count and the features."""
    if len(fields) == 3 and fields[1][:1].isdecimal():
        return dict(zip(("image_id", "num_boxes", "features"), fields, strict=True))
    if len(fields) == 2 and fields[1].endswith("}"):
        return {"image_id": fields[0], **dict(_MEMBER.findall(fields[1]))}
    return {}


def _corners(features: np.ndarray) -> np.ndarray | None:
    """[N, 4] as shares of the image, if the last six values are those and the box's two sides."""
    if features.shape[1] <= 6:
        return None
    corners, sides = features[:, -6:-2], features[:, -2:]
    spans = corners[:, 2:] - corners[:, :2]
    fits = any(np.allclose(spans, order, atol=0.01) for order in (sides, sides[:, ::-1]))
    return corners if fits and spans.any() else None
