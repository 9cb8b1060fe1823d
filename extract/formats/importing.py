"""Streaming published features into a store."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from extract.base.errors import ExtractError, SettingsError
from extract.base.paths import PathLike, as_paths
from extract.base.progress import activity, counted
from extract.base.settings import comma_separated, with_changes
from extract.formats.finding import find_sources
from extract.formats.source import Source
from extract.settings import StoreSettings
from extract.store import FeatureStore, KeyMatcher, StoreWriter, ViewInfo, ViewRecord
from extract.store.records import rounded
from extract.store.shards import EncodedRecord, read_encoded, write_encoded
from extract.store.views import VIEWS

_ROWS_TO_MEASURE = 5
_SHARD_SIZE = 1024  # about 130 MB of the published regions in float16

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    store: StoreSettings = field(default_factory=StoreSettings)


@dataclass
class ImportResult:
    """Counts are of records: an image with a grid and regions counts twice."""

    store: Path
    layouts: dict[str, str]  # by view
    imported: int = 0
    replaced: int = 0  # of those imported: the store had other values under their id
    unchanged: int = 0
    repeated: int = 0  # rows that are copies of earlier ones
    skipped: dict[str, str] = field(default_factory=dict)  # the place, and the cause


def import_features(
    paths: PathLike | Sequence[PathLike],
    out: PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    views: str | Sequence[str] = (),
    ids: PathLike | None = None,
    replace: bool = False,
) -> ImportResult:
    """Add TSV, npy, npz or HDF5 features to a store. What it already holds is not written again.

    `views` says what to take, and as which view: `NAME`, or `NAME=KIND` where the files hold both
    a grid and regions. By default each kind that they hold becomes the view of that name.
    `ids` is the file that lists the images of one stacked array. A record whose id the store has
    with other values is an error, unless `replace` is set.
    """
    chosen = with_changes(_Settings(), settings or {}).store
    dtype, shard_size = chosen.dtype, chosen.shard_size or _SHARD_SIZE
    wanted = comma_separated(views)
    rows_are = "grid" if {item.rpartition("=")[2] for item in wanted} == {"grid"} else "regions"
    with activity("Finding feature files"):
        sources = find_sources(as_paths(paths), Path(ids) if ids else None, rows_are)
    by_kind = {kind: found for kind in VIEWS if (found := [s for s in sources if kind in s.kinds])}
    infos = {
        view: _describe(kind, by_kind[kind], dtype).named(view)
        for view, kind in _choose_views(wanted, list(by_kind)).items()
    }
    result = ImportResult(Path(out), {v: info.identity["imported"] for v, info in infos.items()})
    with StoreWriter(result.store) as writer:
        writer.ensure_views(infos)
        store = FeatureStore(out)
        # So that regions by COCO id join the grid that was extracted from the image files.
        others = (key for view in store.views if view not in infos for key in store.entries(view))
        matcher = KeyMatcher({key: store.image_path(key) for key in others})
        for view, info in infos.items():
            records = _ViewImport(store, view, info, matcher, result, replace).new(
                by_kind[info.kind]
            )
            while write_encoded(shard := writer.reserve_shard(view), islice(records, shard_size)):
                writer.note_shard(shard)
    if result.repeated:
        logger.info("%d rows are copies of earlier ones", result.repeated)
    return result


def _choose_views(wanted: list[str], held: list[str]) -> dict[str, str]:
    """Each view's kind."""
    views = {}
    for item in wanted or held:
        name, _, kind = item.partition("=")
        kinds = [kind or name] if kind or name in VIEWS else held
        if len(kinds) > 1:
            choices = " or ".join(f"{name}={kind}" for kind in kinds)
            raise SettingsError(f"these files hold two kinds of view; pass --views {choices}")
        if kinds[0] not in held:
            raise SettingsError(f"these files hold {' and '.join(held)}, not {kinds[0]}")
        if name in views:
            raise SettingsError(f"--views names {name} twice")
        views[name] = kinds[0]
    return views


def _describe(kind: str, sources: list[Source], dtype: str) -> ViewInfo:
    if len(layouts := sorted({source.layout for source in sources})) > 1:
        raise ExtractError(
            f"these files hold {kind} in different layouts ({', '.join(layouts)}); "
            "import each into a view or a store of its own"
        )
    width, pooled = _widths(kind, sources)
    return ViewInfo(width, dtype, {"imported": layouts[0]}, kind=kind, pooled=pooled)


def _widths(kind: str, sources: list[Source]) -> tuple[int, int]:
    """Of features and pooled vectors, by a vote: a damaged row can pass for another width."""
    votes: Counter[tuple[int, int]] = Counter()
    first_fault = ""
    for row in (row for source in sources for row in source.rows(kind)):
        try:
            record = rounded(row.read(), "float32")
            votes[record.features.shape[1], 0 if record.pooled is None else len(record.pooled)] += 1
        except (ValueError, OSError, ExtractError) as error:
            first_fault = first_fault or f"{row.place}: {error}"
        if votes.total() == _ROWS_TO_MEASURE:
            break
    if not votes:
        raise ExtractError(first_fault or "these files hold no rows")
    return max(votes, key=lambda widths: (votes[widths], widths))  # Cuts are the commoner damage.


@dataclass
class _ViewImport:
    store: FeatureStore  # as it was before the import
    view: str
    info: ViewInfo
    matcher: KeyMatcher
    result: ImportResult
    may_replace: bool

    def new(self, sources: list[Source]) -> Iterator[EncodedRecord]:
        """The sound records that the store lacks; all others are entered in the result."""
        seen: dict[str, bytes] = {}  # each record's checksum
        rows = (row for source in sources for row in source.rows(self.info.kind))
        for row in counted(rows, f"Importing {self.view}"):
            try:
                record = self._encoded(self._keyed(row.read()))
                if seen.get(record.key, record.data[:4]) != record.data[:4]:
                    raise ValueError(f"the id {record.key} came before, with other values")
            except (ValueError, OSError, ExtractError) as error:
                self.result.skipped[row.place] = str(error)
                continue
            if record.key in seen:
                self.result.repeated += 1
                continue
            seen[record.key] = record.data[:4]
            if entry := self.store.entries(self.view).get(record.key):
                if read_encoded(self.store.path, entry) == record:
                    self.result.unchanged += 1
                    continue
                if not self.may_replace:
                    raise ExtractError(
                        f"{row.place}: {self.store.path} has other {self.view} for {record.key}; "
                        "pass --replace to replace such records, or name a new view or store"
                    )
                self.result.replaced += 1
            self.result.imported += 1
            yield record

    def _keyed(self, record: ViewRecord) -> ViewRecord:
        if record.key in self.store.entries(self.view):
            return record
        matches = self.matcher.match(record.key)
        if len(matches) > 1:
            raise ValueError(f"the id {record.key} fits both {matches[0]} and {matches[1]}")
        return dataclasses.replace(record, key=matches[0]) if matches else record

    def _encoded(self, record: ViewRecord) -> EncodedRecord:
        """Raises if the store would refuse the record."""
        encoded = EncodedRecord.of(record, self.info.dtype)
        if (width := record.features.shape[1]) != self.info.width:
            raise ValueError(f"features are {width} wide, not {self.info.width} like the others")
        if misfit := self.info.misfit(record):
            raise ValueError(f"has {misfit} like the others")
        return encoded
