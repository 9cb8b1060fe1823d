"""How many workers to run, and what each of them gets."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from extract.base.errors import CaptionerError, SettingsError

_WORKER_MEMORY = 2 << 30  # the networks and a batch, on a CPU
_CPUS_PER_GPU = 8  # enough to decode images as fast as a GPU takes them
_SHARING_GPU_MEMORY = 10 << 30  # for each of the workers that share a card
_SHARING_WORKER = {"CPU": 2, "memory": 4 << 30}  # and what each needs of its host
_MOST_SHARING = 4


@dataclass(frozen=True)
class Allocation:
    workers: int
    cpus: float  # for each worker
    gpus: float
    gpu_memory: float = 1  # the part of a card's memory that a worker may take

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    def slots(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """How many such workers these nodes can hold."""
        if self.gpus:
            return sum(int(node.get("GPU", 0)) for node in nodes) * int(1 / self.gpus)
        return sum(int(node.get("CPU", 0) // self.cpus) for node in nodes)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def smallest_card() -> int:
    """The bytes of memory on this machine's smallest GPU, if it has any."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return min((card.total_memory for card in cards), default=0)


def allocate(
    nodes: Sequence[Mapping[str, float]],
    device: str,
    workers: int | None = None,
    gpus_per_worker: float | None = None,
    *,
    shared_card: int = 0,
) -> Allocation:
    """Fit the request to the nodes' resources, or say that it never can be scheduled.

    `shared_card` is a card's bytes of memory, for work that leaves it idle part of the time.
    """
    cpus, gpus = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    have = f"Ray has {cpus:g} CPUs and {gpus:g} GPUs on {len(nodes)} node(s)"
    if gpus_per_worker is not None and (device == "cpu" or not 0.01 <= gpus_per_worker <= 1):
        raise SettingsError("--gpus-per-worker must be from 0.01 to 1, and not with --device cpu")
    sharing = 1
    if device.startswith("cuda") or gpus_per_worker or (device == "auto" and gpus):
        if not gpus:
            raise CaptionerError(f"a GPU was asked for, but {have}; use --device cpu")
        nodes = [node for node in nodes if node.get("GPU")]
        if not (workers or gpus_per_worker):
            sharing = min(_workers_on_a_card(node, shared_card) for node in nodes)
        each_card = math.ceil(workers / gpus) if workers else sharing
        share = gpus_per_worker or math.floor(100 / each_card) / 100
        # CPUs are split so that they never keep a worker from a GPU.
        each = min(node.get("CPU", 0) / (node["GPU"] * int(1 / share)) for node in nodes)
        allocation = Allocation(0, math.floor(100 * min(each, _CPUS_PER_GPU)) / 100, share)
    else:
        wanted = workers or sum(_workers_in_memory(node) for node in nodes)
        sizes = range(max(1, int(cpus)), 0, -1)
        each = next((n for n in sizes if Allocation(0, n, 0).slots(nodes) >= wanted), 1)
        allocation = Allocation(0, each, 0)
    slots = allocation.slots(nodes)
    if (workers or 1) > slots:
        raise CaptionerError(f"{workers or 1} workers can never be scheduled: {have}")
    return replace(allocation, workers=workers or slots, gpu_memory=1 / sharing)


def _workers_on_a_card(node: Mapping[str, float], card: int) -> int:
    """While one detector sorts its boxes on the CPU, another can use the card."""
    hosted = (node.get(name, math.inf) / node["GPU"] / n for name, n in _SHARING_WORKER.items())
    return max(1, int(min(card / _SHARING_GPU_MEMORY, _MOST_SHARING, *hosted)))


def _workers_in_memory(node: Mapping[str, float]) -> int:
    return int(min(node.get("CPU", 0), max(1, node.get("memory", math.inf) / _WORKER_MEMORY)))
