"""An extraction's shards, made in this process or by the Ray pool."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from extract.archives import on_disk
from extract.base.progress import counting
from extract.extractor import Extractor
from extract.jobs.planning import Plan, PlannedImage
from extract.jobs.shard_jobs import ShardJob, ShardWorker
from extract.spec import ExtractorSpec
from extract.store import StoreWriter
from extract.store.shards import read_entries
from pipelines.cluster.placement import Placement
from pipelines.cluster.resources import usable_cpus
from pipelines.extraction import estimates

Skipped = dict[Path, str]  # each with its cause
Order = tuple[ShardJob, Path]  # with its shard


class ShardWork:
    def __init__(self, spec: ExtractorSpec, plan: Plan, writer: StoreWriter) -> None:
        self._spec, self._plan, self._writer = spec, plan, writer
        self.setup, self.written = partial(_set_up, spec), writer.path
        one_of_each = {image.source: image.path for todo in plan.todo.values() for image in todo}
        images = [path for path in map(on_disk, one_of_each.values()) if path.exists()]
        self.needed = [*(writer.path / view for view in spec.views), *images]
        self.skipped: Skipped = {}
        self.gflop: dict[str, float] = defaultdict(float)  # by key, over the views that it lacks
        for view, todo in plan.todo.items():
            for image in todo:
                self.gflop[image.key] += spec.gflop(view)

    def run_here(self, device: torch.device) -> None:
        if device.type == "cpu":
            estimates.warn_if_long(self._spec, self._plan, torch.get_num_threads())
        worker = ShardWorker(Extractor(self._spec, device), min(8, usable_cpus()))
        with counting("Extracting", len(self.gflop)) as self._task, closing(worker):
            for job in self._jobs(1, gpu=device.type == "cuda"):
                order = self.order(job)
                self.done(job, order, worker.run(*order))

    def run_on_ray(self, placement: Placement) -> None:
        # A detector takes one image at a time, which leaves most of a large card idle.
        detects = any(info.kind == "regions" for info in self._spec.views.values())
        with placement.allocated(share_cards=detects) as share:
            from pipelines.cluster.ray_pool import RayPool  # after Ray is confined

            if not share.gpus:
                estimates.warn_if_long(self._spec, self._plan, share.workers * share.threads)
            jobs = self._jobs(share.workers, gpu=bool(share.gpus))
            with counting("Extracting", len(self.gflop)) as self._task:
                RayPool(share, self).run(jobs, len(jobs))

    def order(self, job: ShardJob) -> Order:
        return job, self._writer.reserve_shard(job.view)

    def done(self, job: ShardJob, order: Order, skipped: Skipped) -> None:
        self._writer.note_shard(order[1])
        self._count(job.view, job.images, skipped)

    def remaining(self, job: ShardJob, order: Order) -> list[PlannedImage]:
        if not (shard := order[1]).exists():
            return job.images
        stored = {entry.key for entry in read_entries(shard.parent, shard.name)}
        self._writer.note_shard(shard)  # It died after its commit.
        self._count(job.view, [image for image in job.images if image.key in stored], {})
        return [image for image in job.images if image.key not in stored]

    def give_up(self, job: ShardJob, cause: str) -> None:
        self._count(job.view, job.images, {image.path: cause for image in job.images})

    def _count(self, view: str, images: Sequence[PlannedImage], skipped: Skipped) -> None:
        """Each view is credited with its share of an image's work."""
        self.skipped |= skipped
        share = sum(self._spec.gflop(view) / self.gflop[image.key] for image in images)
        self._task.advance(min(share, len(self.gflop) - self._task.done))

    def _jobs(self, workers: int, *, gpu: bool) -> list[ShardJob]:
        """The views advance together, so that a store stopped early is already of use."""
        placed = []
        for view, images in self._plan.todo.items():
            size = estimates.shard_size(self._spec, view, len(images), workers, gpu=gpu)
            for start in range(0, len(images), size):
                placed.append((start / len(images), ShardJob(view, images[start : start + size])))
        return [job for _, job in sorted(placed, key=lambda pair: pair[0])]


def _set_up(
    spec: ExtractorSpec, device: str, threads: int, rehearse: bool
) -> Callable[[Order], Skipped]:
    extractor = Extractor(spec, torch.device(device))
    for view in spec.views:
        extractor.load(view)
        if rehearse:
            extractor(view, {"blank": Image.new("RGB", (640, 480))})
    worker = ShardWorker(extractor, threads)
    return lambda order: worker.run(*order)
