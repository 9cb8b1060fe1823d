import json
import pickle

import pytest

from captioner.metrics.cider import CiderD
from captioner.metrics.frequencies import load_frequencies, write_frequencies
from captioner.metrics.scoring import check_metrics, score_captions
from extract.base.errors import CaptionerError, SettingsError

REFERENCES = {
    1: ["A dog runs on the grass.", "The brown dog runs"],
    2: ["A cat sleeps on the sofa."],
    3: ["Two men ride a red bus.", "A dog runs"],
}
CANDIDATES = {1: "A dog runs on the grass", 2: "a cat on the sofa", 3: "two men"}


@pytest.mark.parametrize("separator", "\r\n\v\f\u2028\u2029")
def test_a_line_break_inside_a_caption_moves_no_caption(separator):
    candidates = CANDIDATES | {1: CANDIDATES[1].replace(" ", separator)}
    references = REFERENCES | {1: [text.replace(" ", separator) for text in REFERENCES[1]]}
    assert score_captions(candidates, references) == score_captions(CANDIDATES, REFERENCES)


def test_references_of_other_images_play_no_part():
    more = REFERENCES | {4: ["a dog runs on the sofa"]}
    assert score_captions(CANDIDATES, more) == score_captions(CANDIDATES, REFERENCES)


def test_nothing_but_empty_captions():
    overall = score_captions({1: "."}, {1: ["!"]}).overall
    assert (overall["Bleu_1"], overall["ROUGE_L"], overall["CIDEr"]) == (0, 1, 0)


@pytest.mark.parametrize(
    ("candidates", "references", "message"),
    [
        ({}, {}, "no captions"),
        ({1: "a", 2: "b"}, {1: ["a"], 2: []}, "1 of 2 images have no reference captions"),
        ({1: "a"}, {1: "a dog"}, "a list of references"),
    ],
)
def test_unscorable_input(candidates, references, message):
    with pytest.raises(CaptionerError, match=message):
        score_captions(candidates, references)


def test_an_unknown_metric_suggests_the_nearest():
    with pytest.raises(SettingsError, match="did you mean bleu"):
        check_metrics(["cider", "blue"])


def test_a_small_corpus_is_warned_of_and_a_large_one_is_not(caplog):
    score_captions(dict.fromkeys(range(100), "a"), dict.fromkeys(range(100), ("a",)))
    assert not caplog.text
    assert score_captions({1: CANDIDATES[1]}, REFERENCES).overall["CIDEr"] == 0
    assert "only 1 image" in caplog.text


@pytest.fixture
def path(tmp_path):
    (captions := tmp_path / "captions.json").write_text(json.dumps(REFERENCES))
    write_frequencies(captions, tmp_path / "frequencies.json")
    return tmp_path / "frequencies.json"


def test_stored_frequencies_give_one_image_its_score_in_the_corpus(path):
    alone = score_captions({1: CANDIDATES[1]}, REFERENCES, frequencies=path).overall["CIDEr"]
    assert alone == pytest.approx(score_captions(CANDIDATES, REFERENCES).per_image[1]["CIDEr"])
    assert alone > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a captioner-frequencies file"),
        ({"version": 3}, "from a later release"),
        ({"tokenizer_version": 0}, "tokenizer .version 0"),
        ({"ngrams": {"a": 4}}, "damaged"),
    ],
)
def test_unusable_frequencies(path, change, message):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CaptionerError, match=message):
        load_frequencies(path)


def test_a_reward_does_not_depend_on_what_was_scored_before():
    corpus = [[[1, 2, 3, 0]], [[1, 4, 0]], [[5, 2, 3, 0]]]
    fresh, used = CiderD.from_corpus(corpus), CiderD.from_corpus(corpus)
    used.score(range(1000, 0, -1), [[9, 8]])
    used = pickle.loads(pickle.dumps(used))
    first, second = (s.score([1, 2, 3, 7], [[7, 1, 2, 3]]) for s in (fresh, used))
    assert first == second > 0
