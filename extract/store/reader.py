"""Reading a store."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from extract.archives.members import Member
from extract.base.bulk import collector_paused
from extract.base.paths import PathLike
from extract.store import shards
from extract.store.manifest import Manifest, ViewInfo
from extract.store.origins import is_unchanged, locate
from extract.store.records import Entry, Record, ViewRecord
from extract.store.shards import DamagedShardError, RecordGoneError, list_shards


class FeatureStore(Mapping[str, Record]):
    """A read-only mapping from an image's key to its record.

    It takes no locks, works on a read-only disk, and may be forked or pickled into workers.
    """

    @collector_paused()
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        manifest = Manifest.read(Path(path))
        self.views: dict[str, ViewInfo] = manifest.views
        self.sources = [Path(source) for source in manifest.sources]
        self._entries = {view: _latest_entries(self.path, view) for view in self.views}
        # By view: the keys whose image changed, and has since been extracted for other views only.
        self.stale = _remove_stale(self._entries)
        for view, entries in self._entries.items():
            if any(entry.origin and entry.origin.is_dim for entry in entries.values()):
                self.views[view].provenance["holds_dim_pictures"] = True
        self._keys = dict.fromkeys(sorted({k for view in self._entries.values() for k in view}))

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: str) -> Record:
        if key not in self._keys:
            raise KeyError(key)
        found = {v: self.read_view(key, v) for v in self.views if key in self.entries(v)}
        return Record(key, found, *self.image_size(key))

    def entries(self, view: str) -> Mapping[str, Entry]:
        """What the view holds, without reading any features."""
        return self._entries.get(view, {})

    def read_view(self, key: str, view: str) -> ViewRecord:
        """One view of an image. A KeyError if the store lacks it."""
        entry = self.entries(view)[key]
        try:
            return shards.read_record(self.path, entry)[0]
        except DamagedShardError:
            if entry.shard in list_shards(self.path, view):
                raise
            raise RecordGoneError(self.path, key) from None

    def image_size(self, key: str) -> tuple[int | None, int | None]:
        """Width and height. Regions' come first, since their boxes are in that frame."""
        for view in sorted(self.views, key=lambda name: self.views[name].kind != "regions"):
            if (entry := self.entries(view).get(key)) and entry.width:
                return entry.width, entry.height
        return None, None

    def digests(self, keys: Iterable[str], view: str | None = None) -> dict[str, str]:
        """What a picture is known by under any name: its file's digest, or else its features'.

        With a `view`, no other is asked.
        """
        digests, views = {}, [*map(self.entries, [view] if view else sorted(self.views))]
        imported = defaultdict(list)  # by shard
        for key in keys:
            if not (found := [entries[key] for entries in views if key in entries]):
                raise KeyError(key)
            if origins := [entry.origin for entry in found if entry.origin]:
                digests[key] = origins[0].digest
            else:
                imported[found[0].shard].append(found[0])
        for shard in imported.values():
            digests |= self._feature_digests(shard)
        return digests

    def _feature_digests(self, entries: list[Entry]) -> dict[str, str]:
        """Of three rows each, since all would mean reading the whole store."""
        info = self.views[Path(entries[0].shard).parent.name]
        dtype = np.dtype(info.dtype).newbyteorder("<")
        samples = shards.sample_rows(self.path, entries, info.width * dtype.itemsize)
        with np.errstate(over="ignore"):
            halves = (np.frombuffer(sample, dtype).astype("<f2") for sample in samples)
            return {
                entry.key: hashlib.sha256(rows.tobytes()).hexdigest()[:32]
                for entry, rows in zip(entries, halves, strict=True)
            }

    def image_path(self, key: str) -> Path | None:
        """Where the image was when it was last extracted; None for imported records."""
        for entries in self._entries.values():
            if (entry := entries.get(key)) and entry.origin:
                return self.sources[entry.origin.source] / entry.origin.path
        return None

    def original(self, key: str) -> Path | Member | None:
        """The file that a record was made from, if it is still that picture."""
        entries = (view.get(key) for view in self._entries.values())
        origin = next((entry.origin for entry in entries if entry and entry.origin), None)
        picture = locate(path) if (path := self.image_path(key)) else None
        return picture if picture and origin and is_unchanged(picture, origin) else None


def _latest_entries(store: Path, view: str) -> dict[str, Entry]:
    """It lists the shards until none is new: a record leaves one only once another has its key."""
    found: dict[str, list[Entry]] = {}
    while new := [shard for shard in list_shards(store, view) if shard not in found]:
        for shard in new:
            try:
                found[shard] = shards.read_entries(store, shard)
            except DamagedShardError:
                if shard in list_shards(store, view):  # or else `compact` has just removed it
                    raise
    # Shards sort oldest first, so the later generation wins.
    return {entry.key: entry for shard in sorted(found) for entry in found[shard]}


def _remove_stale(views: dict[str, dict[str, Entry]]) -> dict[str, list[str]]:
    """Two versions of an image never make one record: views of the older count as missing."""
    digests: dict[str, str] = {}
    disputed = {
        key
        for entries in views.values()
        for key, entry in entries.items()
        if entry.origin and digests.setdefault(key, entry.origin.digest) != entry.origin.digest
    }
    stale: dict[str, list[str]] = {}
    for key in sorted(disputed):
        versions = {
            view: (Path(entry.shard).name, entry.origin.digest)
            for view, entries in views.items()
            if (entry := entries.get(key)) and entry.origin
        }
        _, latest = max(versions.values())
        for view in (view for view, (_, digest) in versions.items() if digest != latest):
            del views[view][key]
            stale.setdefault(view, []).append(key)
    return stale
