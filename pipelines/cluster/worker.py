"""What runs inside each Ray worker."""

import logging
import os
import socket
import sys
from collections.abc import Callable
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch

from extract.base.errors import ExtractError
from extract.base.memory import keep_freed_memory
from pipelines.cluster.resources import Allocation

# From a device, a number of threads and whether to rehearse, to what does each order.
Setup = Callable[[str, int, bool], Callable[[Any], Any]]


class RayWorker:
    """A Ray actor. It keeps its networks, and so its GPU, from one job to the next."""

    def start(
        self,
        setup: Setup,
        share: Allocation,
        needed: list[Path],
        written: Path | None,
        rehearse: bool,
    ) -> None:
        """Check what this node can see, then load the networks.

        After a crash, a rehearsal on a blank picture tells a broken worker from a bad image.
        """
        if unseen := [path for path in needed if not path.exists()]:
            raise ExtractError(
                f"{unseen[0]}: not visible on {socket.gethostname()}; every node needs the images "
                "and the store or run at the same paths"
            )
        if written and not os.access(written, os.W_OK):
            raise ExtractError(f"{written}: not writable on {socket.gethostname()}")
        keep_freed_memory()
        torch.set_num_threads(share.threads)
        if share.gpu_memory < 1:  # or one worker's cache could leave another no room for one image
            torch.cuda.set_per_process_memory_fraction(share.gpu_memory)
        self._do = setup("cuda" if share.gpus else "cpu", share.threads, rehearse)

    def run(self, order: Any) -> tuple[Any, list[str]]:
        """The result, and what it warned of: nobody reads a worker's own log."""
        warnings, root = BufferingHandler(sys.maxsize), logging.getLogger()
        warnings.setLevel(logging.WARNING)
        root.addHandler(warnings)
        try:
            return self._do(order), [record.getMessage() for record in warnings.buffer]
        finally:
            root.removeHandler(warnings)
