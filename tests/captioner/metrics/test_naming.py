"""The naming rate and invented animals, against a file of labels."""

import json
from pathlib import Path

import pytest

from captioner import Naming, score_results
from captioner.metrics.results import write_results
from tests.support.commands import error_of, run_command
from tests.support.tiny import ANIMALS, make_run

# The label, its other names, a caption, whether that names it, and what it invents.
CASES = [
    ("goldfish", "", "Two goldfish in a bowl.", 1, []),
    ("goldfish", "", "a small white bird", 0, ["bird"]),
    ("**wrench**", "", "some wrenches", 1, []),
    ("wrench", "", "some wrenchs", 0, []),
    ("cactus", "", "cacti in a desert", 1, []),
    ("headphones", "", "a headphone", 1, []),
    ("ant", "", "a giant plant", 0, []),
    ("Ping-pong ball", "", "a white ball", 1, []),
    ("cougar", "mountain lion|puma", "a lion's paw", 1, []),
    ("Bass_(fish)", "", "a fish", 0, []),
    ("panda", "", "a polar bear", 0, ["bear"]),
    ("panda", "", "a panda bear beside two pandas", 1, []),
    ("red panda", "", "a red panda bear", 1, []),
    ("koala", "", "a koala bear and a teddy bear", 1, []),
    ("goat", "", "a sheep", 0, ["sheep"]),
    ("beagle", "", "a puppy and two cats", 0, ["cats"]),
    ("flamingo", "", "a pink bird", 0, []),
    ("ibis", "", "birds", 0, []),
    ("chicken", "", "a bird", 0, []),
    ("Maine coon", "", "a cat", 0, []),
    ("leopard", "", "a cat", 0, ["cat"]),
    ("seahorse", "", "a sea horse and a hot dog", 0, []),
    ("seahorse", "sea horse", "a horse", 1, ["horse"]),
    ("hot dog", "", "a dog", 1, ["dog"]),
    ("dog bed", "", "a dog bed", 1, []),
    ("zebra finch", "", "a bird or a zebra", 0, ["zebra"]),
    ("violin", "", "", 0, []),
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_what_is_named_and_what_is_invented(form):
    rows = [
        {"image": f"photos/{n}.jpg", "label": label, "also": also}
        for n, (label, also, *_) in enumerate(CASES)
    ]
    table = ["image,label,also", *(f"{r['image']},{r['label']},{r['also']}" for r in rows)]
    Path("labels").write_text("\n".join(table if form == "csv" else map(json.dumps, rows)))
    write_results("found.json", {f"{n}.jpg": case[2] for n, case in enumerate(CASES)})
    scores = score_results("found.json", metrics=[Naming("labels")]).scores
    found = [(row["Named"], row["invented"]) for row in scores.per_image.values()]
    assert found == [case[3:] for case in CASES]
    assert scores.overall["Invented"] == sum(bool(case[4]) for case in CASES) / len(CASES)


def test_labels_alone_score_and_compare_and_show_up_a_list_of_everything():
    rows = ["a.jpg;fox;val", "b.jpg;fox;val", "c.jpg;fox;val", "d.jpg;harp;val", "e.jpg;;val"]
    Path("labels.csv").write_text("\n".join(["Image;Label;Split", *rows, "f.jpg;harp;test"]))
    write_results("fox.json", dict(zip("abcd", ["a fox"] * 3 + ["a cat"], strict=True)))
    write_results("all.json", dict.fromkeys("abcd", "a fox or a harp"))
    line = "score", "fox.json", "--labels", "labels.csv"
    assert "1 image(s) have no label (e.jpg)" in run_command(*line).stderr
    found = printed(*line)
    assert (found["Named"], found["Invented"], found["split"]) == (0.75, 0.25, "val")
    assert (found["named_by_label"], found["named_by_chance"]) == (0.5, 9 / 16)
    first, second = printed("compare", "fox.json", "all.json", *line[2:])["systems"]
    assert first["scores"]["Named"]["low"] < 0.75 and second["record"]["named_by_chance"] == 1
    assert second["differences"]["Invented"]["value"] == -0.25
    assert {"CIDEr", "Named"} <= printed(*line, "--captions", "all.json").keys()


def test_a_run_is_evaluated_on_the_images_that_the_labels_list(tmp_path):
    run = make_run(tmp_path, "att2in", xe__epochs=1)
    rows = [f"{n:03d}.jpg,{ANIMALS[n % 4]}" for n in range(24, 32)]
    Path("labels.csv").write_text("\n".join(["image,label", *rows]))
    line = "evaluate", "--run", run, "--labels", "labels.csv"
    found = printed(*line, "--per-image", "each.json")
    each = json.loads(Path("each.json").read_text())
    assert found["images"] == 8 and "CIDEr" not in found
    assert found["Named"] == sum(row["label"] in row["caption"] for row in each) / 8
    both = printed(*line, "--metrics", "cider,naming")
    assert both["images"] == 6 and {"CIDEr", "Named"} <= both.keys()
    assert "have no label" in error_of(*line, "--metrics", "cider,naming", "--split", "test")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,class\na.jpg,fox", "needs a column called 'label'"),
        ('[{"image": "a.jpg", "label": "a"}, {"image": "b.jpg", "also": "b"}]', "every entry"),
        ("image,label\na.jpg,17", "no label is in words"),
        ("image,label\nb.jpg,fox", "extra image id"),
    ],
)
def test_a_wrong_file_is_refused(text, message):
    Path("labels.csv").write_text(text)
    write_results("found.json", {"a.jpg": "a fox"})
    assert message in error_of("score", "found.json", "--labels", "labels.csv")
    assert "--labels FILE" in error_of("score", "found.json", "--metrics", "naming", status=2)
