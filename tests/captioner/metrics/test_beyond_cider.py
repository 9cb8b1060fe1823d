"""CHAIR and diversity, against counts made by hand."""

import json

import pytest

from captioner import Chair, Diversity, score_captions
from captioner.metrics.coco_objects import SYNONYMS, object_called, objects_in
from captioner.metrics.significance import bootstrap_intervals
from extract.base.errors import CaptionerError, SettingsError

REFERENCES = {1: ["A puppy on a sofa."], 2: ["Two men ride bikes."], 3: ["A sunset."]}
CAPTIONS = {1: "a dog and a cat on a couch", 2: "a person on a bicycle", 3: "the sky"}


@pytest.mark.parametrize(
    ("sentence", "objects"),
    [
        ("Two hot dogs beside a dog.", ["hot dog", "dog"]),
        ("Children hold teddy bears and knives", ["person", "teddy bear", "knife"]),
        ("A baby elephant near a passenger train", ["elephant", "train"]),
        ("An orange cat and an orange on a table", ["cat", "orange", "dining table"]),
        ("A computer, a telephone and a computer mouse", ["laptop", "cell phone", "mouse"]),
        ("A baby goat on a toilet seat", ["sheep", "toilet"]),
        ("Bagels on a trolley under a street light", ["donut", "bus", "traffic light"]),
        ("A bus that is orange", ["bus"]),
        ("Toilet paper at a train station", []),
        ("The woman's cell-phone", ["person", "cell phone"]),
    ],
)
def test_the_objects_of_a_sentence(sentence, objects):
    assert [found for _, found in objects_in(sentence)] == objects


def test_each_of_80_objects_has_names_of_its_own():
    assert len(SYNONYMS) == 80
    for name, others in SYNONYMS.items():
        assert {object_called(n) for n in f"{name}, {others}".split(",") if n.strip()} == {name}


def test_chair_against_the_references():
    scores = score_captions(CAPTIONS, REFERENCES, ["chair"])
    assert scores.overall == pytest.approx({"CHAIRs": 1 / 3, "CHAIRi": 1 / 5})
    assert scores.per_image[1]["hallucinated"] == ["cat"]
    assert scores.summary["chair_objects"] == "references"
    assert bootstrap_intervals(scores)["CHAIRi"].value == pytest.approx(1 / 5)  # not a mean of 1/9


def instances_file(folder, images=(1, 2, 3)):
    document = {
        "categories": [{"id": 17, "name": "cat"}],
        "images": [{"id": n, "file_name": f"{n:012d}.jpg"} for n in images],
        "annotations": [{"image_id": 1, "category_id": 17}],
    }
    (path := folder / "instances.json").write_text(json.dumps(document))
    return path


def test_chair_against_the_instances(tmp_path):
    chair = Chair(instances_file(tmp_path))
    both, alone = (score_captions(CAPTIONS, given, [chair]) for given in (REFERENCES, {}))
    assert (both.overall["CHAIRi"], both.summary["chair_objects"]) == (
        0,
        "instances and references",
    )
    assert (alone.overall["CHAIRi"], alone.summary["chair_objects"]) == (4 / 5, "instances")


def test_chair_refuses_what_it_cannot_check(tmp_path):
    with pytest.raises(CaptionerError, match=r"instances\.json: 1 of the 3 images are not listed"):
        score_captions(CAPTIONS, REFERENCES, [Chair(instances_file(tmp_path, (1, 2)))])
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(CaptionerError, match=r"other\.json: not a COCO instances file"):
        score_captions(CAPTIONS, REFERENCES, [Chair(tmp_path / "other.json")])
    with pytest.raises(SettingsError, match="English only"):
        score_captions(CAPTIONS, REFERENCES, ["chair"], language="de")


def test_diversity_among_images(tmp_path):
    (text := tmp_path / "train.txt").write_text("A dog runs.\nA bird.\n")
    captions = dict(enumerate(["a dog runs", "A dog runs!", "a cat runs", "a cat with"]))
    found = score_captions(captions, {}, [Diversity(training_captions=text)]).summary
    assert (found["vocabulary"], found["distinct"], found["novel"]) == (5, 3 / 4, 2 / 4)
    assert (found["words"], found["bad_endings"]) == (3, 1 / 4)
    assert "div_1" not in found


def test_diversity_within_lists():
    lists = {"runners_up": {1: ["a b c d f", "x y z"]}}
    found = score_captions({1: "a b c d e"}, {}, [Diversity(n_best=2)], **lists).summary
    assert (found["n_best"], found["div_1"], found["div_2"]) == (2, 6 / 10, 5 / 10)
    assert found["self_bleu"] == pytest.approx((4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert "novel" not in found


def test_self_bleu_counts_a_rank_by_the_lists_that_reach_it():
    same = "a b c d"
    lists = {"runners_up": {1: [same], 2: [same, "w x y z"]}}
    found = score_captions({1: same, 2: same}, {}, ["diversity"], **lists).summary
    assert found["self_bleu"] == pytest.approx((2 * 1 + 2 * 1 + 1 * 0) / 5)
