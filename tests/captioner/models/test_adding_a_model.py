"""Models from outside: a file that the caller names, or an installed entry point."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from captioner.checks import check_model
from captioner.models import Sizes
from captioner.recipes import load_recipe, model_names
from captioner.runs import Run, RunFolder
from extract.base.errors import CaptionerError, SettingsError
from extract.base.paths import sha256_of
from extract.store import ViewInfo
from pipelines.scoring.evaluation import evaluate
from tests.support.commands import error_of, run_command
from tests.support.tiny import (
    as_options,
    make_data,
    make_images,
    make_run,
    tiny_settings,
    train_tiny,
)

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/guides/extending.md").read_text()
SOURCE, RECIPE = (
    re.search(rf"```{kind}\n(.*?)```", MANUAL, re.DOTALL)[1] for kind in ("python", "toml")
)
LEAVES_A_MARK = "\nopen(__file__ + '.ran', 'w').close()\n"


def write_model(folder, source=SOURCE, recipe=RECIPE, name="mine"):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(source)
    (folder / f"{name}.toml").write_text(recipe)
    return folder / f"{name}.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    file = write_model(folder)
    return make_run(folder, file, xe__epochs=15, scst__epochs=1), file


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves on the path what pip would."""

    def installed(name, source=SOURCE):
        write_model(site := tmp_path / "site", source, name="their_module")
        (info := site / "theirs-2.5.dist-info").mkdir()
        (info / "METADATA").write_text("Name: theirs\nVersion: 2.5\n")
        (info / "entry_points.txt").write_text(f"[captioner.models]\n{name} = their_module\n")
        monkeypatch.syspath_prepend(site)
        return site

    yield installed
    sys.modules.pop("their_module", None)


def with_record(run, folder, **changes):
    copy = shutil.copytree(run, folder / "copy")
    record = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(record | changes))
    return copy


def test_the_manuals_example_keeps_the_contract_trains_and_decodes(trained):
    run, file = trained
    check_model(file)
    assert evaluate(run, stage="scst", model_file=file).scores.overall["CIDEr"] > 3
    assert RunFolder(run).stored.origin == {"file": str(file), "sha256": sha256_of(file)}


def test_the_command_line_trains_resumes_and_evaluates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_data(tmp_path), write_model(tmp_path)
    for epochs in (1, 2):
        options = as_options(tiny_settings("mine", xe__epochs=epochs))
        run_command(
            "train", "--captions=captions.jsonl", "--size=small", "--model=mine.py", *options
        )
    assert [row["epoch"] for row in RunFolder("runs/mine").log() if row["kind"] == "val"] == [1, 2]
    assert "CIDEr" in run_command("evaluate", "--run=runs/mine", "--model=mine.py").stdout
    assert "name it with --model mine.py" in error_of("evaluate", "--run=runs/mine")
    assert str(tmp_path / "mine.py") in run_command("inspect", "runs/mine").stdout


@pytest.mark.parametrize("field", ["origin", "architecture", "model"])
def test_nothing_in_a_run_is_executed(trained, tmp_path, monkeypatch, field):
    file = write_model(tmp_path, SOURCE + LEAVES_A_MARK)
    monkeypatch.chdir(tmp_path)
    changes = {
        "origin": {"origin": {"file": str(file), "sha256": sha256_of(file)}},
        "architecture": {"origin": {}, "architecture": str(file)},
        "model": {"origin": {}, "architecture": "updown", "model": str(file)},
    }
    run = with_record(trained[0], tmp_path, **changes[field])
    shutil.copy(file, run)
    RunFolder(run).describe()
    with pytest.raises(CaptionerError):
        Run(run).load_model("xe")
    with pytest.raises(CaptionerError):
        train_tiny(*make_data(tmp_path), tmp_path / "next", None, options={"init": run})
    assert not list(tmp_path.rglob("*.ran"))


def test_a_run_takes_its_own_of_several_files(trained, tmp_path, caplog):
    run, file = trained
    stranger = write_model(tmp_path, SOURCE + LEAVES_A_MARK, name="stranger")
    renamed = shutil.copy(file, tmp_path / "renamed.py")
    Run(run, model_file=[stranger, renamed]).load_model("xe")
    with pytest.raises(CaptionerError, match="executes nothing unasked"):
        Run(run, model_file=stranger)
    assert not caplog.text and not list(tmp_path.glob("*.ran"))
    with pytest.raises(SettingsError, match="is not a Python file"):
        Run(run, model_file="bitmulv")


def test_edited_code_is_refused_unless_the_edit_is_meant(trained, tmp_path):
    (run, file), edited = trained, write_model(tmp_path, SOURCE + "# edited\n")
    options = "--run", run, "--model", edited
    for command in (["evaluate"], ["caption", *make_images(tmp_path / "images", 1)]):
        assert re.search(
            "mine.py has changed since .* --allow-edited", error_of(*command, *options)
        )
    run_command("evaluate", *options, "--allow-edited")
    expected = evaluate(run, model_file=file).captions
    assert evaluate(run, model_file=edited, allow_edited=True).captions == expected
    data = run.parent / "features", run.parent / "captions.jsonl"
    child = train_tiny(*data, tmp_path / "child", edited, options={"init": run}, xe__epochs=0).run
    assert evaluate(child, model_file=edited).captions


def test_an_installed_model_needs_no_file_until_it_is_removed(install, tmp_path):
    site = install("theirs")
    assert "theirs" in model_names()
    assert load_recipe("theirs", "paper").settings.xe.epochs == 10
    run = make_run(tmp_path, "theirs", xe__epochs=1)
    assert evaluate(run).captions
    origin = RunFolder(run).stored.origin
    assert (origin["entry_point"], origin["package"], origin["version"]) == (
        "theirs",
        "theirs",
        "2.5",
    )
    sys.path.remove(str(site))
    with pytest.raises(CaptionerError, match="came from the package theirs"):
        Run(run)
    assert evaluate(run, model_file=site / "their_module.py").captions


def test_installing_a_model_opens_the_runs_of_its_file(trained, install):
    install("mine")
    assert evaluate(trained[0]).captions


def test_an_outside_model_never_stands_in_for_ours(install, tmp_path):
    install("att2in", SOURCE + LEAVES_A_MARK)
    ours = make_run(tmp_path, "att2in", xe__epochs=1)
    assert not Run(ours).record.origin and not list(tmp_path.rglob("*.ran"))
    data = tmp_path / "features", tmp_path / "captions.jsonl"
    with pytest.raises(CaptionerError, match="was att2in, not an outside att2in"):
        train_tiny(*data, ours, write_model(tmp_path, name="att2in"))


def test_a_recipe_may_stand_alone_or_be_left_out(tmp_path):
    (recipe := tmp_path / "wide.toml").write_text('extends = "lbpf"\n[paper.model]\nwidth = 2000')
    wide = load_recipe(recipe, "paper")
    assert (wide.architecture, wide.origin) == ("updown", {})
    assert (wide.settings.model.width, wide.settings.model.look_back) == (2000, True)
    assert Run(make_run(tmp_path, recipe, xe__epochs=1)).record.model == "wide"
    (tmp_path / "bare.py").write_text(SOURCE)
    assert load_recipe(tmp_path / "bare.py", "small").settings.xe.epochs == 5


@pytest.mark.parametrize(
    ("name", "source", "recipe", "message"),
    [
        ("mine.py", "x = 1\ny = 1 / 0", "", r"mine\.py, line 2: ZeroDivisionError"),
        ("mine.py", SOURCE + "\ndel Model", "", "must define `Model`, a subclass of CaptionModel"),
        ("mine.py", SOURCE, "[xe]\nepochs = 1", r"mine\.toml: xe\.epochs must stand under \[all\]"),
        ("mine.py", SOURCE, "[all.xe]\nepoch = 1", r"mine\.toml: unknown setting 'xe\.epoch'"),
        ("mine.py", SOURCE, 'extends = "lbfp"', "extends 'lbfp'; choose from aoanet"),
        ("mine.toml", SOURCE, 'architecture = "mine.py"', "give --model that file"),
        ("absent.py", "", "", "no such file"),
    ],
    ids=range(7),
)
def test_a_faulty_file_gets_one_line(tmp_path, name, source, recipe, message):
    write_model(tmp_path, source, recipe)
    with pytest.raises(CaptionerError, match=message):
        load_recipe(tmp_path / name, "small")


def test_tied_weights_and_unsaved_buffers_survive_saving(tmp_path):
    extra = """
        self.output.weight = self.embedding.table.weight
        self.register_buffer("ramp", torch.arange(3.0), persistent=False)
        self.register_buffer("count", torch.tensor(2**40 + 1))

    def prepare("""
    file = write_model(tmp_path, SOURCE.replace("\n\n    def prepare(", extra))
    [decoder] = Run(make_run(tmp_path, file), model_file=file).load_model("xe").decoders
    assert decoder.output.weight is decoder.embedding.table.weight
    assert (decoder.ramp.tolist(), decoder.count.item()) == ([0, 1, 2], 2**40 + 1)


def test_a_layer_of_ones_own_is_served_by_an_override_or_reported(tmp_path, caplog):
    plain = SOURCE.replace("WordScores(", "nn.Linear(")
    plain = plain.replace("WordEmbedding(sizes,", "nn.Embedding(sizes.vocabulary,")
    (glove := tmp_path / "glove.txt").write_text("a 1 2\ndog 3 4\n")
    with pytest.raises(SettingsError, match="--glove: mine has no WordEmbedding"):
        make_run(tmp_path, write_model(tmp_path, plain), options={"glove": glove}, data__max_lost=1)
    assert "xe.word_prior does nothing" in caplog.text

    override = """
    def set_word_prior(self, log_frequencies):
        self.decoders[0].output.bias.data.copy_(log_frequencies)
        return True

    def encode("""
    file = write_model(tmp_path, plain.replace("\n    def encode(", override))
    run = make_run(tmp_path / "served", file, xe__epochs=1, xe__learning_rate=1e-9)
    bias = Run(run, model_file=file).load_model("xe").decoders[0].output.bias
    torch.testing.assert_close(bias.exp().sum(), torch.tensor(1.0))


def test_sizes_may_be_given_by_width_alone(tmp_path):
    model = load_recipe(write_model(tmp_path), "small").new_model(
        Sizes(5, {"grid": ViewInfo(7, "float32", {})})
    )
    assert model.projection.in_features == 7


@pytest.mark.parametrize("recipe", ["updown", "lbpf"])
def test_the_manuals_change_to_up_downs_decoder_needs_nothing_private(recipe, tmp_path):
    [source] = re.findall(r"```python\n([^`]*UpDownDecoder[^`]*)```", MANUAL)
    assert not re.search(r"\b_[A-Za-z]", source)
    file = write_model(tmp_path, source, f'extends = "{recipe}"')
    check_model(file, settings={"model.width": 16})  # which fails if its gate does not learn
    model = load_recipe(file, "small").new_model(Sizes(5, {"grid": ViewInfo(7, "float32", {})}))
    assert "decoders.0.gate.weight" in model.state_dict()
    assert model.decoders[0].predicts_ahead == (recipe == "lbpf")
