"""What an image's captions say, as a graph of objects, attributes and relations."""

import json
import reprlib
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captioner.data.graphs.image_lines import as_label, by_key, listed, read_image_lines
from captioner.data.packing import Packing
from extract.base.files import atomic_write
from extract.store import FeatureStore

_LEAST_COUNT = 10  # of a label that is not a word of the vocabulary


class SceneGraph(NamedTuple):
    """It has one node for each distinct object."""

    objects: tuple[str, ...]
    attributes: tuple[tuple[str, ...], ...]  # (object, attribute)
    relations: tuple[tuple[str, ...], ...]  # (subject, predicate, object)

    @classmethod
    def merged(cls, graphs: Sequence["SceneGraph"]) -> "SceneGraph":
        attributes = sorted({pair for graph in graphs for pair in graph.attributes})
        relations = sorted({triple for graph in graphs for triple in graph.relations})
        named = [graph.objects for graph in graphs]
        named += [pair[:1] for pair in attributes] + [triple[::2] for triple in relations]
        return cls(tuple(sorted({*chain(*named)})), tuple(attributes), tuple(relations))

    def labels(self) -> list[str]:
        return [*self.objects, *(item[1] for item in (*self.attributes, *self.relations))]


def read_graphs(path: Path, store: FeatureStore, keys: Collection[str]) -> dict[str, SceneGraph]:
    """An image may have several lines, such as one for each caption."""
    found = by_key(read_image_lines(path, _parse), path, store, keys)
    return {key: SceneGraph.merged(graphs) for key, graphs in found.items()}


def write_graphs(path: Path, graphs: Mapping[str, SceneGraph]) -> None:
    with atomic_write(path) as file:
        for key, graph in graphs.items():
            file.write(json.dumps({"image": key, **graph._asdict()}).encode() + b"\n")


def further_labels(graphs: Iterable[SceneGraph], words: Container[str]) -> list[str]:
    """Those that are common enough to learn, and are not among the `words`."""
    counts = Counter(label for graph in graphs for label in graph.labels())
    return sorted(label for label, n in counts.items() if n >= _LEAST_COUNT and label not in words)


@dataclass(frozen=True)
class SceneGraphs:
    """A batch of them. A label is a token's id, or past the vocabulary one of `Sizes.labels`.

    The nodes are the objects, then the relations, then the objects that have attributes, and then
    one blank node, which stands for an empty graph.
    """

    objects: Tensor  # [objects]: labels
    relations: Tensor  # [relations, 3]: the subject's row in `objects`, a label, the object's row
    attributes: Tensor  # [attributes, 3]: the object's row, a label, and which described object
    described: int  # objects that have attributes
    order: Tensor  # [packed nodes]: which node each row of `packing` is
    packing: Packing  # by image

    @classmethod
    def of(
        cls,
        graphs: Sequence[SceneGraph],
        ids: Mapping[str, int],
        device: torch.device | None = None,
    ) -> "SceneGraphs":
        """Whatever holds a label that has no id is left out."""
        objects: list[int] = []
        relations: list[tuple[int, ...]] = []
        attributes: list[tuple[int, ...]] = []
        described: dict[int, int] = {}
        spans = []
        for graph in graphs:
            before = len(objects), len(relations), len(described)
            names = [name for name in graph.objects if name in ids]
            rows = {name: row for row, name in enumerate(names, len(objects))}
            objects += [ids[name] for name in names]
            relations += [
                (rows[subject], ids[label], rows[other])
                for subject, label, other in graph.relations
                if subject in rows and other in rows and label in ids
            ]
            attributes += [
                (rows[name], ids[label], described.setdefault(rows[name], len(described)))
                for name, label in graph.attributes
                if name in rows and label in ids
            ]
            spans.append([*map(range, before, (len(objects), len(relations), len(described)))])
        starts = 0, len(objects), len(objects) + len(relations)
        nodes = [
            [start + n for start, span in zip(starts, image, strict=True) for n in span]
            or [starts[-1] + len(described)]
            for image in spans
        ]

        def sent(values: Sequence[Any], *shape: int) -> Tensor:
            return torch.tensor(values, dtype=torch.int64).view(shape).to(device, non_blocking=True)

        return cls(
            sent(objects, -1),
            sent(relations, -1, 3),
            sent(attributes, -1, 3),
            len(described),
            sent([*chain(*nodes)], -1),
            Packing.of_counts([*map(len, nodes)], device),
        )


def _parse(record: Mapping[str, Any], _line: int) -> SceneGraph:
    if not record.keys() & set(SceneGraph._fields):
        raise ValueError('a graph needs "objects", "attributes" or "relations"')
    parts = {name: record.get(name, []) for name in SceneGraph._fields}

    def rows(name: str, *roles: str) -> tuple[tuple[str, ...], ...]:
        for item in (items := listed(parts, name)):
            if not (isinstance(item, list) and len(item) == len(roles)):
                shape = ", ".join(roles)
                raise ValueError(f'each of "{name}" must be [{shape}], not {reprlib.repr(item)}')
        return tuple(tuple(map(as_label, item, (f"each {r}" for r in roles))) for item in items)

    return SceneGraph(
        tuple(as_label(name, "each object") for name in listed(parts, "objects")),
        rows("attributes", "object", "attribute"),
        rows("relations", "subject", "predicate", "object"),
    )
