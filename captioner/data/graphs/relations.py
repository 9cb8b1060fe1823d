"""Relations between an image's regions, from a file. docs/explanation/models.md has its format."""

import logging
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captioner.data.features import RelatedRecord
from captioner.data.graphs.image_lines import (
    as_label,
    by_key,
    listed,
    no_line_for,
    read_image_lines,
)
from extract.base.errors import CaptionerError, examples
from extract.base.progress import counted
from extract.store import FeatureStore, KeyMatcher, ViewRecord

logger = logging.getLogger(__name__)

End = int | tuple[float, ...]  # a region's index, or a box

_LEAST_OVERLAP = 0.5  # IoU
_FARTHEST = 1e9  # pixels


class Relation(NamedTuple):
    subject: End
    predicate: str
    object: End
    line: int


def commonest_predicates(images: Iterable[Sequence[Relation]], count: int) -> list[str]:
    counts = Counter(relation.predicate for relations in images for relation in relations)
    return sorted(counts, key=lambda predicate: (-counts[predicate], predicate))[:count]


class Relations:
    """A file's relations, as edges between the regions of one view. It counts those left out."""

    def __init__(self, path: Path, view: str, predicates: Sequence[str] = ()) -> None:
        self.path, self.view, self.predicates = path, view, predicates
        self._lines = read_image_lines(path, _parse)
        self._matcher = KeyMatcher(dict.fromkeys(self._lines))
        self._total, self._lost = 0, Counter[str]()

    def of_stored(self, store: FeatureStore, keys: Collection[str]) -> dict[str, list[Relation]]:
        found = by_key(self._lines, self.path, store, keys)
        return {key: [*chain(*lines)] for key, lines in found.items()}

    def of_image(self, name: str) -> list[Relation]:
        """`name` is a path, of which the file may give only the end."""
        names = self._matcher.match(name)
        if not names:
            raise no_line_for([name], self.path)
        if len(names) > 1:
            raise CaptionerError(f"{self.path}: {name} could be {examples(names)}")
        return [relation for _, line in self._lines[names[0]] for relation in line]

    def joined_to(self, store: FeatureStore, found: Mapping[str, list[Relation]]) -> "RelatedStore":
        """`found` is what `of_stored` gave."""
        edges = {
            key: self.edges(store.read_view(key, self.view), found[key])
            for key in counted([*found], "Matching relations to regions")
        }
        self.report()
        return RelatedStore(store, self.view, edges)

    def added_to(self, name: str, records: Mapping[str, ViewRecord]) -> dict[str, ViewRecord]:
        """For an image that is in no store: its path, and its record of each view."""
        edges = self.edges(records[self.view], self.of_image(name))
        return {**records, self.view: RelatedRecord.of(records[self.view], edges)}

    def edges(self, record: ViewRecord, relations: Sequence[Relation]) -> np.ndarray:
        """[edges, 3]: the subject's row, the object's row, and the predicate's id, from 1."""
        edges: dict[tuple[int, int], int] = {}
        for subject, predicate, other, line in relations:
            first, second = (self._row(record, end, line) for end in (subject, other))
            if first is None or second is None:
                self._lost["a box that matches no stored region"] += 1
            elif predicate not in self.predicates:
                self._lost[f"a predicate outside the run's {len(self.predicates)}"] += 1
            elif first == second or (first, second) in edges:
                self._lost["one region at both ends, or a pair that has a label already"] += 1
            else:
                edges[first, second] = self.predicates.index(predicate) + 1
        self._total += len(relations)
        return np.array([(*pair, label) for pair, label in edges.items()], np.int64).reshape(-1, 3)

    def report(self) -> None:
        """Say what was left out since the last report."""
        if self._lost:
            causes = "; ".join(f"{count:,} for {cause}" for cause, count in self._lost.items())
            logger.warning(
                "%s: of %s relations, left out %s", self.path, f"{self._total:,}", causes
            )
        self._total, self._lost = 0, Counter()

    def _row(self, record: ViewRecord, end: End, line: int) -> int | None:
        place, rows = f"{self.path}, line {line}", len(record.features)
        if isinstance(end, int):
            if end >= rows:
                raise CaptionerError(
                    f"{place}: names region {end}, of an image with 0 to {rows - 1}"
                )
            return end
        if record.boxes is None:
            raise CaptionerError(f"{place}: gives a box, and the view has none; give an index")
        boxes, box = record.boxes, np.array(end)
        sides = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
        shared = sides.clip(0).prod(1)
        union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
        best = int((shared / union).argmax())
        return best if shared[best] >= _LEAST_OVERLAP * union[best] else None


class RelatedStore:
    """A store whose records of one view come with their edges."""

    def __init__(self, store: FeatureStore, view: str, edges: Mapping[str, np.ndarray]) -> None:
        self._store, self._view, self._edges, self.views = store, view, edges, store.views

    def read_view(self, key: str, view: str, /) -> ViewRecord:
        record = self._store.read_view(key, view)
        return RelatedRecord.of(record, self._edges[key]) if view == self._view else record


def _parse(record: Mapping[str, Any], line: int) -> list[Relation]:
    relations = []
    for item in listed(record, "relations"):
        if not (isinstance(item, dict) and item.keys() >= {"subject", "predicate", "object"}):
            raise ValueError('each relation needs a "subject", a "predicate" and an "object"')
        predicate = as_label(item["predicate"], "a predicate")
        relations.append(Relation(_end(item["subject"]), predicate, _end(item["object"]), line))
    return relations


def _end(value: Any) -> End:
    if type(value) in (int, float) and value >= 0 and value % 1 == 0:  # Arrays often hold floats.
        return int(value)
    if isinstance(value, list) and len(value) == 4:
        numbers = all(type(x) in (int, float) and abs(x) < _FARTHEST for x in value)
        if numbers and value[0] < value[2] and value[1] < value[3]:
            return tuple(map(float, value))
    raise ValueError(
        f"{reprlib.repr(value)} is neither a region's index, from 0, nor a box [x1, y1, x2, y2]"
    )
