"""Runs on torch, through the extractor that they were trained on. Only loading imports torch."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from captioner.decoding.steering import Steering
from captioner.runs.folder import NOTICES, RunFolder, bundled_name
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, SettingsError
from extract.base.memory import explaining_memory
from extract.base.paths import as_paths
from extract.base.settings import flatten
from extract.images.decoding import ImageError
from extract.settings import DEFAULT_BATCH_SIZES, preset_views
from extract.store import FeatureStore, ViewInfo, ViewRecord
from extract.store.records import rounded
from pipelines.captioning.bundle_manifest import Bundle, checking
from pipelines.captioning.caption import Caption, make_caption, place_attention
from pipelines.captioning.engines.interface import (
    Engine,
    EngineOptions,
    ImageSource,
    Keep,
    Pending,
    digests,
    fingerprint_of,
)

if TYPE_CHECKING:
    from extract.spec import ExtractorSpec

logger = logging.getLogger(__name__)

Records = dict[str, ViewRecord]  # an image's, by view


class TorchEngine(Engine):
    has_scores = can_use_gpu = True

    def __init__(self, runs: list[Path], options: EngineOptions) -> None:
        self._runs, self._options, self._settings = runs, options, options.get("settings") or {}
        self.review_below = RunFolder(runs[0]).review_below(options.get("stage"))

    def fingerprint(self) -> dict[str, str]:
        options, found = self._options, fingerprint_of(self._runs, self._settings)
        found["--preset"] = options.get("preset") or ""
        found["--model"] = digests(as_paths(options.get("model_file") or ()))
        found["--relations"] = digests(as_paths(options.get("relations") or ()))
        if names := options.get("names"):
            found["--names"] = f"{digests([names])} {bool(options.get('only_names'))}"
        for number, run in enumerate(map(RunFolder, self._runs), 1):
            stage = run.choose_stage(options.get("stage"))
            parts = [digests([run.weights_path(stage)]), str(run.stored.tuned.get(stage))]
            if "relations" in run.stored.inputs and not found["--relations"]:
                parts.append(digests([run.stored.inputs["relations"]]))
            found[f"run {number}"] = " ".join(parts)
        return found

    def load(self, device: str) -> None:
        spec = self.load_models(device)
        from extract.extractor import Extractor

        for name in filter(None, map(bundled_name, self._runs)):
            logger.warning(NOTICES[name])
        self._extractor, self._views = Extractor(spec, self.predictor.device), spec.views
        self.batch_size = DEFAULT_BATCH_SIZES[self.predictor.device.type]
        with collector_paused():
            for view in self._views:
                self._extractor.load(view)

    def load_models(self, device: str) -> "ExtractorSpec":
        """All but the extractor's networks, which the result describes."""
        bundles = [*filter(None, map(Bundle.at, self._runs))]
        changes = {
            key: value
            for key, value in self._settings.items()
            if key == "precision" or key.rpartition(".")[0] not in ("", "decode", "store")
        }
        decoding = {key: value for key, value in self._settings.items() if key not in changes}
        # The collector would walk torch's objects again and again as they are imported.
        with checking(bundles), collector_paused():
            self._load_predictor(device, decoding)
            for bundle in bundles:
                changes = bundle.settings | changes
            return self._rebuild_extractor(changes)

    def prepare(self, picture: Image) -> dict[str, Any]:
        return {view: self._extractor.prepare(view, picture) for view in self._views}

    def captions(self, images: list[Pending], attention: bool, steering: Steering) -> list[Caption]:
        predictor, records, captions = self.predictor, self._records(images), []
        view, codec = predictor.models[0].views[0], predictor.runs[0].codec
        below, opening = self.review_below, steering.start_with
        explained = predictor.explain(records, steering, attention=attention)
        for image, own, (found, log_probs, weights) in zip(images, records, explained, strict=True):
            info, boxes, size = self._views[view], own[view].boxes, image.size
            placed = None if weights is None else place_attention(view, info, weights, boxes, size)
            captions.append(make_caption(codec, found, log_probs, placed, below, opening))
        return captions

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return self.predictor.seeded(seed)

    def report(self) -> None:
        if self.predictor.side_input:
            self.predictor.side_input.report()

    def _load_predictor(self, device: str, decoding: Mapping[str, Any]) -> None:
        from captioner.evaluation.predictor import Predictor

        options: Any = {key: value for key, value in self._options.items() if key != "preset"}
        options |= {"device": device, "settings": decoding}
        self.predictor = predictor = Predictor.load(self._runs, **options)
        self.models, self.stages = [run.record.model for run in predictor.runs], predictor.stages
        self.most_candidates = predictor.most_candidates
        self.has_attention = predictor.models[0].has_attention
        self.needs_names = bool(predictor.relating)

    def _rebuild_extractor(self, changes: Mapping[str, Any]) -> "ExtractorSpec":
        from captioner.devices import fastest_precision
        from extract.spec import ExtractorSpec

        views, run, preset = self.predictor.views, self._runs[0], self._options.get("preset")
        imported = [view for view, info in views.items() if "imported" in info.identity]
        if preset and not imported:
            raise SettingsError(f"{run}: knows its own extractor; drop --preset")
        if idle := [key for key in changes if key.partition(".")[0] not in (*views, "precision")]:
            raise SettingsError(f"{idle[0]}: {run.name} reads only {' and '.join(views)}")
        named: dict[str, Any] = {}
        for view, info in views.items():
            if view in imported and preset and view in preset_views(preset):
                named |= flatten(preset_views(preset)[view], f"{view}.")
            elif view in imported and not any(key.startswith(f"{view}.") for key in changes):
                raise CaptionerError(
                    f"{run}: its {view} features were imported, so the network that made them is "
                    f"unknown; name it with --preset, and its weights by --set {view}.weights=FILE"
                )
            weights = str(changes.get(f"{view}.weights", info.provenance.get("weights", "")))
            if Path(weights).is_absolute() and not Path(weights).exists():
                raise CaptionerError(f"{weights}: no such file; pass --set {view}.weights=FILE")
        if all(map(_was_rounded, views.values())):
            named["precision"] = fastest_precision(self.predictor.device)
        device = self.predictor.device.type
        spec = ExtractorSpec.resolve(
            list(views), {**named, **changes}, preset=None, recorded=views, device=device
        )
        for view in views:
            ours, built = views[view], spec.views[view]
            if view in imported:  # Only its width is known.
                ours, built = (ViewInfo(info.width, info.dtype, {}) for info in (ours, built))
            if differences := ours.differences(built):
                raise CaptionerError(
                    f"{run}: was trained on another {view} extractor: its {'; '.join(differences)}"
                )
        return spec

    def _records(self, images: Sequence[Pending]) -> list[Records]:
        """Rounded as the store rounded them, so that a stored image gets the same caption."""
        records: list[Records] = [{} for _ in images]
        # Numbered, since one file may be given twice.
        named = {f"{image.name} ({n} of its batch)": image for n, image in enumerate(images, 1)}
        for view, info in self.predictor.views.items():
            given = {name: image.inputs[view] for name, image in named.items()}
            with explaining_memory(f"the network of {view} needs more; try another --device"):
                for own, record in zip(records, self._extractor.run(view, given), strict=True):
                    own[view] = rounded(record, info.dtype)
        if side := self.predictor.side_input:
            return [side.added_to(i.name, own) for i, own in zip(images, records, strict=True)]
        return records


def _was_rounded(view: ViewInfo) -> bool:
    """A run that learned from such features loses little by them."""
    is_reduced = view.provenance.get("precision") in ("bfloat16", "float16", "int8")
    return is_reduced and view.identity.get("backbone") == "siglip"


class StoreEngine(TorchEngine):
    """A store takes the extractor's place, and its keys that of the pictures."""

    def __init__(self, runs: list[Path], options: EngineOptions, store: Path) -> None:
        if options.get("preset"):
            raise SettingsError(f"{store}: is a store, and --preset is for images")
        super().__init__(runs, options)
        self._path = store

    def load(self, device: str) -> None:
        self._load_predictor(device, self._settings)
        self._store, self._views = FeatureStore(self._path), self.predictor.views
        if lacking := [view for view in self._views if view not in self._store.views]:
            run = self._runs[0].name
            raise CaptionerError(f"{self._path}: has no {lacking[0]} view, which {run} reads")
        self.predictor.check_store(self._store)
        self._source = self.predictor.records(self._store, [*self._store])
        self.batch_size = self.predictor.batch_size()

    def read(self, name: str, image: ImageSource, keep: Keep | None) -> Pending:
        if keep:
            raise SettingsError(f"{self._path}: is a store, and --attention needs images")
        if lacking := [view for view in self._views if name not in self._store.entries(view)]:
            raise ImageError(name, f"the store lacks its {lacking[0]} view")
        return Pending(name, {v: self._source.read_view(name, v) for v in self._views}, (0, 0))

    def _records(self, images: Sequence[Pending]) -> list[Records]:
        return [image.inputs for image in images]
