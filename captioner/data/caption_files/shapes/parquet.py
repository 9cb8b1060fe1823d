"""Parquet, also with the images inside, as the Hugging Face hub keeps them."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from captioner.data.caption_files import Columns
from captioner.data.caption_files.choosing import choose_roles
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import Column, Record, Roles, only_value
from captioner.data.caption_files.records import read_records
from captioner.data.caption_files.source import Source
from extract.archives import parquet
from extract.base.progress import counted


def recognises(source: Source) -> bool:
    return source.head.startswith(b"PAR1\x15")


def read(source: Source, into: Collector) -> str:
    with parquet.opened(source.path) as file:
        wanted = [leaf.path for leaf in file.schema if not _is_bulk(leaf)]
        task, total = f"Reading {source.path.name}", file.metadata.num_rows
        records = list(counted(parquet.rows(file, wanted), task, total, "rows"))
        picture = next(iter(parquet.picture_columns(file)), "")
    members = [] if into.chosen.image or into.results else parquet.scan(source.path)
    if not members or (picture and not any(members)):
        read_records(list(enumerate(records, 1)), "row", into)
        return "parquet"
    numbered: list[tuple[int, Record]] = []
    for number, (record, member) in enumerate(zip(records, members, strict=True), 1):
        if member:
            numbered.append((number, record | {picture: member.name}))
        else:
            into.note("left out {} row(s) that hold no picture, the first is row {}", number)
    into.images_in(source.path, filter(None, members))
    read_records(numbered, "row", into, partial(_choose, picture))
    return "parquet"


def has_pictures(path: Path) -> bool:
    with parquet.opened(path) as file:
        return bool(parquet.picture_columns(file))


def _choose(picture: str, columns: list[Column], into: Collector) -> Roles:
    """An id that does not go one to one with the pictures only numbers the rows."""
    roles = choose_roles(columns, into, Columns(image=picture))
    pairs = {(r[picture], str(only_value(roles.image_id, r))) for r in columns[0].records}
    fits = len(pairs) == len(dict(pairs)) == len({image_id for _, image_id in pairs})
    return roles if fits else replace(roles, image_id=None)


def _is_bulk(leaf: Any) -> bool:
    """Bytes, or a vector such as an embedding."""
    is_vector = leaf.physical_type in ("FLOAT", "DOUBLE") and leaf.max_repetition_level
    return bool(is_vector) or parquet.is_binary(leaf)
