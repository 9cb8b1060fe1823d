"""A batch job on the Ray pool that extraction uses."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from extract.settings import DEFAULT_BATCH_SIZES
from extract.store.origins import Version
from pipelines.captioning.batch.journal import Journal
from pipelines.captioning.batch.sources import Item, Job, Outcome
from pipelines.cluster.allocation import allocated, check_request
from pipelines.cluster.ray_session import runs_without_ray
from pipelines.cluster.worker import Setup

Placement = tuple[int | None, str, str | None, float | None]  # workers, device, address, GPUs each

_GPU_JOB_FACTOR = DEFAULT_BATCH_SIZES["cuda"] // DEFAULT_BATCH_SIZES["cpu"]


def is_wanted(placement: Placement) -> bool:
    """Unasked, only for several GPUs: one process already uses every core, and starts sooner."""
    check_request(*placement)
    workers, _, address, gpus = placement
    asked = workers or address or gpus or torch.cuda.device_count() > 1
    return bool(asked) and not runs_without_ray(workers, address)


@dataclass(frozen=True)
class CaptionWork:
    setup: Setup
    needed: list[Path]
    written: Path | None
    finish: Callable[[Job, Iterable[Outcome]], None]

    def run(self, journal: Journal, size: int, placement: Placement) -> None:
        """`size` is that of a job on a CPU."""
        with allocated(*placement) as allocation:
            from pipelines.cluster.ray_pool import RayPool  # after Ray is confined

            size *= _GPU_JOB_FACTOR if allocation.gpus else 1
            RayPool(allocation, self).run(journal.jobs(size), math.ceil(journal.counts()[1] / size))

    def order(self, job: Job) -> Job:
        return job

    def done(self, job: Job, order: Job, result: Sequence[Outcome]) -> None:
        self.finish(job, result)

    def remaining(self, job: Job, order: Job) -> list[Item]:
        return job.images

    def give_up(self, job: Job, cause: str) -> None:
        self.finish(job, [Outcome(Version(), None, cause)] * len(job.images))
