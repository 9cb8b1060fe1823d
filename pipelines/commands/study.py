from pathlib import Path
from typing import Any

import click

import captioner
from extract.base.settings import parse_assignments
from pipelines.commands import _scoring, _shared


@click.command("study")
@click.argument("plan", type=_shared.PATH)
@click.argument("rows", nargs=-1, metavar="[ROW]...")
@click.option("--out", type=_shared.PATH, help="The study's folder.  [default: studies/PLAN]")
@click.option("--features", type=_shared.PATH, help="A store, in place of the plan's.")
@click.option("--captions", type=_shared.PATH, help="A file, in place of the plan's.")
@click.option(
    "--input", "others", multiple=True, metavar="NAME=PATH", help="Any other input, such as text."
)
@click.option("--seeds", type=click.IntRange(1), help="This many, in place of the plan's.")
@click.option("--dry-run", is_flag=True, help="Check everything, and project the hours.")
@click.option("--test", is_flag=True, help="Also score the test split, as validation chose.")
@click.option(
    "--jobs", type=click.IntRange(1), help="Runs at once.  [default: one for each GPU, or core]"
)
@click.option("--address", metavar="HOST:PORT", help="Work on this Ray cluster (or `auto`).")
@_shared.device_option
@_shared.json_option
def command(plan: Path, out: Path | None, others: tuple[str, ...], **options: Any) -> None:
    """Train and score every row of a table, over seeds.

    PLAN is a TOML file, or bitmulv-paper or lbpf-paper. Run again, it resumes.
    """
    inputs = {name: options.pop(name) for name in ("features", "captions")}
    inputs |= parse_assignments(others, "--input")
    result = captioner.run_study(plan, out or Path("studies", plan.stem), inputs=inputs, **options)
    _shared.show(result, *result.markdown.split("\n"))
    if result.files:
        click.echo(f"The tables are in {', '.join(map(_shared.printable, result.files))}", err=True)
    _scoring.fail_for(f"{name}: {cause}" for name, cause in result.failures.items())
