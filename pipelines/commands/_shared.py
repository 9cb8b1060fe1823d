"""Options and output conventions that several commands share."""

import json
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import click

from extract.base.paths import printable as printable
from extract.base.settings import parse_assignments

EXIT_SKIPPED = 3

PATH = click.Path(path_type=Path)

json_option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, asked: context.meta.update(json=asked),
    help="Print the result as JSON.",
)
set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _, assignments: parse_assignments(assignments),
    help="Change one setting.",
)
device_option = click.option(
    "--device",
    default="auto",
    show_default=True,
    help="auto (a CUDA card if any), cpu, cuda, cuda:N or mps.",
)
runs_option = click.option(
    "--run", "runs", type=PATH, multiple=True, required=True, help="A run; repeat for an ensemble."
)
optional_runs_option = click.option(
    "--run",
    "runs",
    type=PATH,
    multiple=True,
    help="A run, a bundle or hf:NAME; repeat runs for an ensemble.  [default: everyday]",
)
prompt_option = click.option("--prompt", help="What to ask of an hf:NAME model.")
stage_option = click.option(
    "--stage",
    type=click.Choice(["xe", "scst"]),
    help="Which weights.  [default: the better on validation]",
)
features_option = click.option("--features", type=PATH, help="A store, in place of the run's.")
captions_option = click.option("--captions", type=PATH, help="A file, in place of the run's.")
relations_option = click.option(
    "--relations", type=PATH, help="Each image's relations, for a model with a semantic graph."
)
preset_option = click.option(
    "--preset",
    type=click.Choice(["paper", "light", "modern"]),
    help="The extractor, for a run trained on imported features.",
)


def model_file_option(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `model_file` and `allow_edited`."""
    edited = "Load a run even if that code has changed since training."
    code = "The code of a run whose model is not one of ours; repeat for several."
    command = click.option("--allow-edited", is_flag=True, help=edited)(command)
    return click.option(
        "--model", "model_file", type=PATH, multiple=True, metavar="FILE.py", help=code
    )(command)


def names_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `names` and `only_names`."""
    only = "Leave out the model's own list of names."
    own = "Your own things, one a line, which it then prefers to name."
    command = click.option("--only-names", is_flag=True, help=only)(command)
    return click.option("--names", type=PATH, metavar="FILE", help=own)(command)


def column_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `image_column` and `caption_column`."""
    for role in ("caption", "image"):
        command = click.option(
            f"--{role}-column",
            metavar="NAME",
            help=f"The caption file's {role} column, if in doubt: a heading or a dotted path.",
        )(command)
    return command


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    address = click.option(
        "--address", metavar="HOST:PORT", help="Join this Ray cluster (or `auto`)."
    )
    share = click.option(
        "--gpus-per-worker", type=float, help="A worker's share of a GPU, such as 0.5."
    )
    return address(share(command))


def wants_json() -> bool:
    return click.get_current_context().meta["json"]


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, default=lambda x: vars(x) if is_dataclass(x) else str(x)))


def show(result: Any, *lines: str | Path) -> None:
    """Print the result as JSON if that was asked for, or else the lines. List what it skipped."""
    skipped = {printable(name): cause for name, cause in getattr(result, "skipped", {}).items()}
    if wants_json():
        echo_json(vars(result) | {"skipped": skipped} if skipped else result)
    else:
        click.echo("\n".join(map(printable, lines)))
    exit_if_skipped(skipped)


def exit_if_skipped(skipped: dict[str, str]) -> None:
    for name, cause in skipped.items():
        click.echo(printable(f"Skipped {name}: {cause}"), err=True)
    if skipped:
        click.get_current_context().exit(EXIT_SKIPPED)
