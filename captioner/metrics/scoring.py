"""From raw captions to scores: coco-caption's, and those of any further metric."""

import difflib
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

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

Id = TypeVar("Id", bound=Hashable)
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
    candidates: Mapping[Id, str],
    references: Mapping[Id, Sequence[str]],
    metrics: Metrics = DEFAULT_METRICS,
    *,
    frequencies: CiderD[str] | PathLike | None = None,
    timeout: float | None = None,
    language: str = ENGLISH,
    runners_up: Mapping[Id, Sequence[str]] | None = None,
) -> Scores:
    """Score each candidate against its image's references. All text is raw.

    References of images without a candidate play no part. CIDEr-D takes its document
    frequencies from the scored images unless `frequencies` gives others. `timeout` is in
    seconds for each Java metric; by default ten minutes, plus a second an image. `language` is a
    code, such as "de" or "zh", or the name of a tokenizer. `runners_up` are the rest of each
    image's n-best list, for "diversity".
    """
    check_metrics(metrics, language)
    runners_up = runners_up or {}
    _check_input(candidates, references, runners_up, any(map(needs_references, metrics)))
    ids: list[Any] = [*candidates]
    images = [CaptionedImage(str(i), i, None, tuple(references.get(i, ()))) for i in ids]
    lists = {image: [best, *runners_up.get(image, ())] for image, best in candidates.items()}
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
    official = [name for name in METRICS if name in metrics]
    references = {image.image_id: image.captions for image in scored.images}

    def score(captions: NBest) -> Scores:
        scores = Scores({}, {image: {} for image in captions})
        with activity("Scoring"):
            if official:
                best = {image: texts[0] for image, texts in captions.items()}
                options = frequencies, timeout, scored.language
                scores = compute_scores(best, references, official, *options)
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


def compute_scores(
    candidates: Mapping[Id, str],
    references: Mapping[Id, Sequence[str]],
    metrics: Sequence[str] = DEFAULT_METRICS,
    frequencies: CiderD[str] | None = None,
    timeout: float | None = None,
    language: str = ENGLISH,
) -> Scores:
    """coco-caption's scores, of input that is known to be sound: no checks and no warnings."""
    tokenize = tokenizer_for(language).split

    def tokens() -> Iterator[list[list[str]]]:
        """For each image, the candidate and then its references. Keeping them all is slower."""
        for image, caption in candidates.items():
            yield [*map(tokenize, (caption, *references[image]))]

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
    timeout = timeout or 600 + len(candidates)
    if "meteor" in metrics:
        with _recording_failure("meteor", failures):
            overall["METEOR"], columns["METEOR"], statistics["meteor"] = meteor(
                *_as_text(tokens()), timeout
            )
    if "spice" in metrics:
        with _recording_failure("spice", failures):
            overall["SPICE"], columns["SPICE"] = spice(*_as_text(tokens()), timeout)

    per_image = {
        image: {key: column[row] for key, column in columns.items()}
        for row, image in enumerate(candidates)
    }
    return Scores(overall, per_image, failures, statistics)


def _check_input(
    candidates: Mapping[Id, str],
    references: Mapping[Id, Sequence[str]],
    runners_up: Mapping[Id, Sequence[str]],
    need_references: bool,
) -> None:
    if not candidates:
        raise CaptionerError("there are no captions to score")
    if need_references and (lacking := [i for i in candidates if not references.get(i)]):
        raise CaptionerError(
            f"{len(lacking):,} of {len(candidates):,} images have no reference captions, "
            f"such as {lacking[0]!r}"
        )
    for image, caption in candidates.items():
        if not isinstance(caption, str) or isinstance(references.get(image), str):
            raise CaptionerError(f"image {image!r} needs one caption and a list of references")
        if isinstance(runners_up.get(image), str):
            raise CaptionerError(f"image {image!r} needs a list of runners-up")


@contextmanager
def _recording_failure(metric: str, failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except (CaptionerError, OSError) as error:
        failures[metric] = str(error)


def _as_text(tokens: Iterable[list[list[str]]]) -> tuple[list[str], list[list[str]]]:
    texts = [list(map(" ".join, sentences)) for sentences in tokens]
    return [sentences[0] for sentences in texts], [sentences[1:] for sentences in texts]


def _stored_cider(tokens: Iterable[list[list[str]]], stored: CiderD[str]) -> np.ndarray:
    images = [[*map(split_joined, sentences)] for sentences in tokens]
    return stored.score_batch([image[:1] for image in images], [image[1:] for image in images])
