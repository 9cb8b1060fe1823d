import itertools
import random

import numpy as np
import pytest

from captioner.metrics.contract import Scores
from captioner.metrics.scoring import score_captions
from captioner.metrics.significance import (
    bootstrap_intervals,
    joint_variance,
    paired_test,
    student_quantile,
)
from extract.base.errors import CaptionerError


def scores_of(values):
    return Scores({"CIDEr": np.mean(values)}, {i: {"CIDEr": v} for i, v in enumerate(values)})


def test_the_interval_of_a_mean_is_the_textbook_one():
    values = np.random.default_rng(0).normal(1, 0.5, 1000)
    interval = bootstrap_intervals(scores_of(values))["CIDEr"]
    margin = 1.96 * values.std() / 1000**0.5
    assert interval.value == values.mean()
    assert interval.high - interval.value == pytest.approx(margin, rel=0.1)
    assert interval.value - interval.low == pytest.approx(margin, rel=0.1)


def test_bleu_is_resampled_from_its_statistics():
    # Short perfect captions and long wrong ones: the mean of the images' BLEU-1 is 0.5, while
    # the corpus has 1 word in 10 right.
    candidates = {i: "dog" if i % 2 else "cat " * 9 for i in range(400)}
    references = {i: ["dog" if i % 2 else "cow " * 9] for i in range(400)}
    interval = bootstrap_intervals(score_captions(candidates, references, ["bleu"]))["Bleu_1"]
    assert interval.value == pytest.approx(0.1)
    assert 0.07 < interval.low < 0.1 < interval.high < 0.13


def test_pairing_finds_a_small_steady_gain_inside_wide_intervals():
    rng = np.random.default_rng(0)
    values = rng.normal(1, 1, 300)
    baseline, system = scores_of(values), scores_of(values + rng.normal(0.02, 0.02, 300))
    assert bootstrap_intervals(baseline)["CIDEr"].high > system.overall["CIDEr"]
    difference = paired_test(baseline, system)["CIDEr"]
    assert 0.015 < difference.low < difference.value < difference.high < 0.025
    assert difference.p_value < 0.001
    assert not difference.within_noise


def test_equal_systems_are_called_different_about_one_time_in_twenty():
    rng = np.random.default_rng(0)
    pairs = (map(scores_of, rng.exponential(1, (2, 20))) for _ in range(200))
    alarms = sum(not paired_test(*pair, samples=100)["CIDEr"].within_noise for pair in pairs)
    assert 3 <= alarms <= 18


def test_three_wins_out_of_three_are_within_noise():
    difference = paired_test(scores_of([0, 0, 0]), scores_of([1, 1, 1]))["CIDEr"]
    assert difference.p_value == pytest.approx(2 / 2**3, abs=0.03)
    assert difference.within_noise


def test_images_pair_by_id_and_not_by_position():
    rng = random.Random(0)
    captions = {i: " ".join(rng.choices("bcdef", k=6)) for i in range(30)}
    references = {i: [" ".join(rng.choices("bcdef", k=7))] for i in captions}
    forward = score_captions(captions, references)
    backward = score_captions(dict(reversed(captions.items())), references)
    for difference in paired_test(forward, backward).values():
        assert (difference.low, difference.high) == pytest.approx((0, 0), abs=1e-12)
        assert difference.p_value == 1


def test_different_images_are_refused():
    with pytest.raises(CaptionerError, match="same images"):
        paired_test(scores_of([1, 2]), scores_of([1, 2, 3]))


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (9, 2.262), (1e9, 1.96)])
def test_student_s_quantiles_are_the_tabled_ones(freedom, tabled):
    assert student_quantile(freedom, 0.95) == pytest.approx(tabled, abs=0.003)


@pytest.mark.parametrize(("seeds", "groups"), [(3, 1), (5, 1), (10, 1), (2, 2), (3, 2), (10, 2)])
def test_a_true_null_is_rejected_four_to_six_times_in_a_hundred(seeds, groups):
    """One group is of paired differences. Each study is drawn as its three mean squares."""
    random, studies, images = np.random.default_rng(0), 100_000, 500
    freedom, known = groups * (seeds - 1), np.geomspace(1, 1000, 100)
    critical = [student_quantile(one, 0.95) for one in known]

    def estimate(variance, freedom):
        return variance * random.chisquare(freedom, studies) / freedom

    # The variance of the mean from images and from seeds. What seeds do to single images gives 1.
    for of_images, of_seeds in itertools.product([0, 0.1, 0.3, 1, 3, 30], [0, 1, 10]):
        variance, effective = joint_variance(
            estimate(of_images + 1, images - 1),
            estimate(of_seeds + 1, freedom),
            estimate(1, freedom * (images - 1)),
            freedom,
        )
        gains = random.normal(0, (of_images + of_seeds + 1) ** 0.5, studies)
        rejected = abs(gains) > np.interp(effective, known, critical) * variance**0.5
        assert 0.04 <= rejected.mean() <= 0.06, (of_images, of_seeds)


@pytest.mark.parametrize("paired", [False, True])
def test_resampling_finds_the_mean_squares_that_the_simulation_draws(paired):
    random, seeds, images = np.random.default_rng(0), 4, 300
    shapes = [(2, seeds, images), (2, 1, images), (2, seeds, 1)]
    first, second = sum(map(random.exponential, [0.5, 0.3, 0.02], shapes))
    groups = np.array([second - first] if paired else [first, second])
    apart, freedom = groups - groups.mean(1, keepdims=True), len(groups) * (seeds - 1)
    weight = len(groups) / seeds / freedom
    variance, effective = joint_variance(
        (second - first).mean(0).var() / images,
        weight * np.sum(apart.mean(2) ** 2),
        weight * apart.var(2).sum() / images,
        freedom,
    )
    sides = ([*map(scores_of, side)] for side in (first, second))
    found = paired_test(*sides, paired=paired, samples=5000)["CIDEr"]
    margin = student_quantile(effective, 0.95) * variance**0.5
    assert found.high - found.value == pytest.approx(margin, rel=0.03)
    assert student_quantile(effective, 1 - found.p_value) * variance**0.5 == pytest.approx(
        abs(found.value), rel=0.03
    )


def test_seeds_that_agree_on_every_image_do_not_differ():
    seeds = [scores_of([1, 2, 3])] * 3
    found = paired_test(seeds, seeds, paired=True)["CIDEr"]
    assert (found.low, found.high, found.p_value) == (0, 0, 1)
