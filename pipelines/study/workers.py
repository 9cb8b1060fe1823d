"""Where a study's tasks run: in this process, in several, or on a Ray cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import torch

from captioner.devices import pick_device
from extract.base.memory import keep_freed_memory
from pipelines.cluster.ray_session import ray_session
from pipelines.cluster.resources import allocate, usable_cpus
from pipelines.study.tasks import Task

Worker = Callable[[Task], Future[list[str]]]  # It takes one task at a time.

_JOB_MEMORY = 4 << 30
_RETRIES = 3  # on a cluster, after a lost node; a task resumes


@contextmanager
def workers(jobs: int | None, device: str, address: str | None) -> Iterator[list[Worker]]:
    """By default, one for each GPU, or else for each core: small models use those better apart."""
    with ExitStack() as stack:
        if address:
            stack.enter_context(ray_session(address))
            yield _on_ray(jobs, device, stack)
            return
        where = pick_device(device)
        cards = torch.cuda.device_count() if where.type == "cuda" and ":" not in device else 1
        devices = [f"cuda:{n}" for n in range(cards)] if cards > 1 else [str(where)]
        cores = min(usable_cpus(), max(1, psutil.virtual_memory().total // _JOB_MEMORY))
        jobs = jobs or (cores if where.type == "cpu" else cards)
        if jobs == 1:
            yield [lambda task: _here(task, devices[0])]
            return
        threads = max(1, usable_cpus() // jobs)
        processes = [_Process(devices[n % len(devices)], threads) for n in range(jobs)]
        for process in processes:
            stack.callback(process.close)
        yield [*processes]


def _here(task: Task, device: str) -> Future[list[str]]:
    future: Future[list[str]] = Future()
    try:
        future.set_result(task(device))
    except Exception as error:  # as a pool would
        future.set_exception(error)
    return future


class _Process:
    """A pool of one, so that a process that dies takes only its own task with it."""

    def __init__(self, device: str, threads: int) -> None:
        self._device, self._threads = device, threads
        self._pool: ProcessPoolExecutor | None = None
        self._last: Future[list[str]] | None = None

    def __call__(self, task: Task) -> Future[list[str]]:
        if self._last and self._last.exception():
            self.close()
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)
            self._pid = self._pool.submit(os.getpid)
        self._last = self._pool.submit(_Actor().work, task, self._device, self._threads)
        return self._last

    def close(self) -> None:
        if self._pool:
            if self._last and not self._last.done() and not self._pid.exception():
                os.kill(self._pid.result(), signal.SIGTERM)  # Training saves, and then stops.
            self._pool.shutdown(cancel_futures=True)
        self._pool = None


def _prepare() -> None:
    """Only the study stops its workers, and none outlives it: it would keep its run locked."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


class _Actor:
    """It keeps its process between tasks, and so imports torch once."""

    def work(self, task: Task, device: str, threads: int) -> list[str]:
        torch.set_num_threads(threads)
        keep_freed_memory()
        return task(device)


def _on_ray(jobs: int | None, device: str, stack: ExitStack) -> list[Worker]:
    import ray

    from pipelines.cluster.ray_pool import live_nodes

    share = allocate(live_nodes(), device, jobs)
    restarting = {"max_restarts": _RETRIES, "max_task_retries": _RETRIES}
    kind = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus, **restarting)(_Actor)

    def start() -> Worker:
        actor = kind.remote()
        stack.callback(ray.kill, actor)
        where = "cuda" if share.gpus else "cpu"
        return lambda task: actor.work.remote(task, where, share.threads).future()

    return [start() for _ in range(share.workers)]
