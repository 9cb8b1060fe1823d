"""From raw captions to scores: coco-caption's, and those of any further metric."""

import difflib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from captioner.data.caption_files import CaptionedImage
from captioner.metrics import bleu
from captioner.metrics.chair import Chair
from captioner.metrics.cider import CiderD, corpus_cider
from captioner.metrics.contract import ImageSet, Metric, NBest, Scorer, Scores, require_english
from captioner.metrics.diversity import Diversity
from captioner.metrics.endings import length_and_endings
from captioner.metrics.frequencies import load_frequencies
from captioner.metrics.meteor import meteor, meteor_command
from captioner.metrics.ngram_index import NgramIndex, split_joined
from captioner.metrics.rouge import rouge_l
from captioner.metrics.spice import spice, spice_command
from captioner.text.encoded import EncodedCaptions
from captioner.text.languages import ENGLISH, check_segmented, tokenizer_for
from extract.base.errors import CaptionerError, SettingsError
from extract.base.paths import PathLike
from extract.base.progress import activity

logger = logging.getLogger(__name__)

Image = list[list[str]]  # the tokens of its candidate, and then of each reference
Metrics = Sequence[str | Metric]

METRICS = ("bleu", "rouge", "cider", "meteor", "spice")  # coco-caption's
DEFAULT_METRICS = ("bleu", "rouge", "cider")
SCORE_KEYS = (*bleu.KEYS, "ROUGE_L", "CIDEr", "METEOR", "SPICE")
FEW_IMAGES_FOR_CIDER = 100

_FURTHER: dict[str, type[Metric]] = {"chair": Chair, "diversity": Diversity}
_NAMES = (*METRICS, *_FURTHER, "siglip")


def check_metrics(metrics: Metrics, language: str = ENGLISH) -> None:
    """Raise if a metric is unknown or cannot run here. Call it before any long work."""
    if isinstance(metrics, str | Metric) or not metrics:
        raise SettingsError(f"give a list of metrics, from {', '.join(_NAMES)}")
    tokenizer_for(language)
    for name in (metric for metric in metrics if not isinstance(metric, Metric)):
        if name not in _NAMES:
            nearest = difflib.get_close_matches(str(name).lower(), _NAMES, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(_NAMES)}"
            raise SettingsError(f"unknown metric {name!r}; {hint}")
    if "siglip" in metrics:  # It reads pixels, which this package does not.
        raise SettingsError("list captioner.Siglip() among the metrics, in place of its name")
    for metric in further_metrics(metrics):
        metric.check(language)
    for name, command in {"meteor": meteor_command, "spice": spice_command}.items():
        if name in metrics:
            require_english(name, language)
            command()


def further_metrics(metrics: Metrics) -> list[Metric]:
    """Those that are not coco-caption's. A name stands for the default settings."""
    further = [metric for metric in metrics if metric not in METRICS]
    return [metric if isinstance(metric, Metric) else _FURTHER[metric]() for metric in further]


def needs_references(metric: str | Metric) -> bool:
    return all(further.needs_references for further in further_metrics([metric]))


def score_captions(
    candidates: Mapping[Any, str],
    references: NBest,
    metrics: Metrics = DEFAULT_METRICS,
    *,
    frequencies: CiderD[str] | PathLike | None = None,
    timeout: float | None = None,
    language: str = ENGLISH,
    runners_up: NBest | None = None,
) -> Scores:
    """Score each candidate against its image's references. All text is raw.

    References of images without a candidate play no part. CIDEr-D takes its document
    frequencies from the scored images unless `frequencies` gives others. `timeout` is in
    seconds for each Java metric; by default ten minutes, plus a second an image. `language` is a
    code, such as "de" or "zh", or the name of a tokenizer. `runners_up` are the rest of each
    image's n-best list, for "diversity".
    """
    check_metrics(metrics, language)
    if not candidates:
        raise CaptionerError("there are no captions to score")
    lacking = [image for image in candidates if not references.get(image)]
    if lacking and any(map(needs_references, metrics)):
        raise CaptionerError(
            f"{len(lacking):,} of {len(candidates):,} images have no reference captions, "
            f"such as {lacking[0]!r}"
        )
    images, lists = [], {}
    for image, best in candidates.items():
        given, others = references.get(image, ()), (runners_up or {}).get(image, ())
        if not isinstance(best, str) or isinstance(given, str) or isinstance(others, str):
            raise CaptionerError(
                f"image {image!r} needs one caption, a list of references and a list of runners-up"
            )
        images.append(CaptionedImage(str(image), image, None, tuple(given)))
        lists[image] = [best, *others]
    return score_lists(lists, ImageSet(images, language), metrics, frequencies, timeout)


def score_lists(
    captions: NBest,
    scored: ImageSet,
    metrics: Metrics,
    frequencies: CiderD[str] | PathLike | None,
    timeout: float | None,
    sources: tuple[object, object] = ("the candidates", "the references"),
) -> Scores:
    """Score captions that were made elsewhere. `sources` name them and their references."""
    tokenizer, best = tokenizer_for(scored.language), [texts[0] for texts in captions.values()]
    check_segmented(chain(*(image.captions for image in scored.images)), tokenizer, sources[1])
    check_segmented(best, tokenizer, sources[0])
    if frequencies is not None and not isinstance(frequencies, CiderD):
        frequencies = load_frequencies(frequencies, scored.language)
    if "cider" in metrics:
        warn_of_few_images(frequencies.images if frequencies else len(captions))
    scores = prepare_scorer(scored, metrics, frequencies, timeout)(captions)
    return scores | Scores({}, {}, summary=length_and_endings(best, scored.language))


def prepare_scorer(
    scored: ImageSet,
    metrics: Metrics,
    frequencies: CiderD[str] | None = None,
    timeout: float | None = None,
) -> Scorer:
    """Read what the metrics need besides the captions, and give what scores those."""
    further = [metric.prepare(scored) for metric in further_metrics(metrics)]
    references = {image.image_id: image.captions for image in scored.images}
    tokenize = tokenizer_for(scored.language).split

    def score(captions: NBest) -> Scores:
        def tokens() -> Iterator[Image]:
            """Keeping them all is slower."""
            for image, texts in captions.items():
                yield [*map(tokenize, (texts[0], *references[image]))]

        scores = Scores({}, {image: {} for image in captions})
        with activity("Scoring"):
            if any(name in metrics for name in METRICS):
                scores = _official_scores([*captions], tokens, metrics, frequencies, timeout)
            for scorer in further:
                scores |= scorer(captions)
        return scores

    return score


def warn_of_few_images(images: int) -> None:
    if images < FEW_IMAGES_FOR_CIDER:
        logger.warning(
            "CIDEr-D weighs words by their rarity among only %d image(s), so it is unreliable "
            "(one image always scores 0); `captioner frequencies` stores a larger corpus's "
            "for `score --frequencies`",
            images,
        )


def _official_scores(
    images: list[Any],
    tokens: Callable[[], Iterator[Image]],
    metrics: Metrics,
    frequencies: CiderD[str] | None,
    timeout: float | None,
) -> Scores:
    encoded, words = EncodedCaptions.of(tokens())
    whole = NgramIndex(encoded)
    corpus = whole if split_joined(words) == words else NgramIndex(encoded.split(words))

    overall: dict[str, float] = {}
    columns: dict[str, list[float]] = {}
    statistics: dict[str, np.ndarray] = {}
    if "bleu" in metrics:
        rows = statistics["bleu"] = bleu.bleu_statistics(corpus)
        pooled = bleu.bleu_from_statistics(rows.sum(axis=0))
        overall.update(zip(bleu.KEYS, pooled.tolist(), strict=True))
        columns.update(zip(bleu.KEYS, bleu.bleu_from_statistics(rows).T.tolist(), strict=True))
    if "rouge" in metrics:
        columns["ROUGE_L"] = rouge_l(whole).tolist()
        overall["ROUGE_L"] = float(np.mean(columns["ROUGE_L"]))
    if "cider" in metrics:
        cider = _stored_cider(tokens(), frequencies) if frequencies else corpus_cider(corpus)
        columns["CIDEr"] = cider.tolist()
        overall["CIDEr"] = float(np.mean(columns["CIDEr"]))

    failures: dict[str, str] = {}
    for name in (name for name in ("meteor", "spice") if name in metrics):
        texts = [[*map(" ".join, sentences)] for sentences in tokens()]
        seconds = timeout or 600 + len(images)
        try:
            if name == "meteor":
                overall["METEOR"], columns["METEOR"], statistics[name] = meteor(texts, seconds)
            else:
                overall["SPICE"], columns["SPICE"] = spice(texts, seconds)
        except (CaptionerError, OSError) as error:
            failures[name] = str(error)

    per_image = {
        image: {key: column[row] for key, column in columns.items()}
        for row, image in enumerate(images)
    }
    return Scores(overall, per_image, failures, statistics)


def _stored_cider(tokens: Iterable[Image], stored: CiderD[str]) -> np.ndarray:
    images = [[*map(split_joined, sentences)] for sentences in tokens]
    return stored.score_batch([image[:1] for image in images], [image[1:] for image in images])
