"""Confidence intervals and a paired test, by resampling the images.

That measures the luck of the test set. The luck of training, which can be greater, is counted only
where several seeds are given. CIDEr-D's document frequencies stay those of the whole set.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from captioner.metrics import bleu
from captioner.metrics.chair import ratio
from captioner.metrics.contract import Scores
from captioner.metrics.meteor import meteor_from_statistics
from extract.base.errors import CaptionerError, SettingsError

SAMPLES = 2000
Seeds = Scores | Sequence[Scores]  # one run's, or those of several seeds of one model

_CONFIDENCE = 0.95
_FEWEST_SAMPLES = 100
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
    scores: Seeds, *, samples: int = SAMPLES, seed: int = 0
) -> dict[str, Interval]:
    """A 95% percentile interval for each score, or for its mean over a list of seeds."""
    seeds = [scores] if isinstance(scores, Scores) else scores
    return {
        key: Interval(float(values.mean()), *_bounds(draws + _seed_noise([values], samples, seed)))
        for key, (values, draws) in _resampled(seeds, samples, seed).items()
    }


def paired_test(
    baseline: Seeds, system: Seeds, *, paired: bool = False, samples: int = SAMPLES, seed: int = 0
) -> dict[str, Difference]:
    """`system` minus `baseline` for each score that both have, on the same images.

    The interval is the paired bootstrap's. The p-value is from a two-sided randomization test,
    which swaps the two systems' captions image by image and, unlike the bootstrap, stays valid
    on a handful of images.

    Of lists of seeds, which may be `paired` by position, it tests the means. To each resampling of
    the images it adds a draw from Student's t for the seeds' mean, and the p-value is from those.
    How the seeds differ on single images is in both, so it errs towards "within noise".
    """
    sides = [[side] if isinstance(side, Scores) else side for side in (baseline, system)]
    _check_same_images(runs := [*sides[0], *sides[1]])
    first, second = (_resampled(side, samples, seed) for side in sides)
    swapped = _by_swapping(runs[0], runs[1], samples, seed) if len(runs) == 2 else {}
    differences = {}
    for key in (key for key in first if key in second):
        (theirs, before), (ours, after) = first[key], second[key]
        noise = _seed_noise([ours - theirs] if paired else [ours, theirs], samples, seed)
        draws = after - before + noise
        across = min(np.sum(draws <= _ROUNDING), np.sum(draws >= -_ROUNDING))
        p_value = swapped.get(key, min(1.0, 2 * (int(across) + 1) / (samples + 1)))
        value = float(ours.mean() - theirs.mean())
        differences[key] = Difference(value, *_bounds(draws), p_value, p_value > 1 - _CONFIDENCE)
    return differences


def _by_swapping(baseline: Scores, system: Scores, samples: int, seed: int) -> dict[str, float]:
    """The randomization test's p-values."""
    first, second, p_values = _pooled(baseline), _pooled(system), {}
    changes = {key: second[key].rows - first[key].rows for key in first if key in second}
    sums = _sums([*changes.values()], samples, seed, tossing=True)
    for key, swapped in zip(changes, sums, strict=True):
        score = first[key].score
        before, after = first[key].rows.sum(axis=0), second[key].rows.sum(axis=0)
        by_chance = abs(score(after - swapped) - score(before + swapped))  # [samples]
        as_large = int(np.sum(by_chance >= abs(score(after) - score(before)) - _ROUNDING))
        p_values[key] = (as_large + 1) / (samples + 1)
    return p_values


def _resampled(
    seeds: Sequence[Scores], samples: int, seed: int
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each score: its values [seeds], and their mean in each resampling [samples]."""
    if samples < _FEWEST_SAMPLES:
        raise SettingsError(f"use at least {_FEWEST_SAMPLES} samples")
    _check_same_images(seeds)
    pooled, found = [*map(_pooled, seeds)], {}
    keys = [key for key in pooled[0] if all(key in other for other in pooled)]
    tables = [one[key].rows for key in keys for one in pooled]
    sums = iter(_sums(tables, samples, seed, tossing=False))
    for key in keys:
        resampled = np.mean([one[key].score(next(sums)) for one in pooled], axis=0)
        found[key] = np.array([scores.overall[key] for scores in seeds]), resampled
    return found


def _seed_noise(groups: Sequence[np.ndarray], samples: int, seed: int) -> np.ndarray:
    """[samples]: the error of a group's mean, or of the difference of two with one spread."""
    if not (freedom := sum(len(values) - 1 for values in groups)):
        return np.zeros(samples)
    variance = sum(len(values) * values.var() for values in groups) / freedom
    error = np.sqrt(variance * sum(1 / len(values) for values in groups))
    return error * np.random.default_rng([seed, 1]).standard_t(freedom, samples)


def _check_same_images(systems: Sequence[Scores]) -> None:
    for system in systems[1:]:
        if unshared := len(systems[0].per_image.keys() ^ system.per_image.keys()):
            raise CaptionerError(f"a paired test needs the same images, and {unshared:,} differ")


def _pooled(scores: Scores) -> dict[str, _Pooled]:
    """Rows are sorted by image, so that two systems pair up whatever order they came in."""
    order = np.argsort([repr(image) for image in scores.per_image])
    pooled = {}
    for key in scores.overall:
        score: Callable[[np.ndarray], np.ndarray] = ratio
        if key in bleu.KEYS:
            rows, score = scores.statistics["bleu"], partial(_bleu, bleu.KEYS.index(key))
        elif key == "METEOR":
            rows, score = scores.statistics["meteor"], meteor_from_statistics
        elif key == "CHAIRi":
            rows = scores.statistics["chair"]
        else:
            rows = np.array([(row[key], 1) for row in scores.per_image.values()])
        pooled[key] = _Pooled(rows[order].astype(float), score)
    return pooled


def _bleu(order: int, total: np.ndarray) -> np.ndarray:
    return bleu.bleu_from_statistics(total)[..., order]


def _sums(tables: list[np.ndarray], samples: int, seed: int, *, tossing: bool) -> list[np.ndarray]:
    """[images, columns] tables to [samples, columns] sums. One seed gives the same samples.

    A sample draws the images with replacement, or takes each on the toss of a coin.
    """
    if not tables:
        return []
    random = np.random.default_rng(seed)
    joined = np.hstack(tables)
    images, blocks = len(joined), []
    for done in range(0, samples, _SAMPLES_AT_ONCE):
        size = min(_SAMPLES_AT_ONCE, samples - done)
        draws = (random.integers(2 if tossing else images, size=images) for _ in range(size))
        weights = [draw if tossing else np.bincount(draw, minlength=images) for draw in draws]
        blocks.append(np.array(weights, dtype=float) @ joined)
    ends = np.cumsum([table.shape[1] for table in tables])
    return np.split(np.vstack(blocks), ends[:-1], axis=1)


def _bounds(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    return float(low), float(high)
