"""Confidence intervals and a paired test, by resampling the images.

That measures the luck of the test set. The luck of training, which can be greater, is counted only
by the functions that take several seeds. CIDEr-D's document frequencies stay those of the whole
set.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from captioner.metrics import bleu
from captioner.metrics.chair import chair_i_from_statistics
from captioner.metrics.contract import Scores
from captioner.metrics.meteor import meteor_from_statistics
from extract.base.errors import CaptionerError, SettingsError

__all__ = [
    "Difference",
    "Interval",
    "bootstrap_intervals",
    "paired_test",
    "seeded_intervals",
    "seeded_test",
]

SAMPLES = 2000
FEWEST_SAMPLES = 100
CONFIDENCE = 0.95

_SAMPLES_AT_ONCE = 100
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference(Interval):
    """One system's score minus the baseline's."""

    p_value: float
    within_noise: bool


class _Pooled(NamedTuple):
    """A corpus score as a function of the sum of its images' rows."""

    rows: np.ndarray  # [images, columns]
    score: Callable[[np.ndarray], np.ndarray]  # [samples, columns] to [samples]


def bootstrap_intervals(
    scores: Scores, *, samples: int = SAMPLES, confidence: float = CONFIDENCE, seed: int = 0
) -> dict[str, Interval]:
    """A percentile interval for each score."""
    _check(samples, confidence)
    pooled = _pooled(scores)
    sums = _weighted_sums([rows for rows, _ in pooled.values()], _with_replacement, samples, seed)
    return {
        key: Interval(scores.overall[key], *_bounds(metric.score(total), confidence))
        for (key, metric), total in zip(pooled.items(), sums, strict=True)
    }


def paired_test(
    baseline: Scores,
    system: Scores,
    *,
    samples: int = SAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> dict[str, Difference]:
    """`system` minus `baseline` for each score that both have, on the same images.

    The interval is the paired bootstrap's. The p-value is from a two-sided randomization test,
    which swaps the two systems' captions image by image and, unlike the bootstrap, stays valid
    on a handful of images.
    """
    _check(samples, confidence)
    _check_same_images([baseline, system])
    first, second = _pooled(baseline), _pooled(system)
    keys = [key for key in first if key in second]
    changes = [second[key].rows - first[key].rows for key in keys]
    resampled = _weighted_sums([first[key].rows for key in keys], _with_replacement, samples, seed)
    resampled_changes = _weighted_sums(changes, _with_replacement, samples, seed)
    swapped = _weighted_sums(changes, _coin_tosses, samples, seed)
    differences = {}
    for i, key in enumerate(keys):
        score = first[key].score
        before, after = first[key].rows.sum(axis=0), second[key].rows.sum(axis=0)
        by_chance = abs(score(after - swapped[i]) - score(before + swapped[i]))  # [samples]
        as_large = int(np.sum(by_chance >= abs(score(after) - score(before)) - _ROUNDING))
        p_value = (as_large + 1) / (samples + 1)
        differences[key] = Difference(
            system.overall[key] - baseline.overall[key],
            *_bounds(score(resampled[i] + resampled_changes[i]) - score(resampled[i]), confidence),
            p_value=p_value,
            within_noise=p_value > 1 - confidence,
        )
    return differences


def seeded_intervals(
    seeds: Sequence[Scores],
    *,
    samples: int = SAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> dict[str, Interval]:
    """For each score's mean over the seeds of one model. See `seeded_test`."""
    if len(seeds) == 1:
        return bootstrap_intervals(seeds[0], samples=samples, confidence=confidence, seed=seed)
    _check(samples, confidence)
    intervals = {}
    for key, (values, resampled) in _by_seed(seeds, samples, seed).items():
        draws = resampled + _seed_noise([values], samples, seed)
        intervals[key] = Interval(float(values.mean()), *_bounds(draws, confidence))
    return intervals


def seeded_test(
    baseline: Sequence[Scores],
    system: Sequence[Scores],
    *,
    paired: bool = False,
    samples: int = SAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> dict[str, Difference]:
    """`paired_test` of the means over each side's seeds, which may be `paired` by position.

    To each resampling of the images it adds a draw from Student's t for the seeds' mean. How the
    seeds differ on single images is in both, so it errs towards "within noise".
    """
    if len(baseline) == len(system) == 1:
        return paired_test(*baseline, *system, samples=samples, confidence=confidence, seed=seed)
    _check(samples, confidence)
    _check_same_images([*baseline, *system])
    first, second = (_by_seed(side, samples, seed) for side in (baseline, system))
    differences = {}
    for key in (key for key in first if key in second):
        (theirs, before), (ours, after) = first[key], second[key]
        noise = _seed_noise([ours - theirs] if paired else [ours, theirs], samples, seed)
        draws = after - before + noise
        across = min(np.sum(draws <= _ROUNDING), np.sum(draws >= -_ROUNDING))
        p_value = min(1.0, 2 * (int(across) + 1) / (samples + 1))
        differences[key] = Difference(
            float(ours.mean() - theirs.mean()),
            *_bounds(draws, confidence),
            p_value=p_value,
            within_noise=p_value > 1 - confidence,
        )
    return differences


def _by_seed(
    seeds: Sequence[Scores], samples: int, seed: int
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each score: its values [seeds], and their mean in each resampling [samples]."""
    _check_same_images(seeds)
    pooled, found = [*map(_pooled, seeds)], {}
    keys = [key for key in pooled[0] if all(key in other for other in pooled)]
    tables = [one[key].rows for key in keys for one in pooled]
    sums = iter(_weighted_sums(tables, _with_replacement, samples, seed))
    for key in keys:
        resampled = np.mean([one[key].score(next(sums)) for one in pooled], axis=0)
        found[key] = np.array([scores.overall[key] for scores in seeds]), resampled
    return found


def _seed_noise(groups: Sequence[np.ndarray], samples: int, seed: int) -> np.ndarray:
    """[samples]: the error of a group's mean, or of the difference of two with one spread."""
    freedom = sum(len(values) - 1 for values in groups)
    variance = sum(len(values) * values.var() for values in groups) / freedom
    error = np.sqrt(variance * sum(1 / len(values) for values in groups))
    return error * np.random.default_rng([seed, 1]).standard_t(freedom, samples)


def _check_same_images(systems: Sequence[Scores]) -> None:
    for system in systems[1:]:
        if unshared := systems[0].per_image.keys() ^ system.per_image.keys():
            raise CaptionerError(
                f"a paired test needs the same images, and {len(unshared):,} differ"
            )


def _check(samples: int, confidence: float) -> None:
    if samples < FEWEST_SAMPLES or not 0 < confidence < 1:
        raise SettingsError(f"use at least {FEWEST_SAMPLES} samples, and a confidence below 1")


def _pooled(scores: Scores) -> dict[str, _Pooled]:
    """Rows are sorted by image, so that two systems pair up whatever order they came in."""
    order = np.argsort([repr(image) for image in scores.per_image])
    pooled = {}
    for key in scores.overall:
        if key in bleu.KEYS:
            rows, score = scores.statistics["bleu"], _bleu_of_order(bleu.KEYS.index(key))
        elif key == "METEOR":
            rows, score = scores.statistics["meteor"], meteor_from_statistics
        elif key == "CHAIRi":
            rows, score = scores.statistics["chair"], chair_i_from_statistics
        else:
            rows, score = np.array([(row[key], 1) for row in scores.per_image.values()]), _mean
        pooled[key] = _Pooled(rows[order].astype(float), score)
    return pooled


def _bleu_of_order(order: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda total: bleu.bleu_from_statistics(total)[..., order]


def _mean(total: np.ndarray) -> np.ndarray:
    return total[..., 0] / total[..., 1]


def _with_replacement(random: np.random.Generator, images: int) -> np.ndarray:
    return np.bincount(random.integers(images, size=images), minlength=images)


def _coin_tosses(random: np.random.Generator, images: int) -> np.ndarray:
    return random.integers(2, size=images)


def _weighted_sums(
    tables: list[np.ndarray],
    draw_weights: Callable[[np.random.Generator, int], np.ndarray],
    samples: int,
    seed: int,
) -> list[np.ndarray]:
    """[images, columns] tables to [samples, columns] sums. One seed gives the same weights."""
    if not tables:
        return []
    random = np.random.default_rng(seed)
    joined = np.hstack(tables)
    blocks = []
    for done in range(0, samples, _SAMPLES_AT_ONCE):
        size = min(_SAMPLES_AT_ONCE, samples - done)
        weights = np.array([draw_weights(random, len(joined)) for _ in range(size)], dtype=float)
        blocks.append(weights @ joined)
    ends = np.cumsum([table.shape[1] for table in tables])
    return np.split(np.vstack(blocks), ends[:-1], axis=1)


def _bounds(values: np.ndarray, confidence: float) -> tuple[float, float]:
    low, high = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
