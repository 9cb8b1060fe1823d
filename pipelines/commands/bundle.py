from typing import Any

import click

import captioner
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
@_shared.names_options
@_shared.stage_option
@_shared.preset_option
@_shared.set_option
@_shared.json_option
def command(**options: Any) -> None:
    """Write a run with its extractor's weights, for machines that are offline."""
    result = captioner.write_bundle(**options)
    _shared.show(result, f"{result.path}: {result.bytes / 1e6:,.0f} MB; pass it as --run")
