"""From raw captions to scores: coco-caption's, and those of any further metric."""

import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from captioner.data.caption_files import CaptionedImage, CaptionFile
from captioner.metrics import bleu
from captioner.metrics.chair import Chair
from captioner.metrics.cider import CiderD, corpus_cider
from captioner.metrics.contract import ImageSet, Metric, NBest, Scorer, Scores
from captioner.metrics.diversity import Diversity, length_and_endings
from captioner.metrics.frequencies import load_frequencies
from captioner.metrics.meteor import meteor_command, meteor_from_statistics, meteor_statistics
from captioner.metrics.naming import Naming
from captioner.metrics.ngram_index import NgramIndex, split_joined
from captioner.metrics.outside import OutsideMetric
from captioner.metrics.rouge import rouge_l
from captioner.metrics.spice import spice, spice_command
from captioner.text.encoded import EncodedCaptions
from captioner.text.languages import ENGLISH, check_segmented, is_english, tokenizer_for
from extract.base.errors import CaptionerError, SettingsError
from extract.base.paths import PathLike
from extract.base.plugins import names_a_file
from extract.base.progress import activity

logger = logging.getLogger(__name__)

Metrics = Sequence[str | Metric]

METRICS = ("bleu", "rouge", "cider", "meteor", "spice")  # coco-caption's
DEFAULT_METRICS = ("bleu", "rouge", "cider")
SCORE_KEYS = (*bleu.KEYS, "ROUGE_L", "CIDEr", "METEOR", "SPICE")
LOWER_IS_BETTER = frozenset({"CHAIRs", "CHAIRi", "Invented"})
FEW_IMAGES_FOR_CIDER = 100

FURTHER: dict[str, type[Metric]] = {"chair": Chair, "diversity": Diversity, "naming": Naming}
_JAVA = {"meteor": meteor_command, "spice": spice_command}
READ_PIXELS = ("siglip", "clip")  # which this package does not
_NAMES = (*METRICS, *FURTHER, *READ_PIXELS)


def check_metrics(metrics: Metrics, language: str = ENGLISH) -> None:
    """Raise if a metric is unknown or cannot run here. Call it before any long work."""
    if isinstance(metrics, str | Metric) or not metrics:
        raise SettingsError(f"give a list of metrics, from {', '.join(_NAMES)}")
    tokenizer_for(language)
    for name in (metric for metric in metrics if not isinstance(metric, Metric)):
        if name not in _NAMES and not names_a_file(str(name)):
            nearest = difflib.get_close_matches(str(name).lower(), _NAMES, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(_NAMES)}"
            raise SettingsError(f"unknown metric {name!r}; {hint}")
    for name in (name.title() for name in READ_PIXELS if name in metrics):
        raise SettingsError(f"list captioner.{name}() among the metrics, in place of its name")
    files = {name for name in metrics if isinstance(name, str) and names_a_file(name)}
    if len({Path(name).name for name in files}) < len(files):
        raise SettingsError("two metrics' files have one name, which is their key; rename one")
    if "naming" in metrics:
        raise SettingsError("naming needs --labels FILE; in Python, list captioner.Naming(FILE)")
    for metric in further_metrics(metrics):
        metric.check(language)
    for name in (metric if isinstance(metric, str) else metric.name for metric in metrics):
        if name in ("chair", "naming", *_JAVA) and not is_english(language):
            raise SettingsError(f"{name} knows English only, and the language is {language}")
        if name in _JAVA:
            _JAVA[name]()


def further_metrics(metrics: Metrics) -> list[Metric]:
    """Those that are not coco-caption's. A name stands for the default settings."""
    return [_further(metric) for metric in metrics if metric not in METRICS]


def _further(metric: str | Metric) -> Metric:
    if isinstance(metric, Metric):
        return metric
    return FURTHER[metric]() if metric in FURTHER else OutsideMetric(metric)


def needs_references(metric: str | Metric) -> bool:
    return all(further.needs_references for further in further_metrics([metric]))


def listed_by(metrics: Metrics) -> CaptionFile | None:
    """The images to score where no captions are given or needed, if a metric lists any."""
    if any(map(needs_references, metrics)):
        return None
    return next(filter(None, (metric.listed() for metric in further_metrics(metrics))), None)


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
    if frequencies is not None and not isinstance(frequencies, CiderD):
        frequencies = load_frequencies(frequencies, language)
    scored = ImageSet(images, language, frequencies=frequencies, timeout=timeout)
    return score_lists(lists, scored, metrics, ("the candidates", "the references"))


def score_lists(
    captions: NBest, scored: ImageSet, metrics: Metrics, names: tuple[object, object]
) -> Scores:
    """Score captions that were made elsewhere. `names` are theirs and their references'."""
    tokenizer, best = tokenizer_for(scored.language), [texts[0] for texts in captions.values()]
    check_segmented(chain(*(image.captions for image in scored.images)), tokenizer, names[1])
    check_segmented(best, tokenizer, names[0])
    if "cider" in metrics:
        warn_of_few_images(scored.frequencies.images if scored.frequencies else len(captions))
    scores = prepare_scorer(scored, metrics)(captions)
    return scores | Scores({}, {}, summary=length_and_endings(best, scored.language))


def prepare_scorer(scored: ImageSet, metrics: Metrics) -> Scorer:
    """Read what the metrics need besides the captions, and give what scores those."""
    scorers = [metric.prepare(scored) for metric in further_metrics(metrics)]
    if any(name in metrics for name in METRICS):
        scorers.insert(0, partial(_official_scores, scored, metrics))

    def score(captions: NBest) -> Scores:
        scores = Scores({}, {image: {} for image in captions})
        with activity("Scoring"):
            for scorer in scorers:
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


def _official_scores(scored: ImageSet, metrics: Metrics, captions: NBest) -> Scores:
    references = {image.image_id: image.captions for image in scored.images}
    tokenize = tokenizer_for(scored.language).split

    def tokens() -> Iterator[list[list[str]]]:
        """For each image, the candidate and then its references. Keeping them all is slower."""
        for image, texts in captions.items():
            yield [*map(tokenize, (texts[0], *references[image]))]

    encoded, words = EncodedCaptions.of(tokens())
    whole = NgramIndex(encoded)
    corpus = whole if split_joined(words) == words else NgramIndex(encoded.split(words))

    columns: dict[str, list[float]] = {}
    pooled: dict[str, float] = {}  # The other scores are means.
    statistics: dict[str, np.ndarray] = {}
    if "bleu" in metrics:
        rows = statistics["bleu"] = bleu.bleu_statistics(corpus)
        pooled |= zip(bleu.KEYS, bleu.bleu_from_statistics(rows.sum(axis=0)).tolist(), strict=True)
        columns |= zip(bleu.KEYS, bleu.bleu_from_statistics(rows).T.tolist(), strict=True)
    if "rouge" in metrics:
        columns["ROUGE_L"] = rouge_l(whole).tolist()
    if "cider" in metrics and scored.frequencies:
        images = [[*map(split_joined, sentences)] for sentences in tokens()]
        cider = scored.frequencies.score_batch([i[:1] for i in images], [i[1:] for i in images])
        columns["CIDEr"] = cider.tolist()
    elif "cider" in metrics:
        columns["CIDEr"] = corpus_cider(corpus).tolist()

    failures: dict[str, str] = {}
    for name in (name for name in _JAVA if name in metrics):
        texts = [[*map(" ".join, sentences)] for sentences in tokens()]
        seconds = scored.timeout or 600 + len(captions)
        try:
            if name == "meteor":
                rows = statistics[name] = meteor_statistics(texts, seconds)
                pooled["METEOR"] = float(meteor_from_statistics(rows.sum(axis=0)))
                columns["METEOR"] = meteor_from_statistics(rows).tolist()
            else:
                columns["SPICE"] = spice(texts, seconds)
        except (CaptionerError, OSError) as error:
            failures[name] = str(error)

    overall = {key: float(np.mean(column)) for key, column in columns.items()} | pooled
    per_image = {
        image: {key: column[row] for key, column in columns.items()}
        for row, image in enumerate(captions)
    }
    return Scores(overall, per_image, failures, statistics)
