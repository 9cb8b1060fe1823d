"""JSON and JSON Lines: finding the records, however the document wraps them."""

import re
import reprlib
from typing import Any

from captioner.data.caption_files.cells import kind_of, split_called
from captioner.data.caption_files.choosing import KEY, names_a_caption, names_an_image
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import Record
from captioner.data.caption_files.records import read_records
from captioner.data.caption_files.shapes import coco
from captioner.data.caption_files.source import Source
from extract.base.errors import CaptionerError
from extract.base.text_files import parse_json

_COCO_EXTRAS = ("licenses", "categories")
_START = re.compile(r'\s*(\{\s*["\'}]|\[\s*[\[\]{"]|[\[{]\s*$)')
_ONE_RECORD_A_LINE = re.compile(r"\s*\{[^\n]*\}[ \t]*\n\s*\{")


def recognises(source: Source) -> bool:
    return _START.match(source.text) is not None


def read(source: Source, into: Collector) -> str:
    if not _ONE_RECORD_A_LINE.match(source.text):
        return _read_document(parse_json(source.text, source.path), into)
    lines = enumerate(source.text.split("\n"), 1)
    records = [(n, parse_json(line, source.path, n)) for n, line in lines if line.strip()]
    _read_list(records, "line", into)
    return "jsonl"


def _read_document(document: list[Any] | Record, into: Collector) -> str:
    if isinstance(document, list):
        _read_list(list(enumerate(document, 1)), "entry", into)
        return "json"
    lists = [key for key, value in document.items() if _holds_records(value)]
    if into.results and "annotations" in lists:
        return _read_document(document["annotations"], into)
    if coco.is_karpathy(document) or coco.is_coco(document, into.chosen):
        with into.choosing_within(["images", "annotations"]):
            read_as = coco.read_karpathy if coco.is_karpathy(document) else coco.read_coco
            return read_as(document, into)
    splits = [key for key in document if split_called(key)]
    if splits := [key for key in splits if key in lists or isinstance(document[key], dict)]:
        if others := [key for key in lists if key not in splits]:
            raise CaptionerError(f"{into.path}: unknown split {others[0]!r}; use train, val, test")
        for key in splits:
            into.split = split_called(key)
            _read_document(document[key], into)
        into.columns["split"] = KEY
        return "json"
    named = {(name or "").partition(".")[0] for name in (into.chosen.image, into.chosen.caption)}
    if named.isdisjoint(lists) and (rows := _rows_of_columns(document, into)):
        return _read_document(rows, into)
    if _is_record(document, into):
        _read_list([(1, document)], "line", into)
        return "jsonl"
    if _is_keyed_by_image(document):
        values = {k: v if isinstance(v, dict) else {"captions": v} for k, v in document.items()}
        read_records([(repr(key), {KEY: key, **values[key]}) for key in values], "entry", into)
        return "json"
    lists = [key for key in lists if key not in _COCO_EXTRAS]
    if len(lists := [key for key in lists if key in named] or lists) == 1:
        with into.choosing_within(lists):
            return _read_document(document[lists[0]], into)
    raise CaptionerError(
        f"{into.path}: expected records with an image and a caption, and found the keys "
        f"{reprlib.repr(list(document))}"
        + (f"; choose a list, as in --caption-column {lists[0]}.caption" if lists else "")
    )


def _read_list(records: list[tuple[int, Any]], kind: str, into: Collector) -> None:
    if into.results and not into.chosen.caption and records and coco.is_result(records[0][1]):
        coco.read_results(records, kind, into)
    elif not into.needs_images and all(isinstance(text, str) for _, text in records):
        read_records([(number, {"text": text}) for number, text in records], kind, into)
    else:
        read_records(records, kind, into)


def _rows_of_columns(document: Record, into: Collector) -> list[Record]:
    """The rows of a table that pandas wrote column by column, or with orient="split"."""
    if document.keys() - {"index"} == {"columns", "data"}:
        headings, rows = document["columns"], document["data"]
        if all(isinstance(part, list) for part in (headings, rows)) and all(
            isinstance(row, list) and len(row) == len(headings) for row in rows
        ):
            return [dict(zip(map(str, headings), row, strict=True)) for row in rows]
    columns = list(document.values())
    if not _has_caption_key(document, into) or any(map(kind_of, document)):
        return []
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        rows = zip(*columns, strict=True) if columns[1:] or not into.needs_images else ()
        return [dict(zip(document, row, strict=True)) for row in rows]
    if not all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        return []
    counts_rows = all(index.isdecimal() for index in columns[0]) and "0" in columns[0]
    return [
        {name: column[index] for name, column in document.items()}
        | ({} if counts_rows else {KEY: index})
        for index in columns[0]
    ]


def _has_caption_key(record: Record, into: Collector) -> bool:
    chosen = (into.chosen.caption or "").partition(".")[0]
    return chosen in record or any(names_a_caption(key, vaguely=True) for key in record)


def _is_record(document: Record, into: Collector) -> bool:
    """A data set's own `name` and `description`, beside its list of records, are not one."""
    vaguely = not any(map(_holds_records, document.values()))
    keys = (key for key, value in document.items() if not _holds_records(value))
    has_image = any(names_an_image(k, vaguely=vaguely) or k == into.chosen.image for k in keys)
    return (has_image or (vaguely and not into.needs_images)) and _has_caption_key(document, into)


def _is_keyed_by_image(document: Record) -> bool:
    if all(re.search(r"[.\d]", key) for key in document):
        return True
    return all(
        isinstance(value, dict) and any(map(names_a_caption, value)) for value in document.values()
    )


def _holds_records(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
