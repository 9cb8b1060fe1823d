"""From the data to the shipped model: `python -m benchmarks.everyday.training DATA OUT`."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.coco_text import coco_captions
from benchmarks.everyday.rehearsal import keep_pictures
from captioner import extract_features
from captioner.runs import Run
from captioner.runs.sharing import copy_record
from captioner.runs.tensors import read_tensors, write_tensors
from extract.base.files import atomic_write
from extract.base.progress import reporting

FEATURES = {"precision": "bfloat16"}
MODEL = "--model bitmulv --size medium --processes 2"
# Each starts from the one before. Those after the first also learn from COCO's training text.
STAGES = {
    "pairs": "model.views=siglip,siglip:pooled model.heads=8 model.names=siglip "
    "xe.epochs=6 scst.epochs=0",
    "text": "data.min_word_count=40 xe.epochs=2 xe.text_ratio=3 scst.epochs=0",
    "self-critical": "xe.epochs=0 scst.epochs=1 scst.learning_rate=1e-4 scst.text_ratio=2 "
    "scst.validations_per_epoch=4 scst.reward=cider,invented=0.1 best_by=CIDEr,CHAIRs=-0.5 "
    "decode.block_trigrams=true",
}


def pairs(data: Path) -> Iterator[dict[str, object]]:
    for image in json.loads((data / "coco7k/dataset_coco7k.json").read_bytes())["images"]:
        captions = [sentence["raw"] for sentence in image["sentences"]]
        name = f"coco7k/{image['filename']}"
        yield {"image": name, "captions": captions, "split": image["split"]}
    lines = Path(__file__).with_name("captions.jsonl").read_text("utf-8").splitlines()
    for number, row in enumerate(map(json.loads, lines)):
        if number % 6 or row["image"].startswith("objects"):  # Some scenes are left to validate on.
            yield row | {"image": row["image"].replace("/images", ""), "split": "train"}


def training_set(data: Path, out: Path) -> tuple[Path, Path]:
    """A store, and its captions."""
    for name in ("coco7k", "objects", "scenes"):
        shutil.copytree(data / name / "images", out / "pictures" / name, dirs_exist_ok=True)
    store, captions = out / "store", out / "pairs.json"
    with reporting("Extracting"):
        extract_features(out / "pictures", store, preset="modern", settings=FEATURES)
    captions.write_text(json.dumps([*pairs(data)]), "utf-8")
    return store, captions


def coco_text(out: Path) -> Path:
    """The only text that it learns from: val2014 holds the held-out images."""
    if not (path := out / "captions_train2014.json").exists():
        with atomic_write(path) as file:
            file.write(coco_captions("train2014"))
    return path


def ship(run: Run, folder: Path) -> None:
    """With float16 weights, no optimiser state, and no path of this machine."""
    folder.mkdir(exist_ok=True)
    copy_record(run, folder, stage := run.choose_stage(), run.decoding(stage))
    weights, note = read_tensors(path := run.weights_path(stage))
    halved = {name: w.half() if w.is_floating_point() else w for name, w in weights.items()}
    write_tensors(folder / path.name, halved, note)


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
def main(data: Path, out: Path) -> None:
    """DATA holds the folders coco7k, objects and scenes. Run again, it resumes."""
    store, captions = training_set(data, out)
    inputs: list[str | Path] = ["--features", store, "--captions", captions]
    start: list[str | Path] = []
    for name, settings in STAGES.items():
        options = [*MODEL.split(), *(f"--set={setting}" for setting in settings.split())]
        cli = Path(__file__).parents[2] / "cli.py"
        command = [sys.executable, cli, "train", *inputs, *start, *options, "--out", out / name]
        if status := subprocess.run(command, check=False).returncode:
            sys.exit(status)
        start = ["--init", out / name, "--text", coco_text(out)]
    ship(Run(out / name), out / "shipped")
    keep_pictures(out / name, out / "shipped")


if __name__ == "__main__":
    main()
