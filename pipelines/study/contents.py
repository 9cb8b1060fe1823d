"""What a study's inputs hold, by which its runs and scores are known again."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from captioner.data.caption_files import CaptionedImage, Columns, source_digest
from captioner.data.matching import ImagePaths
from captioner.data.splits import Listing
from captioner.recipes import load_recipe
from captioner.runs import RunFolder
from captioner.runs.images import Fingerprint, RunImages
from captioner.runs.notes import read_note
from extract.base.formats import Json
from extract.base.paths import sha256_of
from extract.base.settings import flatten, read_settings_file, with_changes
from extract.store import FeatureStore, KeyMatcher
from pipelines.study.plan import Plan, Row


class Contents:
    """Each input is read once, so a study is of the inputs as they were when it began."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._file = cache(lambda name: source_digest(plan.inputs[name]))
        self._model = cache(lambda name: self._model_files(plan.rows[name]))
        self.view = cache(self._view)
        files = [*plan.inputs.values(), *(file for row in plan.rows.values() for file in row.files)]
        self._times = {file: file.stat().st_mtime_ns for file in files if file.is_file()}

    def of(self, row: Row) -> Json:
        """All that decides the row's runs, with no path in it."""
        found = self._entry(row) | self._model(row.name) | {"split": self._split}
        return found | {f"{view} view": self.view(view, test=False) for view in self._store.views}

    def times(self, rows: Sequence[Row]) -> dict[Path, int]:
        """When the files that they read were written."""
        read = [file for row in rows for file in (*self._plan.inputs_of(row).values(), *row.files)]
        return {file: self._times[file] for file in read if file in self._times}

    def shown_by(self, run: RunFolder, row: Row) -> Json:
        """`of(row)`, but for what a run cannot prove by itself. `train` compares its settings."""
        shown = self.of(row) | {"model file": run.stored.origin.get("sha256"), "tokenizer": None}
        if (shown["model file"] or shown["recipe file"]) and not _follows_recipe(run, row):
            shown["recipe file"] = "unknown"
        known, root = RunImages.read(run.path), row.lineage[0].init
        inherited = RunImages.read(RunFolder(root).path) if root else RunImages()
        if root and not RunFolder(root).bundled:
            shown["starting point"] = "unknown"
        theirs = {image[:2] for image in (*inherited.train, *inherited.val)}
        own = {image[:2] for image in (*known.train, *known.val)} - theirs
        for view, info in run.stored.views.items():
            alike = view in self._store.views and not info.differences(self._store.views[view])
            if not (alike and known.train and own <= self._fingerprints):
                shown[f"{view} view"] = "unknown"
        return shown

    def _entry(self, row: Row) -> Json:
        files = {name: self._file(name) for name in self._plan.inputs_of(row) if name != "features"}
        model = row.model and Path(row.model).name
        init = self._entry(row.base) if row.base else Path(row.init or "").name
        return {"model": model, "size": row.size, **row.settings, **files, "init": init}

    def _model_files(self, row: Row) -> Json:
        found: Json = dict.fromkeys(("model file", "recipe file", "tokenizer", "starting point"))
        codec = row.settings.get("data.codec", "")
        if row.model:
            recipe = load_recipe(row.model, row.size or "paper")
            found["model file"] = recipe.origin.get("sha256")
            codec = codec or recipe.settings.data.codec
        if row.files and row.files[-1].exists():
            found["recipe file"] = digest_of(read_settings_file(row.files[-1]))
        if codec.lower().endswith(".json"):
            found["tokenizer"] = sha256_of(Path(codec).expanduser())
        if row.base:
            found["starting point"] = self._model(row.base.name)
        elif row.init:
            found["starting point"] = checksums(run := RunFolder(row.init))[run.choose_stage()]
        return found

    def _view(self, view: str, *, test: bool) -> str:
        """Of the test images, or else of the others. A store may gain views and images."""
        store, stored = self._store, self._store.entries(view)
        matches = [(i.name, keys) for i, keys in self._images if (i.split == "test") == test]
        named = [(name, key) for name, keys in matches for key in keys if key in stored]
        digests = store.digests([key for _, key in named], view)
        info = store.views[view]
        return digest_of([info.identity, info.dtype, [(name, digests[key]) for name, key in named]])

    @cached_property
    def _store(self) -> FeatureStore:
        return FeatureStore(self._plan.inputs["features"])

    @cached_property
    def _images(self) -> list[tuple[CaptionedImage, list[str]]]:
        """Each with the keys that it may have."""
        files = {name.removesuffix("_captions"): at for name, at in self._plan.inputs.items()}
        images, matcher = Listing(files, Columns()).images, KeyMatcher(ImagePaths(self._store))
        return [(image, matcher.match(image.name, image.image_id)) for image in images]

    @cached_property
    def _split(self) -> str:
        """It may come from lists beside the caption file."""
        return digest_of([(image.name, image.split) for image, _ in self._images])

    @cached_property
    def _fingerprints(self) -> set[tuple[str, str]]:
        digests = self._store.digests(self._store)
        return {Fingerprint(key, digest, 0).nameless()[:2] for key, digest in digests.items()}


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def checksums(run: RunFolder) -> Json:
    """Of each stage's weights."""
    return {stage: read_note(run.weights_path(stage))["crc"] for stage in run.stages()}


def _follows_recipe(run: RunFolder, row: Row) -> bool:
    """Whether it has the row's settings, but for those that `train` fills in by itself."""
    recipe = load_recipe(row.model or "", row.size or "paper")
    settings = with_changes(recipe.settings, row.settings)
    fitted = ["model.views", "decode.max_words", *["xe.epochs"] * bool(settings.xe.min_steps)]
    filled = ("seed", "runtime.", *fitted, *["model.", "data.", "pretrain."] * bool(row.init))
    stored = flatten(with_changes(settings, run.stored.settings))
    return all(
        value == stored[key] or (key.startswith(filled) and key not in recipe.named)
        for key, value in flatten(settings).items()
    )
