"""Adding to a store."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from extract.base.errors import StoreError
from extract.base.files import holds_other_files, remove_partial_files
from extract.base.outputs import claim_output
from extract.store import shards
from extract.store.manifest import MANIFEST_NAME, Manifest, ViewInfo
from extract.store.records import ViewRecord, encode


class StoreWriter:
    """The one writer of a store, which it creates if need be. Use it in a `with` block.

    It hands out shard names of a new generation. `add_shard` writes one here; a worker elsewhere
    calls `write_shard` with a name from `reserve_shard`, and the writer then hears `note_shard`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        manifest = self.path / MANIFEST_NAME
        if self.path.is_file() or (not manifest.exists() and holds_other_files(self.path)):
            raise StoreError(f"{self.path}: exists and is not a feature store; name a new folder")
        with ExitStack() as stack:
            stack.enter_context(claim_output(self.path, kind="folder"))
            if not manifest.exists():
                Manifest().write(self.path)
            self._manifest = Manifest.read(self.path)
            self.views = self._manifest.views
            self._generation = 1 + max(map(shards.generation_of, self._tidy()), default=0)
            self._held = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._held:
            try:
                self._tidy()
            except OSError:
                if error_type is None:  # otherwise the first error is the one to show
                    raise

    def ensure_view(self, view: str, info: ViewInfo) -> None:
        self.ensure_views({view: info})

    def ensure_views(self, views: Mapping[str, ViewInfo]) -> None:
        """Begin those that hold nothing yet, unless another holds features of another kind."""
        new = {view: info.named(view) for view, info in views.items()}
        for view in views:
            if view in self.views and shards.list_shards(self.path, view):
                self._check_alike(view, self.views[view], new.pop(view))
        for view in new:
            (self.path / view).mkdir(exist_ok=True)
        if new:
            self.views.update(new)
            self._manifest.write(self.path)

    def set_sources(self, sources: Iterable[Path]) -> None:
        if (paths := [str(source) for source in sources]) != self._manifest.sources:
            self._manifest.sources = paths
            self._manifest.write(self.path)

    def reserve_shard(self, view: str) -> Path:
        """An unused shard's path."""
        return self.path / view / f"{self._generation:06d}-{next(self._numbers):06d}.lmdb"

    def note_shard(self, shard: Path) -> None:
        if shard.exists():  # None is written for no records.
            shards.append_to_ledger(shard)

    def add_shard(self, view: str, records: Iterable[ViewRecord]) -> int:
        dtype, shard = self.views[view].dtype, self.reserve_shard(view)
        count = shards.write_shard(shard, ((record, encode(record, dtype)) for record in records))
        self.note_shard(shard)
        return count

    def _check_alike(self, view: str, stored: ViewInfo, info: ViewInfo) -> None:
        # A model may read features that differ in these, but one view does not mix them.
        was, now = (
            {"dtype": i.dtype, "precision": i.provenance.get("precision")} for i in (stored, info)
        )
        differences = stored.differences(info)
        differences += [f"{k} is {was[k]}, not {now[k]}" for k in was if was[k] != now[k]]
        if differences:
            raise StoreError(
                f"{self.path}: its {view} view is from another extractor "
                f"({'; '.join(differences)}); use the same settings, or a new store"
            )

    def _tidy(self) -> list[str]:
        """Remove killed writers' files, note the shards they committed, and list all shards."""
        remove_partial_files(self.path)
        everything = []
        for view in self.views:
            (self.path / view).mkdir(exist_ok=True)
            remove_partial_files(self.path / view)
            listed = shards.list_shards(self.path, view)
            if listed != shards.read_ledger(self.path, view):
                shards.write_ledger(self.path, view, listed)
            everything += listed
        return everything
