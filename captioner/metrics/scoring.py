"""From raw captions to coco-caption's scores."""

import difflib
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from captioner.data.tokenizer import tokenize
from captioner.errors import CaptionerError, SettingsError
from captioner.metrics import bleu
from captioner.metrics.cider import CiderD
from captioner.metrics.frequencies import load_frequencies
from captioner.metrics.meteor import meteor, meteor_command
from captioner.metrics.ngrams import Alphabet, split_joined
from captioner.metrics.rouge import rouge_l
from captioner.metrics.spice import spice, spice_command

logger = logging.getLogger(__name__)

Id = TypeVar("Id", bound=Hashable)

METRICS = ("bleu", "rouge", "cider", "meteor", "spice")
DEFAULT_METRICS = ("bleu", "rouge", "cider")
FEW_IMAGES_FOR_CIDER = 100

_JAVA_METRICS = {"meteor": (meteor_command, meteor), "spice": (spice_command, spice)}


@dataclass(frozen=True)
class Scores:
    """Keys and scale are pycocoevalcap's: `Bleu_4`, `ROUGE_L`, `CIDEr`; 1.0, not 100."""

    overall: dict[str, float]
    per_image: dict[Any, dict[str, float]]
    failures: dict[str, str] = field(default_factory=dict)
    """Why a Java metric that was asked for, such as "meteor", has no score."""
    bleu_statistics: np.ndarray | None = field(default=None, repr=False, compare=False)
    """[images, 10], in the order of `per_image`: what a resampled BLEU is computed from."""


def check_metrics(metrics: Sequence[str]) -> None:
    """Raise if a metric is unknown or cannot run here. Call it before any long work."""
    if isinstance(metrics, str) or not metrics:
        raise SettingsError(f"give a list of metrics, from {', '.join(METRICS)}")
    for name in metrics:
        if name not in METRICS:
            nearest = difflib.get_close_matches(name.lower(), METRICS, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(METRICS)}"
            raise SettingsError(f"unknown metric {name!r}; {hint}")
    for name, (command, _) in _JAVA_METRICS.items():
        if name in metrics:
            command()


def score_captions(
    candidates: Mapping[Id, str],
    references: Mapping[Id, Sequence[str]],
    metrics: Sequence[str] = DEFAULT_METRICS,
    *,
    frequencies: CiderD[str] | Path | None = None,
    timeout: float | None = None,
) -> Scores:
    """Score each candidate against its image's references. All text is raw.

    References of images without a candidate play no part. CIDEr-D takes its document
    frequencies from the scored images unless `frequencies` gives others. `timeout` is in
    seconds for each Java metric; by default ten minutes, plus a second an image.
    """
    check_metrics(metrics)
    _check_references(candidates, references)
    if frequencies is not None and not isinstance(frequencies, CiderD):
        frequencies = load_frequencies(frequencies)
    tokens = [tokenize(caption) for caption in candidates.values()]
    reference_tokens = [list(map(tokenize, references[image])) for image in candidates]
    words = list(map(split_joined, tokens))
    reference_words = [list(map(split_joined, sentences)) for sentences in reference_tokens]

    overall: dict[str, float] = {}
    columns: dict[str, list[float]] = {}
    statistics = None
    if "bleu" in metrics:
        statistics = _bleu_statistics(words, reference_words)
        corpus = bleu.bleu_from_statistics(statistics.sum(axis=0))
        overall.update(zip(bleu.KEYS, corpus.tolist(), strict=True))
        columns.update(
            zip(bleu.KEYS, bleu.bleu_from_statistics(statistics).T.tolist(), strict=True)
        )
    if "rouge" in metrics:
        columns["ROUGE_L"] = list(map(rouge_l, tokens, reference_tokens))
        overall["ROUGE_L"] = float(np.mean(columns["ROUGE_L"]))
    if "cider" in metrics:
        columns["CIDEr"] = _cider(words, reference_words, frequencies)
        overall["CIDEr"] = float(np.mean(columns["CIDEr"]))

    failures = {}
    for name, (_, run) in _JAVA_METRICS.items():
        if name in metrics:
            try:
                overall[name.upper()], columns[name.upper()] = run(
                    list(map(" ".join, tokens)),
                    [list(map(" ".join, sentences)) for sentences in reference_tokens],
                    timeout or 600 + len(tokens),
                )
            except (CaptionerError, OSError) as error:
                failures[name] = str(error)

    per_image = {
        image: {key: column[row] for key, column in columns.items()}
        for row, image in enumerate(candidates)
    }
    return Scores(overall, per_image, failures, statistics)


def _check_references(candidates: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> None:
    if not candidates:
        raise CaptionerError("there are no captions to score")
    if lacking := [image for image in candidates if not references.get(image)]:
        raise CaptionerError(
            f"{len(lacking):,} of {len(candidates):,} images have no reference captions, "
            f"such as {lacking[0]!r}"
        )
    for image, caption in candidates.items():
        if not isinstance(caption, str) or isinstance(references[image], str):
            raise CaptionerError(f"image {image!r} needs one caption and a list of references")


def _bleu_statistics(candidates: list[list[str]], references: list[list[list[str]]]) -> np.ndarray:
    spell = Alphabet[str]().spell
    return np.array(
        [
            bleu.bleu_statistics(spell(candidate), list(map(spell, sentences)))
            for candidate, sentences in zip(candidates, references, strict=True)
        ]
    )


def _cider(
    candidates: list[list[str]], references: list[list[list[str]]], stored: CiderD[str] | None
) -> list[float]:
    scorer = stored or CiderD.from_corpus(references)
    if scorer.images < FEW_IMAGES_FOR_CIDER:
        logger.warning(
            "CIDEr-D weighs words by their rarity among only %d image(s), so it is unreliable "
            "(one image always scores 0); `captioner frequencies` stores a larger corpus's "
            "for `score --frequencies`",
            scorer.images,
        )
    return list(map(scorer.score, candidates, map(scorer.prepare, references)))
