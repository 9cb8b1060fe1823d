"""The table of quality beside speed: `python -m benchmarks.pretrained DATA OUT`."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import click

import captioner
from benchmarks.everyday.training import training_set
from benchmarks.held_out import Things, copied
from extract.base.memory import keep_freed_memory
from extract.base.progress import reporting
from extract.networks.pretrained import Pretrained

TEACHER = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PREFIX = {"model.views": "siglip,siglip:pooled", "model.names": "siglip"}
_STUDENT = {"data.drop_worst": 0.1}
_DECODING = {"decode.direction": "forward", "decode.min_words": 4}
_DEPLOYED: dict[str, Any] = {"format": "onnx", "int8": True, "settings": _DECODING}
_ROUNDS, _TIMED = 3, 16  # each model's turns; the pictures of a turn


def captioned(folder: Path, run: str, out: Path) -> dict[str, str]:
    """By file name."""
    if not out.exists():
        captioner.caption_images(folder, run=run, out=out, workers=0)
    rows = map(json.loads, out.read_text("utf-8").splitlines())
    return {Path(row["image"]).name: row["caption"] for row in rows}


def prefix(data: Path, out: Path) -> Path:
    """On the pairs that `everyday` starts from."""
    store, captions = training_set(data, out)
    return captioner.train(store, captions, out / "prefix", model="prefix", settings=_PREFIX).run


def student(data: Path, out: Path) -> Path:
    """As docs/guides/fine-tuning.md distils."""
    photos = copied(
        [*Things(data, "train").paths, *(data / "scenes/images").iterdir()], out / "photos"
    )
    captioned(photos, f"hf:{TEACHER}", captions := out / "teacher.jsonl")
    captioner.extract_features(photos, store := out / "features", preset="modern", workers=0)
    return captioner.train(store, captions, out / "student", init="everyday", settings=_STUDENT).run


def pictures_a_second(runs: dict[str, str], pictures: list[Path]) -> dict[str, float]:
    """The median of turns that alternate, after each model has warmed up."""
    models = {title: captioner.Captioner.load(run, device="cpu") for title, run in runs.items()}
    rates: dict[str, list[float]] = {title: [] for title in runs}
    for turn in range(_ROUNDS + 1):
        batch = pictures[turn * _TIMED :][: _TIMED if turn else 1]
        for title, model in models.items():
            began = time.perf_counter()
            rates[title].append(len([*model.caption_all(batch)]) / (time.perf_counter() - began))
    return {title: statistics.median(its[1:]) for title, its in rates.items()}


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
def main(data: Path, out: Path) -> None:
    """DATA holds the folders coco7k, nocaps, objects and scenes. Run again, it resumes."""
    keep_freed_memory()
    things, nocaps = Things(data, "test"), sorted((data / "nocaps/images").iterdir())
    unseen = copied([*nocaps, *things.paths], out / "unseen")
    runs = {"SmolVLM": f"hf:{TEACHER}"}
    sizes = {"SmolVLM": sum(file.stat().st_size for file in Pretrained.named(TEACHER).files())}
    with reporting("Working"):
        ours = {
            "everyday": Path("everyday"),
            "prefix": prefix(data, out),
            "student": student(data, out),
        }
        for title, run in ours.items():
            if not (bundle := out / f"{title}.bundle").exists():
                captioner.write_bundle(run, bundle, **_DEPLOYED if title == "student" else {})
            runs[title] = str(bundle)
            sizes[title] = sum(file.stat().st_size for file in bundle.rglob("*"))
        said = {title: captioned(unseen, runs[title], out / f"{title}.jsonl") for title in runs}
        rates = pictures_a_second(runs, nocaps)

    listed = captioner.read_captions(data / "nocaps/captions.jsonl").images
    references = {Path(image.name).name: image.captions for image in listed}
    teachers = {name: [text] for name, text in said["SmolVLM"].items()}
    titles = "Pictures a second", "MB", "Named", "Invented", "nocaps CIDEr-D", "Against SmolVLM"
    click.echo(f"| Model | {' | '.join(titles)} |\n{'|---' * (1 + len(titles))}|")
    for title, texts in said.items():
        named = things.score(texts).overall
        of_nocaps = {name: texts[name] for name in references}
        ciders = (
            captioner.score_captions(written, right, ["cider"]).overall["CIDEr"]
            for written, right in ((of_nocaps, references), (texts, teachers))
        )
        scores = (f"{100 * x:.1f}" for x in (named["Named"], named["Invented"], *ciders))
        cells = title, f"{rates[title]:.2f}", f"{sizes[title] / 1e6:.0f}", *scores
        click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
