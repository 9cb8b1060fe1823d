"""Runs on torch, through the extractor that they were trained on."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from PIL.Image import Image

from captioner.data.features import stack_records, to_device
from captioner.evaluation.predictor import Predictor, seeded
from extract import settings as extract_settings
from extract.base.errors import CaptionerError, SettingsError
from extract.base.memory import explaining_memory
from extract.base.settings import flatten
from extract.extractor import Extractor, Prepared
from extract.spec import ExtractorSpec
from extract.store import ViewInfo, ViewRecord
from extract.store.records import rounded
from pipelines.captioning.attention import place_attention
from pipelines.captioning.caption import Caption, make_caption
from pipelines.captioning.engines.interface import About, Pending


class TorchEngine:
    def __init__(self, predictor: Predictor, extractor: Extractor) -> None:
        self.predictor, self._extractor = predictor, extractor
        self.about = About(
            [run.record.model for run in predictor.runs],
            list(predictor.stages),
            predictor.most_candidates,
            extract_settings.DEFAULT_BATCH_SIZES[predictor.device.type],
            reads_relations=bool(predictor.side_input),
        )
        for view in predictor.views:
            extractor.load(view)

    def prepare(self, picture: Image) -> dict[str, Prepared]:
        return {view: self._extractor.prepare(view, picture) for view in self.predictor.views}

    def captions(self, images: Sequence[Pending], attention: bool) -> list[Caption]:
        predictor, views = self.predictor, self.predictor.views
        records = {view: self._extract(view, images) for view in views}
        if side := predictor.side_input:
            whole = [
                side.added_to(image.name, {view: records[view][n] for view in views})
                for n, image in enumerate(images)
            ]
            records = {view: [image[view] for image in whole] for view in views}
        features = to_device(stack_records(records, views), predictor.device)
        view, captions = predictor.models[0].views[0], []
        info, codec = self._extractor.spec.views[view], predictor.runs[0].codec
        explained = predictor.explain(features, attention=attention)
        for image, record, found in zip(images, records[view], explained, strict=True):
            placed = None
            if found.attention is not None:
                placed = place_attention(view, info, found.attention, record.boxes, image.size)
            captions.append(make_caption(codec, found.candidates, found.log_probs, placed))
        return captions

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return seeded(seed, self.predictor.device)

    def report(self) -> None:
        if self.predictor.side_input:
            self.predictor.side_input.report()

    def _extract(self, view: str, images: Sequence[Pending]) -> list[ViewRecord]:
        """Rounded as the store rounded them, so that a stored image gets the same caption."""
        # Numbered, since one file may be given twice.
        inputs = {f"{w.name} ({n} of its batch)": w.inputs[view] for n, w in enumerate(images, 1)}
        with explaining_memory(f"the network of {view} needs more; try another --device"):
            records = self._extractor.run(view, inputs)
        return [rounded(record, self.predictor.views[view].dtype) for record in records]


def rebuild_extractor(
    predictor: Predictor, preset: str | None, changes: Mapping[str, Any]
) -> ExtractorSpec:
    views, run = predictor.views, predictor.runs[0].path
    imported = [view for view, info in views.items() if "imported" in info.identity]
    if preset and not imported:
        raise SettingsError(f"{run}: knows its own extractor; drop --preset")
    named: dict[str, Any] = {}
    for view in imported:
        if preset and view in extract_settings.preset_views(preset):
            named |= flatten(extract_settings.preset_views(preset)[view], f"{view}.")
        elif not any(key.startswith(f"{view}.") for key in changes):
            raise CaptionerError(
                f"{run}: its {view} features were imported, so the network that made them is "
                f"unknown; name it with --preset, and its weights with --set {view}.weights=FILE"
            )
    for view, info in views.items():
        weights = str(changes.get(f"{view}.weights", info.provenance.get("weights", "")))
        if Path(weights).is_absolute() and not Path(weights).exists():
            raise CaptionerError(f"{weights}: no such file; pass --set {view}.weights=FILE")
    spec = ExtractorSpec.resolve(
        list(views), {**named, **changes}, preset=None, recorded=views, device=predictor.device.type
    )
    for view, info in views.items():
        _check_alike(run, view, info, spec.views[view], only_width=view in imported)
    return spec


def _check_alike(run: Path, view: str, ours: ViewInfo, built: ViewInfo, only_width: bool) -> None:
    if only_width:
        ours, built = (ViewInfo(info.width, info.dtype, {}) for info in (ours, built))
    if differences := ours.differences(built):
        raise CaptionerError(
            f"{run}: was trained on another {view} extractor: its {'; '.join(differences)}"
        )
