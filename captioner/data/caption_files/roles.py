"""Which column holds what, and the reading of one record by that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from captioner.data.caption_files.cells import EntryError, clean_name, kind_of, printed_list
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import (
    Column,
    Record,
    is_answer,
    is_rejected,
    without_prompts,
)

REJECTED = "left out {} caption(s) marked as rejected, cancelled or precanned, the first for {}"

_BLANK = (None, "")
_ANY_SUFFIX = re.compile(r".*\.\w{2,4}")


@dataclass(frozen=True)
class Roles:
    captions: list[Column]
    name: Column | None = None
    image_id: Column | None = None
    split: Column | None = None
    folder: Column | None = None
    flags: list[Column] = field(default_factory=list)  # any of which turns the record down

    def announce(self, into: Collector) -> None:
        taken: dict[str, Sequence[Column | None]] = {
            "folder": [self.folder],
            "image": [self.name or self.image_id],
            "id": [self.image_id if self.name and self.name is not self.image_id else None],
            "caption": self.captions,
            "split": [self.split],
        }
        for role, columns in taken.items():
            known = into.columns[role].split(", ") if role in into.columns else []
            if names := known + [column.name for column in columns if column]:
                into.columns[role] = ", ".join(dict.fromkeys(names))

    def collect(self, record: Record, into: Collector) -> None:
        name, image_id = only_value(self.name, record), only_value(self.image_id, record)
        if folder := only_value(self.folder, record):
            name = f"{clean_name(folder).rstrip('/')}/{clean_name(name)}"
        nameless = name in _BLANK and image_id in _BLANK
        if nameless and all(v in _BLANK for c in self.captions for v in c.values(record)):
            into.note("left out {} row(s) with neither an image nor a {}", "caption")
            return
        key = into.add_image(name, image_id, only_value(self.split, record))
        if self.flags and is_rejected({flag.name: only_value(flag, record) for flag in self.flags}):
            into.note(REJECTED, key)
            return
        sieve = partial(_answers, key, into)
        cells = [cell for column in self.captions for cell in column.values(record, sieve)]
        if len(self.captions) > 1:  # Images that have fewer captions leave cells blank.
            cells = [cell for cell in cells if cell not in _BLANK]
        elif not into.results and (separator := self.captions[0].separator):
            cells = [*filter(None, (p for c in cells for p in re.split(separator, str(c or ""))))]
        for caption in _unlisted(cells) or [None]:
            self._check_places(name or image_id, caption)
            into.add_caption(key, caption)

    def _check_places(self, name: object, caption: object) -> None:
        """Words among file names or numbers mean that the row's cells have moved."""
        column = self.name or self.image_id
        if not (column and column.kind and isinstance(name, str) and isinstance(caption, str)):
            return
        is_phrase = " " in name and column.kind != "code" and not _ANY_SUFFIX.fullmatch(name)
        swapped = " " not in caption and kind_of(caption) == column.kind
        if (is_phrase or swapped) and not kind_of(name):
            raise EntryError(f"{name[:60]!r} is no image's name; have the cells moved?")


def only_value(column: Column | None, record: Record) -> object:
    if column is None:
        return None
    values = _unlisted(column.values(record))
    if len(values) > 1:
        raise EntryError(
            f"{column.name!r} holds {len(values)} values, and a caption has one image; "
            f"--image-column {column.name}.0 takes the first"
        )
    return values[0] if values else None


def _unlisted(cells: list[Any]) -> list[Any]:
    """A cell may hold a list as text, the way pandas and the hub export one."""
    found: list[Any] = []
    for cell in cells:
        items = printed_list(cell) if isinstance(cell, str) and "[" in cell[:2] else None
        found += [cell] if items is None else items
    return found


def _answers(image: object, into: Collector, items: list[Any]) -> list[Any]:
    """Of a nested list, the items that are captions."""
    kept = []
    for item in without_prompts(items):
        if is_rejected(item):
            into.note(REJECTED, image)
        else:
            kept.append(item)
    if (turns := sum(map(is_answer, kept))) > 1:
        raise EntryError(
            f"a conversation with {turns} answers is no caption; pick one turn by its number "
            "in --caption-column, as in conversations.1.value"
        )
    return kept
