import random

import numpy as np
import pytest

from captioner.metrics.contract import Scores
from captioner.metrics.scoring import score_captions
from captioner.metrics.significance import bootstrap_intervals, paired_test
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
