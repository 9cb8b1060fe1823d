"""Our BLEU, ROUGE-L and CIDEr-D against pycocoevalcap's."""

import json
import random

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge

from captioner.metrics.cider import CiderD
from captioner.metrics.results import score_results
from captioner.metrics.scoring import score_captions
from captioner.text.tokenizer import tokenize
from tests.support.java import hide_java, needs_java

WORDS = ["cat", "dog", "2 1/2", "runs", "on", "grass", "red", "ball", "the", "man's"]


def random_corpus(seed):
    """Few words, so that n-grams repeat and overlap; empty and one-word captions are common."""
    rng = random.Random(seed)
    words = WORDS[: rng.choice([1, 2, 4, 10])]
    longest = 61 + seed % 5  # on both sides of what ROUGE-L holds in 64 bits

    def caption():
        return " ".join(rng.choices(words, k=rng.choice([0, 1, 2, 3, 5, 9, 14, longest])))

    images = range(rng.choice([1, 2, 5, 12]))
    references = {image: [caption() for _ in range(rng.randint(1, 5))] for image in images}
    references[0].append("cat")  # pycocoevalcap's CIDEr fails if every reference is empty.
    return {image: caption() for image in images}, references


def tokenized(candidates, references):
    return (
        {
            image: [" ".join(tokenize(c)) for c in captions]
            for image, captions in references.items()
        },
        {image: [" ".join(tokenize(caption))] for image, caption in candidates.items()},
    )


@pytest.mark.parametrize("seed", range(80))
def test_random_corpora(seed):
    corpus = random_corpus(seed)
    truth, guesses = tokenized(*corpus)
    overall, per_image = Bleu(4).compute_score(truth, guesses, verbose=0)
    official = {f"Bleu_{n + 1}": (overall[n], per_image[n]) for n in range(4)}
    official["ROUGE_L"] = Rouge().compute_score(truth, guesses)
    official["CIDEr"] = Cider().compute_score(truth, guesses)

    scores = score_captions(*corpus)
    assert list(scores.overall) == list(official)
    for key, (overall, per_image) in official.items():
        ours = [scores.overall[key], *(row[key] for row in scores.per_image.values())]
        assert ours == pytest.approx([overall, *per_image], rel=1e-9, abs=1e-15), key


@pytest.mark.parametrize("seed", range(40))
def test_the_reward_scorer_on_token_ids(seed):
    truth, guesses = tokenized(*random_corpus(seed))
    ids = {}

    def encode(captions):
        return [[ids.setdefault(word, len(ids)) for word in text.split()] for text in captions]

    scorer = CiderD.from_corpus(map(encode, truth.values()))
    candidates, references = ([*map(encode, side.values())] for side in (guesses, truth))
    official = pytest.approx(list(Cider().compute_score(truth, guesses)[1]), abs=1e-12)
    assert scorer.score_batch(candidates, references).tolist() == official
    pairs = zip(candidates, references, strict=True)
    assert [scorer.score(words, image) for [words], image in pairs] == official


def real_scores(shared_data, metrics):
    folder = shared_data / "scoring"
    scored = score_results(folder / "results.json", folder / "references.json", metrics=metrics)
    return scored.scores, json.loads((folder / "expected.json").read_text())


def test_a_real_models_scores_without_java(shared_data, monkeypatch, tmp_path):
    hide_java(monkeypatch, tmp_path)
    scores, expected = real_scores(shared_data, ["bleu", "rouge", "cider"])
    del expected["METEOR"]
    assert scores.overall == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
@needs_java
def test_a_real_models_meteor(shared_data):
    scores, expected = real_scores(shared_data, ["meteor"])
    assert scores.overall == pytest.approx({"METEOR": expected["METEOR"]}, abs=1e-12)


@pytest.mark.slow
@needs_java
def test_meteor_from_statistics_equals_the_jar():
    candidates = {0: "A dog runs.", 1: "", 2: "Kids jumping\rin a café", 3: "zebra ||| pizza"}
    references = {0: ["a dog runs"], 1: ["a cat"], 2: ["A child jumps at the café"], 3: ["a", ""]}
    scores = score_captions(candidates, references, ["meteor"])
    per_image = [row["METEOR"] for row in scores.per_image.values()]
    assert [per_image[0], per_image[1], per_image[3]] == [1, 0, 0]
    tokens = tokenized(candidates, references)
    for side in tokens:
        side[3] = [text.replace("|||", "") for text in side[3]]
    overall, official = Meteor().compute_score(*tokens)
    assert [scores.overall["METEOR"], *per_image] == pytest.approx([overall, *official], abs=1e-15)
