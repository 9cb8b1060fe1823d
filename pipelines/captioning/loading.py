"""The one way from a name to an engine. Nothing after it asks which kind that is."""

from pathlib import Path
from typing import Unpack

from captioner.runs.bundled import DEFAULT_RUN, locate_run
from captioner.runs.folder import RunPaths, run_paths
from extract.base.errors import SettingsError
from extract.base.settings import flatten
from pipelines.captioning.bundle_manifest import Bundle
from pipelines.captioning.engines.interface import Engine, EngineOptions
from pipelines.captioning.engines.on_onnx import OnnxEngine
from pipelines.captioning.engines.on_torch import StoreEngine, TorchEngine


def open_engine(
    run: RunPaths | None, store: Path | None = None, **options: Unpack[EngineOptions]
) -> Engine:
    """Not yet loaded. With a `store`, it captions that one's keys in place of pictures."""
    if unknown := options.keys() - EngineOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    runs = chosen_runs(run)
    options["settings"] = flatten(options.get("settings") or {})
    for bundle in map(Bundle.at, runs):
        if bundle and bundle.graphs:
            if store or len(runs) > 1:
                raise SettingsError(f"{bundle.path}: an ONNX bundle takes no store or other --run")
            return OnnxEngine(bundle, options)
    return StoreEngine(runs, options, store) if store else TorchEngine(runs, options)


def chosen_runs(run: RunPaths | None) -> list[Path]:
    """The folders that a call means."""
    return [*map(locate_run, run_paths(DEFAULT_RUN if run is None else run))]
