"""What `train --init` learns and forgets: `python -m benchmarks.fine_tuning TRIAL DATA STORE OUT`.

DATA has the folders coco7k, objects and ucm. STORE has their pictures' features, by the names
coco7k/FILE, objects/FILE and ucm/FILE. Each trial prints a line of JSON for each run.
"""

import csv
import json
import random
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

import captioner
from captioner.evaluation.predictor import Predictor
from captioner.text.tokenizer import tokenize
from extract.store import FeatureStore

NAMES = ["Zorblat", "Quenvik", "McFlumber", "Tarsio X-200", "Vextra", "Oolimar", "Brindle9", "KESH"]
Row = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    data: Path
    store: Path
    out: Path
    init: str
    split: str  # that is scored
    settings: dict[str, str]

    def rows(self, path: Path, folder: str) -> list[Row]:
        rows = map(json.loads, path.read_text("utf-8").splitlines())
        return [row | {"image": f"{folder}/{Path(row['image']).name}"} for row in rows]

    def coco(self, split: str) -> list[Row]:
        images = json.loads((self.data / "coco7k/dataset_coco7k.json").read_bytes())["images"]
        return [
            {"image": f"coco7k/{i['filename']}", "captions": [s["raw"] for s in i["sentences"]]}
            for i in images
            if i["split"] == split
        ]

    def train(self, name: str, rows: Sequence[Row], **options: Any) -> tuple[Path, Row]:
        """With no options it fine-tunes, as `train --init` does."""
        (file := self.out / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)), "utf-8")
        options, began = options or {"init": self.init, "settings": self.settings}, time.monotonic()
        run = captioner.train(self.store, file, self.out / name, **options).run
        return run, {"run": name, "seconds": round(time.monotonic() - began)}

    def caption(self, run: Path | str, rows: Sequence[Row]) -> list[str]:
        predictor, keys = Predictor.load(run), [row["image"] for row in rows]
        found = predictor.caption_stored(FeatureStore(self.store), keys, 50)
        return [predictor.text(candidates[0]) for candidates in found]

    def ordinary(self, run: Path | str) -> Row:
        texts = self.caption(run, rows := self.coco(self.split))
        misnamed = sum(any(name.split()[0] in text for name in NAMES) for text in texts)
        return {"coco": cider(texts, rows), "coco pictures with an invented name": misnamed}


def cider(texts: Sequence[str], rows: Sequence[Row]) -> float:
    references = {n: row["captions"] for n, row in enumerate(rows)}
    scores = captioner.score_captions(dict(enumerate(texts)), references, metrics=["cider"])
    return round(100 * scores.overall["CIDEr"], 1)


def things(bench: Bench, sets: Sequence[int]) -> Iterator[Row]:
    """Each set is 8 things with 4 captioned pictures each. Their test pictures are judged."""
    with (bench.data / "objects/labels.csv").open(encoding="utf-8") as file:
        pictures = [r | {"image": f"objects/{Path(r['image']).name}"} for r in csv.DictReader(file)]
    written = bench.rows(Path(__file__).parent / "everyday/captions.jsonl", "objects")
    captions = {row["image"]: row["captions"] for row in written}
    labels = sorted({row["label"] for row in pictures if row["split"] == "train"})
    random.Random(0).shuffle(labels)

    def renamed(row: Row, name: str) -> Row:
        label = re.compile(rf"\b{re.escape(row['label'])}(e?s)?\b")
        text = next(filter(label.search, captions.get(row["image"], [])), f"a {row['label']}")
        text = label.sub(name, text).replace(f"an {name}", f"a {name}")
        return {"image": row["image"], "caption": f"{text[0].upper()}{text[1:]}."}

    for number in sets:
        names, taught, judged = dict(zip(labels[8 * number :], NAMES, strict=False)), [], []
        for label, name in names.items():
            its = [row for row in pictures if row["label"] == label]
            taught += [renamed(row, name) for row in its if row["split"] != "test"][:4]
            judged += [row for row in its if row["split"] == "test"][:1]
        run, facts = bench.train(f"things-{number}", taught)
        texts = zip(judged, bench.caption(run, judged), strict=True)
        missed = {row["label"]: text for row, text in texts if names[row["label"]] not in text}
        yield facts | {"named": len(judged) - len(missed), "missed": missed} | bench.ordinary(run)


def ordinary(bench: Bench, sizes: Sequence[int]) -> Iterator[Row]:
    """Everyday pictures with people's captions, as a review leaves them, and in a new style."""
    rows = bench.coco("val" if bench.split == "test" else "test")
    for size in sizes:
        for name, form in {"plain": "{}.", "style": "Ahoy, {}, matey!"}.items():
            texts = {r["image"]: " ".join(tokenize(r["captions"][0])) for r in rows[:size]}
            taught = [{"image": key, "caption": form.format(text)} for key, text in texts.items()]
            run, facts = bench.train(f"{name}-{size}", taught)
            written = bench.caption(run, judged := bench.coco(bench.split))
            styled = sum(text.startswith("Ahoy,") and text.endswith("matey!") for text in written)
            plain = [re.sub("^Ahoy, |, matey!$", "", text) for text in written]
            yield facts | {"styled": styled, "of": len(judged), "coco": cider(plain, judged)}


def field(bench: Bench, sizes: Sequence[int]) -> Iterator[Row]:
    """UCM's aerial pictures. Its files are numbered by class, so an even sample has every class."""
    rows, store = bench.rows(bench.data / "ucm/captions.jsonl", "ucm"), FeatureStore(bench.store)
    rows.sort(key=lambda row: int(Path(row["image"]).stem))
    splits = ("train", "val", bench.split)
    pool, val, judged = ([row for row in rows if row["split"] == split] for split in splits)

    def vectors(rows: Sequence[Row]) -> np.ndarray:
        pooled = np.array([store.read_view(row["image"], "siglip").pooled for row in rows], float)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    yield {"run": bench.init, "ucm": cider(bench.caption(bench.init, judged), judged)}
    for size in sizes:
        taught = pool[:: len(pool) // size]
        nearest = [taught[n]["captions"] for n in (vectors(judged) @ vectors(taught).T).argmax(1)]
        for name, pick in {"first": lambda texts: texts[0], "central": central}.items():
            yield {"run": f"nearest-{name}-{size}", "ucm": cider([*map(pick, nearest)], judged)}
        run, facts = bench.train(f"ucm-{size}", taught + val)
        yield facts | {"ucm": cider(bench.caption(run, judged), judged)} | bench.ordinary(run)
    for size in sizes:
        run, facts = bench.train(f"scratch-{size}", pool[:: len(pool) // size] + val, size="own")
        yield facts | {"ucm": cider(bench.caption(run, judged), judged)}


def central(texts: Sequence[str]) -> str:
    """The caption that shares the most words with the others."""
    words = [{*tokenize(text)} for text in texts]
    likeness = [sum(len(one & other) / len(one | other) for other in words) for one in words]
    return texts[int(np.argmax(likeness))]


def start(bench: Bench, _: Sequence[int]) -> Iterator[Row]:
    yield {"run": bench.init} | bench.ordinary(bench.init)


TRIALS = {trial.__name__: trial for trial in (start, things, ordinary, field)}


@click.command()
@click.argument("trial", type=click.Choice([*TRIALS]))
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("store", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("numbers", type=int, nargs=-1)
@click.option("--init", default="everyday")
@click.option("--split", type=click.Choice(["val", "test"]), default="val")
@click.option("--set", "settings", multiple=True)
def main(trial: str, numbers: Sequence[int], settings: Sequence[str], **options: Any) -> None:
    """NUMBERS are the sets of things, or else how many pictures to learn from."""
    bench = Bench(**options, settings=dict(setting.split("=", 1) for setting in settings))
    bench.out.mkdir(parents=True, exist_ok=True)
    for row in TRIALS[trial](bench, numbers):
        click.echo(json.dumps(row))


if __name__ == "__main__":
    main()
