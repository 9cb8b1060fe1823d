"""The pictures that `everyday` keeps: `python -m benchmarks.everyday.rehearsal RUN FOLDER`."""

from dataclasses import replace
from pathlib import Path

import click

from captioner.evaluation.evaluator import Evaluator
from captioner.training.rehearsal import Rehearsal


def keep_pictures(run: Path, folder: Path) -> None:
    """Some of the run's training pictures, with its own two best captions of each."""
    evaluator = Evaluator.open(run, "train", allow_seen=True)
    predictor = evaluator.predictor
    kept = Rehearsal.of(evaluator.store, [*predictor.views], {k: [k] for k in evaluator.images})
    found = evaluator.decode([key for (key,) in kept.captions])
    captions = [[*dict.fromkeys(map(predictor.text, its))][:2] for its in found.values()]
    replace(kept, captions=captions).write(folder)


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(run: Path, folder: Path) -> None:
    """RUN is the last stage of training, and FOLDER its copy that is shipped."""
    keep_pictures(run, folder)


if __name__ == "__main__":
    main()
