import itertools
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from captioner.decoding import ensemble
from captioner.decoding.generation import attention_weights, generate
from captioner.decoding.ranking import Hypothesis, consensus_scores, rank
from captioner.decoding.search import draw, truncated
from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.text.vocabulary import oriented
from extract.base.errors import CaptionerError, SettingsError
from tests.support.models import END, FROM_SCRATCH, UNKNOWN, build, random_features, stepwise


def words_of(found):
    return [[h.ids for h in image] for image in found]


def logprob_of(models, features, words, direction="forward", **options):
    rows = stepwise(models, features, words, direction, **options)
    return sum(
        row[y].item() for row, y in zip(rows, (*oriented(words, direction), END), strict=True)
    )


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_beam_of_one_is_greedy(name):
    models, features = [build(name, sharpen=3)], random_features()
    beam = generate(models, features, DecodeSettings(beam=1, max_words=6))
    greedy = generate(models, features, DecodeSettings(method="greedy", max_words=6))
    assert words_of(beam) == words_of(greedy)
    assert [f[0].logprob for f in beam] == pytest.approx([f[0].logprob for f in greedy], abs=1e-4)


@pytest.mark.parametrize("penalty", [0.0, 1.0])
@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_a_wide_beam_is_exhaustive_search(name, penalty):
    model, features = build(name, vocabulary=5, sharpen=3), random_features(keep=[1])
    every = [words for n in (1, 2, 3) for words in itertools.product((2, 3, 4), repeat=n)]
    expected = sorted(
        (-logprob_of([model], features, w, d, lookahead=0.5) / (len(w) + 1) ** penalty, w, d)
        for w in every
        for d in model.directions
    )
    settings = DecodeSettings(beam=40, max_words=3, length_penalty=penalty)
    [found] = generate([model], features, settings)
    assert [(h.ids, h.direction) for h in found] == [(w, d) for _, w, d in expected]


@pytest.mark.parametrize(
    ("name", "penalty"), [("updown", 0), ("updown", 0.7), ("pf", 0), ("pf", 1)]
)
def test_stopping_early_changes_nothing(name, penalty):
    """Against a plain beam search that runs every step."""
    model, features = build(name, vocabulary=6, sharpen=4), random_features(keep=[0])
    beam, done = [(0.0, ())], []
    for length in range(7):
        allowed = [END] * (length > 0) + [2, 3, 4, 5] * (length < 6)
        rows = [stepwise([model], features, words, lookahead=2.0)[-1] for _, words in beam]
        grown = [
            (s + r[y].item(), (*w, y))
            for (s, w), r in zip(beam, rows, strict=True)
            for y in allowed
        ]
        best = sorted(grown, reverse=True)[:3]
        done += [(s / len(w) ** penalty, w[:-1]) for s, w in best if w[-1] == END]
        beam = [(s, w) for s, w in best if w[-1] != END]
    settings = DecodeSettings(max_words=6, length_penalty=penalty, lookahead=2.0)
    assert words_of(generate([model], features, settings)) == [
        [w for _, w in sorted(done)[::-1][:3]]
    ]


@pytest.mark.parametrize("method", ["beam", "greedy", "sample"])
def test_no_unknown_word_and_no_empty_caption(method):
    model = build("bitmulv")
    for decoder in model.decoders:
        decoder.output.bias.data[[END, UNKNOWN]] = torch.tensor([50.0, 100.0])
    for image in words_of(generate([model], random_features(), DecodeSettings(method=method))):
        assert all(words and UNKNOWN not in words for words in image)


@pytest.mark.parametrize("method", ["beam", "greedy", "sample"])
def test_trigram_blocking_and_the_length_limit(method):
    model = build("updown", vocabulary=8)
    model.decoders[0].logit1.bias.data[[END, 2]] = torch.tensor([-30.0, 5.0])

    def most_repeats(block):
        settings = DecodeSettings(method=method, block_trigrams=block, max_words=12)
        sentences = list(itertools.chain(*words_of(generate([model], random_features(), settings))))
        assert {len(words) for words in sentences} == {12}
        return max(max(Counter(zip(w, w[1:], w[2:], strict=False)).values()) for w in sentences)

    assert most_repeats(block=False) > 1
    assert most_repeats(block=True) == 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.25]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_truncated_distributions_are_drawn_from(changes, expected):
    expected = torch.tensor(expected) / sum(expected)
    probs = truncated(torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log(), DecodeSettings(**changes))
    assert_close(probs[0], expected)
    torch.manual_seed(0)
    shares = draw(probs.expand(20000, -1)).bincount(minlength=4) / 20000
    assert_close(shares, expected, atol=0.012, rtol=0)
    assert not shares[expected == 0].any()


def test_samples_carry_their_own_log_probability():
    models = [build("aoanet", sharpen=3)]
    found = generate(models, random_features(), DecodeSettings(method="sample", max_words=6))
    assert len({len(h.ids) for h in found[1]}) > 1
    for h in found[1]:
        assert h.logprob == pytest.approx(
            logprob_of(models, random_features(keep=[1]), h.ids), abs=1e-4
        )


def test_an_ensemble_averages_probabilities_within_each_direction():
    models = [build("bitmulv", sharpen=2), build("updown", sharpen=3)]
    features, words = random_features(keep=[0]), (3, 4)
    mean = sum(stepwise([model], features, words).exp() for model in models) / 2
    assert_close(stepwise(models, features, words).exp(), mean)
    assert_close(
        stepwise(models, features, words, "backward"),
        stepwise(models[:1], features, words, "backward"),
    )
    forced = ensemble.encode(models, features)["forward"].log_probs([[words]])
    assert forced.item() == pytest.approx(logprob_of(models, features, words), abs=1e-4)


def test_total_and_per_token_ranking():
    short, long = Hypothesis((2,), -3.0, "backward"), Hypothesis((2, 3, 4), -4.0, "forward")
    assert rank([[long, short]], {}, DecodeSettings(ranking="total")) == [[short, long]]
    assert rank([[short, long]], {}, DecodeSettings(ranking="per-token")) == [[long, short]]


def test_of_equal_scores_the_likelier_sentence_comes_first():
    short, long = Hypothesis((2,), -2.0, "forward"), Hypothesis((2, 3, 4), -4.0, "forward")
    assert rank([[long, short]], {}, DecodeSettings(ranking="per-token")) == [[short, long]]


def test_joint_ranking_asks_both_decoders_per_token():
    model, features = build("bitmulv", sharpen=2), random_features(keep=[1])
    [found] = generate([model], features, DecodeSettings(ranking="joint", max_words=5))
    scores = [
        sum(logprob_of([model], features, h.ids, d) for d in model.directions) / h.length
        for h in found
    ]
    assert Counter(h.direction for h in found) == {"forward": 3, "backward": 3}
    assert scores == sorted(scores, reverse=True)
    assert [2 * h.score for h in found] == pytest.approx(scores, abs=1e-4)
    assert [found] != generate([model], features, DecodeSettings(ranking="per-token", max_words=5))


def test_consensus_is_expected_cider_against_the_others():
    cider = CiderD.from_corpus([[(n, n + 1, n + 2)] for n in range(2, 12)])
    sentences = [(9, 9, 8), (2, 3, 7), (2, 3, 4, 5), (6, 4, 5), (9, 9, 8, 7, 7, 7)]
    expected = [
        cider.score(words, sentences[:n] + sentences[n + 1 :]) for n, words in enumerate(sentences)
    ]
    assert consensus_scores(sentences, cider) == pytest.approx(expected)
    candidates = [Hypothesis(words, -1.0, "forward") for words in sentences]
    run = SimpleNamespace(cider=cider, lexicon=SimpleNamespace(as_words=list))
    [ranked] = rank([candidates], {}, DecodeSettings(ranking="consensus"), run)
    assert ranked[0].ids == sentences[np.argmax(expected)]


def test_backward_attention_is_given_in_reading_order():
    model, features = build("bitmulv", sharpen=2), random_features(keep=[1])
    model.decoders[1].load_state_dict(model.decoders[0].state_dict())
    encoded = ensemble.encode([model], features)
    [forward] = attention_weights(encoded, features, [Hypothesis((2, 3, 4), -math.pi, "forward")])
    [backward] = attention_weights(encoded, features, [Hypothesis((4, 3, 2), -math.pi, "backward")])
    np.testing.assert_allclose(backward, forward[::-1])
    assert not np.allclose(backward, forward)


def test_a_direction_that_the_model_lacks_is_refused():
    with pytest.raises(SettingsError, match="no backward decoder"):
        generate([build("updown")], random_features(), DecodeSettings(direction="backward"))


def test_attention_is_refused_of_a_model_that_has_none():
    model, features = build("lstm-a"), random_features(keep=[0])
    [found] = generate([model], features, DecodeSettings(max_words=3))
    with pytest.raises(CaptionerError, match="has no attention"):
        attention_weights(ensemble.encode([model], features), features, found[:1])
