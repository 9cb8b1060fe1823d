"""Checking every record of a store, and setting damage aside."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from extract.store.manifest import Manifest, list_shards, write_ledger
from extract.store.records import ViewRecord
from extract.store.shards import DamagedShardError, read_arrays, read_entries, write_shard
from extract.store.writer import StoreWriter

DAMAGED_FOLDER = "damaged"


@dataclass
class Verification:
    shards: int = 0
    records: int = 0  # sound ones, counted once for each view
    damage: dict[str, str] = field(default_factory=dict)  # shard to its first fault
    repaired: bool = False


def verify_store(store: Path, *, repair: bool = False) -> Verification:
    """Read every record. To repair is to drop the damaged ones, so that they are made again."""
    views = Manifest.read(store).views
    shards = [shard for view in views for shard in list_shards(store, view)]
    result = Verification(shards=len(shards))
    for shard in tqdm(shards, desc="Verifying", unit="shard", disable=None, leave=False):
        sound, fault = _read_shard(store, shard)
        result.records += len(sound)
        if fault:
            result.damage[shard] = fault
    if repair and result.damage:
        with StoreWriter(store):
            for shard in result.damage:
                _set_aside(store, shard, views[Path(shard).parent.name].dtype)
        result.repaired = True
    return result


def _read_shard(store: Path, shard: str) -> tuple[list[ViewRecord], str | None]:
    try:
        entries = read_entries(store, shard)
    except DamagedShardError as error:
        return [], error.cause
    sound, fault = [], None
    for entry in entries:
        try:
            arrays = read_arrays(store, entry)
        except DamagedShardError as error:
            fault = fault or error.cause
        else:
            fields: dict[str, Any] = {**arrays, "width": entry.width, "height": entry.height}
            sound.append(ViewRecord(entry.key, **fields, origin=entry.origin))
    return sound, fault


def _set_aside(store: Path, shard: str, dtype: str) -> None:
    """Move the shard to `damaged/`, and put its sound records back under the same name."""
    path, view = store / shard, Path(shard).parent.name
    sound, _ = _read_shard(store, shard)
    if path.exists():
        (store / DAMAGED_FOLDER).mkdir(exist_ok=True)
        path.replace(store / DAMAGED_FOLDER / shard.replace("/", "-"))
    if not write_shard(path, sound, dtype):
        write_ledger(store, view, [other for other in list_shards(store, view) if other != shard])
