"""From the options that `extract` and `caption` share to a running Ray, and a share of it."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from captioner.devices import check_device_name, pick_device
from extract.base.errors import SettingsError
from extract.base.settings import PLAIN_VARIABLE, plain_requested
from pipelines.cluster.ray_session import ray_session
from pipelines.cluster.resources import allocate, smallest_card, usable_cpus

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """Where a job is asked to run."""

    workers: int | None
    device: str
    address: str | None
    gpus_per_worker: float | None

    def __post_init__(self) -> None:
        check_device_name(self.device)
        needs_ray = self.address or self.gpus_per_worker
        if self.workers is not None and self.workers < 0:
            raise SettingsError("--workers must not be negative")
        if self.device == "mps" and (self.workers or needs_ray):
            raise SettingsError("--device mps runs in one process, without Ray: drop Ray's options")
        if self.workers == 0 and needs_ray:
            raise SettingsError("--workers 0 runs without Ray: drop Ray's options")
        if ":" in self.device and self.workers != 0:
            raise SettingsError(
                f"--device {self.device} needs --workers 0; or set CUDA_VISIBLE_DEVICES"
            )

    def uses_ray(self) -> bool:
        """Only its private API keeps a local Ray off the network, so the plain path starts none."""
        if self.workers == 0 or self.device == "mps":  # Ray does not share out an Apple GPU.
            return False
        if is_barred := plain_requested() and not self.address:
            logger.warning("%s is set: working in this process, without Ray", PLAIN_VARIABLE)
        return not is_barred

    @contextmanager
    def pool(self, *, share_cards: bool = False) -> Iterator[Any]:
        """A `RayPool`. `share_cards` is for work that leaves a large card idle much of the time."""
        workers, device, gpus = self.workers, self.device, self.gpus_per_worker
        if self.address is None:  # Ray counts GPUs that this build of torch may be unable to use.
            device = pick_device("cuda" if gpus and device == "auto" else device).type
        # Left to itself, Ray also heeds a container's CPU quota.
        with ray_session(self.address, max(usable_cpus(), workers) if workers else None):
            from pipelines.cluster.ray_pool import RayPool, live_nodes  # after Ray is confined

            card = smallest_card() if share_cards and not self.address else 0
            share = allocate(live_nodes(), device, workers, gpus, shared_card=card)
            with closing(RayPool(share)) as pool:
                yield pool
