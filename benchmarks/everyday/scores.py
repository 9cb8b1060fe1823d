"""The table of the model card: `python -m benchmarks.everyday.scores DATA OUT`."""

import json
import random
import re
from pathlib import Path
from statistics import fmean

import click
import numpy as np

from benchmarks.held_out import Things, copied
from captioner import Naming, caption_images, evaluate, extract_features, read_captions
from captioner.names.lists import read_names
from extract.base.progress import reporting

_LISTED = 50  # things in a user's list

Row = dict[str, str]  # of the labels


def show(title: str, values: list[float]) -> None:
    """With a bootstrap's 95% interval."""
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(1)
    mean, low, high = (100 * x for x in (fmean(values), *np.quantile(means, [0.025, 0.975])))
    click.echo(f"| {title} | {len(values)} | {mean:.1f} ({low:.1f} to {high:.1f}) |")


def with_own_names(rows: list[Row], store: Path, run: str, out: Path) -> list[float]:
    """Whether each caption holds its whole label, when that is in a list of 50."""
    labels, held = sorted({row["label"] for row in rows}), list[float]()
    random.Random(0).shuffle(labels)
    for start in range(0, len(labels) - _LISTED + 1, _LISTED):
        (path := out / "things.txt").write_text("\n".join(labels[start : start + _LISTED]), "utf-8")
        forms = {name.text: "|".join(map(re.escape, name.forms)) for name in read_names(path)}
        lines: list[str] = []
        caption_images(store, run=run, names=path, format="jsonl", echo=lines.append)
        said = {Path(row["image"]).name: row["caption"] for row in map(json.loads, lines)}
        held += [
            bool(re.search(rf"\b({forms[row['label']]})\b", said[Path(row["image"]).name]))
            for row in rows
            if row["label"] in forms
        ]
    return held


def stored(pictures: list[Path], out: Path) -> Path:
    """Their features, by the default settings."""
    folder = copied(pictures, out.with_suffix(".pictures"))
    with reporting("Extracting"):
        extract_features(folder, out, preset="modern", workers=0)
    return out


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--run", default="everyday", show_default=True)
def main(data: Path, out: Path, run: str) -> None:
    """On the test splits of DATA's objects and coco7k, and on its nocaps."""
    things = Things(data, "test")
    rows, store = things.rows, stored(things.paths, out / "objects")
    labels = things.write_labels(out / "labels.json")
    scores = evaluate(run, "test", features=store, metrics=[Naming(labels)]).scores.per_image
    found = [(row["class_in_train"], scores[row["image"]]) for row in rows]
    for title, kinds in ("all", "01"), ("no training picture", "0"), ("with some", "1"):
        for key in ("Named", "Invented"):
            show(f"{key}, classes: {title}", [its[key] for kind, its in found if kind in kinds])
    show("Held, with --names", with_own_names(rows, store, run, out))

    for name, file_name in ("nocaps", "captions.jsonl"), ("coco7k", "dataset_coco7k.json"):
        captions = data / name / file_name
        images = [i for i in read_captions(captions).images if i.split not in ("train", "val")]
        store = stored([data / name / "images" / Path(i.name).name for i in images], out / name)
        metrics = ["bleu", "rouge", "cider", "chair", "diversity"]
        result = evaluate(run, "test", features=store, captions=captions, metrics=metrics)
        for key in ("CIDEr", "CHAIRs"):
            show(f"{name} {key}", [its[key] for its in result.scores.per_image.values()])
        click.echo(result.scores.overall | result.scores.summary, err=True)


if __name__ == "__main__":
    main()
