"""`run.json`, in each of its versions."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from captioner.data.caption_files import Columns
from captioner.models import architecture
from captioner.recipes import TrainSettings, load_recipe, settings as declared
from captioner.runs import Run, RunFolder
from captioner.runs.folder import FOLDERS
from captioner.runs.record import RUN, read_record
from extract.base.errors import CaptionerError
from extract.base.settings import flatten, with_changes
from tests.support.models import FROM_SCRATCH
from tests.support.tiny import make_run

ROOT = Path(__file__).parents[3]
ARCHITECTURES = sorted({load_recipe(name, "paper").architecture for name in FROM_SCRATCH})


@pytest.fixture
def old(tmp_path):
    """A run of version 1."""
    return shutil.copytree(
        FOLDERS["starter"], tmp_path / "old", ignore=shutil.ignore_patterns("_*")
    )


def default_settings(name):
    return TrainSettings(model=architecture(name).Settings())


def edit(run, change):
    data = json.loads((run / "run.json").read_text())
    change(data)
    (run / "run.json").write_text(json.dumps(data))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_steps_give_every_setting_a_value(name):
    """If this fails, add a step for your setting to captioner/runs/versions.py."""
    bare = {"views": {}, "architecture": name, "settings": {}}
    today, implied = default_settings(name), RUN.upgraded(bare, 1, Path())["settings"]
    assert flatten(implied).keys() == flatten(today).keys()
    with_changes(today, implied)  # each is still a value that the setting takes


def test_a_missing_setting_keeps_its_meaning_when_the_default_changes(old, monkeypatch):
    edit(old, lambda data: [data["settings"]["decode"].pop("beam"), data["settings"].pop("seed")])
    monkeypatch.setitem(declared.DecodeSettings.__init__.__kwdefaults__, "beam", 9)
    assert default_settings("bitmulv").decode.beam == 9
    assert (Run(old).settings.decode.beam, Run(old).settings.seed) == (3, 0)
    assert Run(old).settings.model.width == 128


def test_version_1_is_rewritten_as_the_latest_with_the_same_meaning(old):
    before = read_record(old)
    assert (before.version, before.origin, before.columns) == (1, {}, Columns())
    assert before.views["grid"].shape == (7, 7)
    before.write(old)
    after = read_record(old)
    assert after == replace(before, version=RUN.version)
    assert not after.keeps_currency
    assert (after.views["grid"].kind, after.views["grid"].shape) == ("grid", (7, 7))


def test_a_new_run_names_its_command_and_release(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["captioner", "train", "--size", "small"])
    data = json.loads((make_run(tmp_path, "att2in", xe__epochs=1) / "run.json").read_text())
    assert (data["version"], data["command"]) == (RUN.version, sys.argv)
    assert data["package_version"] == metadata.version("captioner")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 99, "settings": None}, "version 99 is from a later release"),
        ({"version": 0}, "damaged"),
        ({"version": 2}, "damaged.*origin"),
        ({"format": "other"}, "not a captioner-run file"),
        ({"tuned": {"xe": 1}}, "tuned is of the wrong type"),
        ({"model": ["a"]}, "model is of the wrong type"),
        ({"settings": {"xe": 1}}, "damaged|unknown setting"),
        ({"settings": {"xe": {"epoch": 1}}}, "unknown setting 'xe.epoch'"),
        ({"tokenizer_version": 2}, "tokenizer 2, and this release has 1"),
        ({"tokenizer_version": 0}, "tokenizer 0, and this release has 1"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused_by_name(old, changes, message):
    edit(old, lambda data: data.update(changes))
    with pytest.raises(CaptionerError, match=rf"run\.json: .*({message})"):
        Run(old)


@pytest.mark.parametrize("text", ["{", "{}", "[1]"])
@pytest.mark.parametrize("name", ["vocabulary.json", "frequencies.json"])
def test_damaged_words_are_refused_by_name(old, name, text):
    (old / name).write_text(text)
    with pytest.raises(CaptionerError, match=f"{name}: damaged"):
        RunFolder(old).cider.score([1], [[1]])


def test_a_folder_is_described_without_torch():
    script = (
        "import sys; from captioner.runs import RunFolder; "
        "print(*RunFolder('starter').describe()['stages'], 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split() == ["scst", "False"], done.stderr


def test_only_the_packages_own_run_is_bundled(old):
    assert [RunFolder(path).bundled for path in ("starter", FOLDERS["starter"], old)] == [
        True,
        True,
        False,
    ]
    with pytest.raises(AttributeError):
        RunFolder(old).bundled = True
