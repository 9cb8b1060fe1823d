"""JSON and JSON Lines: COCO's, Karpathy's, and any other records, however they are wrapped."""

import re
import reprlib
from functools import partial
from typing import Any

from captioner.data.caption_files import Columns
from captioner.data.caption_files.cells import (
    EntryError,
    clean_id,
    clean_name,
    kind_of,
    split_called,
)
from captioner.data.caption_files.choosing import (
    KEY,
    NoSuchColumnError,
    choose_captions,
    choose_roles,
    names_a_caption,
    names_a_prediction,
    names_an_image,
)
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import REJECTED, Column, Record, columns_of, is_rejected
from captioner.data.caption_files.records import each_record, read_records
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
    if _is_karpathy(document) or _is_coco(document, into.chosen):
        with into.choosing_within(["images", "annotations"]):
            read_as = _read_karpathy if _is_karpathy(document) else _read_coco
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
    first = records[0][1] if records and isinstance(records[0][1], dict) else {}
    texts = [key for key, value in first.items() if isinstance(value, str)]
    # Beside a prediction, the caption is the truth.
    is_coco_result = (
        "image_id" in first and "caption" in texts and not any(map(names_a_prediction, texts))
    )
    if into.results and not into.chosen.caption and is_coco_result:
        _read_results(records, kind, into)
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


def _is_karpathy(document: Record) -> bool:
    image = _first(document, "images")
    return "sentences" in image and not image.keys().isdisjoint({"filename", "file_name"})


def _is_coco(document: Record, chosen: Columns) -> bool:
    """Annotations that refer to images by id, or images that are still to be captioned."""
    image, annotation = _first(document, "images"), _first(document, "annotations")
    if annotation:
        by_id = "image_id" in annotation and not {"caption", "category_id"}.isdisjoint(annotation)
        return bool(image) or by_id
    return bool(image) and not any(map(names_a_caption, image)) and not chosen.caption


def _read_karpathy(document: Record, into: Collector) -> str:
    images = document["images"]
    if into.chosen != Columns():  # Its `imgid` only numbers the rows.
        each_record(enumerate(images, 1), "image", into, lambda image: image.pop("imgid", None))
        raw = Columns(caption="sentences.raw" if "raw" in _first(images[0], "sentences") else None)
        read_records(list(enumerate(images, 1)), "image", into, partial(choose_roles, usual=raw))
        return "karpathy"
    usual = {"folder": "filepath", "image": "filename", "id": "cocoid", "split": "split"}
    into.columns |= {role: key for role, key in usual.items() if key in images[0]}
    into.columns["caption"] = "sentences"

    def add(image: Record) -> None:
        name = clean_name(image.get("filename") or image["file_name"])
        if folder := image.get("filepath"):
            name = f"{clean_name(folder).rstrip('/')}/{name}"
        key = into.add_image(name, image.get("cocoid"), image.get("split"))
        if not isinstance(image["sentences"], list):
            raise EntryError("'sentences' is not a list")
        for sentence in image["sentences"]:
            into.add_caption(key, _karpathy_text(sentence))

    each_record(enumerate(images, 1), "image", into, add)
    return "karpathy"


def _karpathy_text(sentence: object) -> object:
    if not isinstance(sentence, dict):
        return sentence
    if "raw" not in sentence and isinstance(sentence.get("tokens"), list):
        return " ".join(map(str, sentence["tokens"]))
    return sentence["raw"]


def _read_coco(document: Record, into: Collector) -> str:
    images, annotations = (_listed(document.get(key)) for key in ("images", "annotations"))
    name, first = into.chosen.image, _first(document, "images")
    if name and name not in (keys := [*first] or ["image_id"]):
        error = NoSuchColumnError(f"--image-column {name!r} is not among {keys}")
        raise error.at(into.path, "images") from error
    usual = next(filter(first.get, ("file_name", "filename")), "id")
    into.columns |= {"image": name or usual, "id": "id"} if images else {"image": "image_id"}

    def add_image(image: Record) -> None:
        file = image[name] if name else image.get("file_name") or image.get("filename")
        key = into.add_image(file, image["id"], image.get("split"))
        for caption in _listed(image.get("caption") or image.get("captions")):
            into.add_caption(key, caption)

    each_record(enumerate(images, 1), "image", into, add_image)
    if annotations:
        _read_annotations(annotations, bool(images), into)
    return "coco"


def _read_annotations(annotations: list[Any], images_listed: bool, into: Collector) -> None:
    columns: list[Column] = []  # none where the caption is under COCO's own key

    def choose(first: Record) -> None:
        if not into.chosen.caption and "caption" not in first and "category_id" in first:
            raise EntryError("it describes an object; COCO's captions are in captions_*.json")
        if into.chosen.caption or "caption" not in first:
            records = [entry for entry in annotations if isinstance(entry, dict)]
            columns.extend(choose_captions(columns_of(records), into))

    def add(annotation: Record) -> None:
        image_id = clean_id(annotation["image_id"])
        if not images_listed:
            into.add_image(image_id=image_id)
        if is_rejected(annotation):
            into.note(REJECTED, image_id)
        elif not columns:
            into.add_caption(image_id, annotation["caption"])
        else:
            for caption in (text for column in columns for text in column.values(annotation)):
                into.add_caption(image_id, caption)

    each_record([(1, annotations[0])], "annotation", into, choose)
    into.columns["caption"] = ", ".join(column.name for column in columns) or "caption"
    # Lazily, so that captions keep their order. With only COCO's own keys, there is no flag.
    needing_care = (
        (number, entry)
        for number, entry in enumerate(annotations, 1)
        if columns
        or type(entry) is not dict
        or len(entry) > 2 + ("id" in entry)
        or not into.add_if_plain(entry.get("image_id"), entry.get("caption"))
    )
    each_record(needing_care, "annotation", into, add)


def _read_results(entries: list[tuple[int, Any]], kind: str, into: Collector) -> None:
    """COCO's results are these two keys, whatever else an entry carries."""

    def add(entry: Record) -> None:
        into.add_caption(into.add_image(image_id=entry["image_id"]), entry["caption"])

    into.columns |= {"image": "image_id", "caption": "caption"}
    each_record(entries, kind, into, add)


def _first(document: Record, key: str) -> Record:
    return document[key][0] if _holds_records(document.get(key)) else {}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
