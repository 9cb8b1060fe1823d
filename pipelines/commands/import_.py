from typing import Any

import click

import captioner
from pipelines.commands import _shared


@click.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=_shared.PATH)
@click.option("--out", type=_shared.PATH, default="features", show_default=True, help="The store.")
@click.option(
    "--views",
    default="",
    metavar="NAME[=KIND],...",
    help="The views to fill.  [default: grid and regions, whichever the files hold]",
)
@click.option("--ids", type=_shared.PATH, help="The list of a stacked array's images.")
@click.option("--replace", is_flag=True, help="Replace records that have other values.")
@_shared.set_option
@_shared.json_option
def command(**options: Any) -> None:
    """Store published features: TSV, npy, npz or HDF5.

    A folder stands for the feature files in it. Run again, it writes only what is missing.
    The settings are store.dtype (float16 or float32), store.shard_size, and channels (first or
    last: which axis of a bare array is its width).
    """
    result = captioner.import_features(**options)
    counts = f"{result.imported} imported, {result.unchanged} unchanged"
    counts += f", {len(result.skipped)} skipped"
    counts += f", {result.replaced} replaced" if result.replaced else ""
    layouts = ", ".join(f"{view} from {layout}" for view, layout in result.layouts.items())
    _shared.show(result, f"{result.store}: {counts} ({layouts})")
