"""The first release, with stores and runs of version 1. Its `expected` has a form of its own."""

import json
import shutil
from pathlib import Path

import pytest

import captioner
from tests.released import observations as observe
from tests.released.observations import close_to

EXPECTED = {
    path.stem: json.loads(path.read_text()) for path in observe.HERE.glob("c25822f/expected/*.json")
}
ROUNDING = 1e-4


@pytest.fixture(autouse=True)
def in_a_copy_of_the_fixtures(tmp_path, monkeypatch):
    observe.enter_copy("c25822f", tmp_path / "release", monkeypatch.chdir)


def records(store):
    found = {}
    for key, record in captioner.FeatureStore(store).items():
        found[key] = {"width": record.width, "height": record.height}
        for name in ("grid", "regions", "boxes", "scores", "class_ids"):
            if (array := getattr(record, name)) is not None:
                found[key][name] = observe.summary(array)
    return found


def losses(run, options):
    """Of the steps that starting or resuming the run makes."""
    figures = observe.training(run, "imported", **options)
    return [*figures.get("xe train loss", []), *figures.get("scst train loss", [])]


def test_train_defaults_to_bitmulv_at_the_papers_size():
    settings = EXPECTED["curves"]["bitmulv-paper"]["options"]["settings"] | {"xe.epochs": 1}
    options = " ".join(f"--set {key}={str(value).lower()}" for key, value in settings.items())
    shutil.rmtree("runs")
    Path("imported").rename("features")
    observe.result_of(f"train --captions captions.jsonl --device cpu {options}")
    summary = observe.result_of("inspect runs/bitmulv")
    assert (summary["model"], summary["size"]) == ("bitmulv", "paper")


@pytest.mark.parametrize("store", EXPECTED["stores"])
def test_a_store_opens_whole(store):
    assert records(store) == close_to(EXPECTED["stores"][store]["records"], 1e-9)
    assert observe.result_of(f"verify {store}")["damage"] == {}


@pytest.mark.parametrize(
    "store",
    ["extracted", *(pytest.param(s, marks=pytest.mark.slow) for s in ("detr", "visual-genome"))],
)
def test_a_store_can_be_added_to(store):
    was = EXPECTED["stores"][store]
    result = observe.extractions(store, *was["extend"])
    found = {key: result[key] for key in ("extracted", "unchanged")} | {"records": records(store)}
    assert found == close_to(was["extended"], 1e-3)  # float16


def test_importing_again_changes_nothing():
    options = " ".join(f"--set {k}={v}" for k, v in EXPECTED["others"]["import_settings"].items())
    result = observe.result_of(f"import published.h5 --out imported {options}")
    assert (result["imported"], result["unchanged"]) == (0, 72)  # 36 images, two views


def test_a_frequencies_file_gives_the_same_scores():
    found = observe.scores(
        "released-results.json --captions captions.jsonl --split test"
        " --frequencies frequencies.json"
    )
    assert found == close_to(EXPECTED["others"]["stored_frequency_scores"], 1e-9)


def test_a_run_captions_pictures_as_it_did():
    model = captioner.Captioner.load("runs/photos", device="cpu")
    for name, was in EXPECTED["others"]["captions"].items():
        caption = model.caption(name, attention=True)
        assert {
            "text": caption.text,
            "candidates": [[c.direction, c.text, c.logprob] for c in caption.candidates],
            "first_word_attention": caption.attention.weights[0, :7].tolist(),
        } == close_to(was, 2e-3)


@pytest.mark.parametrize("run", EXPECTED["runs"])
def test_a_stopped_run_evaluates_and_resumes_as_it_did(run):
    was = EXPECTED["runs"][run]
    assert observe.evaluations(f"runs/{run}") == close_to(was["evaluation"], 1e-9)
    assert losses(f"runs/{run}", was["options"]) == close_to(was["next_losses"], ROUNDING)


@pytest.mark.slow  # Later releases pin the same models.
@pytest.mark.parametrize("recipe", EXPECTED["curves"])
def test_settings_keys_first_ten_losses_and_weight_names(recipe):
    was = EXPECTED["curves"][recipe]
    assert losses("run", was["options"]) == close_to(was["losses"], ROUNDING)
    shapes = observe.weight_shapes("run")
    assert {key: shapes.get(key) for key in was["weights"]} == was["weights"]


def test_the_manuals_model_trains_as_it_did():
    options, expected = EXPECTED["others"]["manuals_model"]
    found = losses("run", options | {"model": "mine.py"})
    assert [found, observe.evaluations("run", model_file="mine.py")] == close_to(expected, ROUNDING)
