"""How opening, resuming and reading grow with a store: `python -m benchmarks.store_scale`.

Each store has its own process, with the usual limit of 1,024 open files. The two are timed in turn,
the small one ten times over, so that a machine's changing speed affects both alike.
Linux only, since memory is read from /proc.
"""

import functools
import multiprocessing
import re
import resource
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np

from extract.images.finding import find_images
from extract.jobs.planning import plan_extraction
from extract.store import VIEWS, FeatureStore, Origin, StoreWriter, ViewInfo, ViewRecord
from extract.store.origins import version_of

WIDTH = 32
ROWS = {"grid": 49, "regions": 36}
ROUNDS = 3


def build(folder: Path, images: int, shard_size: int) -> None:
    """Empty image files stand in for photographs: resuming looks only at their stamps."""
    (folder / "images").mkdir(parents=True)
    origins = []
    for number in range(images):
        path = folder / "images" / f"{number:07d}.jpg"
        path.touch()
        origins.append(Origin(0, path.name, *version_of(path)))
    generator = np.random.default_rng(0)
    with StoreWriter(folder / "store") as writer:
        writer.set_sources([(folder / "images").resolve()])
        for view, rows in ROWS.items():
            writer.ensure_view(view, ViewInfo(WIDTH, "float16", {"imported": "synthetic"}))
            features = generator.random((rows, WIDTH)).astype(np.float16)
            for start in range(0, images, shard_size):
                part = origins[start : start + shard_size]
                writer.add_shard(view, (ViewRecord(o.path, features, origin=o) for o in part))


@functools.cache
def _opened(folder: Path) -> tuple[FeatureStore, list[str], float]:
    """The store, its keys shuffled, and the memory in use before anything is read."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))
    store = FeatureStore(folder / "store")
    keys = list(store)
    np.random.default_rng(0).shuffle(keys)
    return store, keys, _private_megabytes()


def cpu_seconds(folder: Path, work: str, times: int) -> float:
    """The mean over `times` runs."""
    store, keys, _ = _opened(folder)
    start = time.process_time()
    for _ in range(times):
        if work == "epoch":
            for key in keys:
                store[key]
        elif work == "open":
            FeatureStore(store.path)
        else:
            with StoreWriter(store.path):
                found = find_images([folder / "images"])
                assert not any(
                    plan_extraction(FeatureStore(store.path), found, VIEWS).todo.values()
                )
    return (time.process_time() - start) / times


def footprint(folder: Path) -> dict[str, float]:
    """After an epoch."""
    _, keys, before = _opened(folder)
    cpu_seconds(folder, "epoch", 1)
    return {
        "open files": len(list(Path("/proc/self/fd").iterdir())),
        "MB read": len(keys) * sum(ROWS.values()) * WIDTH * 2 / 1e6,
        "MB gained": _private_megabytes() - before,
    }


def _private_megabytes() -> float:
    """Files' pages are left out: they are a cache, which the system takes back at will."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


@click.command(help=__doc__)
@click.option("--images", type=click.IntRange(1000), default=120_000, show_default=True)
def main(images: int) -> None:
    from extract.spec import ExtractorSpec
    from pipelines.extraction.estimates import shard_size

    spec = ExtractorSpec.resolve(["regions"], {"regions.weights": "random"})
    small = images // 10
    cases = [(n, shard_size(spec, "regions", n, 1, gpu=True)) for n in (small, images)]
    with ExitStack() as stack:
        root, stores = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number, (count, size) in enumerate([*cases, (small, 8)]):
            build(folder := root / str(number), count, size)
            process = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
            stores.append((process, folder))
            used = ", ".join(f"{k} {v:.4g}" for k, v in process.apply(footprint, [folder]).items())
            click.echo(f"{count:,} images in {2 * -(-count // size):,} shards: {used}")
        for work in ("open", "resume", "epoch"):
            rounds = [
                [
                    process.apply(cpu_seconds, [folder, work, times])
                    for (process, folder), times in zip(stores, (10, 1), strict=False)
                ]
                for _ in range(ROUNDS)
            ]
            seconds, ratios = np.median(rounds, 0), sorted(b / a for a, b in rounds)
            click.echo(
                f"{work}: {seconds[0]:.2f} s and {seconds[1]:.2f} s, "
                f"x{np.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            )


if __name__ == "__main__":
    main()
