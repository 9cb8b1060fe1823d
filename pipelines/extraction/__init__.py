"""Images to a feature store, in this process or on Ray."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from captioner.devices import pick_device
from extract.archives.reading import on_disk
from extract.base.errors import SettingsError, examples
from extract.base.paths import PathLike
from extract.base.progress import activity, counting
from extract.base.settings import comma_separated
from extract.extractor import Extractor
from extract.images.finding import find_images
from extract.jobs.planning import Plan, PlannedImage, plan_extraction
from extract.jobs.shard_jobs import ShardJob, ShardWorker
from extract.settings import preset_views
from extract.spec import ExtractorSpec
from extract.store import VIEWS, FeatureStore, StoreWriter
from extract.store.manifest import MANIFEST_NAME, Manifest
from extract.store.origins import write_stamps
from extract.store.shards import read_entries
from pipelines.cluster.placement import Placement
from pipelines.cluster.resources import usable_cpus
from pipelines.extraction.estimates import check_disk, shard_size, warn_if_long

Skipped = dict[Path, str]  # each with its cause

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExtractionResult:
    store: Path
    extracted: int  # images
    unchanged: int
    skipped: Skipped


def extract_features(
    paths: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    preset: str = "paper",
    views: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: str = "auto",
    address: str | None = None,
    gpus_per_worker: float | None = None,
) -> ExtractionResult:
    """Store the features of every image that is new or changed.

    `views` defaults to all of the preset's. `workers=0` does without Ray.
    """
    views = sorted(comma_separated([*preset_views(preset)] if views is None else views))
    placement = Placement(workers, device, address, gpus_per_worker)
    if not views:
        raise SettingsError(f"--views names no view, such as {' or '.join(VIEWS)}")
    left_out: Skipped = {}
    with activity("Finding the images"):
        found = find_images(paths, left_out)
    spec = ExtractorSpec.resolve(
        views,
        settings,
        preset=preset,
        recorded=Manifest.read(Path(out)).views if Path(out, MANIFEST_NAME).exists() else {},
        device="cluster" if address else pick_device(device).type,
    )
    with StoreWriter(Path(out)) as writer:
        writer.ensure_views(spec.views)
        with activity("Comparing the images with the store"):
            store = FeatureStore(out)
            plan = plan_extraction(store, found, views)
        writer.set_sources(plan.sources)
        if plan.stamps:
            write_stamps(writer.path, plan.stamps)
        spec = replace(spec, views={view: spec.views[view] for view in plan.todo})
        shards = _Shards(spec, plan, writer)
        if plan.todo:
            check_disk(spec, plan, writer.path)
            if placement.uses_ray():
                shards.make_on_ray(placement)
            else:
                shards.make_here(pick_device(device))
    if plan.todo and store.views.keys() - set(views):
        store = FeatureStore(out)
    for view in sorted(store.stale.keys() - set(views)):
        logger.warning(
            "the %s view of %d changed image(s) is stale (%s), and counts as missing until you "
            "extract it with --views %s",
            *(view, len(store.stale[view]), examples(store.stale[view]), view),
        )
    extracted, unchanged = shards.images - len(shards.skipped), plan.images - shards.images
    return ExtractionResult(Path(out), extracted, unchanged, shards.skipped | left_out)


class _Shards:
    """A plan's shards, made in this process or by the Ray pool."""

    def __init__(self, spec: ExtractorSpec, plan: Plan, writer: StoreWriter) -> None:
        self._spec, self._plan, self._writer = spec, plan, writer
        self.images = len({image.key for todo in plan.todo.values() for image in todo})
        self._gflop = sum(spec.gflop(view) * len(todo) for view, todo in plan.todo.items())
        self.skipped: Skipped = {}

    def make_here(self, device: torch.device) -> None:
        if device.type == "cpu":
            warn_if_long(self._spec, self._gflop, torch.get_num_threads())
        worker = ShardWorker(Extractor(self._spec, device), min(8, usable_cpus()))
        with counting("Extracting", self.images) as self._task, closing(worker):
            for job in map(self._with_shard, self._jobs(1, gpu=device.type == "cuda")):
                self._note(job, worker.run(job))

    def make_on_ray(self, placement: Placement) -> None:
        spec, todo, store = self._spec, self._plan.todo, self._writer.path
        one_of_each = {image.source: image.path for images in todo.values() for image in images}
        images = [path for path in map(on_disk, one_of_each.values()) if path.exists()]
        # A detector takes one image at a time, which leaves most of a large card idle.
        detects = any(info.kind == "regions" for info in spec.views.values())
        with placement.pool(share_cards=detects) as pool:
            if not pool.share.gpus:
                warn_if_long(spec, self._gflop, pool.share.workers * pool.share.threads)
            jobs = self._jobs(pool.share.workers, gpu=bool(pool.share.gpus))
            needed = [*(store / view for view in todo), *images]
            pool.start(partial(_set_up, spec), needed, store, len(jobs))
            with counting("Extracting", self.images) as self._task:
                for job, skipped, crash in pool.run(iter(jobs), self._with_shard, self._remaining):
                    self._note(job, {job.images[0].path: crash} if crash else skipped)

    def _jobs(self, workers: int, *, gpu: bool) -> list[ShardJob]:
        """The views advance together, so that a store stopped early is already of use."""
        placed = []
        for view, images in self._plan.todo.items():
            size = shard_size(self._spec, view, len(images), workers, gpu=gpu)
            for start in range(0, len(images), size):
                placed.append((start / len(images), ShardJob(view, images[start : start + size])))
        return [job for _, job in sorted(placed, key=lambda pair: pair[0])]

    def _with_shard(self, job: ShardJob) -> ShardJob:
        return replace(job, shard=self._writer.reserve_shard(job.view))

    def _remaining(self, job: ShardJob) -> list[PlannedImage]:
        if not job.shard.exists():
            return job.images
        # Its worker died after the commit.
        stored = {entry.key for entry in read_entries(job.shard.parent, job.shard.name)}
        self._note(replace(job, images=[i for i in job.images if i.key in stored]), {})
        return [image for image in job.images if image.key not in stored]

    def _note(self, job: ShardJob, skipped: Skipped) -> None:
        """A job counts for its share of all the work."""
        self._writer.note_shard(job.shard)
        self.skipped |= skipped
        share = self._spec.gflop(job.view) / self._gflop * self.images
        self._task.advance(min(share * len(job.images), self.images - self._task.done))


def _set_up(
    spec: ExtractorSpec, device: str, threads: int, rehearse: bool
) -> Callable[..., Skipped]:
    extractor = Extractor(spec, torch.device(device))
    for view in spec.views:
        extractor.load(view)
        if rehearse:
            extractor(view, {"blank": Image.new("RGB", (640, 480))})
    return ShardWorker(extractor, threads).run
