from typing import Any

import click

from pipelines.commands import _shared


@click.command("bundle")
@click.option("--run", type=_shared.PATH, help="[default: everyday, a bundled model]")
@click.option("--out", type=_shared.PATH, required=True, help="A new folder.")
@click.option(
    "--format",
    type=click.Choice(["torch", "onnx"]),
    default="torch",
    show_default=True,
    help="onnx runs without torch.",
)
@click.option("--int8", is_flag=True, help="For onnx: smaller, faster, and a little less exact.")
@_shared.model_file_option
@_shared.stage_option
@_shared.preset_option
@_shared.set_option
@_shared.json_option
def command(assignments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Write a run with its extractor's weights, for machines that are offline."""
    from extract.base.settings import parse_assignments
    from pipelines.bundles.writing import write_bundle

    result = write_bundle(settings=parse_assignments(assignments), **options)
    if as_json:
        _shared.echo_json(vars(result))
    else:
        size = f"{result.bytes / 1e6:,.0f} MB"
        click.echo(f"{_shared.printable(result.path)}: {size}; pass it as --run")
