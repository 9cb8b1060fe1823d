"""Options and output conventions that several commands share."""

import json
from pathlib import Path
from typing import Any

import click

EXIT_SKIPPED = 3

PATH = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change one setting."
)
device_option = click.option(
    "--device", default="auto", show_default=True, help="auto (a GPU if any), cpu, cuda or cuda:N."
)


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, default=str))
