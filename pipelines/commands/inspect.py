from pathlib import Path
from typing import Any

import click

import captioner
from extract.base.progress import idle
from pipelines.commands import _shared
from pipelines.commands._scoring import points


@click.command("inspect")
@click.argument("path", type=_shared.PATH)
@click.option("--list", "as_list", is_flag=True, help="A JSON line for each image or caption.")
@_shared.column_options
@_shared.json_option
def command(path: Path, as_list: bool, **columns: str | None) -> None:
    """Show what a store, a run or a caption file holds."""
    from captioner.metrics.scoring import SCORE_KEYS

    if as_list:
        entries = captioner.list_contents(path, **columns)
        with idle():  # It goes at the pace of whoever reads.
            for entry in entries:
                _shared.echo_json(entry)
        return
    summary = captioner.describe(path, **columns)
    if _shared.wants_json():
        _shared.echo_json(summary)
        return
    for scores in (stage["scores"] for stage in summary.get("stages", {}).values()):
        scores |= {key: points(scores[key]) for key in SCORE_KEYS if key in scores}
    _echo_tree(summary)


def _echo_tree(tree: dict[str, Any], indent: str = "") -> None:
    for key, value in tree.items():
        if value in ({}, [], (), "", None):
            continue
        label = f"{indent}{_shared.printable(key)}:"
        if isinstance(value, dict):
            click.echo(label)
            _echo_tree(value, indent + "  ")
        else:
            parts = value if isinstance(value, list | tuple) else [value]
            click.echo(f"{label} {_shared.printable(', '.join(map(str, parts)))}")
