from typing import Any

import click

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
def command(assignments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Store the features of images, in files, folders, WebDataset tars or Parquet.

    Run again, it does only what is missing or changed.
    """
    from captioner.devices import keep_freed_memory
    from extract.base.settings import parse_assignments
    from pipelines.extraction import extract_features

    keep_freed_memory()
    result = extract_features(settings=parse_assignments(assignments), **options)
    counts = f"{result.extracted} extracted, {result.unchanged} unchanged"
    _shared.finish(result, as_json, f"{result.store}: {counts}, {len(result.skipped)} skipped")
