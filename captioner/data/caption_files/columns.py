"""Columns, and the reading of a record by their roles.

A column is one heading of a table, or one dotted path through nested records.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from captioner.data.caption_files.cells import (
    NO_VALUE,
    EntryError,
    clean_name,
    kind_of,
    printed_list,
)
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.markup import count_words, list_items, separator_in

Record = dict[Any, Any]  # A table's row has positions for keys.
Sieve = Callable[[list[Any]], list[Any]]

# VizWiz and Label Studio keep the captions that they have turned down, and mark them so.
REJECTION_FLAGS = frozenset({"is_rejected", "is_precanned", "was_cancelled", "rejected"})
REJECTED = "left out {} caption(s) marked as rejected, cancelled or precanned, the first for {}"

_SAMPLE_SIZE = 100
_OPENINGS = ("[", '"[', "{", "(", "c(", "b'", 'b"')  # of a printed list, or of bytes
_BLANK = (None, "")
_ANY_SUFFIX = re.compile(r".*\.\w{2,4}")


def is_rejected(item: object) -> bool:
    flags = [item[flag] for flag in REJECTION_FLAGS & item.keys()] if isinstance(item, dict) else []
    return any(str(flag).lower() in ("true", "1", "1.0", "yes") for flag in flags)


def is_answer(item: object) -> bool:
    """Whether `item` is the model's turn in a conversation."""
    return _speaker(item) in ("gpt", "assistant", "model")


def without_prompts(items: list[Any]) -> list[Any]:
    """Of a conversation, only the answers. Any other list stays whole."""
    is_conversation = any(is_answer(item) or _speaker(item) in ("human", "user") for item in items)
    return list(filter(is_answer, items)) if is_conversation else items


def _speaker(item: object) -> str:
    name = item.get("from") or item.get("role") if isinstance(item, dict) else ""
    return str(name).strip().lower()


@dataclass
class Column:
    name: str
    keys: tuple[int | str, ...]
    records: Sequence[Record] = field(repr=False, compare=False)

    def values(self, record: Record, sieve: Sieve = without_prompts) -> list[Any]:
        """A list on the way stands for the items that pass `sieve`, unless a number picks one."""
        found = [record.get(self.keys[0])]
        for key in self.keys[1:]:
            found = [child for node in found for child in _children(node, str(key), sieve)]
        if len(found) == 1 and not isinstance(found[0], list):
            return found
        return [item for node in found for item in (node if isinstance(node, list) else [node])]

    @cached_property
    def sample(self) -> list[str]:
        """Some of its values, as text."""
        values = (value for record in _spread(self.records) for value in self.values(record))
        texts = (str(v).strip()[:2000] for v in values if isinstance(v, str | int | float))
        return [text for text in texts if text not in NO_VALUE]

    @cached_property
    def kind(self) -> str | None:
        """How at least half of its values could name an image; see `kind_of`."""
        kinds = Counter(filter(None, map(kind_of, self.sample))).most_common(1)
        return kinds[0][0] if kinds and 2 * kinds[0][1] >= len(self.sample) else None

    @cached_property
    def words(self) -> float:
        """The mean number of words in a value. Names and numbers have none."""
        if not self.sample or self.kind in ("file", "url"):
            return 0
        return sum(map(count_words, self.sample)) / len(self.sample)

    @cached_property
    def separator(self) -> str | None:
        plural = re.search(r"(?i)(caption|reference|ref|sentence|description)s$", self.name)
        return separator_in(self.sample, plural=bool(plural))


def columns_of(records: Sequence[Record]) -> list[Column]:
    """A column for each path that leads to plain values."""
    paths = dict.fromkeys(path for record in _spread(records) for path in _paths(record, ()))
    parents = {path[:length] for path in paths for length in range(1, len(path))}
    columns = (Column(".".join(path), path, records) for path in paths)
    return [column for column in columns if column.keys not in parents or column.sample]


def _spread(records: Sequence[Record]) -> Sequence[Record]:
    return records[:: len(records) // _SAMPLE_SIZE | 1]


def _paths(node: object, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _paths(child, (*path, key))
    elif isinstance(node, list) and node and isinstance(node[0], dict):
        for item in node:
            yield from _paths(item, path)
    else:
        yield path


def _children(node: object, key: str, sieve: Sieve) -> list[Any]:
    if isinstance(node, dict):
        return [node[key]] if key in node else []
    if not isinstance(node, list):
        return []
    if key.isdecimal():
        return node[int(key) : int(key) + 1]
    return [child for item in sieve(node) for child in _children(item, key, sieve)]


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
        if name in _BLANK and image_id in _BLANK:
            is_bare = all(v in _BLANK for c in self.captions for v in c.values(record))
            if is_bare or (into.chosen.image and into.needs_images):
                has = "no caption" if is_bare else "a caption"
                into.note(f"left out {{}} row(s) with {has} and no image")
                return
        key = into.add_image(name, image_id, only_value(self.split, record))
        if self.flags and is_rejected({flag.name: only_value(flag, record) for flag in self.flags}):
            into.note(REJECTED, key)
            return
        sieve = partial(_answers, key, into)
        cells = [cell for column in self.captions for cell in column.values(record, sieve)]
        if len(self.captions) > 1:  # Images that have fewer captions leave cells blank.
            cells = [cell for cell in cells if cell not in _BLANK]
        elif not (into.results or into.whole) and (separator := self.captions[0].separator):
            parts = (part for cell in cells for part in re.split(separator, str(cell or "")))
            cells = list_items([*filter(None, parts)])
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
        may_be_list = isinstance(cell, str) and cell.startswith(_OPENINGS)
        items = printed_list(cell) if may_be_list else None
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
