"""Starting a private Ray, or joining a cluster."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from extract.base.errors import CaptionerError, SettingsError
from extract.base.progress import activity
from extract.base.settings import PLAIN_VARIABLE, plain_requested
from pipelines.cluster import ray_private
from pipelines.cluster.ray_reaper import reaped_folder

_CONNECT_TIMEOUT = 10  # seconds; Ray itself would retry for many minutes
_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, Linux obeys it too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextlib.contextmanager
def ray_session(address: str | None, cpus: int | None = None) -> Iterator[None]:
    """A Ray that the caller has already initialised is used as it is, and left running."""
    with contextlib.ExitStack() as stack:
        with activity(f"Joining Ray at {address}" if address else "Starting Ray"):
            # Ray's own handler would answer SIGTERM with a stack dump.
            stack.enter_context(mock.patch.dict(os.environ, RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1"))
            if not address or _is_loopback(address):
                stack.enter_context(loopback_only(joining=bool(address)))
            import ray

            if not ray.is_initialized():
                if address and address != "auto":
                    _check_reachable(address)
                empty = stack.enter_context(reaped_folder())
                stack.callback(_shut_down)
                # Ray puts the driver's working directory first on its workers' import path,
                # where a user's own extract.py would hide our package.
                with contextlib.chdir(empty), _keeping_sigterm():
                    _initialise(address, cpus)
        yield


@contextlib.contextmanager
def loopback_only(*, joining: bool = False) -> Iterator[None]:
    """A Ray started inside listens on 127.0.0.1 alone and contacts nothing."""
    plain = plain_requested()
    if plain and not joining:
        raise SettingsError(f"{PLAIN_VARIABLE} is set, so no local Ray can be started")
    with (
        mock.patch.dict(os.environ, _ON_LOOPBACK),
        contextlib.nullcontext() if plain else ray_private.confined(),
    ):
        yield


def _initialise(address: str | None, cpus: int | None) -> None:
    import ray

    small = {"include_dashboard": False, "object_store_memory": 100 << 20}  # no features pass
    options: dict[str, Any] = {} if address else {"num_cpus": cpus, **small}
    address = address or "local"
    try:
        ray.init(address=address, **options, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises the bare class when a busy machine starts it slowly.
        raise CaptionerError(
            f"Ray ({address}) cannot be used: {error} Try again, or with --workers 0"
        ) from error


def _shut_down() -> None:
    import ray

    with activity("Stopping Ray"):
        ray.shutdown()


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the program's handler by one that exits. Undo that, and what it does."""
    ours = signal.getsignal(signal.SIGTERM)
    try:
        try:
            yield
        finally:
            if threading.current_thread() is threading.main_thread() and ours is not None:
                signal.signal(signal.SIGTERM, ours)
    except SystemExit as stop:
        if stop.code == signal.SIGTERM and callable(ours):
            ours(signal.SIGTERM, None)
        raise


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or "/" in host or int(port) > 65535:
        raise SettingsError(f"--address {address}: write HOST:PORT of the head node, or auto")
    return host.strip("[]"), int(port)


def _is_loopback(address: str) -> bool:
    if address == "auto":
        return False
    host, _ = _host_and_port(address)
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _check_reachable(address: str) -> None:
    try:
        socket.create_connection(_host_and_port(address), _CONNECT_TIMEOUT).close()
    except OSError as error:
        cause = error.strerror or error
        raise CaptionerError(f"--address {address}: no Ray cluster answers ({cause})") from error
