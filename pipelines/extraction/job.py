"""An extraction from start to end: plan, estimate, run, report."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from captioner.devices import pick_device
from extract.base.errors import SettingsError, examples
from extract.base.paths import PathLike
from extract.base.progress import activity
from extract.base.settings import comma_separated
from extract.images import find_images
from extract.jobs.planning import plan_extraction
from extract.settings import preset_views
from extract.spec import ExtractorSpec
from extract.store import VIEWS, FeatureStore, StoreWriter
from extract.store.manifest import MANIFEST_NAME, Manifest
from extract.store.origins import write_stamps
from pipelines.cluster.placement import Placement
from pipelines.extraction import estimates
from pipelines.extraction.shard_work import ShardWork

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
    views = sorted(comma_separated([*preset_views(preset)] if views is None else views))
    placement = Placement(workers, device, address, gpus_per_worker)
    if not views:
        raise SettingsError(f"--views names no view, such as {' or '.join(VIEWS)}")
    left_out: dict[Path, str] = {}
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
        plan = replace(plan, todo={view: todo for view, todo in plan.todo.items() if todo})
        spec = replace(spec, views={view: spec.views[view] for view in plan.todo})
        work = ShardWork(spec, plan, writer)
        if plan.todo:
            estimates.check_disk(spec, plan, writer.path)
            if placement.uses_ray():
                work.run_on_ray(placement)
            else:
                work.run_here(pick_device(device))
    if plan.todo and store.views.keys() - set(views):
        store = FeatureStore(out)
    _warn_of_stale(store, views)
    extracted, unchanged = len(work.gflop) - len(work.skipped), plan.images - len(work.gflop)
    return ExtractionResult(Path(out), extracted, unchanged, work.skipped | left_out)


def _warn_of_stale(store: FeatureStore, extracted: Sequence[str]) -> None:
    for view in sorted(store.stale.keys() - set(extracted)):
        logger.warning(
            "the %s view of %d changed image(s) is stale (%s), and counts as missing until you "
            "extract it with --views %s",
            *(view, len(store.stale[view]), examples(store.stale[view]), view),
        )
