"""Making a bundle."""

import importlib.metadata
import importlib.util
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from captioner.runs.folder import PRETRAINED
from captioner.runs.sharing import copy_record
from extract import grid, regions
from extract.base.errors import CaptionerError, SettingsError
from extract.base.files import atomic_folder
from extract.base.outputs import claim_output
from extract.base.paths import PathLike
from extract.base.progress import activity
from extract.base.settings import flatten
from extract.networks.pretrained import Pretrained
from extract.networks.vision_part import copy_vision_weights
from extract.spec import ExtractorSpec
from pipelines.bundles.notes import write_notes
from pipelines.captioning.bundle_manifest import write_manifest
from pipelines.captioning.captioner import chosen_runs, open_engine
from pipelines.captioning.engines.interface import EngineOptions
from pipelines.captioning.engines.on_torch import TorchEngine

_NOT_FOR_ONNX = {"h5py", "peft", "ray", "timm", "torch", "torchvision", "transformers"}
_CONFIGURATIONS = ("config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class BundleResult:
    path: Path
    format: str
    bytes: int


def write_bundle(
    run: PathLike | None,
    out: PathLike,
    *,
    format: str = "torch",
    int8: bool = False,
    **options: Unpack[EngineOptions],
) -> BundleResult:
    """Write a run with all that captioning needs into the new folder `out`.

    `options` are those of `Captioner.load`; `decode.*` settings become the bundle's own.
    """
    if format not in ("torch", "onnx"):
        raise SettingsError(f"no format is called {format!r}; choose torch or onnx")
    if int8 and format != "onnx":
        raise SettingsError("--int8 is for --format onnx; with torch, --set precision=int8 later")
    if format == "onnx" and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise CaptionerError(
            "--format onnx needs the 'onnx' extra, or: pip install onnxruntime onnxscript"
        )
    if not (out := Path(out)).name:
        raise SettingsError(f"{out}: name a new folder for --out")
    if "precision" in (options.get("settings") or {}):
        raise SettingsError("precision is chosen when captioning, or for ONNX by --int8")
    [source], engine = chosen_runs(run), open_engine(run, None, **options)
    if not isinstance(engine, TorchEngine):
        raise CaptionerError(f"{source}: has no weights for torch; bundle the run that it is from")
    with claim_output(out, inputs=[source], kind="new"), atomic_folder(out) as folder:
        spec, predictor = engine.load_models("cpu"), engine.predictor
        for view, its in spec.extractors.items():
            if its.extractor not in ("backbone", "detector"):
                raise CaptionerError(
                    f"{source}: its {view} view is from {its.extractor}, whose weights are unknown "
                    "to us; copy the run and that extractor yourself"
                )
        [opened], [chosen] = predictor.runs, predictor.stages
        copy_record(opened, folder, chosen, predictor.settings)
        write_notes(opened, chosen, folder)
        if format == "onnx":
            from pipelines.bundles.exporting import export_graphs

            write_manifest(folder, {}, {}, export_graphs(predictor, spec, folder, int8))
            (folder / "requirements.txt").write_text(_onnx_requirements(), "utf-8")
        else:
            shutil.copyfile(weights := opened.weights_path(chosen), folder / weights.name)
            if opened.pretrained:
                (folder / PRETRAINED).mkdir()
                for file in Pretrained.named(opened.pretrained).files():
                    shutil.copyfile(file, folder / PRETRAINED / file.name)
            _copy_extractor(spec, folder)
    return BundleResult(out, format, sum(p.stat().st_size for p in out.rglob("*") if p.is_file()))


def _copy_extractor(spec: ExtractorSpec, folder: Path) -> None:
    values: dict[str, Any] = {}
    files = {}
    for view, its in spec.extractors.items():
        _, settings = its.open(view)
        (place := folder / "extractors" / view).mkdir(parents=True)
        if isinstance(settings, grid.Settings):
            weights = grid.find_weights(settings)
            if repository := grid.find_architecture(settings)[1]:
                files[f"{view}.backbone"] = f"extractors/{view}"
                is_timm = "architecture" in repository.read_json("config.json")
                for name in _CONFIGURATIONS[: 1 if is_timm else 2]:
                    shutil.copyfile(repository.file(name), place / name)
        else:
            weights = regions.find_weights(settings)
        if weights.path:
            files[f"{view}.weights"] = f"extractors/{view}/{weights.path.name}"
            with activity(f"Copying the weights of {view}"):
                copy_vision_weights(weights, place)
        values |= flatten(its.settings | {"revision": ""}, f"{view}.")
    write_manifest(folder, {k: v for k, v in values.items() if k not in files}, files, None)


def _onnx_requirements() -> str:
    """The package's own, less those that only training and torch's extraction need."""
    own = [line for line in importlib.metadata.requires("captioner") or () if "extra" not in line]
    kept = [line for line in own if re.split(r"[^\w.-]", line)[0] not in _NOT_FOR_ONNX]
    return "\n".join([*kept, f"onnxruntime>={importlib.metadata.version('onnxruntime')}", ""])
