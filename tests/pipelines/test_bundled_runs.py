"""The bundled runs."""

import filecmp
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from captioner import Captioner, extract_features, train, write_bundle
from captioner.data.features import stack_features
from captioner.evaluation.predictor import Predictor
from captioner.runs import Run
from captioner.runs.folder import FOLDERS
from captioner.runs.tensors import read_tensors
from pipelines.captioning.captioner import chosen_runs
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_images, make_run


@pytest.mark.parametrize(("name", "most"), [("starter", 15e6), ("everyday", 40e6)])
def test_each_is_small_in_half_precision_and_names_no_machine(name, most):
    folder = Run(name).path
    assert sum(path.stat().st_size for path in folder.glob("*.*")) < most
    [weights] = folder.glob("*.safetensors")
    assert {tensor.dtype for tensor in read_tensors(weights)[0].values()} == {torch.float16}
    assert '"/' not in (folder / "run.json").read_text()


def test_the_default_is_everyday():
    assert chosen_runs(None) == [Run("everyday").path]


def test_a_setting_does_not_choose_the_model(tmp_path):
    (tmp_path / "a.png").touch()
    refusal = error_of("caption", tmp_path / "a.png", "--set=grid.size=256", status=2)
    assert "grid.size: everyday reads only siglip" in refusal


def test_starter_writes_a_sentence_from_features():
    predictor = Predictor.load("starter", device="cpu")
    grid = np.random.default_rng(0).random((49, 2048), np.float32)
    [[best, *_]] = predictor(stack_features({"grid": [grid], "regions": [grid[:10]]}))
    assert len(predictor.text(best).split()) > 3


def test_a_run_of_that_name_in_the_current_folder_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("starter").mkdir()
    assert Run("starter").path == FOLDERS["starter"]
    assert json.loads(run_command("inspect", "starter", "--json").stdout)["model"] == "bitmulv"
    make_run(tmp_path, "updown").replace("starter")
    assert Run("starter").record.model == "updown"


def test_one_is_never_written_to_and_says_what_it_lacks():
    assert "comes without its features; pass --features" in error_of("evaluate", "--run", "starter")
    sweep = "sweep", "--run", "starter", "decode.beam=1,2", "--save"
    assert "not changed in place" in error_of(*sweep, status=2)


@pytest.mark.parametrize(
    ("run", "bfloat16", "limit", "settings", "expected"),
    [
        ("everyday", True, 127, {}, "bfloat16"),
        ("everyday", False, 63, {}, "int8"),
        ("everyday", False, 0, {}, "float32"),
        ("everyday", True, 127, {"precision": "float32"}, "float32"),
        ("starter", True, 127, {}, "float32"),
    ],
)
def test_a_run_from_rounded_features_takes_the_fastest_precision(
    monkeypatch, run, bfloat16, limit, settings, expected
):
    def resolve(views, changes, **_):
        raise LookupError(changes.get("precision", "float32"))  # before anything is downloaded

    monkeypatch.setattr("extract.kernels.torch_private.has_bfloat16", lambda: bfloat16)
    monkeypatch.setattr("extract.kernels.torch_private.int8_weight_limit", lambda: limit)
    monkeypatch.setattr("extract.spec.ExtractorSpec.resolve", resolve)
    with pytest.raises(LookupError, match=f"^{expected}$"):
        Captioner.load(run, device="cpu", settings=settings)


@pytest.mark.slow
def test_the_first_caption_downloads_under_400_mb_and_a_bundle_holds_the_same(tmp_path):
    [photo], fresh = make_images(tmp_path / "photos", 1), {"HF_HOME": str(tmp_path / "hub")}
    own = {k: v for k, v in os.environ.items() if not k.endswith("HUB_CACHE")}
    command = [
        sys.executable,
        "-c",
        "from pipelines.commands import main; main()",
        "caption",
        photo,
    ]
    done = subprocess.run(command, env=own | fresh, check=True, capture_output=True, text=True)
    files = [path for path in (tmp_path / "hub").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 400e6

    bundle = write_bundle(None, tmp_path / "bundle").path
    [downloaded] = (tmp_path / "hub").rglob("model.safetensors")
    assert filecmp.cmp(downloaded, bundle / "extractors/siglip/model.safetensors", shallow=False)
    assert run_command("caption", photo, "--run", bundle).stdout == done.stdout


@pytest.mark.slow
def test_starter_knows_dogs_from_people(shared_data):
    """With the real extractors, on validation photographs."""
    folder = shared_data / "flickr8k"
    names = (folder / "Flickr_8k.devImages.txt").read_text().split()[:40]
    lines = (folder / "Flickr8k.token.txt").read_text().splitlines()
    truth = [any(line.startswith(n) and " dog" in line for line in lines) for n in names]
    photos = [folder / "images" / name for name in names]
    result = run_command("caption", *photos, "--run", "starter", "--json")
    assert "Using the starter model" in result.stderr
    said = {Path(row["image"]).name: "dog" in row["caption"] for row in json.loads(result.stdout)}
    assert 5 <= sum(truth) <= 30
    assert sum(said[name] == dog for name, dog in zip(names, truth, strict=True)) >= 36


@pytest.mark.slow
def test_everyday_is_fine_tuned_to_other_words_and_still_knows_its_own(shared_data, tmp_path):
    images = shared_data / "coco7k" / "images"
    giraffe, *others = images / "000000000025.jpg", *sorted(images.iterdir())[2:12]
    store = tmp_path / "features"
    extract_features(others, store, preset="modern", workers=0)
    rows = (json.dumps({"image": path.name, "caption": "a zyzzyva"}) for path in others)
    (captions := tmp_path / "captions.jsonl").write_text("\n".join(rows))
    settings = {"xe.epochs": 1, "scst.epochs": 0, "xe.learning_rate": 1e-6}
    run = train(store, captions, tmp_path / "run", init="everyday", settings=settings).run
    assert {" zyzzyva", " giraffe"} <= {*Run(run).vocabulary.words}
    assert "giraffe" in Captioner.load(run).caption(giraffe).text
