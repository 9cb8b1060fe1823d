"""Batches of features, from a store or from arrays."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from captioner.data.packing import Packing, Vectors
from extract.store import FeatureStore

Features = Mapping[str, Vectors]  # by view

_BATCHES_AHEAD = 2


def stack_features(arrays: Mapping[str, Sequence[np.ndarray]], *, pin: bool = False) -> Features:
    """Each view's [rows, width] arrays, one an image, packed in their stored precision."""
    batch = {}
    for view, images in arrays.items():
        counts = [len(image) for image in images]
        dtype = torch.float16 if images[0].dtype == np.float16 else torch.float32
        rows = torch.empty((sum(counts), images[0].shape[1]), dtype=dtype, pin_memory=pin)
        np.concatenate(images, out=rows.numpy())
        batch[view] = Vectors(rows, Packing.of_counts(counts))
    return batch


def to_device(features: Features, device: torch.device) -> Features:
    """Half precision crosses the bus, and widens on arrival."""
    return {
        view: Vectors(
            vectors.rows.to(device, non_blocking=True).float(), vectors.packing.to(device)
        )
        for view, vectors in features.items()
    }


def load_batches(
    store: FeatureStore,
    batches: Iterable[Sequence[str]],
    views: Sequence[str],
    device: torch.device,
) -> Iterator[Features]:
    """The features of each batch of keys, read ahead while the caller computes."""

    def read(keys: Sequence[str]) -> Features:
        records = [store.read(key, views) for key in keys]
        arrays = {view: [getattr(record, view) for record in records] for view in views}
        return stack_features(arrays, pin=device.type == "cuda")

    with ThreadPoolExecutor(_BATCHES_AHEAD) as pool:
        waiting: deque[Future[Features]] = deque()
        for keys in batches:
            waiting.append(pool.submit(read, keys))
            if len(waiting) > _BATCHES_AHEAD:
                yield to_device(waiting.popleft().result(), device)
        while waiting:
            yield to_device(waiting.popleft().result(), device)
