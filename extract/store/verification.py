"""Checking every record of a store, and setting damage aside."""

from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from extract.store.manifest import Manifest, generation_of, list_shards, write_ledger
from extract.store.origins import is_unchanged
from extract.store.records import Entry, ViewRecord
from extract.store.shards import DamagedShardError, read_entries, read_record, write_shard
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
    manifest = Manifest.read(store)
    shards = [shard for view in manifest.views for shard in list_shards(store, view)]
    result = Verification(shards=len(shards))
    for shard in tqdm(shards, desc="Verifying", unit="shard", disable=None, leave=False):
        sound, fault = _read_shard(store, shard)
        result.records += len(sound)
        if fault:
            result.damage[shard] = fault
    if repair and result.damage:
        with StoreWriter(store):
            for shard in result.damage:
                _set_aside(store, shard, manifest)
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
            sound.append(read_record(store, entry))
        except DamagedShardError as error:
            fault = fault or error.cause
    return sound, fault


def _set_aside(store: Path, shard: str, manifest: Manifest) -> None:
    """Move the shard to `damaged/`, and put its sound records back under the same name."""
    sound, _ = _read_shard(store, shard)
    _drop_superseded(store, shard, {record.key for record in sound}, manifest)
    if (store / shard).exists():
        (store / DAMAGED_FOLDER).mkdir(exist_ok=True)
        (store / shard).replace(store / DAMAGED_FOLDER / shard.replace("/", "-"))
    _rewrite(store, shard, sound, manifest)


def _drop_superseded(store: Path, shard: str, sound: set[str], manifest: Manifest) -> None:
    """Otherwise an image's older record would come back in place of the lost one."""
    listed = _entries(store, shard)
    lost = {entry.key for entry in listed} - sound

    def is_stale(entry: Entry) -> bool:
        if listed or not entry.origin:
            return entry.key in lost
        # The lost keys are unknown, but a record is only superseded when its file changes.
        file = Path(manifest.sources[entry.origin.source]) / entry.origin.path
        return file.exists() and not is_unchanged(file, entry.origin)

    for older in list_shards(store, Path(shard).parent.name):
        if generation_of(older) >= generation_of(shard):
            break
        if stale := {entry.key for entry in _entries(store, older) if is_stale(entry)}:
            records, _ = _read_shard(store, older)
            _rewrite(store, older, [r for r in records if r.key not in stale], manifest)


def _entries(store: Path, shard: str) -> list[Entry]:
    try:
        return read_entries(store, shard)
    except DamagedShardError:
        return []


def _rewrite(store: Path, shard: str, records: list[ViewRecord], manifest: Manifest) -> None:
    view = Path(shard).parent.name
    if not write_shard(store / shard, records, manifest.views[view].dtype):
        write_ledger(store, view, [other for other in list_shards(store, view) if other != shard])
        (store / shard).unlink(missing_ok=True)
