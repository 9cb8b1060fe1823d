"""A batch job on the Ray pool that extraction uses. Importing this imports torch."""

import math
from collections.abc import Callable, Iterable

import torch

from extract.settings import DEFAULT_BATCH_SIZES
from extract.store.origins import Version
from pipelines.captioning.batch.journal import Journal
from pipelines.captioning.batch.sources import Item, Job, Outcome
from pipelines.captioning.batch.worker import Worker
from pipelines.cluster.placement import Placement

_GPU_JOB_FACTOR = DEFAULT_BATCH_SIZES["cuda"] // DEFAULT_BATCH_SIZES["cpu"]


def is_wanted(placement: Placement) -> bool:
    """Unasked, only for several GPUs: one process already uses every core, and starts sooner."""
    asked = placement.workers or placement.address or placement.gpus_per_worker
    return bool(asked or torch.cuda.device_count() > 1) and placement.uses_ray()


class CaptionWork:
    def __init__(self, worker: Worker, finish: Callable[[Job, Iterable[Outcome]], None]) -> None:
        self.setup, self._finish = worker.start, finish
        self.needed = [path.absolute() for path in worker.inputs]
        self.written = worker.figures and worker.figures.absolute()

    def run(self, journal: Journal, size: int, placement: Placement) -> None:
        """`size` is that of a job on a CPU."""
        with placement.allocated() as allocation:
            from pipelines.cluster.ray_pool import RayPool  # after Ray is confined

            size *= _GPU_JOB_FACTOR if allocation.gpus else 1
            RayPool(allocation, self).run(journal.jobs(size), math.ceil(journal.counts()[1] / size))

    def order(self, job: Job) -> Job:
        return job

    def done(self, job: Job, order: Job, result: list[Outcome]) -> None:
        self._finish(job, result)

    def remaining(self, job: Job, order: Job) -> list[Item]:
        return job.images

    def give_up(self, job: Job, cause: str) -> None:
        self._finish(job, [Outcome(Version(), None, cause)] * len(job.images))
