"""From a plan to a table."""

import csv
import itertools
import json
import random
import shutil
import statistics
import sys
from unittest import mock

import pytest

import captioner
from captioner.metrics.contract import Scores
from captioner.metrics.significance import bootstrap_intervals, paired_test
from captioner.runs import Run
from extract.base.errors import CaptionerError, SettingsError
from extract.base.settings import with_changes
from extract.images.decoding import ImageError
from pipelines.study import tasks
from pipelines.study.plan import read_plan, shipped_plans
from tests.support.commands import error_of, run_command
from tests.support.processes import CLI, CLUSTER, ROOT, Process, wait_for
from tests.support.tiny import make_data, tiny_settings, train_tiny

PLAN = r"""
seeds = [0, 1]
baseline = "att2in"

[inputs]
features = "features"
captions = "captions.jsonl"

[all]
size = "small"
settings = { SETTINGS }

[rows.att2in]
title = "=A|<b>_50% & \\x"

[rows.pf]
sweep = { decode.lookahead = [0.0, 1.0] }

[rows.tuned]
init = "att2in"
seeds = [1]
stage = "scst"
settings = { xe.epochs = 0, scst.epochs = 1 }

[rows.everything]
runs = ["att2in", "pf"]
all_seeds = true

[claims]
"Predict Forward helps" = [["pf", "att2in"]]
""".replace("SETTINGS", ", ".join(f"{k} = {json.dumps(v)}" for k, v in tiny_settings("pf").items()))


def make_plan(folder, text=PLAN):
    make_data(folder)
    (folder / "plan.toml").write_text(text)
    return folder / "plan.toml"


def study(plan, **options):
    return captioner.run_study(plan, plan.parent / "out", **{"jobs": 1, "device": "cpu"} | options)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    study(plan := make_plan(tmp_path_factory.mktemp("study")))
    assert not [*plan.parent.glob("out/scores/*/test-*")]
    study(plan, test=True)
    return plan


def runs_of(plan, row):
    return sorted((plan.parent / "out" / "runs" / row).iterdir())


def figures(result):
    return [{key: value for key, value in row.items() if key != "minutes"} for row in result.rows]


def test_the_table_holds_what_evaluate_gives_with_what_validation_chose(plan):
    def ciders(runs, split, **settings):
        return [
            captioner.evaluate(r, split, settings=settings).scores.overall["CIDEr"] for r in runs
        ]

    rows, runs = {row["row"]: row for row in study(plan, test=True).rows}, runs_of(plan, "pf")
    assert [Run(run).settings.seed for run in runs] == [0, 1]
    best = max((0.0, 1.0), key=lambda value: sum(ciders(runs, "val", lookahead=value)))
    tested = ciders(runs, "test", lookahead=best)
    assert rows["pf"]["title"] == f"pf, λ = {best}"
    assert rows["pf"]["CIDEr"] == pytest.approx(statistics.mean(tested))
    assert rows["pf"]["CIDEr_deviation"] == pytest.approx(statistics.stdev(tested))
    assert rows["pf"]["gain"] == pytest.approx(rows["pf"]["CIDEr"] - rows["att2in"]["CIDEr"])
    assert len([*plan.parent.glob("out/scores/pf/test-*.captions.json")]) == 2
    assert [rows["everything"]["CIDEr"]] == ciders([runs_of(plan, "att2in") + runs], "test")
    [tuned] = runs_of(plan, "tuned")
    assert Run(tuned).record.inputs["init"] == runs_of(plan, "att2in")[1]


def test_nothing_is_done_twice_and_titles_stay_text(plan, monkeypatch):
    monkeypatch.setattr(tasks.Task, "__call__", None)
    out = plan.parent / "out"
    said = run_command("study", plan, "--out", out, "--test").stdout
    assert said.strip() == (out / "table.md").read_text("utf-8").strip()
    assert r"| =A\|\<b\>\_50% \& \\x | 2 |" in said and "| Predict Forward helps |" in said
    latex = r"=A\textbar{}\textless{}b\textgreater{}\_50\% \& \textbackslash{}x & 2 &"
    assert latex in (out / "table.tex").read_text("ascii")
    with (out / "table.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["title"] == "'=A|<b>_50% & \\x"


def test_a_row_that_has_changed_is_not_shown_with_its_old_runs(plan):
    (other := plan.with_name("other.toml")).write_text(
        PLAN.replace("scst.epochs = 1", "scst.epochs = 2")
    )
    with pytest.raises(CaptionerError, match=r"tuned/seed1: was started with another scst\.epochs"):
        study(other)


def test_a_failing_row_does_not_stop_the_others(tmp_path):
    text = PLAN.replace("[rows.pf]", "[rows.pf]\nsettings = { xe.learning_rate = 1e38 }")
    plan = make_plan(tmp_path, text.replace("[0, 1]", "[1]"))
    command = "study", plan, "--out", tmp_path / "out", "--jobs", 1
    assert "pf, seed 1: training" in error_of(*command)
    table = (tmp_path / "out" / "table-val.md").read_text("utf-8")
    assert "| tuned | 1 |" in table and "‡ |" in table and "Not complete: pf, everything." in table


@pytest.mark.parametrize("error", [RuntimeError("a.jpg: odd"), ImageError("a.jpg", "odd")])
def test_any_failure_of_a_task_is_told_whole(error, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "train", mock.Mock(side_effect=error))
    failures = study(make_plan(tmp_path), rows=["att2in"]).failures
    assert ["a.jpg: odd" in cause for cause in failures.values()] == [True, True]


def test_a_damaged_store_is_one_line(tmp_path):
    plan = make_plan(tmp_path)
    for shard in tmp_path.glob("features/*/*.lmdb"):
        shard.write_bytes(shard.read_bytes()[:100])
    assert "verify" in error_of("study", plan, "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds = [0, 1]", "seed = [0, 1]", "no key is called 'seed'; did you mean 'seeds'"),
        ("seeds = [0, 1]", "seeds = 3", "seeds must be a list"),
        ("seeds = [0, 1]", "seeds = [1, 1]", "must be distinct"),
        ("seeds = [1]", "seeds = [2]", "att2in does not train a run for each"),
        ("seeds = [0, 1]", "version = 2", "later release"),
        ("[rows.tuned]", '[rows."../up"]', "a row's name is a folder's"),
        ('"att2in", "pf"]', '"att2in", "pff"]', "no earlier row is called 'pff'"),
        ('init = "att2in"', 'init = "att3in"', "no earlier row, and no run"),
        ('init = "att2in"', 'init = "everything"', "no earlier row, and no run"),
        ("all_seeds = true", "model = 'lb'", "trains nothing; drop model"),
        ("xe.epochs = 0", "xe.epoch = 0", "rows.tuned: unknown setting 'xe.epoch'"),
        ("scst.epochs = 1", "scst.epochs = 0", "its stage is scst, and tuned has no scst.epochs"),
        ("xe.epochs = 0", "seed = 4", "from `seeds` alone"),
        ("[0.0, 1.0]", "[0.0, -1.0]", "rows.pf: decode.lookahead must not be negative"),
        ("[0.0, 1.0]", "0.5", "must be a list of values"),
        ('[["pf", "att2in"]]', '["pf", "att2in"]', "must list pairs of rows"),
        ('features = "features"', "", "needs its features; pass --features"),
        ("[rows.pf]", "[rows.pf]\nreads = ['text']", "pass --input text=PATH"),
    ],
)
def test_a_wrong_plan_is_refused_before_any_work(old, new, message, tmp_path):
    assert old in PLAN
    with pytest.raises(SettingsError, match=rf"plan\.toml: .*{message}"):
        study(make_plan(tmp_path, PLAN.replace(old, new)))
    assert not (tmp_path / "out" / "runs").exists()


@pytest.mark.parametrize("needs", ["runs = ['first']", "init = 'first'"])
def test_a_row_is_checked_with_the_rows_that_it_needs(needs, tmp_path):
    text = f"{PLAN}\n[rows.first]\ninit = 'nowhere'\n[rows.second]\n{needs}"
    with pytest.raises(SettingsError, match=r"rows\.first: init is 'nowhere'"):
        study(make_plan(tmp_path, text), rows=["second"])


def test_a_sweep_of_training_makes_a_row_for_each_value(tmp_path):
    sweep = "inputs = { features = 'a', captions = 'b' }\n"
    sweep += "[rows.m2]\nsweep = { model.width = [8, 16], decode.beam = [1, 2] }"
    rows = read_plan(make_plan(tmp_path, sweep)).rows
    assert {name: (row.settings, len(row.choices)) for name, row in rows.items()} == {
        f"m2_width={width}": ({"model.width": width}, 2) for width in (8, 16)
    }


@pytest.mark.parametrize("name", [*shipped_plans(), *(ROOT / "benchmarks/plans").glob("*.toml")])
def test_our_own_plans_name_only_what_exists(name):
    rows = read_plan(name, {"features": "store", "captions": "file"}).rows.values()
    for row in rows:
        for trainer, choice in itertools.product(row.trainers, row.choices):
            settings = with_changes(trainer.recipe.settings, row.settings | choice)
            assert row.stage != "scst" or settings.scst.epochs
    assert len(rows) > 1


def made_up(chance, level, images=60):
    values = [level + image % 7 / 10 + chance.gauss(0, 0.05) for image in range(images)]
    return Scores(
        {"CIDEr": statistics.fmean(values)}, dict(enumerate({"CIDEr": v} for v in values))
    )


@pytest.mark.parametrize("paired", [False, True])
def test_seeds_of_one_model_are_seldom_told_apart_and_a_real_gain_is(paired):
    def finds(test, gain):
        sides = [
            [made_up(chance, add + chance.gauss(0, 0.05)) for _ in range(3)] for add in (0, gain)
        ]
        return not test(*sides)["CIDEr"].within_noise

    def with_seeds(first, second):
        return paired_test(first, second, paired=paired, samples=200)

    def by_images_alone(first, second):
        return paired_test(first[0], second[0], samples=200)

    chance = random.Random(0)
    assert sum(finds(with_seeds, 0) for _ in range(60)) <= 6
    assert sum(finds(by_images_alone, 0) for _ in range(20)) >= 10
    assert sum(finds(with_seeds, 0.4) for _ in range(20)) >= 18


def test_where_all_images_agree_the_interval_is_student_s():
    seeds = [Scores({"CIDEr": v}, {n: {"CIDEr": v} for n in range(5)}) for v in (1.0, 2.0, 3.0)]
    found = bootstrap_intervals(seeds, samples=20_000)["CIDEr"]
    assert (found.value, found.high - found.low) == pytest.approx((2, 2 * 4.303 / 3**0.5), rel=0.04)


def test_compare_groups_seeds(plan):
    runs = [*runs_of(plan, "att2in"), *runs_of(plan, "pf")]
    apart = run_command("compare", *runs)
    assert apart.stderr.count("are seeds of one model") == 2 and "One run of each" in apart.stdout
    first, second = captioner.compare(runs, group=True)
    assert (first.members, second.members) == ([*map(str, runs[:2])], [*map(str, runs[2:])])
    twin = shutil.copytree(runs[0], runs[0].with_name("twin"))
    assert len(captioner.compare([runs[0], twin], group=True)) == 2  # One seed is not two.
    shutil.rmtree(twin)
    row = study(plan, test=True).rows[0]
    assert first.scores["CIDEr"].value == pytest.approx(row["CIDEr"])
    assert second.differences["CIDEr"].value == pytest.approx(
        second.scores["CIDEr"].value - row["CIDEr"]
    )


@pytest.mark.slow
def test_killed_or_stopped_it_leaves_no_process_and_ends_the_same(plan, tmp_path):
    command = [*CLI, "study", make_plan(tmp_path), "--out", "out", "--jobs", 2, "--device", "cpu"]
    for row, stop in {"att2in": "kill", "pf": "terminate"}.items():
        with Process(command, tmp_path) as process:
            process.until(lambda row=row: any(tmp_path.glob(f"out/runs/{row}/*/xe.state.*")))
            getattr(process.popen, stop)()
            process.finish(130 if stop == "terminate" else -9)
            wait_for(lambda: not process.family(), timeout=60)
    with Process(command, tmp_path) as process:
        process.finish()
    assert figures(study(tmp_path / "plan.toml")) == figures(study(plan))


@pytest.mark.slow
def test_on_a_cluster_it_ends_the_same(plan, tmp_path):
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0123456789abcdef" * 4}
    with Process([sys.executable, "-c", CLUSTER], tmp_path, token) as cluster:
        cluster.until((tmp_path / "cluster").exists)
        address, _ = (tmp_path / "cluster").read_text().split()
        command = [*CLI, "study", make_plan(tmp_path), "--out", "out", "--address", address]
        with Process([*command, "--device", "cpu", "--json", "att2in"], tmp_path, token) as process:
            said = next(line for line in process.finish().splitlines() if line.startswith("{"))
    [row] = json.loads(said)["rows"]
    assert row | {"minutes": 0} == study(plan).rows[0] | {"minutes": 0}


def test_compare_groups_seeds_that_each_began_from_their_own_run(plan, tmp_path):
    data, runs = (plan.parent / "features", plan.parent / "captions.jsonl"), []
    for seed, init in enumerate(runs_of(plan, "att2in")):
        changes = {"options": {"init": init}, "seed": seed, "xe__epochs": 1, "scst__epochs": 0}
        runs.append(train_tiny(*data, tmp_path / str(seed), "att2in", **changes).run)
    tuned, _ = captioner.compare([*runs, *runs_of(plan, "att2in")], group=True, samples=100)
    assert tuned.members == [*map(str, runs)]
