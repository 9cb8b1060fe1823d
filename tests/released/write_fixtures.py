"""Write `fixtures/` and `expected/` with a released commit. They are never rewritten after that.

Copy this folder into a checkout of that commit, and run there, naming a new folder whose path may
be published (runs and stores record it):  python -m tests.released.write_fixtures /data/release
"""

import importlib
import json
import os
import pkgutil
import re
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from captioner.settings import flatten, with_changes

import pipelines
from captioner.recipes import load_recipe, model_names
from captioner.training import loop, self_critical
from extract.formats import ImportSettings
from extract.settings import PRESETS
from tests.released import observations as observe, surface
from tests.released.observations import HERE
from tests.support import tiny

DOCS = HERE.parents[1] / "docs"
SMALL_REGIONS = {"regions.weights": "random", "regions.min_size": 64, "regions.max_size": 96}
SMALL_REGIONS |= {"regions.min_boxes": 2, "regions.max_boxes": 2}
STORES = {  # the images' folder, the view, the preset and its changes
    "extracted": ("images", "grid", "paper", tiny.GRID_SETTINGS),
    "detr": ("one-image", "regions", "light", SMALL_REGIONS),
    "visual-genome": ("one-image", "regions", "paper", SMALL_REGIONS | {"regions.proposals": 8}),
}


def main(work):
    work.mkdir(parents=True)
    os.chdir(work)
    write_manuals_model()
    write_stores()
    runs = write_runs()
    observe.run_json("evaluate --run runs/bitmulv --split test --out released-results.json")
    observe.run_json("frequencies captions.jsonl --split train --out frequencies.json")
    left_out = shutil.ignore_patterns(".lock", "tensorboard", "*.scores.json")
    shutil.copytree(work, HERE / "fixtures", ignore=left_out)
    os.chdir(work.parent)
    shutil.rmtree(work)  # What follows must hold for fixtures that have moved.

    def observed(function, *arguments):
        shutil.rmtree(moved := work.with_name("moved"), ignore_errors=True)
        os.chdir(shutil.copytree(HERE / "fixtures", moved))
        return function(*arguments)

    names = {name: surface.describe(surface.find(name)) for name in public_names()}
    save("names", names)
    save("commands", surface.commands())
    save("json_keys", observed(observe.json_keys))
    save("stores", {name: observed(store_facts, name) for name in ["imported", *STORES]})
    save("runs", {name: observed(run_facts, name, options) for name, options in runs.items()})
    pairs = [(model, size) for model in model_names() for size in ("paper", "small")]
    save("curves", {f"{model}-{size}": observed(curve, model, size) for model, size in pairs})
    mine = {"model": "mine", "size": "small", "settings": settings_for("mine", xe__epochs=2)}
    others = {
        "routes": observed(observe.routes),
        "captions": observed(observe.captions, "runs/photos"),
        "stored_frequency_scores": observed(observe.stored_frequency_scores),
        "import_settings": flatten(ImportSettings()),
        "manuals_model": [mine, observed(observe.with_the_manuals_model, mine)],
    }
    save("others", others)
    shutil.rmtree(work.with_name("moved"))


def save(name, content):
    """A line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    (HERE / "expected").mkdir(exist_ok=True)
    (HERE / "expected" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def public_names():
    names = set()
    for package in surface.PACKAGES:
        for file in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
            if "\n__all__ = " in file.read_text():
                parts = file.relative_to(HERE.parents[1]).with_suffix("").parts
                module = ".".join(parts).removesuffix(".__init__")
                names |= {f"{module}:{name}" for name in pkgutil.resolve_name(module).__all__}
    for page in DOCS.glob("*.md"):
        for module, imported in re.findall(r"^from (\S+) import (.+)", page.read_text(), re.M):
            if module.startswith(surface.PACKAGES):
                names |= {f"{module}:{name}" for name in imported.split(", ")}
    return sorted(names)


def write_manuals_model():
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (DOCS / "models.md").read_text(), re.S)
    (HERE / "manual").mkdir(exist_ok=True)
    for name, text in zip(("mine.py.txt", "mine.toml"), blocks, strict=True):
        (HERE / "manual" / name).write_text(text)


def write_stores():
    *images, new = tiny.make_images(Path("images"), 9)
    new.rename("new.png")
    Path("one-image").mkdir()
    shutil.copy(images[0], "one-image")
    for name, (folder, view, preset, changes) in STORES.items():
        options = {"preset": preset, "settings": changes, "workers": 0, "device": "cpu"}
        pipelines.extract_features(folder, name, views=[view], **options)
    splits = ["train"] * 4 + ["val", "val", "test", "test"]
    rows = [
        {"image": path.name, "caption": f"a {tiny.ANIMALS[n % 4]} runs", "split": splits[n]}
        for n, path in enumerate(images)
    ]
    Path("photos.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tiny.make_data(Path())
    observe.run_json("export features --format hdf5 --out published.h5")
    observe.run_json("import published.h5 --out imported")
    shutil.rmtree("features")


def settings_for(model, **changes):
    """Five steps an epoch, with the recipe's dropout left on."""
    settings = {"model.width": 12, "data.min_word_count": 1, "scst.epochs": 0}
    settings |= {"xe.batch_size": 5, "xe.learning_rate": 0.02, "xe.warmup_steps": 2}
    settings |= {"runtime.precision": "float32", "runtime.log_steps": 1}
    if model != "mine":
        sizes = {"heads": 2, "encoder_layers": 1, "decoder_layers": 1}
        sizes |= {"attention_width": 8, "inner_width": 16}
        known = vars(load_recipe(model, "small").settings.model)
        settings |= {f"model.{key}": value for key, value in sizes.items() if key in known}
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def write_runs():
    """Every model stopped mid-epoch in cross-entropy, two in the next stage, and a finished run."""
    plans = {model: (model, "xe", 52, {}) for model in model_names()}
    second = {
        "scst__epochs": 2,
        "scst__batch_size": 5,
        "scst__samples": 3,
        "scst__baseline": "beam",
    }
    second |= {"scst__warmup_steps": 0, "scst__learning_rate": 3e-3}
    plans |= {f"{model}-scst": (model, "scst", 6, second) for model in ("bitmulv", "lbpf")}
    runs = {}
    for name, (model, stage, step, changes) in plans.items():
        settings = settings_for(model, xe__epochs=12, **changes)
        runs[name] = {"model": model, "size": "small", "settings": settings}
        with stopping_at(stage, step), no_sentence_at_the_limit(), suppress(KeyboardInterrupt):
            observe.train(f"runs/{name}", runs[name])
            raise AssertionError(f"{name} was not stopped")
    settings = settings_for("bitmulv", model__views="grid", xe__epochs=20)
    pipelines.train("extracted", "photos.jsonl", "runs/photos", size="small", settings=settings)
    return runs


def stopping_at(stage, step):
    update = loop.StageLoop._update

    def update_then_signal(self, *arguments):
        update(self, *arguments)
        if (self._stage, self._progress.step) == (stage, step):
            signal.raise_signal(signal.SIGTERM)

    return patch.object(loop.StageLoop, "_update", update_then_signal)


@contextmanager
def no_sentence_at_the_limit():
    """The release trained a forced end token as if it were chosen. That is not to be pinned."""
    search = self_critical.search

    def checked(ensemble, settings):
        drawn = search(ensemble, settings)
        assert all(len(h.words) < settings.max_words for image in drawn for h in image)
        return drawn

    with patch.object(self_critical, "search", checked):
        yield


def store_facts(name):
    facts = {"records": observe.records(name)}
    if name in STORES:
        folder, view, preset, changes = STORES[name]
        facts["extend"] = [folder, [view], flatten(with_changes(PRESETS[preset], changes))]
        facts["extended"] = observe.extend(name, *facts["extend"])
    return facts


def run_facts(name, options):
    facts = {"options": options, "evaluation": observe.evaluation(f"runs/{name}")}
    with no_sentence_at_the_limit():
        return facts | {"next_losses": observe.train(f"runs/{name}", options)}


def curve(model, size):
    """Every setting is spelt out, so that this pins their keys, and a recipe may still be tuned."""
    settings = with_changes(load_recipe(model, size).settings, settings_for(model, xe__epochs=2))
    options = {"model": model, "size": size, "settings": flatten(settings)}
    losses = observe.train("run", options)
    assert len(losses) == 10
    return {"options": options, "losses": losses, "weights": observe.weight_shapes("run")}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
