"""A study shows no old run as a new one, replaces no file of the user's, and hides no leak."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import captioner
from captioner import CaptionerError, FeatureStore, recipes
from extract.store import StoreWriter, ViewInfo, ViewRecord
from pipelines.study import tasks
from pipelines.study.tables import CODE_POINT, latex_text
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_data, tiny_settings, train_tiny

SETTINGS = tiny_settings("att2in", xe__epochs=1, model__views="regions")
TABLE = ", ".join(f"{key} = {json.dumps(value)}" for key, value in SETTINGS.items())
PLAN = f"""
inputs = {{ features = "features", captions = "captions.jsonl" }}
all = {{ size = "small", settings = {{ {TABLE} }} }}
rows.mine = {{ model = "mine.py", title = "α 模型 \\u001b[2J" }}
rows.tuned = {{ init = "first/run" }}
"""
RECIPE = 'extends = "att2in"\n[all]\nxe.clip_norm = 5.0\n'


def study(*rows, **options):
    return captioner.run_study("plan.toml", "out", rows=rows, jobs=1, device="cpu", **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    data = make_data(folder)
    for name, seed in {"first": 0, "second": 1}.items():
        settings = {"xe__epochs": 1, "model__views": "regions", "seed": seed}
        train_tiny(*data, folder / name / "run", "att2in", **settings)
    (folder / "first/run/images.json").unlink()
    (folder / "mine.py").write_text("from captioner.models.att2in import *\n")
    (folder / "mine.toml").write_text(RECIPE)
    (folder / "plan.toml").write_text(PLAN, "utf-8")
    assert not captioner.run_study(folder / "plan.toml", folder / "out", jobs=1).failures
    return folder


@pytest.fixture(autouse=True)
def moved(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "moved"))


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(tasks, "train", None)


def edit(name, old, new):
    text = Path(name).read_text("utf-8")
    assert old in text
    Path(name).write_text(text.replace(old, new), "utf-8")


def change_record(view, key, like="000.jpg"):
    features = FeatureStore("features").read_view(like, view).features + 1
    with StoreWriter(Path("features")) as writer:
        writer.add_shard(view, [ViewRecord(key, features)])


def replace_init():
    shutil.rmtree("first")
    Path("second").rename("first")


def without_records():
    """As the first release left it. It cannot say which weights `tuned` began from."""
    edit("plan.toml", "rows.tuned", "# rows.tuned")
    note = Path("out/scores/mine/training-seed0.json")
    saved = json.loads(note.read_text())
    kept = ("model", "size", *SETTINGS, "captions", "init")
    recipe = {key: saved["recipe"][key] for key in kept}
    note.write_text(json.dumps({"version": 1, "recipe": recipe, "finished": True}))


CHANGES = {
    "model file": lambda: edit("mine.py", "*", "*\nEDITED = True"),
    "xe.clip_norm in its recipe": lambda: edit("mine.toml", "5.0", "1.0"),
    ".* in its recipe, gone": lambda: Path("mine.toml").unlink(),
    "regions view": lambda: change_record("regions", "003.jpg"),
    "captions": lambda: edit("captions.jsonl", "runs", "sits"),
}


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_is_refused_and_the_run_is_kept(change, recorded, no_training):
    if not recorded:
        without_records()
    if change == "regions view" and not recorded:  # A run knows a picture by its first view.
        change_record("grid", "003.jpg")
    weights = Path("out/runs/mine/seed0/xe.safetensors").read_bytes()
    CHANGES[change]()
    for test in (False, True):
        with pytest.raises(CaptionerError, match=f"mine/seed0: .* another {change.split(',')[0]};"):
            study(test=test)
    assert Path("out/runs/mine/seed0/xe.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("setting", "row", "recorded"),
    [
        ("xe.clip_value = 0.5", "mine", True),
        ("xe.clip_value = 0.5", "mine", False),
        ("xe.clip_value = 0.5", "tuned", True),
        ("pretrain.more.loss = 'captions'", "mine", True),
    ],
)
def test_a_change_to_a_recipe_of_ours_is_refused(setting, row, recorded, monkeypatch, no_training):
    ours = shutil.copytree(recipes._FOLDER, Path("recipes"))
    monkeypatch.setattr(recipes, "_FOLDER", ours)
    if not recorded:
        without_records()
    elif row == "tuned":
        edit("plan.toml", "rows.mine", "# rows.mine")
    edit(ours / "att2in.toml", "architecture", f"all.{setting}\narchitecture")
    with pytest.raises(CaptionerError, match=f"{row}/seed0: .* another {setting[:8]}.* its recipe"):
        study()


def test_a_run_does_not_outlast_the_run_that_it_started_from():
    edit("plan.toml", "rows.tuned", 'rows.next = { init = "mine" }\n# rows.tuned')
    assert not study().failures
    shutil.rmtree("out/runs/mine")
    with pytest.raises(CaptionerError, match=r"next/seed0: .* another starting point"):
        study()


def test_another_init_of_the_same_name_is_refused():
    replace_init()
    with pytest.raises(CaptionerError, match=r"tuned/seed0: .* another starting point"):
        study()


def test_a_store_that_is_not_there_gives_no_table():
    assert "nowhere" in error_of("study", "plan.toml", "--out", "out", "--features", "nowhere")


def test_a_run_that_was_given_other_weights_is_refused():
    shutil.copy("second/run/xe.safetensors", "out/runs/mine/seed0")
    with pytest.raises(CaptionerError, match="other weights"):
        study()


def test_lost_records_do_not_let_an_edit_through():
    shutil.rmtree("out/scores")
    CHANGES["model file"]()
    with pytest.raises(CaptionerError, match="another model file"):
        study()


def test_a_file_that_is_edited_while_the_study_runs_is_not_used(monkeypatch):
    shutil.rmtree("out")
    real = tasks.train
    monkeypatch.setattr(tasks, "train", lambda **k: (real(**k), CHANGES["model file"]()))
    [cause] = study("mine").failures.values()
    assert "mine.py: has changed since the study began" in cause


def test_what_no_run_read_may_change(monkeypatch):
    monkeypatch.setattr(tasks.Task, "__call__", None)
    edit("mine.toml", "[all]", "# A comment\n[all]")
    change_record("grid", "003.jpg")
    change_record("regions", "uncaptioned.jpg")
    with StoreWriter(Path("features")) as writer:
        writer.ensure_view("another", ViewInfo(4, "float16", {}, kind="regions"))
    assert [row["row"] for row in study().rows] == ["mine", "tuned"]


def test_changed_test_features_are_scored_again(no_training):
    study("mine", test=True)
    change_record("regions", "035.jpg")
    study("mine", test=True)
    assert len([*Path("out/scores/mine").glob("test-*.captions.json")]) == 2


def test_a_run_that_shows_its_inputs_is_taken_over(no_training):
    before = study().rows[0]
    without_records()
    assert study().rows == [before]
    change_record("regions", "003.jpg")
    with pytest.raises(CaptionerError, match="was started with another regions view"):
        study()


def test_tables_replace_neither_each_other_nor_the_users(no_training):
    validation = {path: path.read_bytes() for path in study().files}
    Path("out/table.tex").write_text("mine")
    written = [path.name for path in study(test=True).files]
    assert written == ["table-2.md", "table-2.tex", "table-2.csv"]
    assert Path("out/table.tex").read_text() == "mine"
    assert validation == {path: path.read_bytes() for path in Path("out").glob("table-val.*")}
    edit("out/table-val.md", "Model", "System")
    assert study().files[0].name == "table-val-2.md"
    assert "System" in Path("out/table-val.md").read_text("utf-8")


@pytest.mark.parametrize("test", [[], ["--test"]])
def test_every_form_of_the_table_tells_of_leakage(test):
    command = ["study", "plan.toml", "--out", "out", "--jobs", 1, *test]
    result = json.loads(run_command(*command, "--json").stdout)
    said = "cannot check for images seen by run (no record)"
    assert [row["leakage"] for row in result["rows"]] == [None, said]
    markdown, latex, table = (Path(file).read_text("utf-8") for file in result["files"])
    assert "| tuned § |" in markdown and f"§ tuned: {said}" in run_command(*command).stdout
    assert rf"\S{{}} tuned: {said}" in latex
    assert [row["leakage"] for row in csv.DictReader(table.splitlines())] == ["", said]


def test_a_title_stays_text_on_the_terminal_and_in_latex():
    printed = run_command("study", "plan.toml", "--out", "out").stdout
    assert "α 模型 " in printed and "x1b" in printed
    latex = Path("out/table-val.tex").read_text("ascii")
    assert r"$\alpha$ \codepoint{6A21}\codepoint{578B} \textbackslash{}x1b{[}2J &" in latex
    assert latex_text("Cafe\u0301 Λ Ñ") == r"Caf\'{e} $\Lambda$ \~{N}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_sets_any_text():
    every = latex_text("".join(map(chr, [*range(0x500), *range(0x2000, 0x2220), 0x1F600])))
    body = rf"\input{{out/table-val}} \input{{out/table-val}} {every}"
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}\listoftables"
    Path("paper.tex").write_text(rf"{start}{CODE_POINT}{body}\end{{document}}")
    for _ in range(2):  # The second reads the list of tables.
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, input=b"")
    assert "Missing character" not in Path("paper.log").read_text("latin-1")
