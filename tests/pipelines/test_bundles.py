"""`bundle`: a run with its extractor, for torch or for ONNX Runtime."""

import json
import os
import re
import shutil
import subprocess
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

import captioner
from captioner import Captioner, SettingsError, extract_features, write_bundle
from extract.base.errors import ExtractError
from pipelines.captioning.engines.on_onnx import Session
from tests.extract.test_backbones import saved
from tests.support.commands import error_of, run_command
from tests.support.models import FROM_SCRATCH
from tests.support.pretrained import save_pretrained
from tests.support.tiny import make_image_run, make_images, train_tiny

HEAVY = ("torch", "ray", "transformers", "timm")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A store of two views, from a tiny SigLIP's folder and from timm; and its captions."""
    folder = tmp_path_factory.mktemp("bundles")
    make_image_run(folder)
    saved("siglip", folder / "siglip")
    settings = {"siglip.backbone": str(folder / "siglip"), "siglip.side": 2}
    options = {"views": "siglip", "settings": settings, "workers": 0, "device": "cpu"}
    extract_features(folder / "images", folder / "features", **options)
    return folder / "features", folder / "captions.jsonl"


@pytest.fixture(scope="module")
def run(data):
    views = "siglip,siglip:pooled"
    return train_tiny(*data, data[0].parent / "both", model__views=views, xe__epochs=6).run


@pytest.fixture(scope="module")
def exported(run):
    return write_bundle(run, run.parent / "exported", format="onnx").path


def assert_same_captions(run, bundle, photos, settings=None, **options):
    models = [
        Captioner.load(path, device="cpu", settings=settings, **more)
        for path, more in ((run, options), (bundle, {}))
    ]
    [attention] = {model.engine.has_attention for model in models}
    theirs, ours = ([*model.caption_all(photos, attention=attention)] for model in models)
    for expected, found in zip(theirs, ours, strict=True):
        assert [c.text for c in found.candidates] == [c.text for c in expected.candidates]
        for name in ("logprob", "score", "confidence", "probabilities"):
            assert getattr(found, name) == pytest.approx(getattr(expected, name), abs=5e-3), name
        if attention:
            looked, same = found.attention, expected.attention
            np.testing.assert_allclose(looked.weights, same.weights, atol=5e-3)
            np.testing.assert_array_equal(looked.boxes, same.boxes)


def test_a_bundle_moves_and_needs_nothing_that_it_was_made_from(data, tmp_path):
    backbone = shutil.copytree(data[0].parent / "siglip", tmp_path / "backbone")
    run = train_tiny(*data, tmp_path / "run", model__views="siglip,grid").run
    photos, settings = make_images(tmp_path / "photos", 2), {"decode.beam": 2}
    expected = [*Captioner.load(run, device="cpu", settings=settings).caption_all(photos)]
    line = "--run", run, "--set=decode.beam=2", f"--set=siglip.backbone={backbone}"
    run_command("bundle", *line, "--out", tmp_path / "made")
    assert "already exists" in error_of("bundle", *line, "--out", tmp_path / "made", status=2)
    for folder in (backbone, run):
        shutil.rmtree(folder)
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    original = (data[0].parent / "siglip").rename(tmp_path / "hidden")
    try:
        assert [*Captioner.load(moved, device="cpu").caption_all(photos)] == expected
    finally:
        original.rename(data[0].parent / "siglip")
    assert not [*moved.glob("*.state.*")]
    assert (
        str(tmp_path.parent)
        not in (moved / "run.json").read_text() + (moved / "bundle.json").read_text()
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"settings": {"siglip.extractor": "evil.py"}}, "siglip.extractor would run code"),
        ({"version": 99}, "later release"),
        ({"files": 3}, "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(run, tmp_path, change, cause):
    path = write_bundle(run, tmp_path / "made").path / "bundle.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in error_of("caption", run.parent / "images", "--run", path.parent)


def test_a_bundle_knows_the_images_that_its_run_has_seen_but_not_their_names(data, run, tmp_path):
    bundle = write_bundle(run, tmp_path / "made").path
    assert ".png" not in (bundle / "images.json").read_text()
    leaky = tmp_path / "leaky.jsonl"
    leaky.write_text(data[1].read_text().replace('"train"', '"test"'))
    line = "--run", bundle, "--features", data[0], "--captions", leaky, "--split=test"
    assert "--allow-seen" in error_of("evaluate", *line)


@pytest.mark.parametrize("kind", ["torch", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_file_that_is_partly_zeros_or_missing_is_named(run, kind, tmp_path, request):
    if kind == "onnx":
        bundle = shutil.copytree(request.getfixturevalue("exported"), tmp_path / "made")
    else:
        bundle = write_bundle(run, tmp_path / "made").path
    for path in [*bundle.glob("*.data"), *bundle.glob("extractors/*/*.safetensors")]:
        sound = path.read_bytes()
        for damage in (lambda p=path, s=sound: p.write_bytes(s[:-512] + bytes(512)), path.unlink):
            damage()
            refusal = error_of("caption", run.parent / "images", "--run", bundle)
            assert f"{path.name}: damaged or missing" in refusal
        path.write_bytes(sound)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs a CPU mask")
def test_onnx_runtime_takes_only_the_cores_that_the_process_may_use(monkeypatch, tmp_path):
    threads = []
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 5, 7})
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)

    def session(path, options, providers):
        threads.append(options.intra_op_num_threads)
        return MagicMock()

    monkeypatch.setattr("onnxruntime.InferenceSession", session)
    Session(tmp_path)
    assert threads == [3]


@pytest.mark.slow
def test_onnx_gives_torchs_captions_whatever_the_decoding(run, exported):
    photos = sorted((run.parent / "images").iterdir())[:4]
    for settings in (
        {},
        {"decode.beam": 5, "decode.ranking": "consensus"},
        {"decode.method": "greedy", "decode.direction": "backward", "decode.ranking": "total"},
    ):
        assert_same_captions(run, exported, photos, settings)
    for refused in ({"decode.lookahead": 1}, {"siglip.size": 64}, {"precision": "int8"}):
        with pytest.raises(SettingsError, match="was fixed when it was exported"):
            Captioner.load(exported, settings=refused)
    here = str(run.parent.parent).encode(), sys.prefix.encode()
    assert not [p for p in exported.iterdir() for text in here if text in p.read_bytes()]


@pytest.mark.slow
def test_an_onnx_bundle_is_scored_on_the_stores_pictures(run, exported):
    ours, theirs = captioner.compare([run, exported], device="cpu", samples=100)
    assert theirs.scores == ours.scores and theirs.record["seen"] == ours.record["seen"]


@pytest.mark.slow
def test_a_prompt_passes_by_an_onnx_bundle_that_is_compared_too(run, exported, tmp_path):
    other, options = f"hf:{save_pretrained('chat', tmp_path)}", {"prompt": "a", "device": "cpu"}
    *_, theirs = captioner.compare([run, exported, other], samples=100, **options)
    assert theirs.record["made_by"]["--prompt"] == "a"
    with pytest.raises(SettingsError, match="take no --prompt"):
        captioner.compare([run, exported], **options)


@pytest.mark.slow
def test_a_study_scores_an_onnx_bundle_again_when_it_has_changed(data, exported, tmp_path):
    manifest = shutil.copytree(exported, tmp_path / "bundle") / "bundle.json"
    (plan := tmp_path / "plan.toml").write_text("rows.onnx.run = 'bundle'")
    options = {"inputs": {"features": data[0], "captions": data[1]}, "jobs": 1, "device": "cpu"}
    [before] = captioner.run_study(plan, tmp_path / "out", **options).rows
    manifest.write_text(re.sub(r'"max_words": \d+', '"max_words": 1', manifest.read_text()))
    [after] = captioner.run_study(plan, tmp_path / "out", **options).rows
    assert after["words"] == 1 < before["words"]


@pytest.mark.slow
def test_an_int8_bundle_is_close_and_as_readable_as_any_new_file(data, run, exported, tmp_path):
    images, features = run.parent / "images", tmp_path / "features"
    backbone = {"grid.backbone": "test_vit", "grid.weights": "random", "grid.size": 160}
    extract_features(images, features, views="grid", settings=backbone, workers=0, device="cpu")
    wide = train_tiny(features, data[1], tmp_path / "run", model__views="grid").run
    int8 = write_bundle(wide, tmp_path / "int8", format="onnx", int8=True).path
    photo = min(images.iterdir())
    exact, rounded = (Captioner.load(path, device="cpu").caption(photo) for path in (wide, int8))
    assert rounded.logprob == pytest.approx(exact.logprob, abs=0.1)
    assert b"MatMulInteger" in (int8 / "backbone.grid.onnx").read_bytes()
    with pytest.raises(ExtractError, match="int8 is for transformer backbones"):
        write_bundle(run.parent / "run", tmp_path / "convolutional", format="onnx", int8=True)
    (plain := tmp_path / "plain").touch()
    assert {p.stat().st_mode for p in (*int8.iterdir(), *exported.iterdir())} == {
        plain.stat().st_mode
    }


@pytest.mark.slow
def test_an_onnx_bundle_captions_and_serves_without_the_heavy_libraries(run, exported, tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys({HEAVY}))  # so that importing one fails
from captioner import Captioner
from pipelines.commands import main
from pipelines.server import create_app
create_app(Captioner.load(sys.argv[1]))
main(["caption", "--run", *sys.argv[1:]])
"""
    line = [
        exported,
        run.parent / "images",
        "--out",
        tmp_path / "out.csv",
        "--attention",
        tmp_path / "figures",
    ]
    done = subprocess.run([sys.executable, "-c", program, *line], capture_output=True, text=True)
    assert "12 captioned" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("model", sorted(set(FROM_SCRATCH) - {"bitmulv", "lb", "pf", "att2in"}))
def test_every_architecture_exports(data, tmp_path, model):
    views = "siglip,grid" if model == "rfnet" else "siglip"
    run = train_tiny(*data, tmp_path / "run", model, model__views=views).run
    bundle = write_bundle(run, tmp_path / "bundle", format="onnx").path
    assert_same_captions(run, bundle, make_images(tmp_path / "photos", 2))
