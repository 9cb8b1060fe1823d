"""Concurrent requests, computed together."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Batcher(Generic[Job, Result]):
    """Runs one batch at a time, off the event loop. What arrives meanwhile forms the next.

    So a lone request never waits for company, and batches grow with the load.
    """

    def __init__(
        self, work: Callable[[list[Job]], Sequence[Result | Exception]], batch_size: int
    ) -> None:
        """`work` gives an exception in the place of each job that failed."""
        self._work, self._batch_size = work, batch_size
        self._waiting: deque[tuple[Job, asyncio.Future[Result]]] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, job: Job) -> Result:
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, answer))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await answer

    async def _drain(self) -> None:
        while self._waiting:
            size = min(self._batch_size, len(self._waiting))
            batch = [self._waiting.popleft() for _ in range(size)]
            outcomes = await asyncio.to_thread(self._attempt, [job for job, _ in batch])
            for (_, answer), outcome in zip(batch, outcomes, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)

    def _attempt(self, jobs: list[Job]) -> Sequence[Result | Exception]:
        """A batch that fails is done again job by job, so that one cannot sink the others."""
        try:
            return self._work(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return [outcome for job in jobs for outcome in self._attempt([job])]
