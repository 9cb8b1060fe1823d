"""Scoring any captioner on a split: a run from the store's features, another from its pictures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from captioner.data.caption_files import Columns
from captioner.data.matching import find_features
from captioner.evaluation.evaluator import (
    Evaluation,
    Evaluator,
    check_references,
    prepare_scoring,
    short_digest,
)
from captioner.evaluation.leakage import check_leakage
from captioner.evaluation.loading import ScoringOptions
from captioner.evaluation.splits import read_split
from captioner.metrics.contract import ImageSet
from captioner.metrics.scoring import DEFAULT_METRICS, check_metrics, listed_by
from captioner.runs import RunFolder
from captioner.runs.folder import RunPaths
from captioner.runs.images import fingerprints
from captioner.text.languages import ENGLISH, language_record
from extract.archives.reading import sources_of
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.progress import counted
from extract.base.settings import flatten, with_changes
from extract.store import FeatureStore
from pipelines.captioning.captioner import Captioner, chosen_runs, open_engine, reads_pictures
from pipelines.captioning.engines.interface import refuse_prompt


@dataclass(frozen=True)
class _Settings:
    seed: int = 0
    skip_missing: bool = False


class PictureEvaluator:
    """An engine, and the pictures to score it on."""

    def __init__(
        self,
        runs: RunPaths,
        split: str,
        like: Path | None = None,
        **options: Unpack[ScoringOptions],
    ) -> None:
        """Make every check that needs no network. The run `like` supplies the data's defaults."""
        rest: dict[str, Any] = {**options}  # What is not taken from it is the engine's.
        captions, features = rest.pop("captions", None), rest.pop("features", None)
        columns = Columns(rest.pop("image_column", None), rest.pop("caption_column", None))
        language, allow_seen = rest.pop("language", None), rest.pop("allow_seen", False)
        self.metrics = rest.pop("metrics", DEFAULT_METRICS)
        self._device = rest.get("device", "auto")
        rest["settings"] = changes = flatten(rest.get("settings") or {})
        ours = {k: changes.pop(k) for k in ("seed", "data.skip_missing") if k in changes}
        self._engine, name = open_engine(runs, **rest), chosen_runs(runs)[0]
        own = [RunFolder(name)] if RunFolder.exists(name) else []
        if run := RunFolder(like) if like else next(iter(own), None):
            features = run.find_input("features", features)
        if not (features and (run or captions or listed_by(self.metrics))):
            raise SettingsError(f"{name}: comes without data; pass --features and --captions")
        data = run.stored.settings["data"] if run else {}
        usual = _Settings(skip_missing=data.get("skip_missing", False))
        settings = with_changes(usual, {k.removeprefix("data."): v for k, v in ours.items()})
        check_metrics(self.metrics, language := language or data.get("language", ENGLISH))

        store, self._seed = FeatureStore(features), settings.seed
        file, listed = read_split(run, split, captions, columns, self.metrics)
        views = [*run.stored.views] if run and like else [*store.views][:1]
        self.images = find_features(listed, store, views, file, skip_missing=settings.skip_missing)
        check_references(self.images.values(), self.metrics, language, file)
        self._scored = ImageSet([*self.images.values()], language, store.path)
        self._pictures = {key: picture for key in self.images if (picture := store.original(key))}
        if lacking := [key for key in self.images if key not in self._pictures]:
            raise CaptionerError(
                f"{store.path}: the pictures of {len(lacking):,} image(s) ({examples(lacking)}) "
                "have moved or changed, or their features were imported; run `extract` on them"
            )
        prints = fingerprints(store, self.images)
        texts = {image: self.images[image.key].captions for image in prints}
        unknown = {"leakage": f"cannot check whether {name} has seen these images"}
        self._record = {
            "runs": [str(name)],
            "stages": [*self._engine.stages],
            "split": split,
            "captions": str(file),
            "features": str(store.path),
            **(check_leakage(own, texts, split, allow_seen=allow_seen) if own else unknown),
            **language_record(language),
            "decode": None,
            "made_by": (made := self._engine.fingerprint() | {"seed": str(settings.seed)}),
            "variant": short_digest([made, prints, [*texts.values()], language]),
        }

    def record(self) -> dict[str, Any]:
        return self._record

    def evaluate(self) -> Evaluation:
        score = prepare_scoring(self._scored, self.metrics)
        self._engine.load(self._device)
        keys = {image.image_id: key for key, image in self.images.items()}
        with self._engine.seeded(self._seed):
            written = Captioner(self._engine).caption_all(sources_of(self._pictures.values()))
            found = zip(keys, counted(written, "Captioning", len(keys)), strict=True)
            lists = {image: [each.text for each in its.candidates] for image, its in found}
        done = score(lists)
        record = self._record | done.record
        return Evaluation(done.captions, done.references, done.scores, record, keys, {})


def open_evaluator(
    runs: RunPaths, split: str, **options: Unpack[ScoringOptions]
) -> Evaluator | PictureEvaluator:
    given: Any = options
    if any(map(reads_pictures, chosen_runs(runs))):
        return PictureEvaluator(runs, split, **given)
    refuse_prompt(given.pop("prompt", None))
    return Evaluator.open(runs, split, **given)


def evaluate(run: RunPaths, split: str = "val", **options: Unpack[ScoringOptions]) -> Evaluation:
    """Caption a split and score it, with a run, an ensemble of runs, a bundle or `hf:NAME`.

    A test split with images that a run trained or validated on is refused, unless `allow_seen`.
    """
    return open_evaluator(run, split, **options).evaluate()
