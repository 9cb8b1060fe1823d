"""What `evaluate` writes where, how it batches, and the scale that people read."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

import captioner
from captioner import evaluate, save_evaluation
from captioner.evaluation import predictor
from captioner.evaluation.evaluator import Evaluator
from captioner.evaluation.predictor import Predictor
from extract.store import StoreWriter, ViewInfo, ViewRecord
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_run, train_tiny


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("trained"), xe__epochs=4)


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "run")


def results_of(run, *options):
    return Path(
        json.loads(run_command("evaluate", "--run", run, "--json", *options).stdout)["results"]
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_validation_gave_what_evaluate_gives(trained):
    found = evaluate(trained)
    logged = captioner.describe(trained)["stages"]["xe"]["scores"]
    assert logged["CIDEr"] > 0
    assert logged == pytest.approx(
        {key: (found.scores.overall | found.record)[key] for key in logged}
    )


def test_other_data_or_settings_get_other_names(run, trained):
    own = results_of(run)
    assert own == run / "results" / "val-xe.json"
    before = contents(run)
    captions = trained.parent / "captions.jsonl"
    Path("edited.jsonl").write_text(captions.read_text().replace("runs", "sits"))
    sampled = ("--set", "method=sample")
    others = [
        ("--captions", "edited.jsonl"),
        ("--features", shutil.copytree(trained.parent / "features", "copy")),
        ("--set", "decode.beam=1"),
        sampled,
        (*sampled, "--set", "seed=1"),
        ("--run", run),
        ("--run", trained),
    ]
    names = [results_of(run, *options) for options in others]
    assert len({own, *names}) == len(others) + 1
    assert before.items() <= contents(run).items()
    assert results_of(run, "--set", "beam=1") == names[2]
    assert results_of(run, "--captions", shutil.copy(captions, "moved"), "--set", "beam=3") == own


def test_a_named_output_replaces_an_earlier_result(run):
    results_of(run, "--out", "out.json")
    results_of(run, "--out", "out.json", "--set", "beam=1")
    assert json.loads(Path("out.scores.json").read_text())["decode"]["beam"] == 1


@pytest.mark.parametrize("name", ["out.json", "out.scores.json", "each.json"])
def test_a_named_output_replaces_nothing_of_the_users(run, name, monkeypatch):
    options = "--out", "out.json", "--per-image", "each.json"
    results_of(run, *options)
    Path(name).write_text(Path(name).read_text() + " ")
    before = contents(Path())
    monkeypatch.delattr(Evaluator, "decode")  # The refusal comes first.
    error = error_of("evaluate", "--run", run, *options, status=2)
    assert error.startswith(f"Error: {name}: would be overwritten")
    assert contents(Path()) == before


def test_a_default_output_goes_beside_a_corrected_one(run):
    (first := results_of(run)).write_text("corrected")
    assert results_of(run) == results_of(run) == first.with_name("val-xe-2.json")
    assert first.read_text() == "corrected"


@pytest.mark.parametrize("function", [captioner.evaluate, captioner.compare])
def test_a_misspelt_keyword_is_an_error(run, function):
    with pytest.raises(TypeError, match="stages"):
        function([run], stages="xe")


@pytest.mark.parametrize("option", ["--out", "--per-image"])
def test_no_output_lands_on_a_run_a_store_or_an_input(run, trained, option, monkeypatch):
    evaluation, before = evaluate(run), contents(run) | contents(trained.parent)
    monkeypatch.delattr(Evaluator, "decode")  # The refusal comes first.
    data = [trained.parent / "captions.jsonl", trained.parent / "features" / "store.json"]
    for path in (run / "run.json", run / "xe.safetensors", trained / "images.json", *data):
        assert "another place" in error_of("evaluate", "--run", run, option, path, status=2)
        with pytest.raises(captioner.SettingsError):
            save_evaluation(evaluation, **{"path" if option == "--out" else "per_image": str(path)})
    assert contents(run) | contents(trained.parent) == before


def test_the_scores_file_is_guarded_too(run, trained):
    captions = shutil.copy(trained.parent / "captions.jsonl", "a.scores.json")
    command = ["evaluate", "--run", run, "--captions", captions, "--out", "a.json"]
    assert "a.scores.json: is an input" in error_of(*command, status=2)


def test_every_command_prints_scores_times_100(run):
    cider = evaluate(run).scores.overall["CIDEr"]
    results, captions = results_of(run), captioner.describe(run)["inputs"]["captions"]
    for command in (
        ["evaluate", "--run", run],
        ["sweep", "--run", run, "beam=3"],
        ["compare", run, "--split", "val", "--samples", 100],
        ["score", results, "--captions", captions],
        ["inspect", run],
    ):
        assert f"{100 * cider:.1f}" in run_command(*command).stdout.split(), command
        assert str(cider) in run_command(*command, "--json").stdout, command


def test_a_predictor_cannot_be_changed(trained):
    evaluator = Evaluator.open(trained, "val", settings={"seed": 7})
    assert (evaluator.settings.seed, evaluator.predictor.runs[0].settings.seed) == (7, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        evaluator.predictor.settings = None


@pytest.mark.parametrize(
    ("device", "settings", "images"),
    [
        ("cpu", {}, 50),
        ("cuda", {}, 250),
        ("cuda", {"beam": 20}, 50),
        ("cpu", {"beam": 1000}, 1),
        ("cuda", {"runtime.decode_batch_size": 50}, 50),
    ],
)
def test_batches_suit_the_device_and_the_beam(trained, monkeypatch, device, settings, images):
    evaluator = Evaluator.open(trained, "val", device="cpu", settings=settings)
    monkeypatch.setattr(Predictor, "device", torch.device(device))
    assert evaluator.batch_size == images


def test_running_out_of_memory_names_the_setting(run, monkeypatch):
    monkeypatch.setattr(predictor, "decode", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    message = error_of("evaluate", "--run", run, "--set", "decode.beam=1000")
    assert "out of memory; lower decode.beam (now 1000)" in message


def test_a_runs_own_file_keeps_its_columns(trained, tmp_path):
    rows = map(json.loads, (trained.parent / "captions.jsonl").read_text().splitlines())
    lines = [f"{row['image']},{row['caption']},ein hund,{row['split']}\n" for row in rows]
    (table := tmp_path / "table.csv").write_text("".join(["photo,en,de,split\n", *lines]))
    columns = {"image_column": "photo", "caption_column": "en"}
    run = train_tiny(trained.parent / "features", table, tmp_path / "run", options=columns).run
    assert evaluate(run).references == evaluate(trained).references
    german = evaluate(run, caption_column="de")
    assert set(german.references.values()) <= {("ein hund",), ("ein hund",) * 2}
    assert german.record["variant"]
    options = ["--image-column", "photo", "--caption-column", "de"]
    assert "  caption: de" in run_command("inspect", table, *options).stdout.splitlines()
    assert "no columns" in error_of("inspect", run, *options, status=2)


def test_inspect_refuses_a_run_of_a_later_release(run):
    assert captioner.describe(run)["seen"] == {"training": 24, "validation": 6, "unchecked": []}
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"version": 99}))
    assert "version 99 is from a later release" in error_of("inspect", run)


def test_inspect_shows_named_views(tmp_path):
    with StoreWriter(tmp_path) as writer:
        writer.ensure_view("siglip", ViewInfo(4, "float16", {}, kind="grid", shape=(2, 3)))
        writer.add_shard("siglip", [ViewRecord("a.jpg", torch.ones(6, 4).numpy())])
    lines = run_command("inspect", tmp_path).stdout.splitlines()
    assert {"  siglip:", "    kind: grid", "    shape: 2, 3"} <= set(lines)
    [entry] = captioner.list_contents(str(tmp_path))
    assert (entry["rows"], entry["regions"]) == ({"siglip": 6}, None)


def test_sweep_and_compare_take_an_outside_models_code(trained, tmp_path):
    (file := tmp_path / "mine.py").write_text("from captioner.models.updown import *\n")
    data = trained.parent / "features", trained.parent / "captions.jsonl"
    run = train_tiny(*data, tmp_path / "run", str(file), xe__epochs=1).run
    for command in (["sweep", "--run", run, "beam=2", "--save"], ["compare", trained, run]):
        assert "--model" in run_command(*command, status=1).stderr
        run_command(*command, "--model", file)
    summary = captioner.describe(run)
    assert summary["tuned"] == {"xe": {"beam": 2}}
    assert summary["origin"]["file"].endswith("mine.py")
