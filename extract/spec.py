"""From what a caller asks for, and what a store or a run records, to each view's extractor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, make_dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from extract import grid, regions
from extract.base.errors import ExtractError, SettingsError
from extract.base.plugins import installed_names, load_plugin, names_a_file
from extract.base.progress import activity
from extract.base.settings import flatten, with_changes
from extract.grid.from_timm import proper_name
from extract.interface import Description, ExtractorModule
from extract.settings import FORMER_MODERN, PAPERS_GRID, PRESETS, ExtractSettings, preset_views
from extract.store import VIEWS, ViewInfo
from extract.store.manifest import check_view_name

ENTRY_POINTS = "captioner.extractors"
PREPROCESSING_VERSION = 1  # raise it when decoding or resizing changes any feature

# Each is named after the setting that chooses its network.
_BUILT_IN = {"backbone": cast(ExtractorModule, grid), "detector": cast(ExtractorModule, regions)}

Changes = Mapping[str, Any]
Origin = dict[str, str]  # of an outsider's code; empty for ours


@dataclass(frozen=True)
class ViewSpec:
    """Plain values, so that a worker can be sent them before it has imported the extractor."""

    extractor: str  # ours, an entry point, or a file that the caller has named
    settings: dict[str, Any]
    description: Description

    def open(self, view: str) -> tuple[ExtractorModule, Any]:
        """The extractor and its settings."""
        module, _ = _find_extractor(self.extractor)
        return module, _changed(view, module.Settings(), self.settings)


@dataclass(frozen=True)
class ExtractorSpec:
    """Enough to build the same networks in another process, and to prove them the same."""

    settings: ExtractSettings
    views: dict[str, ViewInfo]
    extractors: dict[str, ViewSpec]

    @classmethod
    def resolve(
        cls,
        views: Sequence[str],
        changes: Changes | None = None,
        *,
        preset: str | None = "paper",
        recorded: Mapping[str, ViewInfo] | None = None,
        device: str = "cpu",
    ) -> "ExtractorSpec":
        """Find the weights, downloading them if need be, and describe each view.

        A view starts from the preset if that has it, and else from its record, in the store to be
        added to or in the run. `changes` has its settings as `VIEW.NAME`.
        """
        for view in views:
            check_view_name(view)
        starts, recorded = preset_views(preset) if preset else {}, recorded or {}
        shared, by_view = _split(flatten(changes or {}), [*views, *VIEWS])
        settings = with_changes(ExtractSettings(), shared)
        for view in set(VIEWS) - set(views):  # unused, but a misspelt key is still an error
            if by_view[view] and "extractor" not in by_view[view]:
                _choose(view, starts.get(view), None, by_view[view])
        infos, extractors = {}, {}
        for view in views:
            record = recorded.get(view)
            record = None if record and "imported" in record.identity else record
            accepted = str(by_view[view].pop("extractor_version", ""))
            name, module, origin, chosen = _choose(view, starts.get(view), record, by_view[view])
            if settings.precision == "int8" and name != "backbone":
                raise SettingsError(f"precision int8 is for transformer backbones, not for {view}")
            with activity(f"Finding the network of {view}"):
                described = module.describe(chosen)
            values = flatten(chosen)
            values |= {key: v for key, v in described.provenance.items() if key in values}
            extractors[view] = ViewSpec(origin.get("file", name), values, described)
            code = _unchanged(view, origin, record, accepted)
            infos[view] = _info(described, name, code, settings, device).named(view)
            if not record or record.brightens:
                infos[view].provenance["brightens"] = True
        return cls(settings, infos, extractors)

    def gflop(self, view: str) -> float:
        """Roughly the work for one photograph."""
        return self.extractors[view].description.gflop


def _find_extractor(name: str) -> tuple[ExtractorModule, Origin]:
    """The module, and where it came from if it is not ours."""
    if name in _BUILT_IN:
        return _BUILT_IN[name], {}
    if not (plugin := load_plugin(name, ENTRY_POINTS)):
        known = ", ".join([*_BUILT_IN, *installed_names(ENTRY_POINTS)])
        raise SettingsError(f"no extractor is called {name!r}; name a .py file, or one of {known}")
    for needed in ("Settings", "describe", "build"):
        if not hasattr(plugin.module, needed):
            raise ExtractError(f"{name}: not an extractor, since it defines no {needed}")
    return cast(ExtractorModule, plugin.module), plugin.origin


def _split(changes: Changes, views: Sequence[str]) -> tuple[Changes, dict[str, dict[str, Any]]]:
    shared: dict[str, Any] = {}
    by_view: dict[str, dict[str, Any]] = {view: {} for view in views}
    for key, value in changes.items():
        view, dot, name = key.partition(".")
        if view in by_view and dot:
            by_view[view][name] = value
        elif name in ("extractor", *_BUILT_IN):
            raise SettingsError(f"{key}: the views are {', '.join(by_view)}; add it to --views")
        else:
            shared[key] = value
    return shared, by_view


def _choose(
    view: str, preset: Changes | None, record: ViewInfo | None, changes: Changes
) -> tuple[str, ExtractorModule, Origin, Any]:
    """The extractor's name, module and origin, and its settings."""
    made = _settings_of(record) if record else {}
    if made.get("backbone") == FORMER_MODERN and preset == PRESETS["modern"].get(view):
        preset = None  # A store goes on as it began.
    start, changes = preset or made or preset_views("paper").get(view, {}), dict(changes)
    implied = next((name for name in _BUILT_IN if name in start or name in changes), None)
    if start is made and "extractor" not in changes:
        _check_trusted(view, made)
    if not (name := str(changes.pop("extractor", start.get("extractor", implied)) or "")):
        raise SettingsError(
            f"nothing says how to extract the view {view!r}; pass --set {view}.backbone=NAME, "
            f"{view}.detector=NAME or {view}.extractor=FILE.py"
        )
    if name in _BUILT_IN and (network := changes.get(name, start.get(name))):
        if name == "backbone" and name in changes:
            changes[name] = network = _backbone_called(str(network), made)
        is_recorded = network == made.get(name)
        if network != start.get(name):  # A preset's settings are for its own network.
            others = PRESETS["light"]["regions"] if network == "detr" else {}
            start = made if is_recorded else others or (made if start is made else {})
        # So that a store can still be added to after a commit to its network's repository.
        start = {**start, "revision": made.get("revision", "") if is_recorded else ""}
    elif start is not made:
        start = {}
    module, origin = _find_extractor(name)
    settings = module.Settings()
    kept = {key: value for key, value in start.items() if key in flatten(settings)}
    return name, module, origin, _changed(view, settings, kept | changes)


def _settings_of(record: ViewInfo) -> Changes:
    """Those that made a view, among its other entries."""
    made = record.identity | record.provenance
    made.pop("backend", None)  # Both give the same, and the default needs no further install.
    if "extractor" in made:
        return made
    # What a record means where it is silent.
    return (PAPERS_GRID if "backbone" in made else {"anchors": "detectron2"}) | made


def _backbone_called(name: str, made: Changes) -> str:
    """A view stays with the variant that it began with."""
    began = made.get("backbone")
    return began if began in (name, name.removeprefix("timm/")) else proper_name(name)


def _check_trusted(view: str, made: Changes) -> None:
    """A file that a record names is never opened for that reason."""
    name, origin = str(made.get("extractor", "")), made.get("code", {})
    if names_a_file(name) or (name and name not in (*_BUILT_IN, *installed_names(ENTRY_POINTS))):
        source = origin.get("file") or f"the package {origin.get('package', name)}"
        raise ExtractError(
            f"the {view} view was made by {source}, which is run only if you name it or have "
            f"installed it; if you trust it, pass --set {view}.extractor=FILE.py"
        )


def _changed(view: str, settings: Any, changes: Changes) -> Any:
    """Under the view's name, so that an error spells a key as the caller does."""
    holder = make_dataclass("View", [(view, object)])(settings)
    return getattr(with_changes(holder, {view: changes}), view)


def _info(
    described: Description, name: str, origin: Origin, settings: ExtractSettings, device: str
) -> ViewInfo:
    identity = described.identity | {"preprocessing": PREPROCESSING_VERSION}
    provenance = described.provenance | {"device": device, "precision": settings.precision}
    provenance["torch"] = str(torch.__version__)
    if origin:  # By its stem, a file is the same extractor once it is installed.
        identity["extractor"] = Path(name).stem if names_a_file(name) else name
        provenance["code"] = origin
    info = ViewInfo(described.width, settings.store.dtype, identity, provenance, described.kind)
    return replace(info, shape=described.shape, pooled=described.pooled).as_read_back()


def _unchanged(view: str, origin: Origin, record: ViewInfo | None, accepted: str) -> Origin:
    """The origin to record: other code counts as the view's own only on the caller's word."""
    began = record.provenance.get("code", {}) if record else {}
    for key in {"sha256", "version"} & began.keys() & origin.keys():
        if began[key] != origin[key] and accepted != origin[key][:12]:
            raise ExtractError(
                f"the {view} view's extractor has changed since the view was begun; if its "
                f"features have not, pass --set {view}.extractor_version={origin[key][:12]}"
            )
    return began if accepted and began else origin
