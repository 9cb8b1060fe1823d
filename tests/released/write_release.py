"""Pin a release: write its folder here, with that commit's own code. It is never rewritten.

Copy this folder into a checkout of the commit, and run there:

    python -m tests.released.write_release COMMIT /tmp/released/work

Runs, stores and journals record paths, so the new folder `work` must have one that may be
published. Afterwards, run the tests with ATEN_CPU_CAPABILITY=default too: a case in which two
captions all but tie may fail there, as it would on other CPUs.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import SiglipImageProcessor, SiglipVisionConfig, SiglipVisionModel

import captioner
from extract.store import StoreWriter, ViewInfo, ViewRecord
from tests.released import documented, observations as observe, surface

THINGS = [*itertools.product(("red", "green", "blue"), ("dog", "cat", "bird", "horse"))]
SPLITS = ["train"] * 12 + ["val"] * 3 + ["test"] * 3

ATTENTION = {"model.attention_width": 8}
LAYERS = {"model.heads": 2, "model.encoder_layers": 1, "model.decoder_layers": 1}
RECIPES = {  # and what makes each tiny, besides its width
    **dict.fromkeys(["updown", "lb", "pf", "lbpf", "att2in", "att2all", "gcn-lstm"], ATTENTION),
    "aoanet": {"model.heads": 2, "model.encoder_layers": 1},
    "arnet": ATTENTION | {"pretrain.captioner.epochs": 1, "pretrain.captioner.batch_size": 4},
    "bitmulv": LAYERS,
    "lstm-a": {"model.common_words": 8}
    | {"pretrain.attributes.epochs": 1, "pretrain.attributes.batch_size": 4},
    "m2": LAYERS | {"model.encoder_layers": 2, "model.inner_width": 8, "model.memories": 2},
    "rfnet": ATTENTION
    | {"model.views": ["grid", "scene"], "model.review_steps": 2, "model.common_words": 8},
    "sgae": ATTENTION
    | {"model.dictionary_size": 6}
    | {f"pretrain.{stage}.epochs": 1 for stage in ("sentences", "dictionary")}
    | {f"pretrain.{stage}.batch_size": 4 for stage in ("sentences", "dictionary")},
    "transformer": LAYERS | {"model.inner_width": 8},
    "mine.py": {},
    "self_attention.py": ATTENTION,
    "glimpse.py": ATTENTION | {"model.views": ["regions", "scene"]},
}
SUBWORDS = {"data.codec": "subwords", "data.subwords": 60, "decode.max_words": 12}
VARIANTS = {  # a recipe, further options of `train`, and further settings
    "transformer-subwords": ("transformer", {"captions": "cased.jsonl"}, SUBWORDS),
    "bitmulv-subwords": ("bitmulv", {"captions": "cased.jsonl", "size": "own"}, SUBWORDS),
    "updown-text": ("updown", {"text": "text.txt"}, {"xe.text_ratio": 0.5, "scst.text_ratio": 0.3}),
    "gcn-lstm-semantic": (
        "gcn-lstm",
        {"relations": "relations.jsonl"},
        {"model.graph": "semantic"},
    ),
    "bitmulv-glove": (
        "bitmulv",
        {"glove": "glove.txt"},
        {"model.views": ["scene", "scene:pooled"]},
    ),
    "bitmulv-predict-forward": ("bitmulv", {}, {"model.predict_forward": True}),
    "transformer-predict-forward": ("transformer", {}, {"model.predict_forward": True}),
    "lbpf-scheduled-sampling": (
        "lbpf",
        {},
        {"xe.sampling_increase": 0.25, "xe.sampling_epochs": 1, "xe.accumulation": 2},
    ),
}
STOPPED = {  # runs that are cut off, at a stage and a step
    "updown": ("xe", 55),
    "updown-text": ("xe", 91),
    "bitmulv": ("scst", 1),
    "lbpf": ("scst", 1),
    "transformer-subwords": ("scst", 1),
    "gcn-lstm-semantic": ("xe", 55),
    "lstm-a": ("attributes", 1),
    "sgae": ("dictionary", 1),
}
EXTRACTORS = {"siglip.backbone": "backbone", "siglip.side": 2, "siglip.pooled": True}
OUTSIDE_EXTRACTOR = {"colours.extractor": "colours.py", "colours.side": 2}
DECODINGS = {
    "beam": "--n-best 2",
    "greedy": "--set decode.method=greedy",
    "sample": "--set decode.method=sample --set decode.samples=2 --seed 7",
}
PLAN = """\
seeds = [0, 1]
baseline = "first"

[inputs]
features = "features"
captions = "captions.jsonl"

[all]
size = "small"
settings = { model.width = 8, model.attention_width = 4, data.min_word_count = 1, \
runtime.precision = "float32", xe.batch_size = 4, xe.warmup_steps = 2, xe.learning_rate = 0.05 }

[rows]
first = { model = "att2in", settings = { xe.epochs = 12 }, sweep = { decode.beam = [1, 2] } }
tuned = { init = "first", stage = "scst", settings = { xe.epochs = 0, scst.epochs = 1 } }
both = { runs = ["first", "tuned"] }

[claims]
"Self-critical training helps" = [["tuned", "first"]]
"""
STUDY_COLUMNS = ("row", "seeds", "Bleu_4", "ROUGE_L", "CIDEr")
COMMANDS = {
    "bundle": "bundle --run bundles/torch --out new --json",
    "caption": "caption new.png --run bundles/torch --device cpu --n-best 2 --json",
    "caption-coco": "caption new.png --run bundles/torch --device cpu --format coco",
    "caption-jsonl": "caption new.png --run bundles/torch --device cpu --format jsonl"
    " --min-confidence 0.5",
    "caption-out": "caption new.png --run bundles/torch --device cpu --out new.csv --json",
    "compact": "compact features --json",
    "compare": "compare runs/updown runs/lbpf --samples 100 --device cpu --json",
    "evaluate": "evaluate --run runs/lbpf --device cpu --out new.json --per-image each.json --json",
    "export": "export features --format npz --views regions --out new --json",
    "extract": "extract images --out new --views colours --set colours.extractor=colours.py"
    " --workers 0 --device cpu --json",
    "frequencies": "frequencies captions.jsonl --out new.json --json",
    "import": "import published.h5 --out new --json",
    "inspect-captions": "inspect captions.jsonl --json",
    "inspect-captions-list": "inspect captions.jsonl --list",
    "inspect-run": "inspect runs/lbpf --json",
    "inspect-store": "inspect extracted --json",
    "inspect-store-list": "inspect extracted --list",
    "report": "report --run runs/lbpf --device cpu --json",
    "score": "score results.json --captions captions.jsonl --split test --json",
    "study": "study plan.toml --out study --jobs 1 --device cpu --json",
    "sweep": "sweep --run runs/lbpf decode.lookahead=0,0.5 --device cpu --json",
    "train": "train --captions captions.jsonl --out new --model updown --size small --device cpu"
    " --set xe.epochs=1 --set model.width=8 --set data.min_word_count=1 --json",
    "verify": "verify features --json",
}
WRITES = {"evaluate": ["new.json", "new.scores.json", "each.json"]}
JOBS = {
    "run": {
        "out": "jobs/run.jsonl",
        "run": "runs/photos",
        "settings": {"siglip.backbone": "backbone"},
    },
    "torch": {"out": "jobs/torch.csv", "run": "bundles/torch", "settings": {"decode.beam": 2}},
    "onnx": {"out": "jobs/onnx.json", "run": "bundles/onnx"},
}
ALBUMS = {"finished": 4, "stopped": 34}  # images; a job saves its work every 32


def main(release, work):
    sys.argv = ["captioner"]  # A run records its command.
    work.mkdir(parents=True)
    os.chdir(work)
    observe.copy_programs()
    write_data()
    write_runs()
    write_photographs()
    write_photo_runs()
    write_results()
    write_albums()
    keep(work, observe.HERE / release / "fixtures")
    write_pins(release, work.with_name("moved"))


def keep(work, fixtures):
    for path in (observe.HERE / "manual").iterdir():
        Path(path.name.removesuffix(".txt")).unlink()
    left_out = shutil.ignore_patterns("*.lock", "tensorboard", "__pycache__")
    shutil.copytree(work, fixtures, ignore=left_out)
    os.chdir(work.parent)
    shutil.rmtree(work)  # What follows must hold for fixtures that have moved.


def write_pins(release, moved):
    folder = observe.HERE / release

    def observed(function, **given):
        os.chdir(moved.parent)
        shutil.rmtree(moved, ignore_errors=True)
        observe.enter_copy(release, moved, os.chdir)
        return function(**given)

    pins = {}
    for kind, name, given in cases():
        if kind == "curves":
            given = observed(spelt_out, **given)
        found = observed(getattr(observe, kind), **given)
        if kind == "studies":  # Intervals are estimates, whose method may improve.
            found["rows"] = [{key: row[key] for key in STUDY_COLUMNS} for row in found["rows"]]
        if kind == "json_keys":
            found = {name: documented.shown_keys(keys) for name, keys in found.items()}
        pins.setdefault(kind, {})[name] = {"given": given, "found": found}
    (folder / "pins").mkdir()
    for kind, its in pins.items():
        (folder / "pins" / f"{kind}.json").write_text(as_lines(its) + "\n")
    names, commands = as_lines(documented.names()), as_lines(surface.commands())
    (folder / "surface.json").write_text(f'{{"names": {names},\n"commands": {commands}}}\n')
    shutil.rmtree(moved)


def as_lines(content):
    """JSON, with a line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    return "{\n" + ",\n".join(lines) + "\n}"


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data():
    """A store whose features spell out each caption, one of its test split alone, and the text."""
    noise, records = np.random.default_rng(0), {"regions": [], "grid": [], "scene": []}
    rows, graphs, relations = [], [], []
    for number, split in enumerate(SPLITS):
        key, thing = f"{number:03d}.jpg", number * 5 % 12
        (colour, animal), count = THINGS[thing], 2 + number % 3
        clue = 2 * (np.eye(8)[thing // 4] + np.eye(8)[3 + thing % 4])
        corners = noise.uniform(0, 24, (count, 2))
        boxes = np.hstack([corners, corners + noise.uniform(4, 24, (count, 2))])
        for view, length, arrays in [
            ("regions", count, {"boxes": boxes, "scores": noise.random(count)}),
            ("grid", 6, {}),
            ("scene", 4, {"pooled": clue[:7] + noise.random(7)}),
        ]:
            features = np.abs(clue + noise.normal(0, 0.3, (length, 8)))
            records[view].append(ViewRecord(key, features, **arrays, width=64, height=48))
        for ending in ["runs", "sits on the grass"][: 1 + number % 2]:
            rows.append({"image": key, "caption": f"a {colour} {animal} {ending}", "split": split})
        on_grass = [[animal, "sit on", "grass"]] * (number % 2)
        graphs.append({"image": key, "attributes": [[animal, colour]], "relations": on_grass})
        edge = {"subject": 0, "predicate": ("near", "on")[number % 2], "object": 1}
        relations.append({"image": key, "relations": [edge]})
    views = {
        "regions": ViewInfo(8, "float16", {}, kind="regions"),
        "grid": ViewInfo(8, "float16", {}, kind="grid", shape=(2, 3)),
        "scene": ViewInfo(8, "float32", {}, kind="grid", shape=(2, 2), pooled=7),
    }
    for name, first in {"features": 0, "unseen": SPLITS.index("test")}.items():
        with StoreWriter(Path(name)) as store:
            for view, info in views.items():
                store.ensure_view(view, info)
                store.add_shard(view, records[view][first:])
    write_lines("captions.jsonl", rows)
    write_lines("cased.jsonl", [row | {"caption": f"Ä{row['caption'][1:]}, 5 €!"} for row in rows])
    write_lines("all-test.jsonl", [row | {"split": "test"} for row in rows])
    write_lines("graphs.jsonl", graphs[: SPLITS.index("val")])
    write_lines("relations.jsonl", relations)
    groups = [f"the {c} {a} sleeps\none {c} {a} on the grass\n" for c, a in THINGS[::2]]
    Path("text.txt").write_text("\n".join(groups))
    words = sorted({word for row in rows for word in row["caption"].split()})
    vectors = [" ".join([word, *map(str, noise.normal(size=5).round(3))]) for word in words]
    Path("glove.txt").write_text("\n".join(vectors) + "\n")


def write_photographs():
    """Pictures, a tiny SigLIP, and the store that it and the manual's extractor make of them."""
    Path("images").mkdir()
    for number, path in enumerate([*(f"images/{n:03d}.png" for n in range(7)), "new.png"]):
        pixels = np.random.default_rng(number).integers(0, 256, (2, 3, 3), np.uint8)
        Image.fromarray(pixels).resize((24 + 8 * (number % 2), 20)).save(path)
    rows = [
        {"image": f"{n:03d}.png", "caption": "a {} {} runs".format(*THINGS[n * 5 % 12]), "split": s}
        for n, s in enumerate(["train"] * 4 + ["val", "val", "test"])
    ]
    write_lines("photos.jsonl", rows)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
    config = SiglipVisionConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    SiglipVisionModel(config).save_pretrained("backbone")
    SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained("backbone")
    # float32, so that no value is rounded one way here and the other way on another CPU.
    settings = EXTRACTORS | OUTSIDE_EXTRACTOR | {"store.dtype": "float32"}
    options = {"views": ["siglip", "colours"], "workers": 0, "device": "cpu"}
    captioner.extract_features("images", "extracted", settings=settings, **options)


def options_for(case, size="small", epochs=2):
    """Of `train`: three steps an epoch, through both stages, with the recipe's dropout left on."""
    model, options, changes = VARIANTS.get(case, (case, {}, {}))
    settings = {"model.width": 8, "data.min_word_count": 1, "decode.max_words": 8}
    settings |= {"xe.epochs": epochs, "xe.learning_rate": 0.03, "xe.warmup_steps": 2}
    settings |= {"scst.epochs": 1, "scst.learning_rate": 3e-3, "scst.warmup_steps": 0}
    settings |= {"xe.batch_size": 4, "scst.batch_size": 4, "scst.samples": 3}
    settings |= {"xe.validations_per_epoch": 1, "scst.validations_per_epoch": 1}
    settings |= {"runtime.precision": "float32", "runtime.log_steps": 1}
    graphs = {"graphs": "graphs.jsonl"} if model == "sgae" else {}
    settings |= RECIPES[model] | changes
    return {"model": model, "size": size, "settings": settings} | graphs | options


def name_of(case):
    return case.removesuffix(".py")


def train(out, captions="captions.jsonl", features="features", stop=None, **options):
    def stop_there(event):
        if (event.kind, event.stage, event.step) == ("train", *stop):
            signal.raise_signal(signal.SIGTERM)

    callbacks = [stop_there] if stop else []
    with suppress(KeyboardInterrupt):
        captioner.train(features, captions, out, device="cpu", callbacks=callbacks, **options)
        assert not stop, f"{out} was not stopped"
        for state in Path(out).glob("*.state.safetensors"):
            state.unlink()  # as when a run is shared


def write_runs():
    for case in [*RECIPES, *VARIANTS]:
        options = options_for(case, epochs=20)
        options["settings"]["runtime.log_steps"] = 20
        train(f"runs/{name_of(case)}", **options)
    for case, stop in STOPPED.items():
        train(f"stopped/{case}", stop=stop, **stopped_options(case))
    captioner.sweep("runs/pf", {"decode.lookahead": [0.2, 0.8]}, save=True, device="cpu")


def write_photo_runs():
    for name, model, views in [
        ("photos", "bitmulv", ["siglip", "siglip:pooled"]),
        ("photos-lbpf", "lbpf", "siglip"),
        ("photos-colours", "att2in", "colours"),
    ]:
        options = options_for(model, epochs=30)
        options["settings"] |= {"model.views": views, "scst.epochs": 0}
        train(f"runs/{name}", "photos.jsonl", "extracted", **options)


def stopped_options(case):
    """A run that stops in a `pretrain` stage has all the rest still to do, so that is short."""
    return options_for(case, epochs=20 if STOPPED[case][0] in ("xe", "scst") else 2)


def write_results():
    Path("bundles").mkdir()
    Path("jobs").mkdir()
    captioner.write_bundle("runs/photos", "bundles/torch")
    captioner.write_bundle("runs/photos", "bundles/onnx", format="onnx")
    captioner.write_bundle("runs/photos-lbpf", "bundles/onnx-lbpf", format="onnx")
    for options in JOBS.values():
        captioner.caption_images("images", device="cpu", **options)
    observe.result_of("evaluate --run runs/bitmulv --split test --out results.json")
    observe.result_of("frequencies captions.jsonl --split train --out frequencies.json")
    observe.result_of("export features --format hdf5 --views regions --out published.h5")
    Path("plan.toml").write_text(PLAN)
    assert not captioner.run_study("plan.toml", "study", test=True, jobs=1, device="cpu").failures
    for state in Path("study").rglob("*.state.safetensors"):
        state.unlink()


def album_job(name):
    job = {"paths": f"albums/{name}", "out": f"jobs/{name}.csv"}
    return job | {"run": "bundles/torch", "sidecar": True}


def write_albums():
    """Jobs with sidecars, of which one is the user's. The stopped job has saved most of its
    captions in its journal, but only the first few as sidecars."""
    for name, images in ALBUMS.items():
        (folder := Path("albums", name)).mkdir(parents=True)
        for number in range(images):
            pixels = np.random.default_rng(10 + number).integers(0, 256, (2, 3, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{number:02d}.png")
        (folder / "02.txt").write_text("Written by hand.\n")
    captioner.caption_images(device="cpu", **album_job("finished"))

    def replace(path, target, replace=Path.replace):
        if target.name == "05.txt":
            raise KeyboardInterrupt
        return replace(path, target)

    with mock.patch.object(Path, "replace", replace), suppress(KeyboardInterrupt):
        captioner.caption_images(device="cpu", **album_job("stopped"))
    assert not Path("jobs/stopped.csv").exists()


def spelt_out(**options):
    """With every setting, so that a curve pins their keys, and a recipe may still be tuned."""
    settings = {}
    train_options = {"features": "features", "captions": "captions.jsonl", "out": "run"} | options
    captioner.train(**train_options, callbacks=[lambda event: settings.update(event.settings)])
    return options | {"settings": json.loads(json.dumps(settings))}


def cases():
    """Each pin's kind, its name, and what its observation is given."""
    for store in ("features", "extracted"):
        yield "stores", store, {"store": store}
    settings = EXTRACTORS | OUTSIDE_EXTRACTOR | {"store.dtype": "float32"}
    given = {"store": "extracted", "images": "images", "views": ["siglip", "colours"]}
    yield "extractions", "extracted", given | {"settings": settings}

    for case in [*RECIPES, *VARIANTS]:
        name, first, second = name_of(case), options_for(case), options_for(case, epochs=0)
        first["settings"]["scst.epochs"] = 0
        yield "curves", f"{name}-xe", first
        # From trained weights: an untrained model's beams all earn the same, and its loss is 0.
        second.pop("glove", None)  # The run has its vectors.
        yield "curves", f"{name}-scst", second | {"init": f"runs/{name}"}
    for model in RECIPES:
        if not model.endswith(".py"):
            yield "curves", f"{model}-paper", options_for(model, "paper", epochs=1)
    yield "curves", "lbpf-init", options_for("lbpf", epochs=1) | {"init": "runs/lbpf"}
    for case in STOPPED:
        yield "resumptions", case, {"run": f"stopped/{case}", **stopped_options(case)}

    for name, arguments in caption_cases():
        yield "captions", name, {"arguments": arguments}
    for bundle in ("torch", "onnx"):
        yield "attention", f"bitmulv-{bundle}", {"run": f"bundles/{bundle}", "settings": {}}
    for run in ("bitmulv", "transformer-subwords", "gcn-lstm-semantic"):
        yield "evaluations", run, {"run": f"runs/{run}"}
    yield "seen_images", "updown", {"run": "runs/updown", "captions": "all-test.jsonl"}
    arguments = "results.json --captions captions.jsonl --split test --frequencies frequencies.json"
    yield "scores", "frequencies", {"arguments": arguments}

    for name, options in JOBS.items():
        yield "journals", name, {"paths": "images", **options}
    for name in ALBUMS:
        yield "journals", f"sidecars-{name}", album_job(name)
    for split in ("val", "test"):
        yield "studies", split, {"plan": "plan.toml", "out": "study", "test": split == "test"}
    for name, command in COMMANDS.items():
        yield "json_keys", name, {"command": command, "writes": WRITES.get(name, [])}
    yield "routes", "server", {"run": "bundles/torch"}


def caption_cases():
    for case in [*RECIPES, *VARIANTS]:
        run = f"unseen --run runs/{name_of(case)}" + f" --model {case}" * case.endswith(".py")
        for name, decoding in DECODINGS.items():
            if name == "beam" or not (case in VARIANTS or case.endswith(".py")):
                yield f"{name_of(case)}-{name}", f"{run} {decoding}"
    for ranking in ("total", "per-token", "consensus"):
        yield f"bitmulv-{ranking}", f"unseen --run runs/bitmulv --set decode.ranking={ranking}"
    narrowed = "--set decode.temperature=0.8 --set decode.top_k=4 --set decode.top_p=0.9"
    yield "updown-top-k", f"unseen --run runs/updown {DECODINGS['sample']} {narrowed}"
    yield "updown-xe", "unseen --run runs/updown --stage xe --set decode.block_trigrams=true"
    yield "updown-scst", "unseen --run runs/updown --stage scst"
    three = "--run runs/bitmulv --run runs/lbpf --run runs/transformer"
    yield "ensemble", f"unseen {three} --n-best 2 --set decode.weights=0.5,0.3,0.2"

    pictures, backbone = "new.png images/000.png", "--set siglip.backbone=backbone"
    yield "pictures-bitmulv", f"{pictures} --run runs/photos {backbone} --n-best 2"
    yield "pictures-ensemble", f"{pictures} --run runs/photos --run runs/photos-lbpf {backbone}"
    colours = "--run runs/photos-colours --set colours.extractor=colours.py"
    yield "pictures-outside-extractor", f"{pictures} {colours}"
    for bundle, (name, decoding) in itertools.product(("torch", "onnx"), DECODINGS.items()):
        yield f"bundle-{bundle}-bitmulv-{name}", f"{pictures} --run bundles/{bundle} {decoding}"
    yield "bundle-onnx-lbpf", f"{pictures} --run bundles/onnx-lbpf --n-best 2"


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
