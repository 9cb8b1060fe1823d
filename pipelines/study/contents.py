"""What a study's inputs hold, by which its runs and scores are known again."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import cast

from captioner.data.caption_files import CaptionedImage, CaptionFile, Columns, Split
from captioner.data.caption_files.reader import read_captions, source_digest
from captioner.data.matching import ImagePaths
from captioner.data.splits import Listing, Overlaps
from captioner.runs import RunFolder
from captioner.runs.images import Fingerprint, RunImages
from captioner.text.codec import WORDS
from extract.base.errors import CaptionerError
from extract.base.formats import Json
from extract.base.settings import flatten
from extract.store import FeatureStore, KeyMatcher
from pipelines.study.plan import Plan, Row

UNKNOWN = "unknown"
_SCORED_WITH = ("captions", "val_captions", "test_captions", "relations")


class Contents:
    """Each input is read once, so a study is of the inputs as they were when it began."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.file = cache(source_digest)
        self.view, self.references = cache(self._view), cache(self._references)
        self._split_seed = plan.setting("data.split_seed", 0)
        files = [*plan.inputs.values(), *(file for row in plan.rows.values() for file in row.files)]
        files += [file for row in plan.rows.values() for file in row.results.values()]
        files += map(Path, plan.metrics)
        self._times = {file: file.stat().st_mtime_ns for file in files if file.is_file()}

    def entry(self, row: Row) -> Json:
        """What the plan says of the row, with no path in it."""
        inputs = self._plan.inputs_of(row)
        files = {name: self.file(path) for name, path in inputs.items() if name != "features"}
        model = row.model and Path(row.model).name
        init = self.entry(row.base) if row.base else Path(row.init or "").name
        return {"model": model, "size": row.size, **row.settings, **files, "init": init}

    def of(self, row: Row) -> Json:
        """All that decides the row's runs, but for the weights that they start from."""
        recipe, codec = row.recipe, Path(row.recipe.settings.data.codec).expanduser()
        code = [name for names in recipe.settings.code.values() for name in names]
        return {
            **{f"file {name}": self.file(Path(name).expanduser()) for name in code},
            **self.entry(row),
            "model file": recipe.origin.get("sha256"),
            **_of_recipe(flatten(recipe.settings)),
            "recipe file": sorted(recipe.named),  # `train` fills in some keys that it does not name
            "tokenizer": self.file(codec) if codec.suffix else None,
            "split": self._split,
            **{f"{view} view": self.view(view, test=False) for view in self._store.views},
        }

    def times(self, rows: Sequence[Row], *others: Path) -> dict[Path, int]:
        """When the files that they read, and `others`, were written."""
        read = [file for row in rows for file in (*self._plan.inputs_of(row).values(), *row.files)]
        return {file: self._times[file] for file in (*read, *others) if file in self._times}

    @cached_property
    def whole(self) -> str:
        """Of the captions and the store, for scores that no run of the study's vouches for."""
        files = [self.file(at) for name, at in self._plan.inputs.items() if name in _SCORED_WITH]
        views = [self.view(v, test=test) for v in self._store.views for test in (False, True)]
        return digest_of([files, self._split, self._split_seed, views])

    def _references(self, split: str) -> CaptionFile:
        """The images that the rows which train are scored on."""
        path = self._plan.tests.get(split, self._plan.inputs)["captions"]
        if split in self._plan.tests:
            file = read_captions(path)
            images = file.in_split("test" if any(image.split for image in file.images) else None)
        else:
            images = self._listing.divide(self._split_seed, Overlaps())[cast(Split, split)]
        if not (images := [replace(image, split=None) for image in images if image.captions]):
            raise CaptionerError(f"{path}: has no captioned image in its {split} split")
        return CaptionFile(path, "study", images)

    def shown_by(self, run: RunFolder, row: Row) -> Json:
        """What the run's own files tell of it. A view is left out if it is still the same."""
        shown = _of_recipe(_asked_of(run, row))
        shown |= {"model file": run.stored.origin.get("sha256")}
        shown |= {"tokenizer": UNKNOWN} if self.of(row)["tokenizer"] else {}
        known, root = RunImages.read(run.path), row.lineage[0].init
        inherited = RunImages.read(RunFolder(root).path) if root else RunImages()
        if root and not RunFolder(root).bundled:
            shown["starting point"] = UNKNOWN
        theirs = {image[:2] for image in (*inherited.train, *inherited.val)}
        own = {image[:2] for image in (*known.train, *known.val)} - theirs
        for view, info in run.stored.views.items():
            alike = view in self._store.views and not info.differences(self._store.views[view])
            if not (alike and known.train and own <= self._fingerprints):
                shown[f"{view} view"] = UNKNOWN
        return shown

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
        matcher = KeyMatcher(ImagePaths(self._store))
        return [(i, matcher.match(i.name, i.image_id)) for i in self._listing.images]

    @cached_property
    def _listing(self) -> Listing:
        files = {name.removesuffix("_captions"): at for name, at in self._plan.inputs.items()}
        return Listing(files, Columns())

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


def _of_recipe(settings: Json) -> Json:
    return {f"{key} in its recipe": value for key, value in settings.items()}


def _asked_of(run: RunFolder, row: Row) -> Json:
    """Its settings, without those that `train` fits to the data or takes from an earlier run."""
    asked = row.recipe.settings
    fitted = {"model.views": True, "decode.max_words": True, "xe.epochs": asked.xe.min_steps}
    fitted["data.max_words"] = asked.data.codec != WORDS
    filled = ["seed", "runtime.", *(k for k in fitted if fitted[k] and k not in row.recipe.named)]
    if row.base or row.init:
        filled += ["model.", "data.", "pretrain."]
    settings = dict.fromkeys(flatten(asked)) | flatten(run.stored.settings)
    return {key: value for key, value in settings.items() if not key.startswith(tuple(filled))}
