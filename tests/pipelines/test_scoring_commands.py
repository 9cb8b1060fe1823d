"""score, compare and frequencies."""

import json
import logging
import os
import subprocess
import sys

import pytest

from captioner.metrics.results import write_results
from pipelines.scoring.evaluation import evaluate
from tests.support.commands import run_command
from tests.support.java import hide_java, stand_in_java
from tests.support.tiny import make_run

TRUTH = {i: f"a {'red' if i % 2 else 'blue'} thing{i} beside item{i}" for i in range(30)}
TEST = {i: TRUTH[i] for i in range(10, 30)}
SCORE = "score results.json --captions captions.csv"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{i},{text},{'test' if i in TEST else 'train'}" for i, text in TRUTH.items()]
    (tmp_path / "captions.csv").write_text("\n".join(["image_id,caption,split", *rows]))
    write_results("results.json", TEST)


def run(line, status=0):
    return run_command(*line.split(), status=status)


def test_score_records_what_was_scored(tmp_path):
    report = json.loads(run(f"{SCORE} --json --per-image each.json").stdout)
    assert (report["Bleu_4"], report["ROUGE_L"], report["CIDEr"]) == pytest.approx((1, 1, 10))
    assert [report[key] for key in ("split", "images", "missing")] == ["test", 20, 0]
    each = json.loads((tmp_path / "each.json").read_text())
    assert [(row["image_id"], row["ROUGE_L"]) for row in each] == [(i, 1) for i in TEST]


def test_score_as_text():
    lines = run(f"{SCORE} --metrics CIDEr").stdout.splitlines()
    assert lines == ["20 images of the test split", "CIDEr    1000.0"]


def test_missing_images_are_reported():
    write_results("results.json", {i: TEST[i] for i in range(12, 30)})
    result = run(f"{SCORE} --json")
    assert "missing 2 of the 20 images of the test split (10, 11)" in result.stderr
    assert json.loads(result.stdout)["missing"] == 2


def test_extra_images_are_refused():
    write_results("results.json", TEST | {99: "x"})
    assert "1 extra image id(s) of 21 (99)" in run(SCORE, status=1).stderr


def test_one_split_of_larger_results():
    write_results("results.json", TRUTH)
    result = run(f"{SCORE} --split train --json")
    assert json.loads(result.stdout)["images"] == 10
    assert "left out 20 result(s)" in result.stderr
    assert "it has test, train" in run(f"{SCORE} --split val", status=1).stderr


def test_images_without_references(tmp_path):
    (tmp_path / "captions.csv").write_text(json.dumps({"images": [{"id": i} for i in TEST]}))
    assert "only COCO's server can score" in run(SCORE, status=1).stderr


def test_stored_frequencies_score_a_single_image():
    write_results("results.json", {10: TEST[10]})
    assert json.loads(run(f"{SCORE} --json").stdout)["CIDEr"] == 0
    made = run("frequencies captions.csv --split train --out train.json --json")
    assert json.loads(made.stdout)["images"] == 10
    report = json.loads(run(f"{SCORE} --frequencies train.json --json").stdout)
    assert (report["CIDEr"], report["frequencies"]) == (pytest.approx(10), "train.json")


def test_a_metric_that_cannot_run_is_reported_before_any_file_is_read(tmp_path, monkeypatch):
    hide_java(monkeypatch, tmp_path)
    assert "METEOR needs Java" in run("score no --captions no --metrics meteor", status=1).stderr


def test_a_metric_that_dies_costs_no_other_score(tmp_path, monkeypatch):
    stand_in_java(tmp_path, monkeypatch, "sys.exit('no heap')")
    result = run(f"{SCORE} --metrics meteor,rouge --json", status=1)
    assert json.loads(result.stdout)["ROUGE_L"] == 1
    assert "no heap" in result.stderr


@pytest.mark.parametrize("line", [SCORE, "compare results.json --captions captions.csv"])
def test_torch_is_not_imported(line):
    code = "import sys; from pipelines.commands import main; main(standalone_mode=False); "
    code += "sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *line.split()], check=True, capture_output=True)


def test_compare_tells_a_difference_from_noise():
    write_results("poor.json", dict.fromkeys(TEST, "a red thing"))
    write_results("close.json", TEST | {10: "a thing"})
    line = "compare results.json poor.json close.json --captions captions.csv --metrics cider"
    *_, poor, close = run(line).stdout.splitlines()
    assert poor.endswith("worse")
    assert close.endswith("within noise")
    first, poor, close = json.loads(run(f"{line} --json").stdout)["systems"]
    assert (first["record"]["images"], first["differences"]) == (20, {})
    assert poor["differences"]["CIDEr"]["high"] < 0
    assert close["differences"]["CIDEr"]["within_noise"]


def test_a_name_that_is_not_utf_8_is_printed_escaped(request):
    logging.disable()  # xdist cannot send back a log that holds this name
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    write_results(name := os.fsdecode(b"caf\xe9.json"), TEST)
    assert r"caf\udce9.json" in run(f"compare {name} --captions captions.csv --samples 100").stdout


def test_compare_takes_one_column_of_several(tmp_path):
    rows = [f"{image},a thing,{text}" for image, text in TEST.items()]
    (tmp_path / "both.csv").write_text("\n".join(["image_id,old,new", *rows]))
    line = "compare both.csv --captions captions.csv --results-column new --samples 100 --json"
    assert json.loads(run(line).stdout)["systems"][0]["scores"]["ROUGE_L"]["value"] == 1


def test_compare_needs_references_and_the_same_images():
    write_results("fewer.json", {10: "a"})
    line = "compare results.json fewer.json"
    assert "--captions" in run(line, status=2).stderr
    assert "19 are in only one" in run(f"{line} --captions captions.csv", status=1).stderr


def test_compare_sets_a_run_beside_results_files(tmp_path):
    evaluation = evaluate(make_run(tmp_path), "test", device="cpu")
    write_results("own.json", evaluation.captions)
    write_results("ideal.json", {key: texts[0] for key, texts in evaluation.references.items()})
    report = json.loads(run("compare run own.json ideal.json --device cpu --json").stdout)
    first, own, ideal = report["systems"]
    assert first["record"]["split"] == own["record"]["split"] == "test"
    assert first["record"]["decode"] == json.loads(json.dumps(evaluation.record["decode"]))
    assert first["scores"]["CIDEr"]["value"] == pytest.approx(evaluation.scores.overall["CIDEr"])
    assert {change["p_value"] for change in own["differences"].values()} == {1}
    assert ideal["scores"]["ROUGE_L"] == {"value": 1, "low": 1, "high": 1}
