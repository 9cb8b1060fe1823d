from pathlib import Path

import click

from pipelines.commands import _shared


@click.command("verify")
@click.argument("store", type=_shared.PATH)
@click.option("--repair", is_flag=True, help="Set damage aside, so that `extract` redoes it.")
@_shared.json_option
def command(store: Path, repair: bool) -> None:
    """Check every record of a store."""
    from extract.store.upkeep import DAMAGED_FOLDER, verify_store

    result = verify_store(store, repair=repair)
    damage = [f"{store / shard}: {cause}" for shard, cause in result.damage.items()]
    counts = f"{store}: {result.records} sound records in {result.shards} shards"
    _shared.show(result, *damage, counts)
    if result.repaired:
        click.echo(f"Damage is now in {store / DAMAGED_FOLDER}; extract or import again.", err=True)
    elif result.damage:
        raise click.ClickException(
            f"{store}: {len(result.damage)} damaged shard(s); --repair sets the damage aside"
        )
