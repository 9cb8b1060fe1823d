"""The processes that train one model together: one, or those that torchrun started."""

import gc
import importlib
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from captioner.devices import pick_device
from extract.base.errors import CaptionerError, Error
from extract.base.threads import handling_signals

T = TypeVar("T")

RENDEZVOUS_VARIABLE = "CAPTIONER_RENDEZVOUS"  # set by our launcher; torchrun sets its own
_TIMEOUT = timedelta(hours=1)  # the others wait while the leader reads a large caption file


class PeerLostError(CaptionerError):
    """A consequence of another process's failure, not the cause."""


@dataclass
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None  # for small Python values, which need not wait for a GPU
    stop_signal: int = 0  # the signal that this process has received, if any

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, group=self.host_group)
        except RuntimeError as error:
            raise PeerLostError("another training process has stopped; see its error") from error
        return values

    def total(self, counts: Mapping[str, float]) -> dict[str, float]:
        return add_up(self.gather(dict(counts)))

    def by_leader(self, work: Callable[[], T]) -> T:
        """Only the leader writes. Everyone waits, and gets its result or its error."""
        outcome: Any = None
        try:
            outcome = work() if self.rank == 0 else None
        except (Error, OSError) as error:
            if self.size == 1:
                raise
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], Exception):
            raise outcome
        return outcome


def add_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for part in parts:
        totals.update(part)
    return dict(totals)


@contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ProcessGroup(device)
        return
    if device.type == "mps":
        raise CaptionerError("--device mps: an Apple GPU trains in one process only")
    if device.type == "cuda":
        device = pick_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.set_device(device)
    # Imported later, as the optimiser does, its default arguments would hold the group for good.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=os.environ.get(RENDEZVOUS_VARIABLE, "env://"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=_TIMEOUT,
    )
    group = ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    try:
        group.host_group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
        yield group
    finally:
        # gloo's threads end with the last reference to their group. One that is still freeing a
        # tensor when the interpreter exits would abort the process.
        group.host_group = None
        gc.collect()
        distributed.destroy_process_group()


def deferred_signals(group: ProcessGroup) -> AbstractContextManager[None]:
    """Ctrl-C and SIGTERM only set a flag, so that the loop can save at a step's end."""

    def remember(number: int, _frame: object) -> None:
        # A launcher passes on a Ctrl-C that its children have had already.
        if group.stop_signal == number == signal.SIGINT and group.size == 1:
            raise KeyboardInterrupt
        group.stop_signal = number

    return handling_signals(remember, signal.SIGINT, signal.SIGTERM)
