from pathlib import Path

import click

import captioner
from pipelines.commands import _shared


@click.command("compact")
@click.argument("store", type=_shared.PATH)
@_shared.json_option
def command(store: Path) -> None:
    """Reclaim the space of a store's superseded records.

    It is safe to interrupt, and the store can be read meanwhile.
    """
    result = captioner.compact_store(store)
    dropped = f"{result.records:,} superseded record(s) dropped from {result.shards:,} shard(s)"
    _shared.show(result, f"{store}: {dropped}, freeing {result.bytes_freed / 1e6:,.1f} MB")
