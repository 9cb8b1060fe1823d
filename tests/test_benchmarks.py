"""The benchmarks still run, and their arithmetic is right. Nothing here asserts a time."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks import results
from benchmarks.coco_text import coco_captions
from benchmarks.confidence import area_under_curve
from benchmarks.everyday.training import coco_text, ship
from benchmarks.gpu import rows as gpu
from benchmarks.kept_scores import KEPT, KeptStudy, keep
from benchmarks.speed.comparison import table_lines
from benchmarks.speed.contestant import ROOT, Done, Setup, Side
from benchmarks.speed.limit import Costs
from benchmarks.speed.rows import Row
from benchmarks.speed_ups import SPEED_UPS, WORK
from captioner import evaluate, read_captions, run_study
from captioner.data.caption_files import Columns
from captioner.data.splits import Listing, Overlaps
from captioner.recipes import load_recipe
from captioner.runs import Run
from pipelines.study.folder import StudyFolder
from pipelines.study.plan import read_plan
from pipelines.study.summary import summarise
from tests.support.tiny import make_data, make_run, tiny_settings


def test_ratios_are_taken_within_each_round():
    row = Row("Work", [Side("captioner", ""), Side("peer", "")])
    rounds = [
        {
            "captioner": Done(10, seconds=ours, megabytes=5, notes={"waiting share": 0.012}),
            "peer": Done(5, seconds=theirs, megabytes=7),
        }
        for ours, theirs in [(1, 1), (2, 4), (10, 15)]
    ]
    expected = "| Work | 5.0 | 5 | peer | 3.00 (2.00–4.00) | 7 | waiting 1.2% |"
    assert table_lines(row, rounds) == [expected]


def test_the_limit_counts_a_layers_three_products_and_its_update():
    layer, rows = torch.nn.Linear(30, 20, bias=False), torch.ones(5, 30, requires_grad=True)
    optimiser = torch.optim.AdamW(layer.parameters(), fused=True)
    with Costs() as costs:
        layer(rows).sum().backward()
        optimiser.step()
    assert costs.found == [(2 * 5 * 30 * 20, 4 * 600)] * 3 + [(0, 7 * 4 * 600)]


@pytest.mark.parametrize("name", SPEED_UPS)
def test_each_speed_up_still_has_its_switch(name):
    work, off = SPEED_UPS[name]
    with off():  # which raises if what it replaces is gone
        assert work in WORK


def benchmark(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_a_row_runs_without_any_data():
    done = benchmark("speed", "xe-lbpf", "--tiny", "--rounds", "1")
    assert done.returncode == 0 and "step, LBPF, float32 |" in done.stdout, done.stderr


@pytest.mark.slow
def test_a_row_runs_against_another_checkout_without_the_peer():
    done = benchmark("speed", "beam-updown", "--tiny", "--rounds", "1", "--against", str(ROOT))
    assert done.returncode == 0 and "| other checkout |" in done.stdout, done.stderr


@pytest.mark.slow
def test_the_sleeping_device_is_fed_in_both_stages():
    done = benchmark("feeding", "--images", "60")
    assert "| xe | 1,000 |" in done.stdout and "| scst | 300 |" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", [*gpu.PROJECTED, "scst-lbpf-capture", "grid-float16"])
def test_each_kind_of_gpu_row_runs_on_the_stand_in(name, standin, tmp_path):
    setup = Setup(scratch=str(tmp_path), device="cuda", threads=1, image_count=1, tiny=True)
    row = gpu.ROWS[name]
    assert row.line(row.measure(setup)).count("|") == 9
    assert standin.launches


@pytest.mark.slow
def test_a_gpu_row_that_fails_does_not_stop_the_next(tmp_path):
    """In a process of its own, since a spawned worker runs its parent's main script again."""
    program = f"""
from contextlib import closing
from benchmarks.gpu.worker import Setup, Worker
setup = Setup(scratch={str(tmp_path)!r}, device="cpu", threads=1, image_count=1, tiny=True)
with closing(Worker(setup, 300)) as worker:
    print(worker.measure("no-such-row"), worker.measure("grid").images)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "KeyError: 'no-such-row' 1\n", done.stderr


def test_the_hours_projected_for_coco():
    settings = load_recipe("bitmulv", "paper").settings
    seconds = {"xe": 0.01, "scst": 0.04, "validation": 0.001, "save": 3}
    stages = {"xe": 35 * 7553 * 0.01, "scst": 10 * 7553 * 0.04}
    saves = sum(stages.values()) / 300 + 60
    expected = {**stages, "validation": 45 * 5, "save": 3 * saves}
    hours = {part: total / 3600 for part, total in expected.items()}
    assert gpu.projected_hours(settings, seconds) == pytest.approx(hours)


def test_a_copy_for_others_captions_alike_and_names_no_path(tmp_path):
    run = Run(make_run(tmp_path, "lstm-a", xe__epochs=6))
    ship(run, tmp_path / "copy")
    assert str(tmp_path) not in (tmp_path / "copy" / "run.json").read_text()
    data = {name: run.record.inputs[name] for name in ("features", "captions")}
    copied, own = (
        evaluate(at, metrics=["diversity"], **data) for at in (tmp_path / "copy", run.path)
    )
    assert copied.captions == own.captions
    assert copied.record.get("novel") is None and own.record["novel"] is not None


@pytest.mark.slow
def test_nothing_of_val2014_reaches_training(shared_data, tmp_path):
    """Vocabulary, donors and rewards all come from the training split and the text."""
    pytest.importorskip("pycocoevalcap")
    held_out = {image["id"] for image in json.loads(coco_captions("val2014"))["images"]}
    text = read_captions(coco_text(tmp_path)).images
    assert sum(len(image.captions) for image in text) == 414_113
    listing = Listing({"captions": shared_data / "coco7k" / "dataset_coco7k.json"}, Columns())
    splits = listing.divide(0, Overlaps())
    assert not held_out & {image.image_id for image in (*text, *splits["train"])}
    assert held_out > {image.image_id for image in (*splits["val"], *splits["test"])}


def test_the_area_under_the_curve_counts_a_tie_as_half():
    assert area_under_curve(np.array([1, 3]), np.array([2, 3])) == (1 + 1 + 0 + 0.5) / 4


def test_the_claims_are_tested_on_every_held_out_image(tmp_path):
    images = [
        {"filename": f"{split}.jpg", "split": split, "sentences": [{"raw": "a dog"}]}
        for split in ("train", "val", "test")
    ]
    (given := tmp_path / "given.json").write_text(json.dumps({"images": images}))
    joined = read_captions(results.held_out_together(given, tmp_path)).images
    assert [image.split for image in joined] == ["train", "test", "test"]


def test_one_seed_of_a_plan_has_the_ensemble_that_it_has_in_the_whole(tmp_path):
    plan, inputs = results.PLANS / "coco7k-bitmulv.toml", {"features": "-", "captions": "-"}
    rows = read_plan(results.with_only([7], plan, tmp_path), inputs).rows
    assert {row.seeds for row in rows.values()} == {(13,), (17,)}
    for ensemble in (rows["ensemble"], read_plan(plan, inputs).rows["ensemble"]):
        assert [(row.name, n) for row, n in ensemble.members(13)] == [("both", 13), ("again", 17)]
    with pytest.raises(results.Error, match="a place in its seeds, from 0 to 9"):
        results.with_only([10], plan, tmp_path)


def test_seeds_that_were_scored_apart_are_judged_as_in_one_study(tmp_path):
    make_data(tmp_path)
    settings = ", ".join(f"{k} = {json.dumps(v)}" for k, v in tiny_settings("updown").items())
    (plan := tmp_path / "plan.toml").write_text(f"""
        seeds = [0, 1, 2]
        metrics = ["likelihood"]
        inputs = {{ features = "features", captions = "captions.jsonl" }}
        all = {{ size = "small", settings = {{ {settings} }} }}
        rows = {{ updown = {{}}, lb = {{}} }}
        claims.Helps = [["lb", "updown"], ["lb", "updown", "log_likelihood"]]
    """)
    out, kept = tmp_path / "out", tmp_path / "kept.jsonl"
    for seeds in ([2], [0, 1], [1]):
        run_study(plan, out, seeds=seeds, test=True, jobs=1, device="cpu")
        keep(StudyFolder(read_plan(plan, seeds=seeds), out, True), kept)
    assert len(kept.read_text().splitlines()) == 2 * 3
    whole, joined = (
        summarise(study).claims["Helps"]
        for study in (StudyFolder(read_plan(plan), out, True), KeptStudy(read_plan(plan), kept))
    )
    assert len(whole) == 2 and any(whole[1].by_seed)
    for first, second in zip(whole, joined, strict=True):
        assert second.by_seed == first.by_seed
        assert second.difference.low == pytest.approx(first.difference.low, abs=0.003)


@pytest.mark.slow
def test_the_manuals_verdicts_are_those_of_the_kept_scores():
    printed = "".join(benchmark("kept_scores", path.stem).stdout for path in KEPT.glob("*.jsonl"))
    page = (ROOT / "docs" / "explanation" / "results.md").read_text("utf-8")
    section = page[page.index("## The papers' claims") : page.index("## The papers' own")]
    figures = re.findall(r"[-+][\d.]+ \(.*?\)|[\d.]+ ± [\d.]+|under [\d.]+", section)
    assert figures and [figure for figure in figures if figure not in printed] == []
