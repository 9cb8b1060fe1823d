"""Threads: reading ahead in them, a budget that they share, and the main one's signals."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(
    read: Callable[[Item], Result], items: Iterable[Item], threads: int, depth: int
) -> Iterator[tuple[Item, Future[Result]]]:
    """Each item in order with its reading, while up to `depth` later ones are being read."""
    pool = ThreadPoolExecutor(threads)
    try:
        waiting: deque[tuple[Item, Future[Result]]] = deque()
        for item in items:
            waiting.append((item, pool.submit(read, item)))
            if len(waiting) > depth:
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()
    except BaseException:
        pool.shutdown(cancel_futures=True)  # a caller that stops need not wait for the rest
        raise
    pool.shutdown()


class Budget:
    """An amount that threads share, such as of pixels in memory."""

    def __init__(self, total: int) -> None:
        self._total, self._taken = total, 0
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        """Wait until this much is free. More than the whole is given to one thread alone."""
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + amount <= self._total)
            self._taken += amount
        try:
            yield
        finally:
            with self._changed:
                self._taken -= amount
                self._changed.notify_all()


@contextmanager
def handling_signals(handler: Callable[[int, Any], Any], *numbers: int) -> Iterator[None]:
    """Only the main thread can handle any, so in another this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
