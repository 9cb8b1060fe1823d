"""The pictures that `everyday` keeps: `python -m benchmarks.everyday.rehearsal RUN FOLDER`."""

from dataclasses import replace
from pathlib import Path

import click

from captioner.evaluation.evaluator import Evaluator
from captioner.training.rehearsal import KEY, Rehearsal, Rehearsing


def keep_pictures(run: Path, folder: Path) -> None:
    """Some of the run's training pictures, with captions that it draws for what is kept of each.

    To learn its likeliest captions instead would make it write shorter and vaguer ones.
    """
    settings = {"method": "sample", "samples": 1}  # in each direction
    evaluator = Evaluator.open(run, "train", allow_seen=True, settings=settings)
    predictor = evaluator.predictor
    kept = Rehearsal.of(evaluator.store, [*predictor.views], dict.fromkeys(evaluator.images, ()))
    keys = [f"{KEY}{number}" for number in range(len(kept.captions))]
    found = predictor.caption_stored(Rehearsing(evaluator.store, kept), keys, evaluator.batch_size)
    with predictor.seeded(0):
        captions = [[*map(predictor.text, drawn)] for drawn in found]
    replace(kept, captions=captions).write(folder)


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(run: Path, folder: Path) -> None:
    """RUN is the last stage of training, and FOLDER its copy that is shipped."""
    keep_pictures(run, folder)


if __name__ == "__main__":
    main()
