"""Tiny stores and runs, made in a second or two with no downloads."""

import itertools
import json

import numpy as np
from PIL import Image

from captioner.training.job import train
from captioner.training.setup.dataset import TrainingSet
from captioner.training.setup.request import resolve_request
from extract.store import StoreWriter, ViewInfo, ViewRecord

COLOURS = ("red", "green", "blue")
ANIMALS = ("dog", "cat", "bird", "horse")
WIDTH = 12

# The smallest real extractors: seeded, so nothing is downloaded.
GRID_SETTINGS = {"grid.backbone": "test_resnet", "grid.weights": "random", "grid.size": 64}
EXTRACT_SETTINGS = {
    **GRID_SETTINGS,
    "regions.weights": "random",
    "regions.min_size": 64,
    "regions.max_size": 96,
    "regions.max_boxes": 12,
}


def as_options(settings):
    return [text for key, value in settings.items() for text in ("--set", f"{key}={value}")]


def make_data(folder, images=36, identity=None):
    """A store whose features spell out each caption, and its caption file."""
    generator = np.random.default_rng(0)
    rows, records = [], {"grid": [], "regions": []}
    pairs = itertools.cycle(itertools.product(range(len(COLOURS)), range(len(ANIMALS))))
    for number, (colour, animal) in zip(range(images), pairs, strict=False):
        key = f"{number:03d}.jpg"
        for view, count in {"grid": 49, "regions": 2 + number % 4}.items():
            features = generator.normal(0, 0.1, (count, WIDTH))
            features[:, [colour, len(COLOURS) + animal]] += 2
            boxes = np.tile([4, 4, 40, 30], (count, 1)) + np.arange(count)[:, None]
            side = {"boxes": boxes, "scores": np.ones(count)} if view == "regions" else {}
            records[view].append(ViewRecord(key, features, **side, width=64, height=48))
        split = ("train", "train", "train", "train", "val", "test")[number * 6 // images]
        thing = f"a {COLOURS[colour]} {ANIMALS[animal]}"
        for caption in [f"{thing} runs", f"{thing} runs on the grass"][: 1 + number % 2]:
            rows.append({"image": key, "caption": caption, "split": split})
    with StoreWriter(folder / "features") as writer:
        for view, made in records.items():
            writer.ensure_view(view, ViewInfo(WIDTH, "float16", identity or {"imported": "test"}))
            writer.add_shard(view, made)
    (folder / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "features", folder / "captions.jsonl"


def with_captions(data, describe):
    """`make_data`'s store and file, with one caption an image: `describe(colour, animal)`."""
    rows = {row["image"]: row for row in map(json.loads, data[1].read_text("utf-8").splitlines())}
    things = itertools.cycle(itertools.product(COLOURS, ANIMALS))
    lines = [
        json.dumps(row | {"caption": describe(*thing)}, ensure_ascii=False) + "\n"
        for row, thing in zip(rows.values(), things, strict=False)
    ]
    data[1].write_text("".join(lines), "utf-8")
    return data


def tiny_settings(model="bitmulv", **changes):
    """For `size="small"`. Write dotted keys with `__`, as in `xe__epochs=3`."""
    settings = {
        "model.width": 32,
        "model.grid_dropout": 0,
        "data.min_word_count": 1,
        "xe.epochs": 2,
        "xe.batch_size": 8,
        "xe.learning_rate": 1e-2,
        "scst.batch_size": 8,
        "scst.validations_per_epoch": 2,
        "decode.max_words": 8,
        "runtime.precision": "float32",
    }
    if model in ("bitmulv", "transformer"):
        settings["model.decoder_layers"] = 1
    if model == "prefix":
        del settings["data.min_word_count"]
    if model == "rfnet":
        settings["model.views"] = "both"
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def side_files(captions, model, semantic=False):
    """The options of `train` that give a model its graphs or relations, with a line a caption."""
    if model != "sgae" and not (model == "gcn-lstm" and semantic):
        return {}
    name, lines = "graphs" if model == "sgae" else "relations", []
    for row in map(json.loads, captions.read_text("utf-8").splitlines()):
        _, colour, animal, *_ = row["caption"].split()
        graph = {"attributes": [[animal, colour]], "relations": [[animal, "run on", "grass"]]}
        edges = {"relations": [{"subject": 0, "predicate": "near", "object": 1}]}
        lines.append(json.dumps({"image": row["image"], **(graph if model == "sgae" else edges)}))
    (path := captions.with_name(f"{name}.jsonl")).write_text("\n".join(lines))
    return {name: path}


def train_tiny(features, captions, out, model="bitmulv", *, options=None, **changes):
    settings = tiny_settings(model, **changes)
    options = {"device": "cpu", **(options or side_files(captions, model))}
    return train(features, captions, out, model=model, size="small", settings=settings, **options)


def dataset_of(run):
    """What the run at hand was trained on."""
    record = run.record
    options = {"model": record.model, "size": record.size}
    return TrainingSet(resolve_request(run.path, record.inputs, record.columns, **options))


def make_run(folder, model="bitmulv", **changes):
    """A trained run at folder/run, with its store and captions beside it."""
    train_tiny(*make_data(folder), folder / "run", model, **changes)
    return folder / "run"


def make_images(folder, count=12):
    """Small photographs of noise, of several sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03d}.png" for number in range(count)]
    for number, path in enumerate(paths):
        pixels = np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((64 + 16 * (number % 2), 48)).save(path)
    return paths


def make_image_run(folder, model="bitmulv", views=("grid",), **changes):
    """A run that can caption raw images: folder/run, /images, /features and /captions.jsonl."""
    from pipelines.extraction import extract_features

    paths = make_images(folder / "images")
    store, captions = folder / "features", folder / "captions.jsonl"
    second = {key.replace("grid", "second"): value for key, value in GRID_SETTINGS.items()}
    settings = EXTRACT_SETTINGS | (second | {"second.size": 96} if "second" in views else {})
    options = {"preset": "light", "settings": settings, "workers": 0, "device": "cpu"}
    extract_features(folder / "images", store, views=views, **options)
    rows = [
        {
            "image": path.name,
            "caption": f"a {COLOURS[n % 3]} {ANIMALS[n % 4]} runs",
            "split": "train" if n < 8 else "val" if n < 10 else "test",
        }
        for n, path in enumerate(paths)
    ]
    captions.write_text("".join(json.dumps(row) + "\n" for row in rows))
    changes["model__views"] = "both" if set(views) == {"grid", "regions"} else ",".join(views)
    train_tiny(store, captions, folder / "run", model, **changes)
    return folder / "run"
