"""Batches of features, from a store or from arrays."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from captioner.data.packing import Packing, Vectors
from extract.base.threads import read_ahead
from extract.store import ViewInfo, ViewRecord

_BATCHES_AHEAD = 2
_READERS = 8  # of each batch, where cold or network storage answers one read slowly
_SLOW_SECONDS = 0.001  # an image; below this, threads lose more in taking turns than they gain
_BY_ROW = ("boxes", "scores", "class_ids", "attribute_ids", "attribute_scores")


@dataclass(frozen=True, eq=False)
class RelatedRecord(ViewRecord):
    edges: np.ndarray | None = None  # [edges, 3]: the subject's row, the object's, a predicate

    @classmethod
    def of(cls, record: ViewRecord, edges: np.ndarray) -> "RelatedRecord":
        return cls(**vars(record), edges=edges)


@dataclass(frozen=True)
class View(Vectors):
    """One view of a batch of images. What the store lacks for any of them is None."""

    kind: str = "regions"  # or "grid", whose cells come row by row
    boxes: Tensor | None = None  # [total, 4]: x1, y1, x2, y2 in pixels of the upright image
    scores: Tensor | None = None  # [total]
    class_ids: Tensor | None = None  # [total], int64
    attribute_ids: Tensor | None = None  # [total], int64
    attribute_scores: Tensor | None = None  # [total]
    pooled: Tensor | None = None  # [images, pooled width]
    image_sizes: Tensor | None = None  # [images, 2]: width and height in pixels
    # [edges, 4], int64: the image, the subject's and the object's slots, and a predicate, from 1.
    # They are there for the first view of a model whose `predicate_count` asks for them.
    relations: Tensor | None = None

    def select(self, rows: Tensor, packing: Packing) -> "View":
        """Only these rows, with their boxes and labels. `packing` says whose they are."""
        by_row = [name for name in ("rows", *_BY_ROW) if getattr(self, name) is not None]
        kept = {name: getattr(self, name).index_select(0, rows) for name in by_row}
        return replace(self, packing=packing, relations=None, **kept)

    def as_one_cell(self) -> "View":
        """The pooled vectors, as grids of one cell."""
        assert self.pooled is not None
        packing = Packing.full(len(self.pooled), 1, self.pooled.device)
        return View(self.pooled, packing, "grid", image_sizes=self.image_sizes)

    def to(self, device: torch.device) -> "View":
        """Narrow types cross the bus, and widen on arrival."""
        moved: dict[str, Any] = {}
        for name, values in vars(self).items():
            if isinstance(values, Tensor):
                values = values.to(device, non_blocking=True)
                moved[name] = values.float() if values.is_floating_point() else values
        return replace(self, packing=self.packing.to(device), **moved)

    def tensors(self) -> list[Tensor]:
        return [self.packing.index, *(v for v in vars(self).values() if isinstance(v, Tensor))]


Features = Mapping[str, View]  # by the view's name
Key = TypeVar("Key", contravariant=True)


class RecordSource(Protocol[Key]):
    """A `FeatureStore`, or something that stands in front of one."""

    @property
    def views(self) -> Mapping[str, ViewInfo]: ...

    def read_view(self, key: Key, view: str, /) -> ViewRecord: ...


def stack_records(
    records: Mapping[str, Sequence[ViewRecord]], views: Mapping[str, ViewInfo], *, pin: bool = False
) -> Features:
    """Each view's records, one an image, packed in their stored precision."""
    return {name: _stack(found, views[name].kind, pin) for name, found in records.items()}


def stack_features(arrays: Mapping[str, Sequence[np.ndarray]]) -> Features:
    """The same from bare [rows, width] arrays. Only a view called `grid` is taken for one."""
    return {
        name: _stack([ViewRecord("", r) for r in images], "grid" if name == "grid" else "regions")
        for name, images in arrays.items()
    }


def to_device(features: Features, device: torch.device) -> Features:
    return {name: view.to(device) for name, view in features.items()}


def load_batches(
    store: RecordSource[Key],
    batches: Iterable[Sequence[Key]],
    views: Sequence[str],
    device: torch.device,
) -> Iterator[Features]:
    """The features of each batch of keys, read and copied ahead while the caller computes."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    card = (
        torch.cuda.current_device() if stream is not None and device.index is None else device.index
    )
    readers = ThreadPoolExecutor(_READERS * _BATCHES_AHEAD)
    turn = threading.Lock()  # One batch is read while another is stacked.

    def read_share(keys: Sequence[Key]) -> list[dict[str, ViewRecord]]:
        return [{view: store.read_view(key, view) for view in views} for key in keys]

    def read_images(keys: Sequence[Key]) -> list[dict[str, ViewRecord]]:
        """One by one while the storage is quick, and the rest in several threads."""
        images: list[dict[str, ViewRecord]] = []
        with turn:
            start = time.perf_counter()
            for key in keys:
                images += read_share([key])
                if time.perf_counter() - start > len(images) * _SLOW_SECONDS:
                    break
        rest = keys[len(images) :]
        size = max(1, math.ceil(len(rest) / _READERS))
        shares = (rest[at : at + size] for at in range(0, len(rest), size))
        return [*images, *chain.from_iterable(readers.map(read_share, shares))]

    def read(keys: Sequence[Key]) -> Features:
        if stream is not None:  # A new thread is on card 0, and would open a context there.
            torch.cuda.set_device(card)
        by_image = read_images(keys)
        records = {view: [image[view] for image in by_image] for view in views}
        features = stack_records(records, store.views, pin=stream is not None)
        if stream is None:
            return to_device(features, device)
        with torch.cuda.stream(stream):
            features = to_device(features, device)
        stream.synchronize()  # only this thread waits
        return features

    with readers:
        for _, reading in read_ahead(read, batches, _BATCHES_AHEAD, _BATCHES_AHEAD):
            features = reading.result()
            if stream is not None:  # Their memory must outlast the work of the caller's stream.
                current = torch.cuda.current_stream(device)
                for view in features.values():
                    for tensor in view.tensors():
                        tensor.record_stream(current)
            yield features


def _stack(records: Sequence[ViewRecord], kind: str, pin: bool = False) -> View:
    def joined(arrays: list[Any]) -> Any:
        if any(array is None for array in arrays):
            return None
        first = arrays[0]
        floats = torch.float16 if first.dtype == np.float16 else torch.float32
        dtype = floats if first.dtype.kind == "f" else torch.int64
        whole = torch.empty((sum(map(len, arrays)), *first.shape[1:]), dtype=dtype, pin_memory=pin)
        np.concatenate(arrays, out=whole.numpy())
        return whole

    sizes = [np.array([[r.width, r.height]], np.float32) if r.width else None for r in records]
    edges = [record.edges if isinstance(record, RelatedRecord) else None for record in records]
    return View(
        joined([record.features for record in records]),
        Packing.of_counts([len(record.features) for record in records]),
        kind,
        **{name: joined([getattr(record, name) for record in records]) for name in _BY_ROW},
        pooled=joined([None if r.pooled is None else r.pooled[None] for r in records]),
        image_sizes=joined(sizes),
        relations=joined([e if e is None else np.insert(e, 0, n, 1) for n, e in enumerate(edges)]),
    )
