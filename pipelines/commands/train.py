from pathlib import Path
from typing import Any

import click

import captioner
from extract.base.progress import leads
from pipelines.commands import _shared
from pipelines.commands._scoring import points


@click.command("train")
@click.option(
    "--features", type=_shared.PATH, default="features", show_default=True, help="The store."
)
@click.option("--captions", type=_shared.PATH, required=True, help="Your caption file, as it is.")
@click.option(
    "--model",
    help="bitmulv, lbpf, lb, pf, updown, aoanet, att2in, att2all, transformer, m2, lstm-a, "
    "gcn-lstm, sgae, rfnet, arnet, prefix, an installed "
    "model, a model's FILE.py or a recipe's FILE.toml.  [default: that of --init, or bitmulv]",
)
@click.option("--out", type=_shared.PATH, help="The run's folder.  [default: runs/MODEL]")
@click.option(
    "--size",
    type=click.Choice(["paper", "medium", "small", "own"]),
    help="The paper's recipe, a quick one for a CPU, or one between. `own` is `small` for your own "
    "captions: it keeps their case, punctuation, script and length, and with --init what that run "
    "knew.  "
    "[default: own with a bundled --init, else that of --init, or paper]",
)
@click.option("--config", type=_shared.PATH, help="A TOML file of settings.")
@_shared.set_option
@click.option("--val-captions", type=_shared.PATH, help="A file that is the validation split.")
@click.option("--test-captions", type=_shared.PATH, help="A file that is the test split.")
@_shared.column_options
@click.option("--text", type=_shared.PATH, help="Sentences without images, to learn from too.")
@_shared.relations_option
@click.option("--graphs", type=_shared.PATH, help="The captions' scene graphs, for sgae.")
@click.option("--glove", type=_shared.PATH, help="GloVe vectors to start the embedding from.")
@click.option("--init", type=_shared.PATH, help="Fine-tune this run, adding your words to it.")
@click.option(
    "--stage", "init_stage", type=click.Choice(["xe", "scst"]), help="Which weights of --init."
)
@_shared.device_option
@click.option(
    "--processes",
    type=click.IntRange(min=1),
    default=1,
    help="Train on this many GPUs (or CPU processes) of this machine.",
)
@_shared.json_option
def command(out: Path | None, processes: int, **options: Any) -> None:
    """Train by cross-entropy, then self-critically.

    Run again, it resumes.
    """
    from captioner.training.launcher import train_in_processes
    from captioner.training.setup.request import default_folder

    options["out"] = out = out or default_folder(options["model"], options["init"])
    result = (
        train_in_processes(processes, **options) if processes > 1 else captioner.train(**options)
    )
    lines = []
    for picture, before, after in result.changes:
        lines += [picture, f"  before: {before}", f"  after:  {after}"]
    lines += [
        f"{out}: {stage} validation CIDEr-D {points(best['scores']['CIDEr'])} "
        f"at epoch {best['epoch']:.4g}"
        if best.get("held_out", True)
        else f"{out}: {stage} done, with no image held out"
        for stage, best in result.stages.items()
    ]
    if leads():
        _shared.show(result, *lines)
