"""Reclaiming the space of records that later ones have superseded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.store.manifest import Manifest, list_shards, write_ledger
from extract.store.reader import FeatureStore
from extract.store.records import Entry
from extract.store.shards import read_encoded, read_entries, write_encoded
from extract.store.writer import StoreWriter


@dataclass
class Compaction:
    store: Path
    records: int = 0  # superseded or stale, and now gone
    shards: int = 0  # rewritten or removed
    bytes_freed: int = 0


def compact_store(store: PathLike) -> Compaction:
    """Drop every superseded record. It may be killed, and the store read meanwhile.

    A record never leaves its shard, so each shard is a step of its own, and readers find theirs.
    """
    result = Compaction(path := Path(store))
    Manifest.read(path)  # A writer would make a store of any new path.
    with StoreWriter(path):
        opened = FeatureStore(path)
        plans = [plan for view in opened.views for plan in _plans(opened, view)]
        for shard, dropped, kept in counted(plans, "Compacting", unit="shards"):
            before = (path / shard).stat().st_size
            replace_shard(path, shard, kept)
            result.bytes_freed += before - ((path / shard).stat().st_size if kept else 0)
            result.records += dropped
            result.shards += 1
    return result


def replace_shard(store: Path, shard: str, kept: Iterable[Entry]) -> None:
    """Leave only these of its records in a shard, or remove it. Call it as the store's writer."""
    if not write_encoded(store / shard, (read_encoded(store, entry) for entry in kept)):
        view = Path(shard).parent.name
        # In this order, or a kill between the two would look like the loss of a shard.
        write_ledger(store, view, [other for other in list_shards(store, view) if other != shard])
        (store / shard).unlink(missing_ok=True)


def _plans(store: FeatureStore, view: str) -> Iterator[tuple[str, int, list[Entry]]]:
    """Each shard with records that no reader sees, how many those are, and its others.

    Oldest first, so that dropping a record never uncovers an earlier one.
    """
    visible = store.entries(view)
    for shard in counted(list_shards(store.path, view), f"Reading {view}", unit="shards"):
        entries = read_entries(store.path, shard)
        kept = [entry for entry in entries if visible.get(entry.key) == entry]
        if len(kept) < len(entries):
            yield shard, len(entries) - len(kept), kept
