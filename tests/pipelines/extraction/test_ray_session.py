"""What stands between us and Ray, without starting one."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from extract.base.errors import CaptionerError
from pipelines.cluster.ray_reaper import reaped_folder
from pipelines.cluster.ray_session import loopback_only, ray_session
from pipelines.cluster.resources import Allocation, allocate
from tests.support.commands import run_command
from tests.support.tiny import GRID_SETTINGS, as_options, make_images

GB = 1 << 30


@pytest.fixture
def ray(monkeypatch):
    """Ray, with an `init` that fails the test."""
    monkeypatch.delenv("CAPTIONER_PLAIN", raising=False)
    with loopback_only():
        import ray
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    return ray


@pytest.mark.parametrize("method", ["start_head_processes", "get_node_ip_address"])
def test_a_ray_that_ignores_our_confinement_is_not_started(ray, monkeypatch, method):
    owner = ray._private.node.Node if method.startswith("start") else ray._private.services
    monkeypatch.setattr(owner, method, lambda *_: None)
    with pytest.raises(CaptionerError, match="set CAPTIONER_PLAIN=1"), ray_session(None):
        pass


def test_the_plain_path_starts_no_ray_and_patches_none(ray, monkeypatch):
    monkeypatch.setenv("CAPTIONER_PLAIN", "1")
    with pytest.raises(CaptionerError, match="no local Ray"), ray_session(None):
        pass
    original = ray._private.node.Node.start_api_server
    with loopback_only(joining=True):
        assert ray._private.node.Node.start_api_server is original


def test_the_plain_path_extracts_in_this_process_and_says_so(ray, monkeypatch, tmp_path):
    monkeypatch.setenv("CAPTIONER_PLAIN", "1")
    make_images(tmp_path / "images", 2)
    options = ["--views", "grid", "--workers", 2, "--device", "cpu", *as_options(GRID_SETTINGS)]
    result = run_command("extract", tmp_path / "images", "--out", tmp_path / "store", *options)
    assert "2 extracted" in result.stdout
    assert "CAPTIONER_PLAIN is set: working in this process" in result.stderr


def test_sigterm_while_ray_starts_reaches_our_handler(ray, monkeypatch):
    def interrupted_init(**_):
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))  # as Ray's does
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ray, "init", interrupted_init)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), ray_session(None):
            pass
    finally:
        assert signal.signal(signal.SIGTERM, previous) is signal.default_int_handler


def test_only_what_was_started_in_the_folder_is_reaped(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=tmp_path) as bystander:
        with reaped_folder() as folder:
            ours = subprocess.Popen(["sleep", "60"], cwd=folder, start_new_session=True)
        assert ours.wait() == -signal.SIGKILL
        assert bystander.poll() is None and not Path(folder).exists()


@pytest.mark.parametrize(
    ("node", "card", "asked", "expected"),
    [
        ({"CPU": 32, "GPU": 2}, 80 * GB, {}, Allocation(8, 4, 0.25, 0.25)),
        ({"CPU": 16, "GPU": 1}, 24 * GB, {}, Allocation(2, 8, 0.5, 0.5)),
        ({"CPU": 16, "GPU": 1}, 16 * GB, {}, Allocation(1, 8, 1)),
        ({"CPU": 4, "GPU": 1}, 80 * GB, {}, Allocation(2, 2, 0.5, 0.5)),
        ({"CPU": 16, "GPU": 1, "memory": 7 * GB}, 80 * GB, {}, Allocation(1, 8, 1)),
        ({"CPU": 16, "GPU": 1}, 80 * GB, {"workers": 1}, Allocation(1, 8, 1)),
        ({"CPU": 16, "GPU": 1}, 80 * GB, {"gpus_per_worker": 0.5}, Allocation(2, 8, 0.5)),
    ],
)
def test_a_large_card_is_shared_unless_the_user_decides(node, card, asked, expected):
    assert allocate([node], "cuda", **asked, shared_card=card) == expected
