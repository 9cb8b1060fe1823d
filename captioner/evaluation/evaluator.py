"""The one path from a split's images to captions and scores."""

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Unpack

from captioner.data.caption_files import CaptionedImage, CaptionFile, Columns, ImageId
from captioner.data.features import RecordSource
from captioner.data.matching import find_features
from captioner.decoding.ranking import Hypothesis
from captioner.evaluation.leakage import check_leakage
from captioner.evaluation.loading import LoadOptions
from captioner.evaluation.predictor import Predictor
from captioner.evaluation.splits import is_own_data, read_split, read_training_text
from captioner.metrics.contract import ImageSet, NBest, Scores, TrainingText
from captioner.metrics.diversity import length_and_endings
from captioner.metrics.results import ScoredResults
from captioner.metrics.scoring import (
    DEFAULT_METRICS,
    Metrics,
    check_metrics,
    needs_references,
    prepare_scorer,
    warn_of_few_images,
)
from captioner.recipes import TrainSettings
from captioner.runs.folder import RunPaths
from captioner.runs.images import fingerprints
from captioner.text.languages import ENGLISH, check_segmented, language_record, tokenizer_for
from extract.base.paths import PathLike, sha256_of
from extract.base.progress import counted
from extract.base.settings import flatten, with_changes
from extract.store import FeatureStore

logger = logging.getLogger(__name__)

_RUN_SETTINGS = ("data.skip_missing", "runtime.decode_batch_size", "seed")  # besides decode.*


@dataclass(frozen=True)
class Evaluation(ScoredResults):
    """Where no image has references, its scores are only of the metrics that need none."""

    keys: dict[ImageId, str]  # in the store
    candidates: dict[ImageId, list[Hypothesis]]  # best first


@dataclass(frozen=True)
class Evaluator:
    """A predictor, and the images to score it on."""

    predictor: Predictor
    store: FeatureStore
    records: RecordSource[str]  # the store, with any side input
    images: Mapping[str, CaptionedImage]  # by key
    settings: TrainSettings  # for the seed and the batch size
    metrics: Metrics = DEFAULT_METRICS
    source: Mapping[str, Any] = field(default_factory=dict)  # of the images, for the record
    data_variant: str | None = None  # their digest, unless they are the run's own split
    language: str = ENGLISH  # or a tokenizer's name

    @classmethod
    def open(
        cls,
        runs: RunPaths,
        split: str,
        *,
        captions: PathLike | CaptionFile | None = None,
        features: PathLike | None = None,
        image_column: str | None = None,
        caption_column: str | None = None,
        language: str | None = None,
        metrics: Metrics = DEFAULT_METRICS,
        allow_seen: bool = False,
        **loading: Unpack[LoadOptions],
    ) -> "Evaluator":
        """Make every check that needs no decoding. What is not given is the first run's."""
        check_metrics(metrics, language or ENGLISH)
        loading["settings"] = decoding = flatten(loading.get("settings") or {})
        changes = {key: decoding.pop(key) for key in _RUN_SETTINGS if key in decoding}
        predictor = Predictor.load(runs, **loading)
        run, columns = predictor.runs[0], Columns(image_column, caption_column)
        changed = with_changes(run.settings, changes)
        language = language or run.settings.data.language
        check_metrics(metrics, language)

        store = FeatureStore(run.find_input("features", features))
        predictor.check_store(store)
        file, listed = read_split(run, split, captions, columns, metrics)
        images = find_features(
            listed, store, [*predictor.views], file, skip_missing=changed.data.skip_missing
        )
        check_references(images.values(), metrics, language, file)

        prints = fingerprints(store, images)
        texts = {image: images[image.key].captions for image in prints}
        source = {"split": split, "captions": str(file), "features": str(store.path)}
        source |= check_leakage(predictor.runs, texts, split, allow_seen=allow_seen)
        own = is_own_data(run, file, store.path, columns) and changed.data == run.settings.data
        variant = None if own else short_digest([prints, [i.image_id for i in images.values()]])
        records = predictor.records(store, images)
        if relations := loading.get("relations"):
            variant = short_digest([variant, sha256_of(Path(relations))])
        if names := loading.get("names"):
            variant = short_digest(
                [variant, sha256_of(Path(names)), bool(loading.get("only_names"))]
            )
        return cls(predictor, store, records, images, changed, metrics, source, variant, language)

    @property
    def batch_size(self) -> int:
        return self.predictor.batch_size(self.settings.runtime.decode_batch_size)

    def evaluate(self) -> Evaluation:
        """Decode and score all the images, and record how."""
        _ = self._scoring  # so that a metric's missing input is found before the decoding
        found = self.score(self.decode([*self.images]))
        return replace(found, record=self.record() | found.record)

    def record(self) -> dict[str, Any]:
        """All that is known of the evaluation before it is made."""
        predictor = self.predictor
        return {
            "runs": [str(run.path) for run in predictor.runs],
            "stages": list(predictor.stages),
            **self.source,
            **language_record(self.language),
            "decode": asdict(predictor.settings),
            "variant": self._variant(),
        }

    def decode(
        self, keys: Sequence[str], stop: Callable[[], object] = lambda: False
    ) -> dict[str, list[Hypothesis]]:
        """Each image's candidates, best first, for as long as `stop` gives nothing."""
        with self.predictor.seeded(self.settings.seed):
            decoded = self.predictor.caption_stored(self.records, keys, self.batch_size)
            pairs = zip(counted(decoded, "Decoding", len(keys)), keys, strict=True)
            return {key: found for found, key in takewhile(lambda _: not stop(), pairs)}

    def score(self, by_key: Mapping[str, list[Hypothesis]]) -> Evaluation:
        """Score what `decode` gave for all the images, in one process or in several."""
        keys = {image.image_id: key for key, image in self.images.items()}
        candidates = {image: by_key[key] for image, key in keys.items()}
        done = self._scoring({image: self._n_best(found) for image, found in candidates.items()})
        return Evaluation(**vars(done), keys=keys, candidates=candidates)

    @cached_property
    def _scoring(self) -> Callable[[NBest], ScoredResults]:
        def training() -> TrainingText:
            return read_training_text(self.predictor.runs, Path(self.source["captions"]))

        scored = ImageSet([*self.images.values()], self.language, self.store.path, training)
        return prepare_scoring(scored, self.metrics)

    def _n_best(self, candidates: list[Hypothesis]) -> list[str]:
        """A sentence that both directions found is one; a sentence drawn twice is two."""
        texts = [*map(self.predictor.text, candidates)]
        return texts if self.predictor.settings.method == "sample" else [*dict.fromkeys(texts)]

    def _variant(self) -> str | None:
        """A name for the members, data and settings, unless they are one run's own."""
        predictor, run = self.predictor, self.predictor.runs[0]

        def draws(settings: TrainSettings) -> list[int]:
            sampled = predictor.settings.method == "sample"
            return [settings.seed, settings.runtime.decode_batch_size] if sampled else []

        others = [str(other.path.resolve()) for other in predictor.runs[1:]]
        used = [others, self.data_variant, asdict(predictor.settings), draws(self.settings)]
        if (tokenizer := tokenizer_for(self.language)) != tokenizer_for(run.settings.data.language):
            used.append(tokenizer.name)
        default = run.decoding(run.choose_stage(predictor.stages[0]))
        if used == [[], None, asdict(default), draws(run.settings)]:
            return None
        return short_digest([*used, predictor.stages])


def check_references(
    images: Collection[CaptionedImage], metrics: Metrics, language: str, file: Path
) -> None:
    check_segmented(chain(*(image.captions for image in images)), tokenizer_for(language), file)
    scored = sum(bool(image.captions) for image in images)
    if scored < len(images) and any(map(needs_references, metrics)):
        logger.warning("%d image(s) have no references to score", len(images) - scored)
    if scored and "cider" in metrics:
        warn_of_few_images(scored)


def prepare_scoring(whole: ImageSet, metrics: Metrics) -> Callable[[NBest], ScoredResults]:
    """Every score is of the same images: those with references, if a metric reads them."""
    references = {image.image_id: image.captions for image in whole.images if image.captions}
    metrics, scored = [m for m in metrics if references or not needs_references(m)], whole
    if any(map(needs_references, metrics)):
        scored = replace(whole, images=[image for image in whole.images if image.captions])
    scorer = prepare_scorer(scored, metrics) if metrics else lambda _: Scores({}, {})

    def score(lists: NBest) -> ScoredResults:
        scores = scorer({image.image_id: lists[image.image_id] for image in scored.images})
        texts = {image: found[0] for image, found in lists.items()}
        summary = scores.summary | length_and_endings(texts.values(), whole.language)
        return ScoredResults(texts, references, scores, summary | {"images": len(texts)})

    return score


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
