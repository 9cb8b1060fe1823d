"""What was released still holds. Additions are free; no pin is edited to make a change pass."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import observations as observe, surface

EXPECTED = {
    path.stem: json.loads(path.read_text()) for path in (observe.HERE / "expected").glob("*.json")
}
ROUNDING = 1e-4


@pytest.fixture(autouse=True)
def in_a_copy_of_the_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(observe.HERE / "fixtures", tmp_path / "release"))


def close_to(expected, tolerance=ROUNDING):
    """Equal to the JSON value, bar the rounding of its floats."""
    if isinstance(expected, dict):
        return {key: close_to(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close_to(value, tolerance) for value in expected]
    if isinstance(expected, float):
        return pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    return expected


def test_public_names_and_their_signatures():
    names = EXPECTED["names"].items()
    assert [b for name, was in names for b in surface.breaks(name, was, surface.find(name))] == []


def test_commands_and_their_options():
    assert list(surface.command_breaks(EXPECTED["commands"], surface.commands())) == []


def test_train_defaults_to_bitmulv_at_the_papers_size():
    settings = EXPECTED["curves"]["bitmulv-paper"]["options"]["settings"] | {"xe.epochs": 1}
    options = " ".join(f"--set {key}={str(value).lower()}" for key, value in settings.items())
    shutil.rmtree("runs")
    Path("imported").rename("features")
    observe.run_json(f"train --captions captions.jsonl --device cpu {options}")
    summary = observe.run_json("inspect runs/bitmulv")
    assert (summary["model"], summary["size"]) == ("bitmulv", "paper")


def test_json_keys():
    now = observe.json_keys()
    lost = {name: set(keys) - set(now[name]) for name, keys in EXPECTED["json_keys"].items()}
    assert {name: keys for name, keys in lost.items() if keys} == {}


def test_routes():
    assert set(EXPECTED["others"]["routes"]) - set(observe.routes()) == set()


@pytest.mark.parametrize("store", EXPECTED["stores"])
def test_a_store_opens_whole(store):
    assert observe.records(store) == close_to(EXPECTED["stores"][store]["records"], 1e-9)
    assert observe.run_json(f"verify {store}")["damage"] == {}


@pytest.mark.parametrize(
    "store",
    ["extracted", *(pytest.param(s, marks=pytest.mark.slow) for s in ("detr", "visual-genome"))],
)
def test_a_store_can_be_added_to(store):
    was = EXPECTED["stores"][store]
    assert observe.extend(store, *was["extend"]) == close_to(was["extended"], 1e-3)  # float16


def test_importing_again_changes_nothing():
    options = " ".join(f"--set {k}={v}" for k, v in EXPECTED["others"]["import_settings"].items())
    result = observe.run_json(f"import published.h5 --out imported {options}")
    assert (result["imported"], result["unchanged"]) == (0, 72)  # 36 images, two views


def test_a_frequencies_file_gives_the_same_scores():
    expected = EXPECTED["others"]["stored_frequency_scores"]
    assert observe.stored_frequency_scores() == close_to(expected, 1e-9)


def test_a_run_captions_pictures_as_it_did():
    assert observe.captions("runs/photos") == close_to(EXPECTED["others"]["captions"], 2e-3)


@pytest.mark.parametrize("run", EXPECTED["runs"])
def test_a_stopped_run_evaluates_and_resumes_as_it_did(run):
    was = EXPECTED["runs"][run]
    assert observe.evaluation(f"runs/{run}") == close_to(was["evaluation"], 1e-9)
    assert observe.train(f"runs/{run}", was["options"]) == close_to(was["next_losses"])


@pytest.mark.parametrize("recipe", EXPECTED["curves"])
def test_settings_keys_first_ten_losses_and_weight_names(recipe):
    was = EXPECTED["curves"][recipe]
    assert observe.train("run", was["options"]) == close_to(was["losses"])
    shapes = observe.weight_shapes("run")
    assert {key: shapes.get(key) for key in was["weights"]} == was["weights"]


@pytest.mark.slow
def test_the_manuals_model_works_when_dropped_into_the_package():
    options, expected = EXPECTED["others"]["manuals_model"]
    assert observe.with_the_manuals_model(options) == close_to(expected)
