"""A column: one heading of a table, or one dotted path through nested records."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from captioner.data.caption_files.cells import NO_VALUE, kind_of

Record = dict[Any, Any]  # A table's row has positions for keys.
Sieve = Callable[[list[Any]], list[Any]]

# VizWiz and Label Studio keep the captions that they have turned down, and mark them so.
REJECTION_FLAGS = frozenset({"is_rejected", "is_precanned", "was_cancelled", "rejected"})

_SAMPLE_SIZE = 100
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_WORD = rf"[{_UNSPACED}]|[^\W\d_][^\s{_UNSPACED}]*"  # slow to compile, and seldom needed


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
        return sum(map(_count_words, self.sample)) / len(self.sample)

    @cached_property
    def separator(self) -> str | None:
        """What joins several sentences in most cells. Some count only under a plural heading."""
        plural = re.search(r"(?i)(caption|reference|ref|sentence|description)s$", self.name)
        for separator in (r"\s\|\s|\|\|+|<sep>", r"\|", r"\n", ";")[: None if plural else 1]:
            cells = (re.split(separator, text) for text in self.sample if text[0] != "[")
            joined = [p for p in cells if p[1:] and all(_count_words(s) > 2 for s in p if s)]
            if 2 * len(joined) > len(self.sample):
                return separator
        return None


def columns_of(records: Sequence[Record]) -> list[Column]:
    """A column for each path that leads to plain values."""
    paths = dict.fromkeys(path for record in _spread(records) for path in _paths(record, ()))
    parents = {path[:length] for path in paths for length in range(1, len(path))}
    columns = (Column(".".join(path), path, records) for path in paths)
    return [column for column in columns if column.keys not in parents or column.sample]


def _count_words(text: str) -> int:
    return len(re.findall(_WORD, text))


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
