"""The names, keywords, commands and options that a release's manual shows are all still there."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

import captioner
from extract.store import StoreWriter, ViewInfo, ViewRecord
from tests.released import observations as observe, surface

RELEASES = sorted(path.parent.name for path in observe.HERE.glob("*/surface.json"))


def surface_of(release):
    return json.loads((observe.HERE / release / "surface.json").read_text())


@pytest.mark.parametrize("release", RELEASES)
def test_names_and_their_keywords(release):
    names = surface_of(release)["names"]
    if not importlib.util.find_spec("fastapi"):
        names = {name: was for name, was in names.items() if "pipelines.server" not in name}
    assert [found for name, was in names.items() for found in surface.breaks(name, was)] == []


@pytest.mark.parametrize("release", RELEASES)
def test_commands_and_their_options(release):
    assert [*surface.command_breaks(surface_of(release)["commands"], surface.commands())] == []


def test_errors_have_their_documented_parents():
    assert issubclass(captioner.SettingsError, captioner.CaptionerError)
    assert issubclass(captioner.ImageError, captioner.ExtractError)
    assert issubclass(captioner.CaptionerError, captioner.Error)
    assert issubclass(captioner.ExtractError, captioner.Error)
    assert issubclass(captioner.ModelCheckError, AssertionError)


@pytest.fixture
def fixtures(tmp_path, monkeypatch):
    observe.enter_copy("43e17a9", tmp_path / "release", monkeypatch.chdir)


def test_fields_of_what_has_no_public_class(fixtures):
    """And those that only an instance has."""
    run = captioner.RunFolder("runs/updown")
    assert run.choose_stage() in run.stages() and "dog" in run.vocabulary.words
    assert {entry["kind"] for entry in run.log()} == {"train", "val"}

    image = captioner.read_captions("captions.jsonl").images[0]
    assert (image.name, image.split, [*image.captions]) == ("000.jpg", "train", ["a red dog runs"])

    record = captioner.FeatureStore("features")["000.jpg"]
    assert (record.grid.shape, record.regions.shape, record.boxes.shape) == ((6, 8), (2, 8), (2, 4))

    baseline, other = captioner.compare(
        ["results.json"] * 2, captions="captions.jsonl", split="test"
    )
    assert baseline.scores["CIDEr"].low >= 0 and other.differences["CIDEr"].within_noise

    with pytest.raises(captioner.ImageError) as raised:
        captioner.Captioner.load("bundles/torch", device="cpu").caption("captions.jsonl")
    assert raised.value.name == "captions.jsonl" and raised.value.cause in str(raised.value)

    Path("glimpse.py").write_text(
        Path("glimpse.py")
        .read_text()
        .replace("self.cell =", "self.spare = nn.Linear(1, 1); self.cell =")
    )
    with pytest.raises(captioner.ModelCheckError) as raised:
        captioner.check_model("glimpse.py", settings={"model.width": 8})
    assert [*raised.value.failures] == ["every_parameter_learns"]


def test_the_manuals_extractor_passes_its_check(fixtures):
    captioner.check_extractor("colours.py")


def test_the_manuals_store_writer(tmp_path):
    vectors = np.ones((4, 8))
    with StoreWriter(tmp_path / "features") as store:
        store.ensure_view("objects", ViewInfo(8, "float32", {}, kind="regions"))
        store.ensure_view("scene", ViewInfo(8, "float32", {}, kind="grid", shape=(2, 2), pooled=2))
        region = ViewRecord("a.jpg", vectors, boxes=np.eye(4), width=100, height=80)
        store.add_shard("objects", [region])
        store.add_shard("scene", [ViewRecord("a.jpg", vectors, pooled=np.array([1, 2]))])
    views = captioner.FeatureStore(tmp_path / "features")["a.jpg"].views
    assert (views["objects"].boxes == np.eye(4)).all() and views["scene"].pooled.tolist() == [1, 2]
