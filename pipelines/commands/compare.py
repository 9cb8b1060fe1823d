from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

import captioner
from pipelines.commands import _scoring
from pipelines.commands._shared import PATH, echo_json, printable, prompt_option, wants_json

if TYPE_CHECKING:
    from captioner.metrics.significance import Interval


@click.command()
@click.argument("systems", type=PATH, nargs=-1, required=True, metavar="RUN_OR_RESULTS...")
@click.option(
    "--split", type=_scoring.SPLIT, help="The split to compare on.  [default for runs: test]"
)
@prompt_option
@_scoring.allow_seen_option
@_scoring.metric_options
@click.option(
    "--group",
    is_flag=True,
    help="Runs that differ only in their seed are one system, as are one folder's results files.",
)
@click.option(
    "--samples", type=click.IntRange(100, 1_000_000), default=2000, help="Resamplings (2000)."
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the resampling (0).")
@click.option(
    "--results-column", metavar="NAME", help="Which column of the results files to score."
)
@_scoring.data_options
def command(**options: Any) -> None:
    """Compare runs, hf:NAME or results files, with intervals and paired tests against the first.

    With no run, give --captions. Scores are printed times 100; in JSON they are not.
    """
    compared = captioner.compare(**options)
    if wants_json():
        echo_json({"systems": compared, "samples": options["samples"], "seed": options["seed"]})
    else:
        _echo_table([replace(system, name=printable(system.name)) for system in compared])
    _scoring.fail_for(message for system in compared for message in system.failures.values())


def _echo_table(compared: list["captioner.Compared"]) -> None:
    from captioner.evaluation.leakage import describe_seen

    first = compared[0]
    click.echo(f"{_scoring.images_of(first.record)}; 95% intervals; changes from {first.name}")
    for system in compared:
        click.echo(f"{system.name}: {describe_seen(system.record)}")
    if len(compared) > 1 and all(len(system.members) == 1 for system in compared):
        click.echo("One run of each: the verdicts are of these runs, not of their models")
    width = max(len(system.name) for system in compared)
    for key in dict.fromkeys(key for system in compared for key in system.scores):
        click.echo(f"\n{key}")
        for system in compared:
            click.echo(f"  {system.name:<{width}}  {_cells(system, key)}")
    for system in compared:
        if lines := _scoring.summary_lines(system.record):
            click.echo("\n  ".join([f"\n{system.name}", *lines]))


def _cells(system: "captioner.Compared", key: str) -> str:
    from captioner.metrics.scoring import LOWER_IS_BETTER

    if not (score := system.scores.get(key)):
        return "failed"
    text = _interval(score)
    if change := system.differences.get(key):
        gain = -change.value if key in LOWER_IS_BETTER else change.value
        verdict = "within noise" if change.within_noise else "better" if gain > 0 else "worse"
        text += f"  {_interval(change, '+')}  p={change.p_value:.4f}  {verdict}"
    return text


def _interval(score: "Interval", sign: str = "") -> str:
    value, low, high = (_scoring.points(x, sign) for x in (score.value, score.low, score.high))
    return f"{value:>5} [{low}, {high}]"
