"""The process that measures. After a failure it is replaced, since a CUDA error is for good."""

import gc
import multiprocessing
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.gpu.rows import ROWS
from benchmarks.gpu.work import Timing
from benchmarks.speed.contestant import Setup
from extract.base.memory import keep_freed_memory


class Worker:
    def __init__(self, setup: Setup, limit_seconds: float) -> None:
        self._setup, self._limit = setup, limit_seconds
        self._process: Any = None

    def measure(self, name: str) -> Timing | str:
        """The row's timing, or why there is none."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._setup))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(name)
            answered = self._pipe.poll(self._limit)
            outcome = self._pipe.recv() if answered else f"not done in {self._limit:g} seconds"
        except (EOFError, ConnectionError):
            outcome = "its process died"
        if isinstance(outcome, str):
            self._process.kill()
            self.close()
        return outcome

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join()
            self._process = None


def _serve(pipe: Connection, setup: Setup) -> None:
    keep_freed_memory()
    while True:
        try:
            name = pipe.recv()
        except EOFError:
            return
        try:
            outcome: Timing | str = ROWS[name].measure(setup)
        except Exception as error:
            traceback.print_exc()
            outcome = f"{type(error).__name__}: {error}".splitlines()[0]
        pipe.send(outcome)
        gc.collect()
        torch.cuda.empty_cache()
