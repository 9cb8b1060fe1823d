"""COCO's and Karpathy's JSON."""

from functools import partial
from typing import Any

from captioner.data.caption_files import Columns
from captioner.data.caption_files.cells import EntryError, clean_id, clean_name
from captioner.data.caption_files.choosing import (
    NoSuchColumnError,
    choose_captions,
    choose_roles,
    names_a_caption,
)
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import REJECTED, Column, Record, columns_of, is_rejected
from captioner.data.caption_files.records import each_record, read_records


def is_karpathy(document: Record) -> bool:
    image = _first(document, "images")
    return "sentences" in image and not image.keys().isdisjoint({"filename", "file_name"})


def is_coco(document: Record, chosen: Columns) -> bool:
    """Annotations that refer to images by id, or images that are still to be captioned."""
    image, annotation = _first(document, "images"), _first(document, "annotations")
    if annotation:
        by_id = "image_id" in annotation and not {"caption", "category_id"}.isdisjoint(annotation)
        return bool(image) or by_id
    return bool(image) and not any(map(names_a_caption, image)) and not chosen.caption


def read_karpathy(document: Record, into: Collector) -> str:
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


def read_coco(document: Record, into: Collector) -> str:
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


def read_results(entries: list[tuple[int, Any]], kind: str, into: Collector) -> None:
    """COCO's results are these two keys, whatever else an entry carries."""

    def add(entry: Record) -> None:
        into.add_caption(into.add_image(image_id=entry["image_id"]), entry["caption"])

    into.columns |= {"image": "image_id", "caption": "caption"}
    each_record(entries, kind, into, add)


def is_result(entry: object) -> bool:
    return isinstance(entry, dict) and "image_id" in entry and isinstance(entry.get("caption"), str)


def _first(document: Record, key: str) -> Record:
    records = document.get(key)
    first = records[0] if isinstance(records, list) and records else None
    return first if isinstance(first, dict) else {}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
