"""Streaming published features into a store."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from extract.base.errors import ExtractError, SettingsError
from extract.base.paths import PathLike, as_paths
from extract.base.progress import activity, counted
from extract.base.settings import comma_separated, with_changes
from extract.formats.finding import find_sources
from extract.formats.source import Bare, Row, Source
from extract.settings import StoreSettings
from extract.store import VIEWS, FeatureStore, KeyMatcher, StoreWriter, ViewInfo, ViewRecord
from extract.store.records import encode, rounded
from extract.store.shards import Encoded, read_record, write_shard

_ROWS_TO_MEASURE = 5
_SHARD_SIZE = 1024  # about 130 MB of the published regions in float16

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    store: StoreSettings = field(default_factory=StoreSettings)
    channels: Literal["auto", "first", "last"] = "auto"  # which axis of a bare array is its width


@dataclass
class ImportResult:
    """Counts are of records: an image with a grid and regions counts twice."""

    store: Path
    layouts: dict[str, str] = field(default_factory=dict)  # by view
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
    chosen, wanted = with_changes(_Settings(), settings or {}), comma_separated(views)
    kind = "grid" if {item.rpartition("=")[2] for item in wanted} == {"grid"} else "regions"
    bare, result = Bare(kind, chosen.channels), ImportResult(Path(out))
    with activity("Finding feature files"):
        sources = find_sources(as_paths(paths), Path(ids) if ids else None, bare, result.skipped)
    infos = {
        view: _describe(kind, sources, chosen.store.dtype).named(view)
        for view, kind in _choose_views(wanted, sources).items()
    }
    with StoreWriter(result.store) as writer:
        writer.ensure_views(infos)
        store = FeatureStore(out)
        # So that regions by COCO id join the grid that was extracted from the image files.
        others = (key for view in store.views if view not in infos for key in store.entries(view))
        matcher = KeyMatcher({key: store.image_path(key) for key in others})
        for view, info in infos.items():
            result.layouts[view] = info.identity["imported"]
            rows = counted(_rows(sources, info.kind), f"Importing {view}")
            records = _new_records(rows, store, view, matcher, replace, result)
            size = chosen.store.shard_size or _SHARD_SIZE
            while write_shard(shard := writer.reserve_shard(view), islice(records, size)):
                writer.note_shard(shard)
    if result.repeated:
        logger.info("%d rows are copies of earlier ones", result.repeated)
    return result


def _choose_views(wanted: list[str], sources: list[Source]) -> dict[str, str]:
    """Each view's kind."""
    held = [kind for kind in VIEWS if any(source.kind == kind for source in sources)]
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


def _rows(sources: list[Source], kind: str) -> Iterator[Row]:
    return (row for source in sources if source.kind == kind for row in source.rows())


def _describe(kind: str, sources: list[Source], dtype: str) -> ViewInfo:
    """Its widths are found by a vote, since a damaged row can pass for another width."""
    if len(layouts := sorted({s.layout for s in sources if s.kind == kind})) > 1:
        raise ExtractError(
            f"these files hold {kind} in different layouts ({', '.join(layouts)}); "
            "import each into a view or a store of its own"
        )
    votes: Counter[tuple[int, int]] = Counter()
    first_fault = ""
    for place, read in _rows(sources, kind):
        try:
            record = rounded(read(), "float32")
            votes[record.features.shape[1], 0 if record.pooled is None else len(record.pooled)] += 1
        except (ValueError, OSError, ExtractError) as error:
            first_fault = first_fault or f"{place}: {error}"
        if votes.total() == _ROWS_TO_MEASURE:
            break
    if not votes:
        raise ExtractError(first_fault or "these files hold no rows")
    width, pooled = max(votes, key=lambda pair: (votes[pair], pair))  # Cuts are commoner damage.
    return ViewInfo(width, dtype, {"imported": layouts[0]}, kind=kind, pooled=pooled)


def _new_records(
    rows: Iterable[Row],
    store: FeatureStore,
    view: str,
    matcher: KeyMatcher,
    may_replace: bool,
    result: ImportResult,
) -> Iterator[Encoded]:
    """The sound records that the store lacks; all others are entered in the result."""
    info, stored = store.views[view], store.entries(view)
    seen: dict[str, bytes] = {}  # each record's checksum
    for place, read in rows:
        try:
            record = read()
            record = record if record.key in stored else _matched(record, matcher)
            data = encode(record, info.dtype)
            if misfit := info.misfit(record):
                raise ValueError(f"has {misfit} like the others")
            if seen.get(record.key, data[:4]) != data[:4]:
                raise ValueError(f"the id {record.key} came before, with other values")
        except (ValueError, OSError, ExtractError) as error:
            result.skipped[place] = str(error)
            continue
        if record.key in seen:
            result.repeated += 1
            continue
        seen[record.key] = data[:4]
        if entry := stored.get(record.key):
            same_size = (entry.width, entry.height) == (record.width, record.height)
            if same_size and read_record(store.path, entry)[1] == data:
                result.unchanged += 1
                continue
            if not may_replace:
                raise ExtractError(
                    f"{place}: {store.path} has other {view} for {record.key}; "
                    "pass --replace to replace such records, or name a new view or store"
                )
            result.replaced += 1
        result.imported += 1
        yield record, data


def _matched(record: ViewRecord, matcher: KeyMatcher) -> ViewRecord:
    """Under the key that other views have for its image, if any."""
    matches = matcher.match(record.key)
    if len(matches) > 1:
        raise ValueError(f"the id {record.key} fits both {matches[0]} and {matches[1]}")
    return dataclasses.replace(record, key=matches[0]) if matches else record
