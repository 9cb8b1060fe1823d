"""A results file, matched to a caption file and scored."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from captioner.data.caption_files import CaptionFile, ImageId, read_captions
from captioner.metrics.contract import ImageSet, Scores
from captioner.metrics.frequencies import load_frequencies
from captioner.metrics.results import match_results, read_results
from captioner.metrics.scoring import (
    DEFAULT_METRICS,
    Metrics,
    check_metrics,
    needs_references,
    score_lists,
)
from captioner.text.languages import ENGLISH, language_record
from extract.base.bulk import collector_paused
from extract.base.errors import CaptionerError, SettingsError, examples
from extract.base.paths import PathLike

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredResults:
    captions: dict[ImageId, str]
    references: dict[ImageId, tuple[str, ...]]
    scores: Scores
    record: dict[str, Any]
    """What was scored. A results file does not say how it was decoded, so `decode` is None."""


@collector_paused()
def score_results(
    results: PathLike,
    captions: PathLike | CaptionFile | None = None,
    *,
    split: str | None = None,
    metrics: Metrics = DEFAULT_METRICS,
    frequencies: PathLike | None = None,
    timeout: float | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    results_column: str | None = None,
    language: str = ENGLISH,
    features: PathLike | None = None,
) -> ScoredResults:
    """Score the images that `results` has, as coco-caption does.

    Without `split`, it is the one that all those images are in, if there is one. Images of the
    split that have no result are reported in a warning. Results for unknown images are an error.
    `features` is a store of the images, for a metric that looks at them. `results_column`
    picks one system's captions from a table of several.
    """
    check_metrics(metrics, language)
    need_references = any(map(needs_references, metrics))
    if captions is None and (need_references or split):
        raise SettingsError("give the references with --captions")
    results = Path(results)
    listed = read_results(results, results_column, metrics)
    if captions is None:
        source = CaptionFile(results, "results", [replace(i, captions=()) for i in listed])
    elif isinstance(captions, CaptionFile):
        source = captions
    else:
        source = read_captions(captions, image_column=image_column, caption_column=caption_column)
    lists = match_results({image.image_id: image.captions for image in listed}, source, results)
    if split is None:
        splits = {image.split for image in source.images if image.image_id in lists}
        split = splits.pop() if len(splits) == 1 else None
    expected = source.in_split(split)
    if not (images := [image for image in expected if image.image_id in lists]):
        raise CaptionerError(f"{results}: none of its images is in the {split} split")
    if others := len(lists) - len(images):
        logger.warning("%s: left out %d result(s) outside the %s split", results, others, split)
        lists = {image.image_id: lists[image.image_id] for image in images}
    if need_references and (bare := [image.image_id for image in images if not image.captions]):
        raise CaptionerError(
            f"{source.path}: {len(bare):,} of the images to score have no reference captions "
            f"({examples(bare)}); only COCO's server can score its test sets"
        )
    if missing := [image.image_id for image in expected if image.image_id not in lists]:
        where = f"of the {split} split" if split else f"in {source.path}"
        count = f"{len(missing):,} of the {len(expected):,} images {where} ({examples(missing)})"
        logger.warning("%s is missing %s; the scores are of the others", results, count)
    scored = ImageSet(
        images,
        language,
        Path(features) if features else None,
        lambda: {source.path: [i.captions for i in source.images if i.split == "train"]},
        load_frequencies(frequencies, language) if frequencies else None,
        timeout,
    )
    scores = score_lists(lists, scored, metrics, (results, source.path))
    record = {
        "split": split,
        "images": len(lists),
        "missing": len(missing),
        "decode": None,
        "results": str(results),
        "captions": None if captions is None else str(source.path),
        "frequencies": str(frequencies) if frequencies else None,
        **language_record(language),
        **scores.summary,
    }
    best = {image: texts[0] for image, texts in lists.items()}
    references = {image.image_id: image.captions for image in images if image.captions}
    return ScoredResults(best, references, scores, record)
