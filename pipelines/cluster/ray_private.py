"""Every use of Ray's private API. `CAPTIONER_PLAIN=1` does without this module.

Left alone, a local Ray finds its own address by a probe towards a public DNS server, listens on
every interface, and starts a dashboard process that asks three clouds' metadata services, even with
the dashboard and usage reports switched off. Ray has no setting for the last.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

from extract.base.errors import CaptionerError
from extract.base.settings import PLAIN_VARIABLE


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """Inside, Ray's address is 127.0.0.1 and it starts no dashboard process."""
    import ray

    try:
        from ray._private import node, ray_constants, services

        # Read, not run: were either no longer heeded, trying it would reach the network.
        heeded = (
            "ENABLE_RAY_CLUSTER" in services.get_node_ip_address.__code__.co_names
            and "start_api_server" in node.Node.start_head_processes.__code__.co_names
        )
    except (ImportError, AttributeError):
        heeded = False
    if not heeded:
        raise CaptionerError(
            f"Ray {ray.__version__} cannot be kept off the network by this version of captioner; "
            f"set {PLAIN_VARIABLE}=1 to work without a local Ray"
        )
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield
