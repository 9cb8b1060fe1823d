"""Data-parallel training on one machine, in one call.

torchrun serves any number of machines, but listens on every network interface. These processes
meet through a file instead, and talk over loopback.
"""

import os
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from captioner.devices import pick_device
from captioner.training.job import TrainingResult, train
from captioner.training.process_group import (
    RENDEZVOUS_VARIABLE,
    PeerLostError,
    ProcessGroup,
    deferred_signals,
)
from extract.base.errors import CaptionerError, Error
from extract.base.memory import keep_freed_memory
from extract.base.progress import idle, reporting

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10  # for the others to report, once one has failed


def train_in_processes(processes: int, *, device: str = "auto", **options: Any) -> TrainingResult:
    """`train` with these options, on that many GPUs or CPU processes."""
    where = pick_device(device)
    if where.type == "cuda" and (where.index or processes > torch.cuda.device_count()):
        raise CaptionerError(
            f"--processes {processes} takes the first {processes} GPUs, and torch sees "
            f"{torch.cuda.device_count()}; choose which with CUDA_VISIBLE_DEVICES"
        )
    outcomes = torch.multiprocessing.get_context("spawn").SimpleQueue()
    threads = max(1, torch.get_num_threads() // processes)
    options["device"] = where.type
    parent = ProcessGroup(where)
    with tempfile.TemporaryDirectory(prefix="captioner-") as folder, deferred_signals(parent):
        arguments = (processes, Path(folder) / "rendezvous", threads, options, outcomes)
        children = torch.multiprocessing.spawn(_child, arguments, processes, join=False)
        reports: list[Any] = []
        try:
            with idle():
                _wait(children, parent)
        except (ProcessExitedException, ProcessRaisedException) as error:
            cause = str(error).strip().splitlines()[-1]
            reports.append(CaptionerError(f"a training process failed: {cause}"))
    while not outcomes.empty():
        reports.insert(0, outcomes.get())
    outcome = min(reports, key=lambda report: isinstance(report, PeerLostError))
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _wait(children: Any, parent: ProcessGroup) -> None:
    passed_on = False
    while not children.join(_POLL_SECONDS, grace_period=_GRACE_SECONDS):
        if parent.stop_signal and not passed_on:
            passed_on = True
            for process in children.processes:
                process.terminate()  # SIGTERM: they save, then stop


def _child(
    rank: int, size: int, rendezvous: Path, threads: int, options: dict[str, Any], outcomes: Any
) -> None:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ[RENDEZVOUS_VARIABLE] = rendezvous.as_uri()
    torch.set_num_threads(threads)
    keep_freed_memory()
    try:
        with reporting("Training"):
            result = train(**options)
    except (Error, OSError, KeyboardInterrupt) as error:
        outcomes.put(error)
        raise SystemExit(1) from error
    if rank == 0:
        outcomes.put(result)
