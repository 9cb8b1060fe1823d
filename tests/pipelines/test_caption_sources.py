"""Commands on captions that are not one plain file."""

import json
import shutil
from itertools import product

import pytest

from captioner.data.caption_files.reader import read_captions
from pipelines.captioning.caption import Caption
from pipelines.captioning.output import Layout
from tests.support.caption_sources import write_folder
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_data, train_tiny


def test_a_run_knows_its_folder_of_sidecars_again_after_a_move(tmp_path):
    features, captions = make_data(tmp_path)
    files = {}
    for image in read_captions(captions).images:
        files |= {image.name: "", f"{image.name}.txt": "\n".join(image.captions)}
    folder = write_folder(tmp_path / "photos", files)
    train_tiny(features, folder, tmp_path / "run", "updown", xe__epochs=1, scst__epochs=0)
    moved = shutil.move(folder, tmp_path / "moved")
    result = run_command("evaluate", "--run", tmp_path / "run", "--captions", moved, "--json")
    assert "moved: read as sidecars" in result.stderr
    assert json.loads(result.stdout)["images"] == round(len(files) / 2 / 10)
    summary = json.loads(run_command("inspect", moved, "--json").stdout)
    assert (summary["format"], summary["columns"]["caption"]) == ("sidecars", "txt")


@pytest.mark.parametrize(
    ("form", "least"), [("text", None), *product(["csv", "jsonl", "json", "coco"], [None, 0.5])]
)
def test_score_reads_what_caption_writes(tmp_path, form, least):
    texts = {"pics/a b.jpg": '-5 degrees, and "snow"', "pics/c.jpg": "a dog runs on the beach"}
    layout = Layout(form, 1, least)
    entries = {name: Caption(text, -1.0, confidence=0.2).to_json() for name, text in texts.items()}
    rows = [row for named in entries.items() for row in layout.rows(*named)]
    (tmp_path / "results").write_text("".join(layout.lines(rows)))
    (tmp_path / "references").write_text(json.dumps({n[5:]: t for n, t in texts.items()}))
    scored = tmp_path / "scored.json"
    run_command(
        "score", tmp_path / "results", "--captions", tmp_path / "references", "--per-image", scored
    )
    assert [entry["caption"] for entry in json.loads(scored.read_text())] == list(texts.values())


def test_the_n_best_differ_by_more_than_capitals():
    texts = ["a TV on a desk", "a tv on a desk", "a TV on a desk", "a screen", "a desk"]
    entry = {"caption": texts[0], "candidates": [{"caption": text} for text in texts]}
    rows = Layout("csv", 2).rows("a.jpg", entry)
    assert [row["caption"] for row in rows] == ["a TV on a desk", "a screen"]


def test_a_text_file_is_not_given_flags_that_score_would_trip_over(tmp_path):
    refusal = error_of("caption", tmp_path, "--out=out.txt", "--min-confidence=0.5", status=2)
    assert "out.txt: has no column for --min-confidence" in refusal
