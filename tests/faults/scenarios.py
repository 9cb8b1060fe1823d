"""The commands that write, each on tiny data, and what a reader sees of their output."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np

from captioner import Captioner
from captioner.runs import Run
from captioner.runs.tensors import read_tensors
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord
from extract.store.upkeep import verify_store
from tests.support import tiny
from tests.support.commands import run_command


@dataclass(frozen=True)
class Scenario:
    prepare: Callable[[], object]  # fills the current folder
    command: str  # changes `out` there
    observe: Callable[[], dict]  # what has been committed; it raises if any of that is damaged
    checkpoints: bool = False  # whether an item may have values other than its first and last
    finished: Callable[[], object] = lambda: None  # more that must be the same in the end


def store_records():
    if not Path("out/store.json").exists():
        return {}
    assert verify_store("out").damage == {}
    store = FeatureStore("out")
    records = {(v, key): store.read_view(key, v) for v in store.views for key in store.entries(v)}
    # Each course works on a copy, whose files have stamps of their own.
    return {
        k: replace(r, origin=r.origin and r.origin._replace(stamp=0)) for k, r in records.items()
    }


def sound_records():
    store = FeatureStore("out")
    return {key: store.read_view(key, "regions") for key in store if key != "1"}


def exported():
    out = Path("out")
    if out.is_dir():
        return {"out": {path: _arrays(path) for path in out.glob("*/*")}}
    if out.exists() and h5py.is_hdf5(out):
        with h5py.File(out) as file:
            return {"out": {name: array[()].tolist() for name, array in file.items()}}
    return {"out": out.read_bytes()} if out.exists() else {}


def _arrays(path):
    if path.suffix == ".npy":
        return np.load(path).tolist()
    with np.load(path) as archive:
        return {name: array.tolist() for name, array in archive.items()}


def run_tensors(run=Path("out")):
    if (run / "run.json").exists():
        Run(run).log()
    return {
        path.name: {
            name: hashlib.sha256(tensor.numpy().tobytes()).digest()
            for name, tensor in read_tensors(path)[0].items()
        }
        for path in run.glob("*.safetensors")
    }


def run_log():
    entries = map(json.loads, Path("out/log.jsonl").read_text().splitlines())
    log = [{key: value for key, value in e.items() if "second" not in key} for e in entries]
    return log, Run("out").stages()


def captions_written():
    paths = [*Path().glob("out.csv"), *Path("out").glob("*.txt")]
    return {path.name: path.read_bytes() for path in paths}


def bundled_files():
    if not Path("out").exists():
        return {}
    return {"out": Captioner.load("out", device="cpu").caption("images/000.png").text}


def study_results():
    """Of the tables, the Markdown: the CSV has minutes to many places."""
    tables = {path.name: path.read_bytes() for path in Path("out").glob("**/*.md")}
    runs = {run.name: run_tensors(run) for run in Path("out/runs").glob("*/*") if run.is_dir()}
    return tables | {(run, name): file for run in runs for name, file in runs[run].items()}


def _images():
    tiny.make_images(Path("images"), 4)


def _changed_images():
    _images()
    run_command(*EXTRACT.split())
    for name in ("000.png", "004.png"):
        shutil.copy("images/003.png", Path("images", name))


def _features():
    tiny.make_data(Path(), images=3)


def _published():
    _features()
    run_command("export", "features", "--format", "hdf5", "--out", "published.h5")


def _superseded():
    """Shards that are superseded wholly, in part, and not at all."""
    for value, shards in enumerate([["01", "23", "45"], ["012", "4"], ["0"]]):
        with StoreWriter(Path("out")) as writer:
            writer.ensure_view("regions", ViewInfo(2048, "float16", {}))
            for keys in shards:
                records = [
                    ViewRecord(key, np.full((1, 2048), value + int(key) / 8)) for key in keys
                ]
                writer.add_shard("regions", records)


def _damaged():
    _superseded()
    store = FeatureStore("out")
    shard = Path("out", store.entries("regions")["1"].shard)
    shard.write_bytes(shard.read_bytes().replace(store["1"].regions.tobytes(), bytes(4096)))


def _image_run():
    tiny.make_image_run(Path(), "att2in", xe__epochs=1)


def _photographs():
    _image_run()
    tiny.make_images(Path("out"), 3)


def _corrected():
    """A finished job, with a correction in its file and a new picture to do."""
    _photographs()
    run_command(*CAPTION.split())
    heading, first, *rest = Path("out.csv").read_text().splitlines(keepends=True)
    first = first.replace('","', '","corrected: ', 1)
    Path("out.csv").write_text("".join([heading, first, *rest]))
    shutil.copy("images/005.png", "out")


def _plan():
    tiny.make_data(Path(), images=12)
    settings = tiny.tiny_settings("att2in", model__width=8, xe__epochs=1)
    table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
    Path("plan.toml").write_text(
        'seeds = [0]\ninputs = { features = "features", captions = "captions.jsonl" }\n'
        f'rows.att2in = {{ size = "small", settings = {{ {table} }} }}\n'
    )


def _options(settings):
    return " ".join(tiny.as_options(settings))


EXTRACT = "extract images --out out --views grid --workers 0 --device cpu " + _options(
    tiny.GRID_SETTINGS | {"store.shard_size": 2, "batch_size": 1}
)
TRAIN = "train --captions captions.jsonl --out out --size small --device cpu " + _options(
    tiny.tiny_settings(model__width=8, model__heads=1, xe__batch_size=4, scst__batch_size=4)
    | {"scst.epochs": 1, "scst.samples": 2, "runtime.save_seconds": 0, "runtime.log_steps": 1}
)
CAPTION = "caption out --run run --out out.csv --sidecar --device cpu"
SCENARIOS = {
    "extract": Scenario(_images, EXTRACT, store_records),
    "extract-changes": Scenario(_changed_images, EXTRACT, store_records),
    "import": Scenario(
        _published, "import published.h5 --out out --set store.shard_size=2", store_records
    ),
    **{
        f"export-{name}": Scenario(
            _features, f"export features --format {name} --out out", exported
        )
        for name in ("tsv", "npz", "hdf5")
    },
    "compact": Scenario(
        _superseded, "compact out", store_records, finished=lambda: verify_store("out")
    ),
    "repair": Scenario(_damaged, "verify out --repair", sound_records, finished=store_records),
    "train": Scenario(
        lambda: tiny.make_data(Path(), images=12), TRAIN, run_tensors, True, finished=run_log
    ),
    "caption": Scenario(_photographs, CAPTION, captions_written),
    "caption-again": Scenario(_corrected, CAPTION, captions_written),
    "bundle": Scenario(_image_run, "bundle --run run --out out", bundled_files),
    "study": Scenario(
        _plan, "study plan.toml --out out --jobs 1 --device cpu", study_results, True
    ),
}
