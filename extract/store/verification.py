"""Checking every record of a store, and setting damage aside."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from extract.base.files import atomic_path, remove_partial_files
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.store.compaction import replace_shard
from extract.store.manifest import Manifest, generation_of, list_shards
from extract.store.origins import is_unchanged, locate
from extract.store.records import Entry
from extract.store.shards import DamagedShardError, RecordGoneError, read_entries, read_record
from extract.store.writer import StoreWriter

DAMAGED_FOLDER = "damaged"


@dataclass
class Verification:
    shards: int = 0
    records: int = 0  # sound ones, counted once for each view
    damage: dict[str, str] = field(default_factory=dict)  # shard to its first fault
    repaired: bool = False


def verify_store(store: PathLike, *, repair: bool = False) -> Verification:
    """Read every record. To repair is to drop the damaged ones, so that they are made again."""
    manifest = Manifest.read(store := Path(store))
    shards = [shard for view in manifest.views for shard in list_shards(store, view)]
    result = Verification(shards=len(shards))
    for shard in counted(shards, "Verifying", unit="shards"):
        sound, fault = _check_shard(store, shard, manifest)
        result.records += len(sound)
        if fault:
            result.damage[shard] = fault
    if repair and result.damage:
        with StoreWriter(store):
            for shard in counted(result.damage, "Repairing", unit="shards"):
                _set_aside(store, shard, manifest)
        result.repaired = True
    return result


def _check_shard(store: Path, shard: str, manifest: Manifest) -> tuple[list[Entry], str | None]:
    """Its sound records, and its first fault."""
    view, sound, faults = Path(shard).parent.name, [], []
    try:
        entries = read_entries(store, shard)
    except DamagedShardError as error:
        entries, faults = [], [error.cause]
    for entry in entries:
        try:
            if misfit := manifest.views[view].misfit(read_record(store, entry)):
                faults.append(f"the record of {entry.key} does not fit its view: {misfit}")
            else:
                sound.append(entry)
        except DamagedShardError as error:
            faults.append(error.cause)
        except RecordGoneError:
            continue
    # What `compact` has removed meanwhile is no damage.
    return sound, faults[0] if faults and shard in list_shards(store, view) else None


def _set_aside(store: Path, shard: str, manifest: Manifest) -> None:
    """Copy the shard to `damaged/`, and leave only its sound records in place."""
    sound, fault = _check_shard(store, shard, manifest)  # again, now that nobody else writes
    if not fault:
        return
    _drop_superseded(store, shard, {entry.key for entry in sound}, manifest)
    if (store / shard).exists():
        (folder := store / DAMAGED_FOLDER).mkdir(exist_ok=True)
        remove_partial_files(folder)
        with atomic_path(folder / shard.replace("/", "-")) as copy:
            shutil.copyfile(store / shard, copy)
    replace_shard(store, shard, sound)


def _drop_superseded(store: Path, shard: str, sound: set[str], manifest: Manifest) -> None:
    """Otherwise an image's older record would come back in place of the lost one."""
    listed = _entries(store, shard)
    lost = {entry.key for entry in listed} - sound

    def is_stale(entry: Entry) -> bool:
        if listed or not entry.origin:
            return entry.key in lost
        # The lost keys are unknown, but a record is only superseded when its file changes.
        file = locate(Path(manifest.sources[entry.origin.source]) / entry.origin.path)
        return file is not None and not is_unchanged(file, entry.origin)

    for older in list_shards(store, Path(shard).parent.name):
        if generation_of(older) >= generation_of(shard):
            break
        if stale := {entry.key for entry in _entries(store, older) if is_stale(entry)}:
            entries, _ = _check_shard(store, older, manifest)
            replace_shard(store, older, (entry for entry in entries if entry.key not in stale))


def _entries(store: Path, shard: str) -> list[Entry]:
    try:
        return read_entries(store, shard)
    except DamagedShardError:
        return []
