"""Feeding jobs to Ray workers, and surviving their deaths."""

import logging
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import ray
import torch

from extract.base.errors import CaptionerError, Error, ExtractError
from extract.base.memory import OutOfMemoryError, exhausted_memory, keep_freed_memory
from pipelines.cluster.resources import Allocation

logger = logging.getLogger(__name__)

STALL_SECONDS = 300.0
_POLL_SECONDS = 1.0
_CRASHES_TO_BLAME_AN_IMAGE = 2  # on its own; one could be a pre-empted machine
_FAILED_STARTS = 3  # for each worker, in a row
_DEATHS_WITHOUT_PROGRESS = 16  # and one for each worker; isolating an image takes up to 10
_WORKER_LOST = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)


# From a device, a number of threads and whether to rehearse, to what does each job.
Setup = Callable[[str, int, bool], Callable[[Any], Any]]


def live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class RayWorker:
    """A Ray actor. It keeps its networks, and so its GPU, from one job to the next."""

    def start(
        self, setup: Setup, share: Allocation, needed: list[Path], written: Path | None, again: bool
    ) -> None:
        """Check what this node can see, then load the networks.

        When started `again`, a rehearsal on a blank picture tells a broken worker from a bad image.
        """
        if unseen := [path for path in needed if not path.exists()]:
            raise ExtractError(
                f"{unseen[0]}: not visible on {socket.gethostname()}; every node needs the images "
                "and the store or run at the same paths"
            )
        if written and not os.access(written, os.W_OK):
            raise ExtractError(f"{written}: not writable on {socket.gethostname()}")
        keep_freed_memory()
        torch.set_num_threads(share.threads)
        if share.gpu_memory < 1:  # or one worker's cache could leave another no room for one image
            torch.cuda.set_per_process_memory_fraction(share.gpu_memory)
        self._do = setup("cuda" if share.gpus else "cpu", share.threads, again)

    def run(self, job: Any) -> tuple[Any, list[str]]:
        """The result, and what it warned of: nobody reads a worker's own log."""
        warnings, root = BufferingHandler(sys.maxsize), logging.getLogger()
        warnings.setLevel(logging.WARNING)
        root.addHandler(warnings)
        try:
            return self._do(job), [record.getMessage() for record in warnings.buffer]
        finally:
            root.removeHandler(warnings)


@dataclass
class _Call:
    """What a worker is doing: starting up, or one job."""

    actor: Any
    job: Any = None
    crashes: int = 0
    since: float = field(default_factory=time.monotonic)


class RayPool:
    """One job a worker at a time, so that a death is charged to the job that may have caused it.

    A job is a dataclass with a list of `images`, each of which has a `path`.
    """

    def __init__(self, share: Allocation) -> None:
        self.share = share
        self._calls: dict[Any, _Call] = {}
        self._idle: list[Any] = []
        self._queue: deque[tuple[Any, int]] = deque()  # the next job, behind any to do again
        self._deaths = self._failed_starts = 0

    def start(self, setup: Setup, needed: list[Path], written: Path | None, jobs: int) -> None:
        """Every node must see what is `needed`, and be able to write in `written`."""
        self._start_with = setup, self.share, needed, written
        for _ in range(min(self.share.workers, jobs)):
            self._start_worker(again=False)

    def run(
        self,
        jobs: Iterator[Any],
        attempt: Callable[[Any], Any] = lambda job: job,
        remaining: Callable[[Any], list[Any]] = lambda job: job.images,
    ) -> Iterator[tuple[Any, Any, str | None]]:
        """Each job as it ends, with its result, or else why it was given up.

        `attempt` makes a job ready to be sent. `remaining` are its images after its worker's death.
        """
        while True:
            if not self._queue and (job := next(jobs, None)):
                self._queue.append((job, 0))
            if self._queue and self._idle:
                actor, (job, crashes) = self._idle.pop(), self._queue.popleft()
                job = attempt(job)
                self._calls[actor.run.remote(job)] = _Call(actor, job, crashes)
                continue
            if not (self._queue or any(call.job for call in self._calls.values())):
                return
            self._watch()
            for finished in ray.wait(list(self._calls), timeout=_POLL_SECONDS)[0]:
                yield from self._collect(finished, remaining)

    def close(self) -> None:
        for actor in [*self._idle, *(call.actor for call in self._calls.values())]:
            ray.kill(actor)

    def _start_worker(self, *, again: bool) -> None:
        actor = ray.remote(num_cpus=self.share.cpus, num_gpus=self.share.gpus)(RayWorker).remote()
        self._calls[actor.start.remote(*self._start_with, again)] = _Call(actor)

    def _collect(self, finished: Any, remaining: Callable[[Any], list[Any]]) -> Iterator[Any]:
        call = self._calls.pop(finished)
        try:
            answer = ray.get(finished)
        except _WORKER_LOST as error:
            ray.kill(call.actor)
            self._count_death(call, error)
            self._start_worker(again=True)
            if call.job:
                logger.warning("a worker died; running its %d image(s) again", len(call.job.images))
                yield from self._retry(replace(call.job, images=remaining(call.job)), call.crashes)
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
            yield call.job, result, None

    def _count_death(self, call: _Call, error: Exception) -> None:
        self._deaths += 1
        self._failed_starts += call.job is None
        workers = self.share.workers
        if (
            self._failed_starts >= _FAILED_STARTS * workers
            or self._deaths >= _DEATHS_WITHOUT_PROGRESS + workers
        ):
            raise CaptionerError(
                "workers keep dying; check that every node has captioner and enough memory, or "
                f"try --workers 0. Ray says: {str(error).strip().splitlines()[-1]}"
            ) from error

    def _retry(self, job: Any, crashes: int) -> Iterator[Any]:
        """Run a lost job again in halves, until the image at fault, if any, stands alone."""
        if middle := len(job.images) // 2:
            halves = job.images[middle:], job.images[:middle]
            self._queue.extendleft((replace(job, images=half), 0) for half in halves)
        elif job.images and crashes + 1 < _CRASHES_TO_BLAME_AN_IMAGE:
            self._queue.appendleft((job, crashes + 1))
        elif job.images:
            self._deaths = 0
            yield job, None, "it crashes its worker"

    def _watch(self) -> None:
        working = [call for call in self._calls.values() if call.job]
        if not (working or self._idle) and not self.share.slots(live_nodes()):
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
