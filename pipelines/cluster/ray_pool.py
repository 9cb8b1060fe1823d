"""Feeding jobs to Ray workers, and surviving their deaths."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import ray

from extract.base.errors import CaptionerError, Error
from extract.base.memory import OutOfMemoryError, exhausted_memory
from pipelines.cluster.resources import Allocation
from pipelines.cluster.worker import RayWorker, Setup

logger = logging.getLogger(__name__)

STALL_SECONDS = 300.0
_POLL_SECONDS = 1.0
_CRASHES_TO_BLAME_AN_IMAGE = 2  # on its own; one could be a pre-empted machine
_FAILED_STARTS = 3  # for each worker, in a row
_DEATHS_WITHOUT_PROGRESS = 16  # for each worker; isolating an image takes up to 10
_WORKER_LOST = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)


class Work(Protocol):
    """A job is a dataclass with a list of `images`, each of which has a `path`."""

    @property
    def setup(self) -> Setup: ...

    @property
    def needed(self) -> list[Path]:
        """What every node must see."""

    @property
    def written(self) -> Path | None:
        """A folder that every node must be able to write in."""

    def order(self, job: Any) -> Any:
        """What a worker is sent, at each attempt."""

    def done(self, job: Any, order: Any, result: Any, /) -> None: ...

    def remaining(self, job: Any, order: Any) -> list[Any]:
        """The images still to do, after the job's worker has died."""

    def give_up(self, job: Any, cause: str) -> None: ...


def live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@dataclass
class _Call:
    """What a worker is doing: starting up, or one job."""

    actor: Any
    job: Any = None
    order: Any = None
    crashes: int = 0
    since: float = 0.0


class RayPool:
    """One job a worker at a time, so that a death is charged to the job that may have caused it."""

    def __init__(self, allocation: Allocation, work: Work) -> None:
        self._allocation, self._work = allocation, work
        self._queue: deque[tuple[Any, int]] = deque()  # the next job, behind any to do again
        self._calls: dict[Any, _Call] = {}
        self._idle: list[Any] = []
        self._deaths = self._failed_starts = 0

    def run(self, jobs: Iterable[Any], count: int) -> None:
        """The `count` jobs are drawn as they are needed."""
        self._draw(waiting := iter(jobs))
        try:
            for _ in range(min(self._allocation.workers, count)):
                self._start_worker()
            while self._queue or any(call.job for call in self._calls.values()):
                while self._queue and self._idle:
                    self._submit(self._idle.pop(), *self._queue.popleft())
                    self._draw(waiting)
                for finished in ray.wait(list(self._calls), timeout=_POLL_SECONDS)[0]:
                    self._collect(finished)
                self._watch()
        finally:
            for actor in [*self._idle, *(call.actor for call in self._calls.values())]:
                ray.kill(actor)

    def _draw(self, waiting: Iterator[Any]) -> None:
        if not self._queue and (job := next(waiting, None)):
            self._queue.append((job, 0))

    def _start_worker(self, *, rehearse: bool = False) -> None:
        share, work = self._allocation, self._work
        actor = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus)(RayWorker).remote()
        call = actor.start.remote(work.setup, share, work.needed, work.written, rehearse)
        self._calls[call] = _Call(actor, since=time.monotonic())

    def _submit(self, actor: Any, job: Any, crashes: int) -> None:
        order = self._work.order(job)
        self._calls[actor.run.remote(order)] = _Call(actor, job, order, crashes, time.monotonic())

    def _collect(self, finished: Any) -> None:
        call = self._calls.pop(finished)
        try:
            answer = ray.get(finished)
        except _WORKER_LOST as error:
            ray.kill(call.actor)
            self._recover(call, error)
            self._start_worker(rehearse=True)
            return
        except ray.exceptions.RayTaskError as error:
            ray.kill(call.actor)
            if isinstance(error.cause, Error | OSError):
                raise error.cause from None
            if memory := exhausted_memory(error.cause):
                raise OutOfMemoryError(f"a worker is out of {memory}; lower --workers") from error
            raise CaptionerError(f"a worker failed: {error.cause!r}") from error
        self._idle.append(call.actor)
        self._failed_starts = 0
        if call.job:
            self._deaths = 0
            result, warnings = answer
            for warning in warnings:
                logger.warning("%s", warning)
            self._work.done(call.job, call.order, result)

    def _recover(self, call: _Call, error: Exception) -> None:
        """Run the lost job again in halves, until the image at fault, if any, stands alone."""
        self._deaths += 1
        self._failed_starts += call.job is None
        workers = self._allocation.workers
        if (
            self._failed_starts >= _FAILED_STARTS * workers
            or self._deaths >= _DEATHS_WITHOUT_PROGRESS + workers
        ):
            raise CaptionerError(
                "workers keep dying; check that every node has captioner and enough memory, or "
                f"try --workers 0. Ray says: {str(error).strip().splitlines()[-1]}"
            ) from error
        if call.job is None:
            return
        logger.warning("a worker died; running its %d image(s) again", len(call.job.images))
        images = self._work.remaining(call.job, call.order)
        if len(images) > 1:
            halves = images[len(images) // 2 :], images[: len(images) // 2]
            self._queue.extendleft((replace(call.job, images=half), 0) for half in halves)
        elif images and call.crashes + 1 < _CRASHES_TO_BLAME_AN_IMAGE:
            self._queue.appendleft((replace(call.job, images=images), call.crashes + 1))
        elif images:
            self._deaths = 0
            self._work.give_up(replace(call.job, images=images), "it crashes its worker")

    def _watch(self) -> None:
        working = [call for call in self._calls.values() if call.job]
        if not (working or self._idle) and not self._allocation.slots(live_nodes()):
            raise CaptionerError("no node that can run a worker is left; add one and run again")
        for call in working or ([] if self._idle else self._calls.values()):
            if time.monotonic() - call.since > STALL_SECONDS:
                call.since = time.monotonic()
                stalled = (
                    f"the job that starts with {call.job.images[0].path} is not finished"
                    if call.job
                    else f"a worker has not started (free: {ray.available_resources()})"
                )
                logger.warning("stalled? After another %.0f seconds, %s", STALL_SECONDS, stalled)
