"""How opening, resuming and reading grow with a store: `python -m benchmarks.store_scale`.

Each store is measured in a fresh process, in CPU time, with the usual limit of 1,024 open files.
Linux only, since memory is read from /proc.
"""

import multiprocessing
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from extract.images import find_images
from extract.planning import plan_extraction
from extract.store import VIEWS, FeatureStore, Origin, StoreWriter, ViewInfo, ViewRecord

WIDTH = 32
ROWS = {"grid": 49, "regions": 36}
REPEATS = 3


def build(folder: Path, images: int, shard_size: int) -> None:
    """Empty image files stand in for photographs: resuming looks only at their size and time."""
    (folder / "images").mkdir(parents=True)
    origins = []
    for number in range(images):
        path = folder / "images" / f"{number:07d}.jpg"
        path.touch()
        origins.append(Origin(0, path.name, 0, path.stat().st_mtime_ns, ""))
    generator = np.random.default_rng(0)
    with StoreWriter(folder / "store") as writer:
        writer.set_sources([(folder / "images").resolve()])
        for view, rows in ROWS.items():
            writer.ensure_view(view, ViewInfo(WIDTH, "float16", {"imported": "synthetic"}))
            features = generator.random((rows, WIDTH)).astype(np.float16)
            for start in range(0, images, shard_size):
                part = origins[start : start + shard_size]
                writer.add_shard(view, (ViewRecord(o.path, features, origin=o) for o in part))


def measure(folder: Path) -> dict[str, float]:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))
    store = FeatureStore(folder / "store")
    keys = list(store)
    np.random.default_rng(0).shuffle(keys)

    def resume() -> None:
        with StoreWriter(store.path):
            plan = plan_extraction(
                FeatureStore(store.path), find_images([folder / "images"]), VIEWS
            )
        assert not any(plan.todo.values())

    def read_epoch() -> None:
        for key in keys:
            store[key]

    before = _private_megabytes()
    read = _cpu_seconds(read_epoch)
    growth = _private_megabytes() - before
    return {
        "open s": _cpu_seconds(lambda: FeatureStore(store.path)),
        "resume s": _cpu_seconds(resume),
        "epoch s": read,
        "open files": len(list(Path("/proc/self/fd").iterdir())),
        "MB read": len(keys) * sum(ROWS.values()) * WIDTH * 2 / 1e6,
        "MB gained": growth,
    }


def _cpu_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def _private_megabytes() -> float:
    """Mapped shards are left out: they are page cache, which the system takes back at will."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


@click.command(help=__doc__)
@click.option("--images", type=click.IntRange(1000), default=120_000, show_default=True)
def main(images: int) -> None:
    from extract.extractor import ExtractorSpec
    from extract.settings import preset
    from pipelines.extraction.estimates import shard_size

    spec = ExtractorSpec(preset("paper"), {})
    cases = {
        f"{count:,} images": (count, shard_size(spec, "regions", count, 1, gpu=True))
        for count in (images // 10, images)
    }
    cases[f"{images // 10:,} in shards of 8"] = images // 10, 8
    rows = {}
    for name, (count, size) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder), count, size)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows[name] = {
                    "shards": 2 * -(-count // size),
                    **pool.apply(measure, [Path(folder)]),
                }
    small, large, _ = rows.values()
    click.echo(f"{'':24}" + "".join(f"{column:>12}" for column in small))
    for name, row in rows.items():
        click.echo(f"{name:24}" + "".join(f"{value:12.4g}" for value in row.values()))
    ratios = (f"{key} x{large[key] / small[key]:.1f}" for key in ("open s", "resume s", "epoch s"))
    click.echo(f"For 10 times the images: {', '.join(ratios)}")


if __name__ == "__main__":
    main()
