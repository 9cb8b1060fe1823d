from pathlib import Path
from typing import Any

import click

from pipelines.commands import _shared


@click.command("inspect")
@click.argument("path", type=_shared.PATH)
@click.option("--list", "as_list", is_flag=True, help="A JSON line for each image or caption.")
@_shared.json_option
def command(path: Path, as_list: bool, as_json: bool) -> None:
    """Show what a store, a run or a caption file holds."""
    from pipelines.inspection import describe, list_contents

    if as_list:
        for entry in list_contents(path):
            _shared.echo_json(entry)
    elif as_json:
        _shared.echo_json(describe(path))
    else:
        _echo_tree(describe(path))


def _echo_tree(tree: dict[str, Any], indent: str = "") -> None:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            click.echo(f"{indent}{key}:")
            _echo_tree(value, indent + "  ")
        elif value not in ({}, [], ""):
            text = ", ".join(value) if isinstance(value, list) else str(value)
            click.echo(f"{indent}{key}: {_shared.printable(text)}")
