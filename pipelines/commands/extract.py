from typing import Any

import click

import captioner
from pipelines.commands import _shared


@click.command("extract")
@click.argument("paths", nargs=-1, required=True, type=_shared.PATH)
@click.option("--out", type=_shared.PATH, default="features", show_default=True, help="The store.")
@click.option(
    "--preset",
    type=click.Choice(["paper", "light", "modern"]),
    default="paper",
    show_default=True,
    help="The papers' networks, small ones like them, or SigLIP, which captions best.",
)
@click.option(
    "--views",
    help="Some of the preset's views, or your own names, each with --set NAME.backbone=MODEL.  "
    "[default: all of the preset's]",
)
@click.option(
    "--workers", type=int, help="Ray workers; 0 does without Ray.  [default: all that fit]"
)
@_shared.device_option
@_shared.cluster_options
@_shared.set_option
@_shared.json_option
def command(**options: Any) -> None:
    """Store the features of images, in files, folders, WebDataset tars or Parquet.

    Run again, it does only what is missing or changed.
    """
    result = captioner.extract_features(**options)
    counts = f"{result.extracted} extracted, {result.unchanged} unchanged"
    _shared.show(result, f"{result.store}: {counts}, {len(result.skipped)} skipped")
