"""Checking a store's records, and dropping those that are damaged or superseded."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from extract.base.files import atomic_path, remove_partial_files
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.store import shards
from extract.store.manifest import Manifest
from extract.store.origins import is_unchanged, locate
from extract.store.reader import FeatureStore
from extract.store.records import Entry
from extract.store.shards import DamagedShardError, RecordGoneError, generation_of, list_shards
from extract.store.writer import StoreWriter

DAMAGED_FOLDER = "damaged"


@dataclass
class Verification:
    shards: int = 0
    records: int = 0  # sound ones, counted once for each view
    damage: dict[str, str] = field(default_factory=dict)  # shard to its first fault
    repaired: bool = False


@dataclass
class Compaction:
    store: Path
    records: int = 0  # superseded or stale, and now gone
    shards: int = 0  # rewritten or removed
    bytes_freed: int = 0


def verify_store(store: PathLike, *, repair: bool = False) -> Verification:
    """Read every record. To repair is to drop the damaged ones, so that they are made again."""
    manifest = Manifest.read(store := Path(store))
    listed = [shard for view in manifest.views for shard in list_shards(store, view)]
    result = Verification(shards=len(listed))
    for shard in counted(listed, "Verifying", unit="shards"):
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


def compact_store(store: PathLike) -> Compaction:
    """Drop every superseded record. It may be killed, and the store read meanwhile.

    A record never leaves its shard, so each shard is a step of its own, and readers find theirs.
    """
    result = Compaction(store := Path(store))
    Manifest.read(store)  # A writer would make a store of any new path.
    with StoreWriter(store):
        opened = FeatureStore(store)
        for view in opened.views:
            # Oldest first, so that dropping a record never uncovers an earlier one.
            for shard in counted(list_shards(store, view), f"Compacting {view}", unit="shards"):
                entries = shards.read_entries(store, shard)
                kept = [entry for entry in entries if opened.entries(view).get(entry.key) == entry]
                if len(kept) < len(entries):
                    result.bytes_freed += (store / shard).stat().st_size
                    _keep_only(store, shard, kept)
                    result.bytes_freed -= (store / shard).stat().st_size if kept else 0
                    result.records += len(entries) - len(kept)
                    result.shards += 1
    return result


def _keep_only(store: Path, shard: str, kept: list[Entry]) -> None:
    """Leave only these of its records in a shard, or remove it. Call it as the store's writer."""
    if not shards.write_shard(store / shard, (shards.read_record(store, e) for e in kept)):
        view = Path(shard).parent.name
        # In this order, or a kill between the two would look like the loss of a shard.
        shards.write_ledger(store, view, [s for s in list_shards(store, view) if s != shard])
        (store / shard).unlink(missing_ok=True)


def _check_shard(store: Path, shard: str, manifest: Manifest) -> tuple[list[Entry], str | None]:
    """Its sound records, and its first fault."""
    view, sound = Path(shard).parent.name, []
    entries, fault = _read_index(store, shard)
    for entry in entries:
        try:
            record, _ = shards.read_record(store, entry)
        except DamagedShardError as error:
            fault = fault or error.cause
        except RecordGoneError:
            continue
        else:
            if misfit := manifest.views[view].misfit(record):
                fault = fault or f"the record of {entry.key} does not fit its view: {misfit}"
            else:
                sound.append(entry)
    # What `compact` has removed meanwhile is no damage.
    return sound, fault if fault and shard in list_shards(store, view) else None


def _read_index(store: Path, shard: str) -> tuple[list[Entry], str | None]:
    """Its entries, or else its fault."""
    try:
        return shards.read_entries(store, shard), None
    except DamagedShardError as error:
        return [], error.cause


def _set_aside(store: Path, shard: str, manifest: Manifest) -> None:
    """Copy the shard to `damaged/`, and leave only its sound records in place."""
    sound, fault = _check_shard(store, shard, manifest)  # again, now that nobody else writes
    if not fault:
        return
    _drop_superseded(store, shard, sound, manifest)
    if (store / shard).exists():
        (folder := store / DAMAGED_FOLDER).mkdir(exist_ok=True)
        remove_partial_files(folder)
        with atomic_path(folder / shard.replace("/", "-")) as copy:
            shutil.copyfile(store / shard, copy)
    _keep_only(store, shard, sound)


def _drop_superseded(store: Path, shard: str, sound: list[Entry], manifest: Manifest) -> None:
    """Otherwise an image's older record would come back in place of the lost one."""
    listed, _ = _read_index(store, shard)
    lost = {entry.key for entry in {*listed} - {*sound}}

    def is_stale(entry: Entry) -> bool:
        if listed or not entry.origin:
            return entry.key in lost
        # The lost keys are unknown, but a record is only superseded when its file changes.
        file = locate(Path(manifest.sources[entry.origin.source]) / entry.origin.path)
        return file is not None and not is_unchanged(file, entry.origin)

    for older in list_shards(store, Path(shard).parent.name):
        if generation_of(older) >= generation_of(shard):
            break
        if stale := set(filter(is_stale, _read_index(store, older)[0])):
            entries, _ = _check_shard(store, older, manifest)
            _keep_only(store, older, [entry for entry in entries if entry not in stale])
