from pathlib import Path

import click

from pipelines.commands import _shared


@click.command("export")
@click.argument("store", type=_shared.PATH)
@click.option(
    "--format",
    "format_",
    type=click.Choice(["tsv", "npz", "hdf5"]),
    required=True,
    help="Bottom-up TSV, ImageCaptioning.pytorch's folders, or meshed-memory-style HDF5.",
)
@click.option("--out", type=_shared.PATH, required=True, help="A new file; for npz, a folder.")
@click.option(
    "--views", default="", help="A view; for hdf5, one of each kind.  [default: all that fit]"
)
@click.option("--keep-keys", is_flag=True, help="Use whole keys as ids, not COCO numbers or stems.")
@_shared.json_option
def command(
    store: Path, format_: str, out: Path, views: str, keep_keys: bool, as_json: bool
) -> None:
    """Write a store in a layout that other projects read."""
    from extract.formats import export_features

    result = export_features(store, out, format_, views, keep_keys)
    summary = f"{out}: {' and '.join(result.views)} of {result.images} images"
    _shared.finish(result, as_json, summary)
