"""Ending what a local Ray leaves behind, however its driver ends.

Ray's agents outlive a killed driver by minutes, trying to report the death. A small process waits
for the driver to let go of a pipe, and then ends them. It knows them by their working directory,
a private folder that was made for them: they change their names, their parents and their groups.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def reaped_folder() -> Iterator[str]:
    """An empty folder. Processes started in it end with this block, or with this process."""
    with tempfile.TemporaryDirectory(prefix="captioner-") as folder:
        reaper = subprocess.Popen(
            [sys.executable, "-P", __file__, os.path.realpath(folder), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of the signal that ends the driver
        )
        try:
            yield folder
        finally:
            reaper.communicate(b"\n")


def _reap(folder: str, driver: int) -> None:
    sys.stdin.readline()
    while left := [
        process
        for process in psutil.process_iter(["cwd"])
        if process.info["cwd"] == folder and process.pid != driver
    ]:
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1], int(sys.argv[2]))
