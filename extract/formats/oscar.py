"""Oscar's and VinVL's TSV files: a line an image, and each region's geometry after its features."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from extract.base.text_files import read_text
from extract.formats.ids import key_for
from extract.formats.source import Row, Source, image_side
from extract.formats.tsv import LINES_TO_RECOGNISE, array_in, count_in, id_in, lines_of
from extract.store import ViewRecord

# JSON as published. pandas, with which people make their own, prints a dict or doubles the quotes.
_MEMBER = re.compile(
    r"""["'](num_boxes|features|width|height)["']+\s*:\s*(?:b?["']+)?([^"',} ]*)"""
)
_BASE64 = re.compile(r"(b')?[A-Za-z0-9+/]{16}")
_HEADINGS = re.compile(r"(ima?ge?_?)?(id|key)", re.IGNORECASE)


def is_oscar(path: Path) -> bool:
    return any(
        {"num_boxes", "features"} <= (row := _named(fields)).keys()
        and _BASE64.match(row["features"])
        for _, fields in islice(lines_of(path), LINES_TO_RECOGNISE)
    )


def oscar_source(path: Path) -> Source:
    # train.hw.tsv is beside train.feature.tsv, and hw.tsv beside features.tsv.
    beside = path.with_name(re.sub(r"features?(?=\.tsv$)", "hw", path.name))
    sizes = {}
    if beside != path and beside.is_file():
        for line in read_text(beside).split("\n"):
            image_id, _, size = line.partition("\t")
            sizes[image_id.strip(' "').removesuffix(".0")] = dict(_MEMBER.findall(size))

    def rows(_kind: str) -> Iterator[Row]:
        for number, fields in lines_of(path):
            is_header = fields and _HEADINGS.fullmatch(fields[0]) and len(fields[-1]) < 16
            if fields and not is_header:
                yield Row(f"{path}, line {number}", partial(_record, fields, sizes))

    return Source("oscar-tsv", ("regions",), rows)


def _record(fields: list[str], sizes: dict[str, dict[str, str]]) -> ViewRecord:
    row = _named(fields)
    if not {"num_boxes", "features"} <= row.keys():
        raise ValueError("has no num_boxes and features; is it cut short?")
    image_id = id_in(row)
    features = array_in(row, "features", "<f4", count_in(row, "num_boxes"))
    size = sizes.get(image_id, {})
    if not {"width", "height"} <= size.keys():
        return ViewRecord(key_for(image_id), features)
    width, height = (image_side(count_in(size, side), side) for side in ("width", "height"))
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
