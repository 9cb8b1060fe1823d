"""Real processes, for tests that kill them."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
CLI = [sys.executable, str(ROOT / "cli.py")]
TIMEOUT = 600

# Two nodes on loopback. Once they are up, the file `cluster` has the address and a raylet's id.
CLUSTER = """
import os, pathlib, time
from pipelines.cluster.ray_session import loopback_only

with loopback_only():
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**small, "include_dashboard": False})
    node = cluster.add_node(**small)
    raylet = node.all_processes["raylet"][0].process.pid
    pathlib.Path("starting").write_text(f"{cluster.address} {raylet}")
    os.rename("starting", "cluster")
    time.sleep(3000)
"""


class Process:
    """A command whose descendants can all be found again, by a mark in their environment."""

    def __init__(self, command, folder, env=None):
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.log"
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "TEST_MARK": self._mark, **(env or {})}
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [*map(str, command)], cwd=folder, env=environment, stdout=log, stderr=log
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.popen.kill()
        self.popen.wait()

    @property
    def output(self):
        return self._log.read_text()

    def family(self):
        found = []
        for process in psutil.process_iter():
            # As raw bytes, since Ray's process titles overwrite part of the environment.
            with contextlib.suppress(OSError):
                if self._mark.encode() in Path(f"/proc/{process.pid}/environ").read_bytes():
                    found.append(process)
        return found

    def until(self, condition):
        """Wait for something that must happen while the command still runs."""
        wait_for(lambda: condition() or self.popen.poll() is not None)
        assert self.popen.poll() is None, self.output

    def finish(self, status=0):
        assert self.popen.wait(TIMEOUT) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output


def wait_for(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def loopback_namespace():
    """A prefix that runs a command where there is no network but loopback."""
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs iproute2 and the right to make a network namespace")
    return prefix


@contextlib.contextmanager
def small_disk(folder, size):
    """A real file system that can fill up or turn read-only, where we may mount one."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield lambda options: subprocess.run(
            ["mount", "-o", f"remount,{options}", folder], check=True
        )
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
