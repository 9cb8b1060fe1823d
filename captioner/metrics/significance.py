"""Confidence intervals and a paired test, by resampling the images.

That measures the luck of the test set. The luck of training, which can be greater, is counted only
where several seeds are given. CIDEr-D's document frequencies stay those of the whole set.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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
# Satterthwaite's power of 2 rejects up to 8% of true nulls with three seeds. The tests' simulation
# chose this to lower it.
_CAUTION = 1.6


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


class _Noise(NamedTuple):
    """The error of a mean over images and seeds: `scale` times Student's t."""

    scale: float
    freedom: float

    @property
    def margin(self) -> float:
        return self.scale * student_quantile(self.freedom, _CONFIDENCE)

    def p_value(self, value: float) -> float:
        if self.scale < _ROUNDING:
            return float(abs(value) < _ROUNDING)
        return 1 - float(np.interp(abs(value) / self.scale, *_student(self.freedom)))


def bootstrap_intervals(
    scores: Seeds, *, samples: int = SAMPLES, seed: int = 0
) -> dict[str, Interval]:
    """A 95% interval for each score, or for its mean over a list of seeds."""
    seeds, intervals = [scores] if isinstance(scores, Scores) else scores, {}
    for key, table in _resampled(seeds, samples, seed).items():
        mean = table.mean(axis=0)
        intervals[key] = Interval(*_bounds(mean, _noise(mean, [table]) if seeds[1:] else None))
    return intervals


def paired_test(
    baseline: Seeds, system: Seeds, *, paired: bool = False, samples: int = SAMPLES, seed: int = 0
) -> dict[str, Difference]:
    """`system` minus `baseline` for each score that both have, on the same images.

    The interval is the paired bootstrap's. The p-value is from a two-sided randomization test,
    which swaps the two systems' captions image by image and, unlike the bootstrap, stays valid
    on a handful of images.

    Of lists of seeds it tests the means, by Student's t with the variance of `joint_variance`.
    Three or more may be `paired` by position; two pairs would leave too little freedom.
    """
    sides = [[side] if isinstance(side, Scores) else side for side in (baseline, system)]
    _check_same_images(runs := [*sides[0], *sides[1]])
    first, second = (_resampled(side, samples, seed) for side in sides)
    swapped = _by_swapping(runs[0], runs[1], samples, seed) if len(runs) == 2 else {}
    differences = {}
    for key in (key for key in first if key in second):
        before, after = first[key], second[key]
        change = after.mean(axis=0) - before.mean(axis=0)
        groups = [after - before] if paired and len(after) > 2 else [after, before]
        noise = _noise(change, groups) if runs[2:] else None
        p_value = noise.p_value(change[0]) if noise else swapped[key]
        differences[key] = Difference(*_bounds(change, noise), p_value, p_value > 1 - _CONFIDENCE)
    return differences


def joint_variance(images: Any, seeds: Any, shared: Any, freedom: int) -> tuple[Any, Any]:
    """The variance of a mean over images and seeds, and its degrees of freedom. Takes arrays too.

    `images` is what resampling those shows, and `seeds` what their spread shows, with `freedom`.
    What each seed does to single images is in both, and is `shared`: it must count only once.
    """
    variance = seeds + np.maximum(0, images - shared)
    share = (seeds + _ROUNDING**2) / (variance + _ROUNDING**2)
    return variance, freedom / share ** (2 * freedom / (freedom + _CAUTION))


def student_quantile(freedom: float, mass: float) -> float:
    """The size that Student's t stays under with that probability."""
    sizes, masses = _student(freedom)
    return float(np.interp(mass, masses, sizes))


def _student(freedom: float) -> tuple[np.ndarray, np.ndarray]:
    """Sizes of t and the mass within each, from the density of the angle arctan(t / √freedom)."""
    freedom = min(freedom, 1000)  # as good as normal
    angles = np.linspace(0, np.pi / 2, 10_000)
    masses = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return np.sqrt(freedom) * np.tan(angles), np.append(0, masses / masses[-1])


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


def _resampled(seeds: Sequence[Scores], samples: int, seed: int) -> dict[str, np.ndarray]:
    """For each score, [seeds, 1 + samples]: its value, and then that in each resampling."""
    if samples < _FEWEST_SAMPLES:
        raise SettingsError(f"use at least {_FEWEST_SAMPLES} samples")
    _check_same_images(seeds)
    pooled = [*map(_pooled, seeds)]
    keys = [key for key in pooled[0] if all(key in other for other in pooled)]
    tables = [one[key].rows for key in keys for one in pooled]
    sums = iter(_sums(tables, samples, seed, tossing=False))
    pairs = [*zip(seeds, pooled, strict=True)]
    return {
        key: np.array([np.append(s.overall[key], one[key].score(next(sums))) for s, one in pairs])
        for key in keys
    }


def _noise(estimate: np.ndarray, groups: Sequence[np.ndarray]) -> _Noise:
    """Of a group's mean, or of the difference of two with one spread. All are as `_resampled`."""
    freedom = sum(len(group) - 1 for group in groups)
    apart = np.vstack([group - group.mean(axis=0) for group in groups])  # [seeds, 1 + samples]
    weight = sum(1 / len(group) for group in groups) / freedom
    seeds, shared = weight * np.sum(apart[:, 0] ** 2), weight * apart[:, 1:].var(axis=1).sum()
    variance, effective = joint_variance(estimate[1:].var(), seeds, shared, freedom)
    return _Noise(float(np.sqrt(variance)), float(effective))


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


def _bounds(estimate: np.ndarray, noise: _Noise | None) -> tuple[float, float, float]:
    """[1 + samples] to the value and its interval. Without `noise`, that is of percentiles."""
    value = float(estimate[0])
    if noise:
        return value, value - noise.margin, value + noise.margin
    low, high = np.quantile(estimate[1:], [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    return value, float(low), float(high)
