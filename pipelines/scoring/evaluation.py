"""Scoring any captioner on a split: a run from the store's features, another from its pictures."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from captioner.data.caption_files import CaptionedImage, Columns
from captioner.data.matching import find_features
from captioner.evaluation.evaluator import (
    Evaluation,
    Evaluator,
    check_references,
    prepare_scoring,
    read_split,
    short_digest,
)
from captioner.evaluation.leakage import check_leakage
from captioner.metrics.contract import ImageSet, Scores
from captioner.metrics.diversity import length_and_endings
from captioner.metrics.scoring import DEFAULT_METRICS, Metrics, check_metrics, listed_by
from captioner.runs import RunFolder
from captioner.runs.folder import RunPaths
from captioner.runs.images import fingerprints
from captioner.text.languages import ENGLISH, language_record
from extract.archives.members import Member
from extract.archives.reading import MemberReader
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.base.settings import flatten, with_changes
from extract.store import FeatureStore
from pipelines.captioning.captioner import Captioner, chosen_runs, open_engine, reads_pictures
from pipelines.captioning.engines.interface import (
    Engine,
    EngineOptions,
    ScoringOptions,
    refuse_prompt,
)


@dataclass(frozen=True)
class _Settings:
    seed: int = 0
    skip_missing: bool = False


@dataclass(frozen=True)
class PictureEvaluator:
    """An engine, and the pictures to score it on."""

    engine: Engine
    device: str
    seed: int
    images: Mapping[str, CaptionedImage]  # by key
    pictures: Mapping[str, Path | Member]  # likewise
    scored: ImageSet
    metrics: Metrics
    source: dict[str, Any]

    @classmethod
    def open(
        cls,
        runs: RunPaths,
        split: str,
        *,
        like: PathLike | None = None,
        captions: PathLike | None = None,
        features: PathLike | None = None,
        image_column: str | None = None,
        caption_column: str | None = None,
        language: str | None = None,
        metrics: Metrics = DEFAULT_METRICS,
        allow_seen: bool = False,
        **options: Unpack[EngineOptions],
    ) -> "PictureEvaluator":
        """Make every check that needs no network."""
        options["settings"] = changes = flatten(options.get("settings") or {})
        ours = {k: changes.pop(k) for k in ("seed", "data.skip_missing") if k in changes}
        engine, name = open_engine(runs, **options), chosen_runs(runs)[0]
        own = [RunFolder(name)] if RunFolder.exists(name) else []
        if run := RunFolder(like) if like else next(iter(own), None):
            features = run.find_input("features", features)
        if not (features and (run or captions or listed_by(metrics))):
            raise SettingsError(f"{name}: comes without data; pass --features and --captions")
        data = run.stored.settings["data"] if run else {}
        usual = _Settings(skip_missing=data.get("skip_missing", False))
        settings = with_changes(usual, {k.removeprefix("data."): v for k, v in ours.items()})
        check_metrics(metrics, language := language or data.get("language", ENGLISH))

        store, columns = FeatureStore(features), Columns(image_column, caption_column)
        file, listed = read_split(run, split, captions, columns, metrics)
        views = [*run.stored.views] if run and like else [*store.views][:1]
        images = find_features(listed, store, views, file, skip_missing=settings.skip_missing)
        check_references(images.values(), metrics, language, file)
        pictures, prints = _pictures(store, images), fingerprints(store, images)
        texts = {image: images[image.key].captions for image in prints}
        unknown = {"leakage": f"cannot check whether {name} has seen these images"}
        source = {
            "runs": [str(name)],
            "stages": [*engine.stages],
            "split": split,
            "captions": str(file),
            "features": str(store.path),
            **(check_leakage(own, texts, split, allow_seen=allow_seen) if own else unknown),
            **language_record(language),
            "decode": None,
            "made_by": (made := engine.fingerprint() | {"seed": str(settings.seed)}),
            "variant": short_digest([made, prints, [*texts.values()], language]),
        }
        scored = ImageSet([*images.values()], language, store.path)
        device = options.get("device", "auto")
        return cls(engine, device, settings.seed, images, pictures, scored, metrics, source)

    def record(self) -> dict[str, Any]:
        return self.source

    def evaluate(self) -> Evaluation:
        chosen, scorer = prepare_scoring(self.scored, self.metrics)
        self.engine.load(self.device)
        ids = [image.image_id for image in self.scored.images]
        with self.engine.seeded(self.seed), closing(MemberReader()) as reader:
            sources = (p if isinstance(p, Path) else reader.read(p) for p in self.pictures.values())
            written = counted(Captioner(self.engine).caption_all(sources), "Captioning", len(ids))
            found = dict(zip(ids, written, strict=True))
        lists = {i.image_id: [c.text for c in found[i.image_id].candidates] for i in chosen}
        scores = scorer(lists) if scorer else Scores({}, {})
        texts = {image: caption.text for image, caption in found.items()}
        summary = scores.summary | length_and_endings(texts.values(), self.scored.language)
        references = {i.image_id: i.captions for i in self.scored.images if i.captions}
        record = self.source | summary | {"images": len(texts)}
        keys = dict(zip(ids, self.pictures, strict=True))
        return Evaluation(texts, references, scores, record, keys, {})


def open_evaluator(
    runs: RunPaths, split: str, **options: Unpack[ScoringOptions]
) -> Evaluator | PictureEvaluator:
    given: Any = options
    if any(map(reads_pictures, chosen_runs(runs))):
        return PictureEvaluator.open(runs, split, **given)
    refuse_prompt(given.pop("prompt", None))
    return Evaluator.open(runs, split, **given)


def evaluate(run: RunPaths, split: str = "val", **options: Unpack[ScoringOptions]) -> Evaluation:
    """Caption a split and score it, with a run, an ensemble of runs, a bundle or `hf:NAME`.

    A test split with images that a run trained or validated on is refused, unless `allow_seen`.
    """
    return open_evaluator(run, split, **options).evaluate()


def _pictures(
    store: FeatureStore, images: Mapping[str, CaptionedImage]
) -> dict[str, Path | Member]:
    found = {key: picture for key in images if (picture := store.original(key))}
    if lacking := [key for key in images if key not in found]:
        raise CaptionerError(
            f"{store.path}: the pictures of {len(lacking):,} image(s) ({examples(lacking)}) have "
            "moved or changed, or their features were imported; run `extract` on their folder"
        )
    return found
