"""Writing a store in the layouts that other projects read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from extract.base.errors import ExtractError
from extract.base.files import atomic_folder, atomic_path
from extract.base.outputs import OutputError, claim_output
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.base.settings import comma_separated
from extract.formats.hdf5 import write_hdf5
from extract.formats.ids import ids_for
from extract.formats.per_image import write_npz_folders
from extract.formats.tsv import write_tsv
from extract.store import FeatureStore, ViewRecord

# The kinds of view that each format can hold, by preference. Only HDF5 holds one of each at once.
_KINDS_OF_FORMAT = {"tsv": ("regions",), "npz": ("regions", "grid"), "hdf5": ("regions", "grid")}


@dataclass(frozen=True)
class ExportResult:
    out: Path
    format: str
    views: list[str]
    images: int
    skipped: dict[str, str]  # images whose view is stale, each with that cause


def export_features(
    store_path: PathLike,
    out: PathLike,
    format: str,
    views: str | Sequence[str] = (),
    keep_keys: bool = False,
) -> ExportResult:
    """Write `tsv`, `npz` (a folder) or `hdf5` to a new path, which appears only when complete.

    Ids are COCO numbers or file stems, as other projects expect, unless `keep_keys` is set.
    """
    store, out = FeatureStore(store_path), Path(out)
    chosen = _choose_views(store, format, comma_separated(views))
    ids = ids_for({key for view in chosen for key in store.entries(view)}, keep_keys)
    records = {store.views[view].kind: _records(store, view, ids) for view in chosen}
    with claim_output(out, kind="new"):
        if format == "npz":
            info = store.views[chosen[0]]
            with atomic_folder(out) as staging:
                write_npz_folders(staging, records[info.kind], info)
        elif out.is_dir():
            raise OutputError(f"{out}: is a folder; name a file")
        elif format == "tsv":
            with atomic_path(out) as partial:
                write_tsv(partial, records["regions"])
        else:
            with atomic_path(out) as partial:
                write_hdf5(partial, records)
    skipped = {
        key: f"its image has changed; run `extract --views {view}`"
        for view in chosen
        for key in store.stale.get(view, ())
    }
    return ExportResult(out, format, chosen, len(ids), skipped)


def _choose_views(store: FeatureStore, format: str, wanted: list[str]) -> list[str]:
    if format not in _KINDS_OF_FORMAT:
        raise ExtractError(f"no format is called {format!r}; choose from tsv, npz, hdf5")
    kinds = _KINDS_OF_FORMAT[format]
    capacity = len(kinds) if format == "hdf5" else 1
    held = {view: info.kind for view, info in store.views.items() if store.entries(view)}
    if lacking := [view for view in wanted if view not in held]:
        has = f"; it has {', '.join(held)}" if held else ""
        raise ExtractError(f"{store.path}: holds no {' or '.join(lacking)} to export{has}")
    by_kind = [found for k in kinds if (found := [v for v in wanted or held if held[v] == k])]
    if wanted and min(len(by_kind), capacity) < len(wanted):
        holds = (" and " if capacity > 1 else " or ").join(kinds)
        raise ExtractError(f"{format} holds {holds}, not {','.join(wanted)}: one view of a kind")
    if not by_kind:
        raise ExtractError(f"{store.path}: holds no {' or '.join(kinds)} to export")
    if several := next((found for found in by_kind[:capacity] if len(found) > 1), None):
        raise ExtractError(
            f"{store.path}: {', '.join(several)} are all {held[several[0]]} views, and {format} "
            "holds one; choose with --views"
        )
    return [view for (view,) in by_kind[:capacity]]


def _records(store: FeatureStore, view: str, ids: dict[str, str]) -> Iterator[ViewRecord]:
    for key in counted(store.entries(view), f"Exporting {view}"):
        yield replace(store.read_view(key, view), key=ids[key])
