"""An extraction from start to end: plan, estimate, run, report."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from captioner.devices import pick_device
from extract.base.errors import SettingsError, examples
from extract.base.paths import PathLike
from extract.base.progress import Task, activity, counting
from extract.extractor import Extractor
from extract.images import find_images
from extract.jobs.planning import Plan, plan_extraction
from extract.jobs.shard_jobs import ShardJob
from extract.settings import preset_views
from extract.spec import ExtractorSpec
from extract.store import VIEWS, FeatureStore, StoreWriter
from extract.store.manifest import MANIFEST_NAME, Manifest, write_stamps
from pipelines.cluster.allocation import allocated, check_request
from pipelines.cluster.ray_session import runs_without_ray
from pipelines.cluster.resources import usable_cpus
from pipelines.extraction import estimates
from pipelines.extraction.shard_work import ShardWork, make_shard_worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExtractionResult:
    store: Path
    extracted: int  # images
    unchanged: int
    skipped: dict[Path, str]  # each with its cause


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
    views = [*preset_views(preset)] if views is None else views
    names = map(str.strip, views.split(",") if isinstance(views, str) else views)
    views = sorted(set(filter(None, names)))
    if device == "mps" and workers is None:  # Ray does not share out an Apple GPU.
        workers = 0
    check_request(workers, device, address, gpus_per_worker)
    if not views:
        raise SettingsError(f"--views names no view, such as {' or '.join(VIEWS)}")
    left_out: dict[Path, str] = {}
    with activity("Finding the images"):
        found = find_images(paths, left_out)
    local_device = None if address else pick_device(device)
    spec = ExtractorSpec.resolve(
        views,
        settings,
        preset=preset,
        recorded=Manifest.read(Path(out)).views if Path(out, MANIFEST_NAME).exists() else {},
        device=local_device.type if local_device else "cluster",
    )
    with StoreWriter(Path(out)) as writer:
        for view in views:
            writer.check_view(view, spec.views[view])
        with activity("Comparing the images with the store"):
            store = FeatureStore(out)
            plan = plan_extraction(store, found, views)
        for view in views:
            writer.ensure_view(view, spec.views[view])
        writer.set_sources(plan.sources)
        if plan.stamps:
            write_stamps(writer.path, plan.stamps)
        plan = replace(plan, todo={view: todo for view, todo in plan.todo.items() if todo})
        spec = replace(spec, views={view: spec.views[view] for view in plan.todo})
        progress = _Progress(spec, plan)
        if plan.todo:
            estimates.check_disk(spec, plan, writer.path)
            if local_device and runs_without_ray(workers, address):
                _run_here(spec, plan, writer, progress, local_device)
            else:
                _run_on_ray(spec, plan, writer, progress, device, workers, address, gpus_per_worker)
    if plan.todo and store.views.keys() - set(views):
        store = FeatureStore(out)
    _warn_of_stale(store, views)
    extracted = progress.images - len(progress.skipped)
    return ExtractionResult(
        Path(out), extracted, plan.images - progress.images, progress.skipped | left_out
    )


def _warn_of_stale(store: FeatureStore, extracted: Sequence[str]) -> None:
    for view in sorted(store.stale.keys() - set(extracted)):
        logger.warning(
            "the %s view of %d changed image(s) is stale (%s), and counts as missing until you "
            "extract it with --views %s",
            *(view, len(store.stale[view]), examples(store.stale[view]), view),
        )


class _Progress:
    """Counts images, crediting each view with its share of an image's work."""

    def __init__(self, spec: ExtractorSpec, plan: Plan) -> None:
        self._cost = {view: spec.gflop(view) for view in plan.todo}
        self._total_cost: dict[str, float] = defaultdict(float)
        for view, images in plan.todo.items():
            for image in images:
                self._total_cost[image.key] += self._cost[view]
        self.images = len(self._total_cost)
        self.skipped: dict[Path, str] = {}

    @contextmanager
    def bar(self) -> Iterator[Task]:
        with counting("Extracting", self.images) as self._task:
            yield self._task

    def done(self, job: ShardJob, skipped: dict[Path, str]) -> None:
        self.skipped.update(skipped)
        share = sum(self._cost[job.view] / self._total_cost[image.key] for image in job.images)
        self._task.advance(min(share, self.images - self._task.done))


def _jobs(spec: ExtractorSpec, plan: Plan, workers: int, *, gpu: bool) -> list[ShardJob]:
    """The views advance together, so that a store stopped early is already of use."""
    placed = []
    for view, images in plan.todo.items():
        size = estimates.shard_size(spec, view, len(images), workers, gpu=gpu)
        for start in range(0, len(images), size):
            placed.append((start / len(images), ShardJob(view, images[start : start + size])))
    return [job for _, job in sorted(placed, key=lambda pair: pair[0])]


def _run_here(
    spec: ExtractorSpec, plan: Plan, writer: StoreWriter, progress: _Progress, device: torch.device
) -> None:
    if device.type == "cpu":
        estimates.warn_if_long(spec, plan, torch.get_num_threads())
    worker = make_shard_worker(Extractor(spec, device), device, min(8, usable_cpus()))
    with progress.bar(), closing(worker):
        for job in _jobs(spec, plan, 1, gpu=device.type == "cuda"):
            shard = writer.reserve_shard(job.view)
            skipped = worker.run(job, writer.path / shard)
            if len(skipped) < len(job.images):
                writer.note_shard(shard)
            progress.done(job, skipped)


def _run_on_ray(
    spec: ExtractorSpec,
    plan: Plan,
    writer: StoreWriter,
    progress: _Progress,
    device: str,
    workers: int | None,
    address: str | None,
    gpus_per_worker: float | None,
) -> None:
    # A detector takes one image at a time, which leaves most of a large card idle.
    detects = any(info.kind == "regions" for info in spec.views.values())
    with allocated(workers, device, address, gpus_per_worker, share_cards=detects) as allocation:
        from pipelines.cluster.ray_pool import RayPool  # after Ray is confined

        if not allocation.gpus:
            estimates.warn_if_long(spec, plan, allocation.workers * allocation.threads)
        jobs = _jobs(spec, plan, allocation.workers, gpu=bool(allocation.gpus))
        with progress.bar():
            RayPool(allocation, ShardWork(spec, jobs, writer, progress.done)).run(jobs, len(jobs))
