"""From photographs to a table of docs/explanation/results.md: `python -m benchmarks.results`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.kept_scores import KEPT, PLANS, keep
from captioner import Error, extract_features, run_study
from extract.base.files import atomic_write
from extract.base.memory import keep_freed_memory
from extract.base.progress import reporting
from pipelines.study.folder import StudyFolder
from pipelines.study.plan import read_plan


class DataSet(NamedTuple):
    captions: str  # the file's name, beside the folder `images`
    extractions: list[dict[str, Any]]  # the options of each
    all_held_out: bool = False  # see `held_out_together`


_MODERN: dict[str, Any] = {"preset": "modern", "device": "cpu", "settings": {"precision": "int8"}}
_RESNET = {"views": ["resnet"], "settings": {"resnet.backbone": "resnet50.a1_in1k"}}
DATA_SETS = {
    "coco7k": DataSet("dataset_coco7k.json", [_MODERN, _RESNET], all_held_out=True),
    "coco7k-bitmulv": DataSet("dataset_coco7k.json", [{"preset": "light"}], all_held_out=True),
    "coco7k-lbpf": DataSet("dataset_coco7k.json", [_MODERN], all_held_out=True),
    "flickr8k": DataSet("Flickr8k.token.txt", [{"preset": "light"}]),
}


@click.command()
@click.argument("plan", type=click.Choice([*DATA_SETS]))
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("rows", nargs=-1, metavar="[ROW]...")
@click.option("--features", type=click.Path(path_type=Path), help="A store with the plan's views.")
@click.option("--seed", "seeds", multiple=True, type=click.IntRange(0), help="Only the Nth seed.")
@click.option("--jobs", type=click.IntRange(1), help="Runs at once.")
@click.option("--dry-run", is_flag=True, help="Extract, check, and project the hours.")
@click.option("--test", is_flag=True, help="Also score the test split, and keep its scores.")
def main(plan: str, data: Path, out: Path, features: Path | None, **study: Any) -> None:
    """Extract, train and score the data set in DATA into OUT. Run again, it resumes."""
    captions, extractions, all_held_out = DATA_SETS[plan]
    inputs = {"features": features or out / "features", "captions": data / captions}
    path, seeds = PLANS / f"{plan}.toml", sorted(set(study.pop("seeds")))
    keep_freed_memory()
    try:
        with reporting("Working"):
            out.mkdir(parents=True, exist_ok=True)
            path = with_only(seeds, path, out) if seeds else path
            for options in () if features else extractions:
                extract_features(data / "images", inputs["features"], **options)
            if all_held_out:
                inputs["captions"] = held_out_together(data / captions, out)
            result = run_study(path, out, inputs=inputs, **study)
            if study["test"] and not study["dry_run"]:
                keep(StudyFolder(read_plan(path, inputs), out, True), KEPT / f"{plan}.jsonl")
    except Error as error:
        raise click.ClickException(str(error)) from error
    click.echo(result.markdown)
    if result.failures:
        raise click.ClickException(f"{len(result.failures)} task(s) failed")


def with_only(places: list[int], plan: Path, out: Path) -> Path:
    """The plan with those places of every list of seeds, so that an ensemble keeps its pairs."""

    def narrowed(found: re.Match[str]) -> str:
        if max(places) >= len(seeds := json.loads(found[0])):
            raise Error(f"{plan}: --seed is a place in its seeds, from 0 to {len(seeds) - 1}")
        return str([seeds[place] for place in places])

    with atomic_write(path := out / plan.name) as file:
        file.write(re.sub(r"(?<=seeds = )\[.*?\]", narrowed, plan.read_text("utf-8")).encode())
    return path


def held_out_together(captions: Path, out: Path) -> Path:
    """With val as part of test. Training draws its own val, so no scored image picks weights."""
    if not (path := out / "held-out-together.json").exists():
        whole = json.loads(captions.read_bytes())
        for image in whole["images"]:
            image["split"] = "test" if image["split"] == "val" else image["split"]
        with atomic_write(path) as file:
            file.write(json.dumps(whole).encode())
    return path


if __name__ == "__main__":
    main()
