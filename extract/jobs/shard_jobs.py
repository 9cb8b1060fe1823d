"""The unit of work, retry and resume: some images, one view, one shard."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from PIL.Image import Image

from extract.archives.members import digest_of_bytes
from extract.archives.reading import MemberReader
from extract.base.memory import OutOfMemoryError, explaining_memory
from extract.base.threads import read_ahead
from extract.extractor import Extractor, Prepared
from extract.images.decoding import ImageError, load_image
from extract.images.pixels import DIM
from extract.jobs.planning import PlannedImage
from extract.settings import DEFAULT_BATCH_SIZES
from extract.store import Origin, ViewRecord
from extract.store.origins import version_of
from extract.store.records import encode
from extract.store.shards import write_shard

Loaded = tuple[Prepared, Origin]


@dataclass(frozen=True)
class ShardJob:
    view: str
    images: list[PlannedImage]
    shard: Path = Path()  # a new one for each attempt


class ShardWorker:
    """Runs jobs with one set of networks."""

    def __init__(self, extractor: Extractor, threads: int) -> None:
        device = extractor.device.type
        self._extractor, self._loader_threads = extractor, threads if device == "cuda" else 1
        batch_size = extractor.spec.settings.batch_size or DEFAULT_BATCH_SIZES[device]
        self._batch_sizes = dict.fromkeys(extractor.spec.views, batch_size)
        # One for each view, since each goes through an archive at its own pace, job after job.
        self._readers = {view: MemberReader() for view in extractor.spec.views}

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def run(self, job: ShardJob) -> dict[Path, str]:
        """Commit the job's shard; return the images that were skipped, and why."""
        skipped: dict[Path, str] = {}
        dtype, records = self._extractor.spec.views[job.view].dtype, self._records(job, skipped)
        write_shard(job.shard, ((record, encode(record, dtype)) for record in records))
        return skipped

    def _records(self, job: ShardJob, skipped: dict[Path, str]) -> Iterator[ViewRecord]:
        self._extractor.load(job.view)
        batch: dict[str, Loaded] = {}
        # A whole batch ahead, so that it is decoded and resized while the network has this one.
        depth = self._batch_sizes[job.view] + self._loader_threads
        load, reader = partial(self._load, job.view), self._readers[job.view]
        images = ((i, reader.read(i.member) if i.member else b"") for i in job.images)
        for (image, _), loading in read_ahead(load, images, self._loader_threads, depth):
            try:
                batch[image.key] = loading.result()
            except ImageError as error:
                skipped[image.path] = error.cause
            if len(batch) >= self._batch_sizes[job.view]:
                yield from self._extract(job.view, batch)
        yield from self._extract(job.view, batch)

    def _extract(self, view: str, batch: dict[str, Loaded]) -> Iterator[ViewRecord]:
        """Empties the batch. Running out of memory halves those of this worker from then on."""
        while chunk := list(batch)[: self._batch_sizes[view]]:
            try:
                with explaining_memory(f"{chunk[0]} is too much for {view}; use fewer workers"):
                    records = self._extractor.run(view, {key: batch[key][0] for key in chunk})
            except OutOfMemoryError:
                if len(chunk) == 1:
                    raise
                self._batch_sizes[view] = len(chunk) // 2
            else:
                yield from (replace(record, origin=batch.pop(record.key)[1]) for record in records)

    def _load(self, view: str, read: tuple[PlannedImage, bytes]) -> Loaded:
        """An image in an archive comes with its contents."""
        image, data = read
        # Taken before the pixels, so that a file that changes meanwhile is extracted again.
        place = image.member._replace(digest=digest_of_bytes(data)) if image.member else image.path
        version = version_of(place)

        def prepare(picture: Image) -> Loaded:
            origin = Origin(image.source, image.relative, *version, DIM in picture.info)
            return self._extractor.prepare(view, picture), origin

        return load_image(data if image.member else image.path, prepare, str(image.path))
