"""A batch job on the Ray pool that extraction uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from extract.archives import on_disk
from extract.settings import DEFAULT_BATCH_SIZES
from pipelines.captioning.batch.journal import Journal
from pipelines.captioning.batch.sources import Item, Job, Version
from pipelines.captioning.batch.worker import Finish, Outcome, Placement, Setup
from pipelines.cluster.allocation import allocated, check_request
from pipelines.cluster.ray_session import runs_without_ray

_GPU_JOB_FACTOR = DEFAULT_BATCH_SIZES["cuda"] // DEFAULT_BATCH_SIZES["cpu"]


def is_wanted(placement: Placement) -> bool:
    """Unasked, only for several GPUs: one process already uses every core, and starts sooner."""
    check_request(*placement)
    workers, _, address, gpus = placement
    asked = workers or address or gpus or torch.cuda.device_count() > 1
    return bool(asked) and not runs_without_ray(workers, address)


@dataclass(frozen=True)
class _CaptionWork:
    setup: Setup
    needed: list[Path]
    written: Path | None
    finish: Finish

    def order(self, job: Job) -> Job:
        return job

    def done(self, job: Job, order: Job, result: Sequence[Outcome]) -> None:
        self.finish(job, result)

    def remaining(self, job: Job, order: Job) -> list[Item]:
        return job.images

    def give_up(self, job: Job, cause: str) -> None:
        self.finish(job, [Outcome(Version(), None, cause)] * len(job.images))


def run(
    setup: Setup, journal: Journal, todo: int, size: int, finish: Finish, placement: Placement
) -> None:
    """`todo` counts images, and `size` is that of a job on a CPU."""
    first, figures = next(journal.items()), setup.figures and setup.figures.absolute()
    inputs = [*setup.runs, setup.store or on_disk(first.path)]
    needed = [path.absolute() for path in inputs if path.exists()]
    setup = replace(setup, runs=[path.absolute() for path in setup.runs], figures=figures)
    setup = replace(setup, store=setup.store and setup.store.absolute())
    with allocated(*placement) as allocation:
        from pipelines.cluster.ray_pool import RayPool  # after Ray is confined

        size *= _GPU_JOB_FACTOR if allocation.gpus else 1
        jobs = math.ceil(todo / size)
        pool = RayPool(allocation, _CaptionWork(setup, needed, figures, finish))
        pool.run(journal.jobs(size), jobs)
