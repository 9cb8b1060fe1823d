from typing import Any

import click

import captioner
from pipelines.commands import _shared


@click.command("export")
@click.argument("store_path", metavar="STORE", type=_shared.PATH)
@click.option(
    "--format",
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
def command(**options: Any) -> None:
    """Write a store in a layout that other projects read."""
    result = captioner.export_features(**options)
    _shared.show(result, f"{result.out}: {' and '.join(result.views)} of {result.images} images")
