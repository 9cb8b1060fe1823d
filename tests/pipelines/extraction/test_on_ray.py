"""Real Ray instances, and real deaths. Everything stays on loopback."""

import importlib.util
import json
import random
import re
import shutil
import signal
import socket
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from extract.base.errors import ExtractError
from extract.store import FeatureStore
from extract.store.upkeep import verify_store
from pipelines.cluster.placement import Placement
from pipelines.cluster.ray_session import loopback_only
from pipelines.cluster.resources import Allocation
from pipelines.extraction import extract_features
from tests.support.commands import error_of
from tests.support.processes import CLI, CLUSTER, Process, loopback_namespace, wait_for
from tests.support.tiny import GRID_SETTINGS, as_options, make_images

IMAGES = 60
LINGERING_SECONDS = 45  # Left to themselves, Ray's agents stay for over a minute.
SETTINGS = {**GRID_SETTINGS, "store.shard_size": 3, "store.dtype": "float32"}
OPTIONS = ["--views", "grid", "--device", "cpu", *as_options(SETTINGS)]

# Loaded by every Python that a test starts. An image's name chooses its fault.
FAULTS = """
import importlib.abc, importlib.machinery, os, signal, sys, time

class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "extract.images.decoding":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def patched(module):
            execute(module)
            load = module.load_image

            def faulty(file, *rest):
                time.sleep(4 if file.stem == "slow" else 0.25)
                if file.stem == "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                if file.stem == "bug":
                    raise ZeroDivisionError("a bug")
                return load(file, *rest)

            module.load_image = faulty

        spec.loader.exec_module = patched
        return spec

sys.meta_path.insert(0, Finder())
"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    make_images(folder / "images", IMAGES)
    options = {"views": ["grid"], "workers": 0, "device": "cpu", "settings": SETTINGS}
    extract_features(folder / "images", folder / "store", **options)
    return folder


@pytest.fixture
def env(tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults" / "sitecustomize.py").write_text(FAULTS)
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0123456789abcdef" * 4}
    return {"PYTHONPATH": str(tmp_path / "faults"), **token}


def extraction(images, folder, *options, env=None, prefix=CLI):
    return Process([*prefix, "extract", images, "--out", "store", *OPTIONS, *options], folder, env)


def shards(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("store/grid/*.lmdb")}


def workers(processes):
    return [p for p in processes if p.is_running() and "RayWorker" in " ".join(p.cmdline()[:1])]


def assert_same_and_tidy(folder, undisturbed):
    ours, theirs = FeatureStore(folder / "store"), FeatureStore(undisturbed / "store")
    assert list(ours) == list(theirs)
    for key in theirs:
        np.testing.assert_allclose(ours[key].grid, theirs[key].grid, atol=1e-5)
    others = {path.name for path in (folder / "store").rglob("*") if path.suffix != ".lmdb"}
    assert others - {".lock"} == {"store.json", "grid", "ledger.txt"}

    assert verify_store(folder / "store").records == IMAGES  # so none was stored twice


@pytest.mark.slow
def test_a_local_ray_stays_on_loopback_and_ignores_a_users_extract_py(undisturbed, tmp_path):
    (tmp_path / "extract.py").write_text("raise SystemExit('the wrong extract')")
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=bind,connect,sendto"]
    installed = [*loopback_namespace(), *trace, f"{sys.exec_prefix}/bin/captioner"]
    with extraction(undisturbed / "images", tmp_path, "--workers", 2, prefix=installed) as run:
        assert "60 extracted" in run.finish()
        wait_for(lambda: not run.family())
    calls = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in calls
    assert_same_and_tidy(tmp_path, undisturbed)


@pytest.mark.slow
def test_killing_the_driver_stopping_it_and_killing_a_worker(undisturbed, tmp_path, env):
    generator, images = random.Random(0), undisturbed / "images"
    committed = {}
    for stop in (signal.SIGKILL, signal.SIGTERM):
        with extraction(images, tmp_path, "--workers", 2, env=env) as run:
            run.until(lambda: len(shards(tmp_path)) > len(committed))  # noqa: B023
            time.sleep(generator.uniform(0, 0.8))
            run.popen.send_signal(stop)
            if stop == signal.SIGTERM:
                output = run.finish(status=130)
                assert output.endswith("Error: interrupted\n") and "SIGTERM" not in output
                assert not run.family()
            wait_for(lambda: not run.family(), LINGERING_SECONDS)
        assert committed.items() < shards(tmp_path).items()
        committed = shards(tmp_path)
    with extraction(images, tmp_path, "--workers", 1, env=env) as run:
        run.until(lambda: len(shards(tmp_path)) > len(committed))
        time.sleep(generator.uniform(0, 0.8))
        workers(run.family())[0].kill()
        assert "a worker died" in run.finish()
        wait_for(lambda: not run.family())
    assert committed.items() < shards(tmp_path).items()
    assert_same_and_tidy(tmp_path, undisturbed)


@pytest.mark.slow
def test_an_image_that_crashes_its_worker_is_isolated_and_a_stall_is_reported(tmp_path, env):
    paths = make_images(tmp_path / "images", 3)
    paths[1].rename(paths[1].with_stem("crash"))
    paths[2].rename(paths[2].with_stem("slow"))
    impatient = """
from pipelines.cluster.ray_session import loopback_only
with loopback_only():
    from pipelines.cluster import ray_pool
from pipelines.commands import main
ray_pool.STALL_SECONDS = 1.5
main()
"""
    prefix = [sys.executable, "-c", impatient]
    with extraction("images", tmp_path, "--workers", 1, env=env, prefix=prefix) as run:
        output = run.finish(status=3)
    assert re.search(r"Skipped .*crash\.png: it crashes its worker", output)
    assert re.search(r"stalled\?.*slow\.png is not finished", output)
    assert list(FeatureStore(tmp_path / "store")) == ["000.png", "slow.png"]


@pytest.mark.slow
def test_a_two_node_cluster(undisturbed, tmp_path, env):
    images = undisturbed / "images"
    with Process([sys.executable, "-c", CLUSTER], tmp_path, env) as cluster:
        cluster.until((tmp_path / "cluster").exists)
        address, raylet = (tmp_path / "cluster").read_text().split()

        with extraction(images, tmp_path, "--address", address, "--workers", 3, env=env) as run:
            assert "3 workers can never be scheduled: Ray has 2 CPUs" in run.finish(status=1)

        make_images(tmp_path / "buggy" / "images", 1)[0].rename(tmp_path / "buggy/images/bug.png")
        with extraction("images", tmp_path / "buggy", "--address", address, env=env) as run:
            assert "a worker failed: ZeroDivisionError('a bug')" in run.finish(status=1)

        with extraction(images, tmp_path, "--address", address, env=env) as run:
            node = psutil.Process(int(raylet))
            run.until(lambda: shards(tmp_path) and len(workers(cluster.family())) == 2)
            time.sleep(random.Random(0).uniform(0, 0.8))
            assert workers(node.children(recursive=True))
            committed = shards(tmp_path)
            for process in [node, *node.children(recursive=True)]:
                process.kill()
            assert "60 extracted" in run.finish()
        assert committed.items() < shards(tmp_path).items()
        wait_for(lambda: not workers(cluster.family()))
    assert_same_and_tidy(tmp_path, undisturbed)


@pytest.mark.parametrize("unseen", ["images/000.png", "store/grid"])
def test_a_worker_that_cannot_see_the_images_or_the_store_says_so(tmp_path, monkeypatch, unseen):
    with loopback_only(joining=True):
        from pipelines.cluster.ray_pool import RayWorker

    def start_elsewhere(setup, needed, written, _):
        (tmp_path / unseen).rename(tmp_path / "gone")
        RayWorker().start(setup, pool.share, needed, written, False)

    pool = SimpleNamespace(share=Allocation(1, 1, 0), start=start_elsewhere)
    monkeypatch.setattr(Placement, "pool", lambda *_, **__: nullcontext(pool))
    monkeypatch.setattr(Placement, "uses_ray", lambda _: True)
    images = make_images(tmp_path / "images", 1)
    with pytest.raises(ExtractError, match=f"{unseen}: not visible on"):
        extract_features(images, tmp_path / "store", views="grid", settings=SETTINGS, device="cpu")


def test_an_address_where_nothing_answers_is_an_error_at_once(undisturbed, tmp_path):
    command = ["extract", undisturbed / "images", "--out", tmp_path, *OPTIONS, "--address"]
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # held, and not listening
        assert "no Ray cluster answers" in error_of(*command, f"127.0.0.1:{ours.getsockname()[1]}")
    assert "write HOST:PORT" in error_of(*command, "head", status=2)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_two_workers_share_a_gpu(undisturbed, tmp_path):
    options = ["--device", "cuda", "--gpus-per-worker", 0.5, "--json"]
    with extraction(undisturbed / "images", tmp_path, *options) as run:
        assert json.loads(run.finish().splitlines()[-1])["extracted"] == IMAGES
    ours, theirs = FeatureStore(tmp_path / "store"), FeatureStore(undisturbed / "store")
    np.testing.assert_allclose(ours["007.png"].grid, theirs["007.png"].grid, atol=1e-3)
