"""From photographs to a table of docs/results.md: `python -m benchmarks.results`."""

from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.coco_text import coco_captions
from captioner import Error, extract_features, run_study
from captioner.runs import Run
from captioner.runs.run import copy_record
from captioner.runs.tensors import read_tensors, write_tensors
from extract.base.files import atomic_write
from extract.base.memory import keep_freed_memory
from extract.base.progress import reporting

PLANS = Path(__file__).parent / "plans"


class DataSet(NamedTuple):
    captions: str  # the file's name, beside the folder `images`
    extractions: list[dict[str, Any]]  # the options of each


_MODERN = {"preset": "modern"}
_MODERN_INT8 = {"preset": "modern", "settings": {"precision": "int8"}}  # for a CPU
_RESNET = {"views": ["resnet"], "settings": {"resnet.backbone": "resnet50.a1_in1k"}}
DATA_SETS = {
    "coco7k": DataSet("dataset_coco7k.json", [_MODERN, _RESNET]),
    "coco7k-text": DataSet("dataset_coco7k.json", [_MODERN]),
    "everyday": DataSet("dataset_coco7k.json", [_MODERN]),
    "flickr8k": DataSet("Flickr8k.token.txt", [{"preset": "light"}]),
    "flickr8k-modern": DataSet("Flickr8k.token.txt", [_MODERN_INT8]),
}


@click.command()
@click.argument("plan", type=click.Choice([*DATA_SETS]))
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("rows", nargs=-1, metavar="[ROW]...")
@click.option("--test", is_flag=True, help="Also score the test split, once for each row.")
@click.option("--ship", metavar="ROW", help="Copy its first run to OUT/shipped, for others.")
def main(plan: str, data: Path, out: Path, rows: tuple[str, ...], test: bool, ship: str) -> None:
    """Extract, train and score the data set in DATA into OUT. Run again, it resumes."""
    captions, extractions = DATA_SETS[plan]
    inputs = {"features": out / "features", "captions": data / captions}
    keep_freed_memory()
    try:
        with reporting("Working"):
            for options in extractions:
                extract_features(data / "images", inputs["features"], **options)
            inputs["text"] = coco_text(out)
            result = run_study(PLANS / f"{plan}.toml", out, rows=rows, inputs=inputs, test=test)
            if ship:
                copy_for_others(Run(out / "runs" / ship / "seed0"), out / "shipped")
    except Error as error:
        raise click.ClickException(str(error)) from error
    click.echo(result.markdown)
    if result.failures:
        raise click.ClickException(f"{len(result.failures)} task(s) failed")


def coco_text(out: Path) -> Path:
    """The only text that any plan of ours learns from: val2014 holds the held-out images."""
    if not (path := out / "captions_train2014.json").exists():
        with atomic_write(path) as file:
            file.write(coco_captions("train2014"))
    return path


def copy_for_others(run: Run, folder: Path) -> None:
    """With float16 weights, no optimiser state, and no path of this machine."""
    folder.mkdir(exist_ok=True)
    copy_record(run, folder, stage := run.choose_stage(), run.decoding(stage))
    weights, note = read_tensors(path := run.weights_path(stage))
    halved = {name: w.half() if w.is_floating_point() else w for name, w in weights.items()}
    write_tensors(folder / path.name, halved, note)


if __name__ == "__main__":
    main()
