import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from captioner import Captioner, extract_features
from extract.base.errors import ExtractError
from extract.checks import check_extractor
from extract.store import FeatureStore
from tests.support.tiny import make_images, train_tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "colour_grid" / "colours.py"
HERE = {"workers": 0, "device": "cpu"}
RESULT = "Grid(cells.reshape(-1, 3) / np.float32(255))"


def edited(folder, old, new):
    assert old in EXAMPLE.read_text()
    (folder / "colours.py").write_text(EXAMPLE.read_text().replace(old, new))
    return folder / "colours.py"


@pytest.mark.parametrize(
    ("extractor", "settings"),
    [
        (EXAMPLE, {"side": 2}),
        ("backbone", {"backbone": "test_resnet", "weights": "random", "size": 64}),
        pytest.param("detector", {"detector": "detr", "min_size": 64}, marks=pytest.mark.slow),
        pytest.param(
            "detector",
            {"weights": "random", "min_size": 64, "max_size": 96, "proposals": 3, "min_boxes": 2},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ours_and_the_example_pass_the_checks(extractor, settings):
    assert check_extractor(extractor, settings) is None


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("width=3", "width=4", r"shape \[4, 3\], not \[4, 4\]"),
        ("width=3", "width=3, pooled=3", "a pooled vector"),
        ("np.float32(255)", "len(inputs)", "depends on its batch"),
        (RESULT, "Grid(np.ones((4, 3)))", "the same features"),
        (RESULT, "Grid(np.full((4, 3), np.nan))", "NaN"),
        ("in inputs]", "in inputs[1:]]", "2 results for 3 images"),
        ('{"side": settings.side}', "{}", "built again"),
        ('kind="grid"', 'kind="regions"', "not regions"),
        ("def build", "def make", "defines no build"),
    ],
)
def test_the_checks_catch_planted_faults(old, new, fault, tmp_path):
    with pytest.raises((AssertionError, ExtractError), match=fault):
        check_extractor(edited(tmp_path, old, new), {"side": 2})


def test_recorded_code_runs_only_when_it_is_named_again(tmp_path):
    code, ran = Path(shutil.copy(EXAMPLE, tmp_path)), tmp_path / "ran"
    paths, named = make_images(tmp_path / "images"), {"colours.extractor": code}
    store, captions = tmp_path / "store", tmp_path / "captions.csv"
    extract_features(paths, store, views="colours", settings=named | {"colours.side": 2}, **HERE)
    captions.write_text("image,caption\n" + "".join(f"{p.name},some noise\n" for p in paths))
    train_tiny(store, captions, tmp_path / "run", "updown", model__views="colours", xe__epochs=1)
    code.write_text(f"{code.read_text()}\nopen({str(ran)!r}, 'w').close()\n")

    refusal = r"made by .*colours\.py, .* --set colours\.extractor=FILE\.py"
    with pytest.raises(ExtractError, match=refusal):
        Captioner.load(tmp_path / "run", device="cpu")
    with pytest.raises(ExtractError, match=refusal):
        extract_features(paths, store, views="colours", **HERE)
    manifest = json.loads((store / "store.json").read_text())
    manifest["views"]["colours"]["provenance"]["extractor"] = str(code)
    shutil.copytree(store, tmp_path / "edited")
    (tmp_path / "edited" / "store.json").write_text(json.dumps(manifest))
    with pytest.raises(ExtractError, match=refusal):
        extract_features(paths, tmp_path / "edited", views="colours", **HERE)
    assert not ran.exists()

    version = hashlib.sha256(code.read_bytes()).hexdigest()[:12]
    changed = rf"has changed .* --set colours\.extractor_version={version}$"
    with pytest.raises(ExtractError, match=changed):
        extract_features(paths, store, views="colours", settings=named, **HERE)
    for settings in (named, named | {"colours.extractor_version": "another"}):
        with pytest.raises(ExtractError, match=changed):
            Captioner.load(tmp_path / "run", device="cpu", settings=settings)
    named["colours.extractor_version"] = version
    assert extract_features(paths, store, views="colours", settings=named, **HERE).extracted == 0
    captioner = Captioner.load(tmp_path / "run", device="cpu", settings=named)
    assert set() < set(captioner.caption(paths[0]).words) <= {"some", "noise"}
    assert ran.exists()


def test_an_installed_extractor_needs_no_naming(tmp_path, monkeypatch):
    paths, store = make_images(tmp_path / "images", 2), tmp_path / "store"
    extract_features(paths[0], store, views="c", settings={"c.extractor": EXAMPLE}, **HERE)
    installed = tmp_path / "site" / "colour_grid-1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: colour-grid\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[captioner.extractors]\ncolours = my_colours\n")
    shutil.copy(EXAMPLE, installed.parent / "my_colours.py")
    monkeypatch.syspath_prepend(installed.parent)
    assert extract_features(paths, store, views="c", **HERE).extracted == 1
    assert np.ptp(FeatureStore(store)["001.png"].views["c"].features) > 0
