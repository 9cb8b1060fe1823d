"""From the options that `extract` and `caption` share to a running Ray, and a share of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from captioner.devices import check_device_name, pick_device
from extract.base.errors import SettingsError
from pipelines.cluster.ray_session import ray_session
from pipelines.cluster.resources import Allocation, allocate, smallest_card, usable_cpus


def check_request(
    workers: int | None, device: str, address: str | None, gpus: float | None
) -> None:
    check_device_name(device)
    if workers is not None and workers < 0:
        raise SettingsError("--workers must not be negative")
    if device == "mps" and (workers or address or gpus):
        raise SettingsError("--device mps runs in one process, without Ray: drop Ray's options")
    if workers == 0 and (address or gpus):
        raise SettingsError("--workers 0 runs without Ray: drop --address and --gpus-per-worker")
    if ":" in device and workers != 0:
        raise SettingsError(f"--device {device} needs --workers 0; or set CUDA_VISIBLE_DEVICES")


@contextmanager
def allocated(
    workers: int | None,
    device: str,
    address: str | None,
    gpus_per_worker: float | None,
    *,
    share_cards: bool = False,
) -> Iterator[Allocation]:
    """`share_cards` is for work that leaves a large card idle much of the time."""
    if address is None:  # Ray counts GPUs that this build of torch may be unable to use.
        device = pick_device("cuda" if gpus_per_worker and device == "auto" else device).type
    # Left to itself, Ray also heeds a container's CPU quota.
    with ray_session(address, max(usable_cpus(), workers) if workers else None):
        from pipelines.cluster.ray_pool import live_nodes  # after Ray is confined

        card = smallest_card() if share_cards and not address else 0
        yield allocate(live_nodes(), device, workers, gpus_per_worker, shared_card=card)
