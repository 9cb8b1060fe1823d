from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipelines.commands._metrics import metric_options
from pipelines.commands._scoring import (
    SPLIT,
    allow_seen_option,
    fail_for,
    images_of,
    language_option,
    points,
    summary_lines,
)
from pipelines.commands._shared import (
    PATH,
    column_options,
    device_option,
    echo_json,
    json_option,
    model_file_option,
    printable,
    relations_option,
)

if TYPE_CHECKING:
    from captioner.evaluation.comparison import Compared
    from captioner.metrics.significance import Interval


@click.command()
@click.argument("systems", type=PATH, nargs=-1, required=True, metavar="RUN_OR_RESULTS...")
@click.option("--captions", type=PATH, help="The references.  [default: the runs' own]")
@click.option("--split", type=SPLIT, help="The split to compare on.  [default for runs: test]")
@allow_seen_option
@column_options
@language_option()
@metric_options
@click.option("--features", type=PATH, help="A feature store in place of the runs' own.")
@relations_option
@click.option("--stage", type=click.Choice(["xe", "scst"]), help="Which weights of the runs.")
@click.option(
    "--group",
    is_flag=True,
    help="Runs that differ only in their seed are one system, as are one folder's results files.",
)
@model_file_option
@device_option
@click.option(
    "--samples", type=click.IntRange(100, 1_000_000), default=2000, help="Resamplings (2000)."
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the resampling (0).")
@json_option
def command(systems: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Compare runs or results files, with intervals and a paired test against the first.

    Scores are printed times 100; in JSON they are not.
    """
    from captioner.evaluation.comparison import compare

    compared = compare(systems, **options)
    if as_json:
        resampling = {"samples": options["samples"], "seed": options["seed"]}
        echo_json({"systems": [asdict(system) for system in compared], **resampling})
    else:
        _echo_table([replace(system, name=printable(system.name)) for system in compared])
    fail_for(message for system in compared for message in system.failures.values())


def _echo_table(compared: list["Compared"]) -> None:
    from captioner.evaluation.leakage import describe_seen

    first = compared[0]
    click.echo(f"{images_of(first.record)}; 95% intervals; changes from {first.name}")
    for name, seen in {system.name: system.record.get("seen") for system in compared}.items():
        if seen:  # A results file does not say what its maker saw.
            click.echo(f"{name}: {describe_seen(seen)}")
    if len(compared) > 1 and all(len(system.members) == 1 for system in compared):
        click.echo("One run of each: the verdicts are of these runs, not of their models")
    width = max(len(system.name) for system in compared)
    for key in dict.fromkeys(key for system in compared for key in system.scores):
        click.echo(f"\n{key}")
        for system in compared:
            click.echo(f"  {system.name:<{width}}  {_cells(system, key)}")
    for system in compared:
        if lines := summary_lines(system.record):
            click.echo("\n  ".join([f"\n{system.name}", *lines]))


def _cells(system: "Compared", key: str) -> str:
    from captioner.metrics import chair

    if not (score := system.scores.get(key)):
        return "failed"
    text = _interval(score)
    if change := system.differences.get(key):
        gain = -change.value if key in chair.KEYS else change.value  # CHAIR counts faults
        verdict = "within noise" if change.within_noise else "better" if gain > 0 else "worse"
        text += f"  {_interval(change, '+')}  p={change.p_value:.4f}  {verdict}"
    return text


def _interval(score: "Interval", sign: str = "") -> str:
    value, low, high = (points(bound, sign) for bound in (score.value, score.low, score.high))
    return f"{value:>5} [{low}, {high}]"
