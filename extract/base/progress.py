"""Saying what is being done: a bar on a terminal, plain lines in a log file, all on stderr.

Work names itself with `activity`, `counting` or `counted`. Inside `reporting`, which wraps every
command, one thread breaks any silence with the innermost of these.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import length_hint
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from extract.base.safe_text import terminal_text

if TYPE_CHECKING:
    from extract.base.progress_bar import Bar

Item = TypeVar("Item")

QUIET_SECONDS = 3.0  # before the first line in a log
_SLOWEST_PACE = 20  # The gap grows with the command's age, to this many times that: a minute.
_POLL_SECONDS = 0.25
_BAR_DELAY_SECONDS = 0.5  # quicker work shows nothing
_PACKAGES = ("captioner", "extract", "pipelines")

_lock = threading.RLock()
_tasks: list["Task"] = []  # the innermost is last
_began = _last_spoke = 0.0


class Task:
    """Something being done. With a unit, it is counted."""

    def __init__(self, name: str, unit: str = "", total: int | None = None, done: int = 0) -> None:
        self.name, self.unit, self.total = name, unit, total
        self.done: float = done
        self.note = ""  # shown after the count, such as the latest loss
        self._done_before, self._started = done, monotonic()
        self._bar: Bar | None = None

    def advance(self, amount: float = 1) -> None:
        self.done += amount
        if self._bar is not None:
            self._draw()

    def __str__(self) -> str:
        elapsed = monotonic() - self._started
        count, details = "", [_clock(elapsed)]
        if self.unit:
            scale, unit = (1e6, "MB") if self.unit == "bytes" else (1, self.unit)
            of = f" of {self.total / scale:,.0f}" if self.total else ""
            count = f": {self.done / scale:,.0f}{of} {unit}"
            if elapsed and (rate := (self.done - self._done_before) / elapsed):
                if self.total:
                    left = max(0, self.total - self.done) / rate
                    details.append(f"{_clock(left)} left")
                details.append(f"{rate / scale:,.{0 if rate >= 100 * scale else 2}f} a second")
        return (
            f"{terminal_text(self.name)}{count} ({', '.join(filter(None, [*details, self.note]))})"
        )

    def _open_bar(self) -> None:
        from extract.base.progress_bar import Bar  # tqdm is slow to import, and a log needs none

        self._bar = Bar(self.__str__, self.total, _BAR_DELAY_SECONDS)

    def _draw(self) -> None:
        with _lock:
            if self._bar is not None:
                self._bar.update(min(self.done, self.total or self.done) - self._bar.n)

    def _end(self) -> None:
        with _lock:
            if self in _tasks:
                _tasks.remove(self)
            if self._bar is not None:
                self._bar.close()
                self._bar = None


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return (f"{hours}:" if hours else "") + f"{minutes:02}:{seconds:02}"


def activity(name: str) -> AbstractContextManager[Task]:
    """Name work that has nothing to count, such as "Reading captions.json"."""
    return _doing(Task(name))


def counting(
    name: str, total: int | None = None, unit: str = "images", *, done: int = 0
) -> AbstractContextManager[Task]:
    """Name work that calls `advance` as it goes. The unit is a plural; "bytes" is shown in MB."""
    return _doing(Task(name, unit, total, done))


def counted(
    items: Iterable[Item], name: str, total: int | None = None, unit: str = "images"
) -> Iterator[Item]:
    """`counting` for a loop."""
    with counting(name, total or length_hint(items) or None, unit) as task:
        for item in items:
            yield item
            task.advance()


def idle() -> AbstractContextManager[Task]:
    """Waiting is not working: for a request, or for a process that reports for itself."""
    return _doing(Task(""), bar=False)


@contextmanager
def aside() -> Iterator[None]:
    """Print inside this while a task is open, so that its bar does not run into the text."""
    with _lock:
        for task in _tasks:
            if task._bar is not None:
                task._bar.clear()
        yield


def say(line: str) -> None:
    global _last_spoke
    with aside():
        print(terminal_text(line), file=sys.stderr, flush=True)
        _last_spoke = monotonic()


def leads() -> bool:
    """Of the processes that train together, only the first speaks."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


@contextmanager
def reporting(name: str) -> Iterator[None]:
    """Show our log records, and never be silent for long. `name` covers work that has none."""
    global _began, _last_spoke
    _began = _last_spoke = monotonic()
    stop = threading.Event()

    def keep_beating() -> None:
        with suppress(OSError):  # nobody is reading stderr any more
            while leads() and not stop.wait(_POLL_SECONDS):
                beat()

    heartbeat = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    with logging_to(_say_record), _doing(Task(name), bar=False) as outermost:
        heartbeat.start()
        try:
            yield
        finally:
            stop.set()
            heartbeat.join()
            for task in _tasks[_tasks.index(outermost) + 1 :]:  # of loops left by an error
                task._end()


def beat() -> None:
    """Redraw the innermost task's bar, or give it a line if nothing has been said for a while."""
    with _lock:
        if not _tasks or not (task := _tasks[-1]).name:
            return
        gap = min(max(QUIET_SECONDS, (_last_spoke - _began) / 3), QUIET_SECONDS * _SLOWEST_PACE)
        if task._bar is not None:
            task._draw()
        elif monotonic() - _last_spoke >= gap:
            say(str(task))


@contextmanager
def _doing(task: Task, *, bar: bool = True) -> Iterator[Task]:
    try:
        with _lock:
            _tasks.append(task)
            if bar and leads() and sys.stderr is not None and sys.stderr.isatty():
                task._open_bar()
        yield task
    finally:
        task._end()


def _say_record(record: logging.LogRecord) -> None:
    say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def logging_to(emit: Callable[[logging.LogRecord], None], propagate: bool = True) -> Iterator[None]:
    """Give our log records to `emit`; with `propagate`, to the root logger as well."""
    handler = logging.Handler()
    handler.emit = emit  # type: ignore[method-assign, assignment]
    loggers = [logging.getLogger(package) for package in _PACKAGES]
    before = [(logger.level, logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.INFO if leads() else logging.ERROR)
        logger.handlers, logger.propagate = [handler], propagate
    try:
        yield
    finally:
        for logger, (level, handlers, propagated) in zip(loggers, before, strict=True):
            logger.setLevel(level)
            logger.handlers, logger.propagate = handlers, propagated
