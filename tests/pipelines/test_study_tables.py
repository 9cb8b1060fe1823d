"""Rows that train nothing, tables for a paper, claims on any score, and the dry run."""

import itertools
import json
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
import torch

import captioner
from captioner import CaptionerError
from captioner.data.features import load_batches
from captioner.data.packing import Sentences
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.likelihood import held_out_likelihood
from captioner.metrics.significance import Difference, paired_test
from captioner.runs import Run
from captioner.training import timing
from extract.base.errors import Error
from pipelines.study import plan as plans, tasks
from pipelines.study.summary import Gain
from tests.support.commands import run_command
from tests.support.pretrained import save_pretrained
from tests.support.tiny import make_data, make_image_run, tiny_settings, train_tiny

SETTINGS = tiny_settings("att2in", model__views="regions", model__width=16)
TABLE = ", ".join(f"{key} = {json.dumps(value)}" for key, value in SETTINGS.items())
PLAN = f"""
seeds = [0, 1]
metrics = ["bleu", "chair", "likelihood", "length.py"]
inputs = {{ features = "features", captions = "captions.jsonl" }}
tests.more = {{ features = "more/features", captions = "more/captions.jsonl" }}
all = {{ size = "small", settings = {{ {TABLE} }} }}

[rows]
att2in = {{ stage = "scst", settings = {{ scst.epochs = 1 }}, cite = "rennie_2017" }}
xe = {{ runs = ["att2in"], stage = "xe" }}
old = {{ run = "old" }}
file = {{ results = "dogs.json" }}
paper = {{ quoted = {{ CIDEr = 999.9, parameters = 49.71 }} }}

[tables.main]
title = "Both stages."
columns = ["Bleu_1", "CIDEr", "parameters"]
sides = ["XE", "SCST"]
splits = ["test"]
rows.Theirs = {{ Quoted = ["", "paper"], File = ["file", ""], Old = ["old", ""] }}
rows.Ours = {{ Att2in = ["xe", "att2in"] }}

[tables.sets]
columns = ["length.py", "CHAIRs", "log_likelihood"]
rows = {{ XE = "xe", Old = "old", File = "file" }}

[claims]
"It is better" = [["xe", "file", "Bleu_4"], ["xe", "file", "length.py"], ["old", "file"]]
"It is likelier" = [["att2in", "xe", "log_likelihood"], ["xe", "old", "log_likelihood"]]
"""
METRIC = "def metric(captions, images):\n    return [len(text.split()) for text in captions]\n"


def study(plan="plan.toml", out="out", **options):
    return captioner.run_study(plan, out, **{"jobs": 1, "device": "cpu", "test": True} | options)


def edit(name, old, new):
    text = Path(name).read_text("utf-8")
    assert old in text
    Path(name).write_text(text.replace(old, new), "utf-8")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    changes = {"model__views": "regions", "data__min_word_count": 7}
    train_tiny(*make_data(folder), folder / "old", "att2in", **changes)
    (folder / "more").mkdir()
    make_data(folder / "more", images=48)
    dogs = [{"image_id": f"{n:03d}.jpg", "caption": "a dog on a bus"} for n in range(30, 36)]
    (folder / "dogs.json").write_text(json.dumps(dogs))
    (folder / "length.py").write_text(METRIC)
    (folder / "plan.toml").write_text(PLAN)
    result = study(folder / "plan.toml", folder / "out")
    assert not result.failures
    return folder, result


@pytest.fixture(autouse=True)
def result(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished[0], tmp_path / "moved"))
    monkeypatch.setattr(tasks, "train", None)
    return finished[1]


def figures(result):
    return {(row["row"], row["split"]): row for row in result.rows}


def test_each_kind_of_row_holds_what_scoring_it_alone_gives(result):
    rows = figures(result)
    assert rows["old", "test"]["CIDEr"] == captioner.evaluate("old", "test").scores.overall["CIDEr"]
    alone = captioner.score_results("dogs.json", "captions.jsonl").scores.overall
    assert rows["file", "test"]["Bleu_1"] == alone["Bleu_1"]
    assert (rows["file", "test"]["length.py"], rows["file", "test"]["CHAIRs"]) == (5, 1)
    assert rows["paper", "test"]["CIDEr"] == pytest.approx(9.999)
    model = Run("old").load_model("xe")
    assert rows["old", "test"]["parameters"] == sum(p.numel() for p in model.parameters())
    more = {"features": "more/features", "captions": "more/captions.jsonl", "stage": "xe"}
    tested = [captioner.evaluate(run, "test", **more) for run in Path("out/runs/att2in").iterdir()]
    mean = statistics.fmean(done.scores.overall["CIDEr"] for done in tested)
    assert (rows["xe", "more"]["images"], rows["xe", "more"]["CIDEr"]) == (8, pytest.approx(mean))


def test_the_tables_are_grouped_side_by_side_with_the_best_in_bold(result):
    lines = result.markdown.splitlines()
    assert lines[0] == "|  | XE |  |  | SCST |  |  |"
    assert lines[2] == "| Model" + " | BLEU-1 | CIDEr-D | Parameters (M)" * 2 + " |"
    assert lines[3].startswith("| **Theirs** |") and lines[7].startswith("| **Ours** |")
    assert lines[4] == r"| Quoted | – | – | – | – | **999.9\*** | 49.71\* |"
    assert lines[8].startswith("| Att2in [@rennie_2017] |") and r"\* is quoted" in lines[10]
    assert "|  | test |  |  | more |  |  |" in lines
    assert "| File § | " in lines[5] and " | 100.0 | – | – | – | – |" in result.markdown  # not bold
    latex = Path("out/table.tex").read_text("ascii")
    assert r"Att2in~\cite{rennie_2017} &" in latex and r"\textbf{999.9{*}}" in latex
    assert r"\multicolumn{3}{c}{SCST}" in latex and r"\cmidrule(lr){5-7}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_and_fits(packages):
    log = compiled("out/table", packages)
    assert "graphicx" not in packages or "Overfull \\hbox" not in log


def compiled(table, packages):
    start = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    Path("paper.tex").write_text(rf"{start}\input{{{table}}}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, input=b"")
    return Path("paper.log").read_text("latin-1")


def test_a_claim_may_be_on_any_score(result):
    runs = sorted(Path("out/runs/att2in").iterdir())
    ours = [captioner.evaluate(run, "test", stage="xe").scores for run in runs]
    theirs = captioner.score_results("dogs.json", "captions.jsonl").scores
    found = paired_test([theirs], ours, samples=10_000)["Bleu_4"]
    interval = "{:+.1f} ({:+.1f} to {:+.1f})".format(
        *(100 * x for x in [*vars(found).values()][:3])
    )
    assert f"| It is better | xe − file | BLEU-4 | {interval}" in result.markdown
    assert "| xe − file | length.py |" in result.markdown
    assert "| att2in − xe, on more | Log-likelihood |" in result.markdown
    assert "‡ |  | Cannot tell |" in result.markdown


def test_likelihoods_under_two_vocabularies_are_not_compared(result):
    assert "log_likelihood" not in figures(result)["old", "test"]
    assert "xe − old" not in result.markdown and "without a likelihood: old." in result.markdown


def test_the_likelihood_is_the_cross_entropy_of_the_references():
    evaluator = Evaluator.open("old", "val")
    [model], run = evaluator.predictor.models, evaluator.predictor.runs[0]
    key, image = [*evaluator.images.items()][1]
    [features] = load_batches(evaluator.records, [[key]], ["regions"], torch.device("cpu"))
    ids = [[tuple(run.codec.encode(text)) for text in image.captions]]
    batch, decoder = Sentences.of(ids, model.special, "forward", "cpu"), model.decoders[0]
    with torch.no_grad():
        logits = decoder(decoder.prepare(model(features)), batch).logits
    found = held_out_likelihood(evaluator).per_image[image.image_id]["log_likelihood"]
    loss = torch.nn.functional.cross_entropy(logits, batch.targets).item()
    assert found == pytest.approx(-loss, 1e-4)


@pytest.mark.parametrize(
    ("score", "change", "counts_seeds", "verdict"),
    [
        ("CIDEr", (0.03, 0.01, 0.05, 0.01, False), True, "Supported"),
        ("CIDEr", (-0.03, -0.05, -0.01, 0.01, False), True, "Contradicted"),
        ("CHAIRs", (-0.03, -0.05, -0.01, 0.01, False), True, "Supported"),
        ("CIDEr", (0.002, -0.0101, 0.0141, 0.7, True), True, "Any gain is under 1.5"),
        ("CHAIRs", (0.002, -0.0101, 0.0141, 0.7, True), True, "Any gain is under 1.1"),
        ("CIDEr", (0.03, 0.01, 0.05, 0.01, False), False, "Cannot tell"),
    ],
)
def test_verdicts(score, change, counts_seeds, verdict):
    claim = plans.Claim("a", "b", score)
    assert Gain(claim, "test", Difference(*change), [], counts_seeds).verdict == verdict


def test_what_has_changed_is_scored_again(result):
    edit("dogs.json", "on a bus", "runs")
    edit("length.py", "len(", "2 * len(")
    shutil.rmtree("old")
    shutil.copytree("out/runs/att2in/seed0", "old")
    lines = Path("more/captions.jsonl").read_text().splitlines(keepends=True)
    Path("more/captions.jsonl").write_text("".join(x for x in lines if "047" not in x))
    before, rows = figures(result), figures(study())
    assert rows["file", "test"]["length.py"] == 6 and rows["xe", "more"]["images"] == 7
    assert rows["xe", "test"]["length.py"] == pytest.approx(2 * before["xe", "test"]["length.py"])
    assert rows["old", "test"]["parameters"] == rows["xe", "test"]["parameters"]


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("plan.toml", '"regions"', '"absent"', "rows.att2in: .* has no absent features"),
        ("plan.toml", "scst.epochs = 1", "scst.epochs = 1, scst.reward = 'cidre'", "cidre"),
        ("plan.toml", '"chair"', '"chairs"', "unknown metric 'chairs'"),
        ("plan.toml", '"Bleu_1"', '"BLEU_1"', "no figure is called 'BLEU_1'"),
        ("plan.toml", '"Bleu_4"', '"SPICE"', "no score is called 'SPICE'"),
        ("plan.toml", '["old", "file"]', '["old", "paper"]', "no row with captions is called"),
        ("plan.toml", '["file", ""]', '"file"', "'File' needs a row, or \"\", for each"),
        ("plan.toml", 'run = "old"', 'run = "gone"', "rows.old: .*gone"),
        ("plan.toml", 'run = "old"', 'run = "old", size = "small"', "trains nothing; drop size"),
        ("plan.toml", "999.9", "'high'", "must give numbers"),
        ("plan.toml", "CIDEr = 999.9, parameters = 49.71", "test.a.py = 1", "must give numbers"),
        ("plan.toml", "parameters = 49.71", "gain = 2", "scores and parameters; drop gain"),
        ("plan.toml", 'cite = "rennie_2017"', "prompt = 'a'", "a `prompt` is for"),
        ("plan.toml", "rennie_2017", "a} b", "must be one BibTeX key"),
        ("plan.toml", "more/features", "features", "rows.att2in: .* have no regions features"),
        ("captions.jsonl", "035.jpg", "099.jpg", "1 of 36 images have no regions features"),
        ("dogs.json", "035.jpg", "001.jpg", "rows.file: .*001.jpg"),
        ("dogs.json", '{"image_id": "030.jpg", "caption": "a dog on a bus"},', "", "differ in 1"),
        ("length.py", "text.split()", "text.splat()", r"length\.py.*splat"),
    ],
)
def test_a_fault_is_found_before_anything_trains(file, old, new, message, dry_run):
    edit(file, old, new)
    with pytest.raises(Error, match=message):
        study(out="new", dry_run=dry_run)
    assert not Path("new/runs").exists()


def test_what_is_optional_is_left_out_aloud(monkeypatch, caplog):
    monkeypatch.setenv("CAPTIONER_JAVA", "nowhere")
    edit("plan.toml", '"bleu",', '"bleu", "meteor",')
    edit("plan.toml", "[rows]", "[rows]\nrfnet = { reads = ['text'] }\nnext.init = 'rfnet'")
    with pytest.raises(Error, match=r"metrics\.meteor"):
        study()
    edit("plan.toml", "seeds =", "optional = ['meteor', 'rfnet']\nseeds =")
    edit("plan.toml", 'XE = "xe"', 'XE = "xe", Next = "next"')
    assert re.findall("Left out: .*?[.]", study().markdown)[:2] == [
        "Left out: meteor.",
        "Left out: meteor, next.",
    ]
    assert "rfnet is left out: " in caplog.text
    with pytest.raises(Error, match=r"rows\.rfnet"):
        study(rows=["next"])


def test_a_dry_run_writes_nothing_and_projects_the_hours(monkeypatch):
    edit("plan.toml", "[rows]", "[rows]\natt2all = { settings = { xe.epochs = 3 } }")
    edit("plan.toml", "old = {", "next = { init = 'att2all', settings = NEXT }\nold = {")
    edit("plan.toml", "NEXT", "{ xe.epochs = 0, scst.epochs = 5 }")
    ticks = itertools.count(step=3600)  # Each step, and each validation, takes an hour.
    monkeypatch.setattr(timing, "perf_counter", lambda: next(ticks))
    before = sorted(Path().rglob("*"))
    found = study(dry_run=True, seeds=3)
    assert sorted(Path().rglob("*")) == before
    assert found.rows == [  # An epoch has three steps. Self-critical ones are validated twice.
        {"row": "att2all", "runs": 3, "epochs": {"xe": 3}, "hours": 3 * 3 * 4},
        {"row": "att2in", "runs": 1, "epochs": {"xe": 2, "scst": 1}, "hours": 2 * 4 + 5},
        {"row": "next", "runs": 3, "epochs": {"scst": 5}, "hours": 3 * 5 * 5},
    ]
    gain = 55 * (4.303 + 1.061) / (6 * 3) ** 0.5
    assert "7 run(s) to train: about 124.0 hours" in found.markdown
    assert (
        f"3 seed(s) against 3, the smallest gain to be detected is about {gain:.1f}"
        in found.markdown
    )
    assert (
        "0 run(s) to train"
        in run_command("study", "plan.toml", "xe", "--out", "out", "--dry-run").stdout
    )


def test_a_dry_run_times_stages_that_train_different_layers():
    edit("plan.toml", "[rows]", "[rows]\nlstm-a = {}")
    [row] = study(rows=["lstm-a"], dry_run=True).rows
    assert row["epochs"] == {"attributes": 2, "xe": 2}


def test_an_existing_run_is_scored_on_the_split_that_the_plan_draws():
    lines = Path("more/captions.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines if json.loads(line)["image"] > "036"]
    Path("plain.csv").write_text(
        "image,caption\n" + "".join(f"{r['image']},{r['caption']}\n" for r in rows)
    )
    Path("one.toml").write_text("rows.old.run = 'old'")
    [row] = study(
        "one.toml", "new", inputs={"features": "more/features", "captions": "plain.csv"}
    ).rows
    assert row["images"] == 1  # a tenth of the twelve


def test_labels_make_the_naming_rate_a_column():
    labels = [f"{n:03d}.jpg,{'bus' if n % 3 else 'tram'}" for n in range(48)]
    Path("labels.csv").write_text("\n".join(["image,label", *labels]))
    edit("plan.toml", '"chair"', '"chair", "naming"')
    found = study(rows=["file"], inputs={"labels": "labels.csv"})
    assert figures(found)["file", "test"]["Named"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("unlabelled", [24, 47])  # of validation, and of the further test set
def test_an_image_without_a_label_is_found_before_anything_trains(unlabelled):
    labels = [f"{n:03d}.jpg,bus" for n in range(48) if n != unlabelled]
    Path("labels.csv").write_text("\n".join(["image,label", *labels]))
    edit("plan.toml", '"chair"', '"chair", "naming"')
    with pytest.raises(CaptionerError, match=f"have no label.*0{unlabelled}"):
        study(out="new", inputs={"labels": "labels.csv"})


@pytest.mark.slow
def test_a_pretrained_captioner_is_a_row():
    run = make_image_run(Path("photos").absolute(), "att2in", xe__epochs=1)
    name = f"hf:{save_pretrained('chat', Path('photos/chat').absolute())}"
    Path("photos/plan.toml").write_text("rows.chat = { run = 'hf:chat', prompt = 'a' }")
    data = {"features": run.with_name("features"), "captions": run.with_name("captions.jsonl")}
    [row] = study("photos/plan.toml", "new", inputs=data).rows
    alone = captioner.evaluate(name, "test", **data, prompt="a", device="cpu")
    [scores] = Path("new/scores/chat").glob("*[0-9a-f].json")
    assert tasks.read_scores(scores).summary["made_by"]["--prompt"] == "a"
    assert (row["words"], row["leakage"]) == (alone.record["words"], alone.record["leakage"])


@pytest.mark.parametrize("seeds", [[5, 7], [5, 0, 7]])
def test_an_ensemble_takes_a_row_of_other_seeds_in_turn(seeds):
    rows = f"[rows]\na = {{}}\nb.seeds = {seeds}\nboth.runs = ['a', 'b']"
    edit("plan.toml", "[rows]", rows)
    both = plans.read_plan("plan.toml").rows["both"]
    for seed in (0, 1):
        assert [(row.name, n) for row, n in both.members(seed)] == [("a", seed), ("b", seeds[seed])]


def test_an_edited_reward_stops_the_study(monkeypatch):
    monkeypatch.setattr(tasks, "train", captioner.train)
    Path("mine.py").write_text(
        "def reward(samples):\n    return [*map(len, sum(samples.texts(), []))]\n"
    )
    settings = "{ scst.epochs = 1, scst.reward = 'mine.py' }"
    edit("plan.toml", "[rows]", f"[rows]\natt2all = {{ seeds = [0], settings = {settings} }}")
    assert not study(rows=["att2all"], test=False).failures
    edit("mine.py", "len", "bool")
    with pytest.raises(CaptionerError, match=r"another file mine\.py"):
        study()


PAPERS = {  # Each table's lines and cells, and the rows that a plain store cannot give.
    "lbpf-paper": ([(7, 12), (10, 6), (10, 6), (4, 1)], "Left out: meteor, spice."),
    "bitmulv-paper": ([(6, 6), (6, 12)], "meteor, spice, rfnet, gcn-semantic, sgae, rfnet-xe"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_a_paper_s_plan_runs_whole_on_a_store_and_its_captions(name, monkeypatch):
    def no_parser(*_):
        raise CaptionerError("there is no parser")

    monkeypatch.setattr(tasks, "train", captioner.train)
    monkeypatch.setattr("captioner.training.setup.side_inputs.parse_captions", no_parser)
    monkeypatch.setenv("CAPTIONER_JAVA", "nowhere")
    # The papers' own recipes, but narrow and short.
    small = "model.width = 16, data.min_word_count = 1, xe.epochs = 1, scst.epochs = 1"
    small += ", decode.max_words = 8, runtime.precision = 'float32'"
    shutil.copy(plans._SHIPPED / f"{name}.toml", "paper.toml")
    edit("paper.toml", 'size = "paper"', f'size = "paper"\nsettings = {{ {small} }}')
    inputs = {"features": "features", "captions": "captions.jsonl"}
    done = study("paper.toml", "new", inputs=inputs)
    assert not done.failures and "Not complete" not in done.markdown
    shapes, left_out = PAPERS[name]
    tables = [text.splitlines() for text in done.markdown.split("\n\n")[:-2:2]]
    lines = [[line for line in table if "| – |" in line or "| 0." in line] for table in tables]
    assert [(len(its), its[0].count("|") - 2) for its in lines] == shapes
    assert left_out in done.markdown
    assert ("Without the input glove: bitmulv" in done.markdown) == (name == "bitmulv-paper")
    if shutil.which("pdflatex"):
        assert "Overfull \\hbox" not in compiled("new/table", "booktabs,graphicx")
