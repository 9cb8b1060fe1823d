"""Raw images to captions: bad ones among the good, and views of any name and shape."""

import inspect
import json

import numpy as np
import pytest
from PIL import Image

from captioner import Captioner, ExtractError, ImageError, extract_features, write_report
from captioner.models import att2in
from pipelines.server.app import caption_uploads
from pipelines.server.schema import Extras
from tests.support.commands import error_of, run_command
from tests.support.pages import report_data
from tests.support.tiny import as_options, make_images, train_tiny

EXTRACTOR = """
from dataclasses import dataclass
import numpy as np
from extract.interface import Description, Grid

@dataclass(frozen=True)
class Settings:
    pass

def describe(settings):
    return Description(kind="grid", width=3, shape=(2, 3), identity={})

def build(settings, device, precision):
    return Colours()

class Colours:
    def prepare(self, image):
        return np.asarray(image.resize((3, 2)), np.float32).reshape(6, 3) / 255

    def run(self, inputs):
        return [Grid(cells) for cells in inputs]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on an outsider's view, called `colours`, of two rows and three columns."""
    folder = tmp_path_factory.mktemp("colours")
    (folder / "colours.py").write_text(EXTRACTOR)
    rows = [
        {"image": path.name, "caption": f"a {n % 3} dog", "split": "train" if n < 4 else "val"}
        for n, path in enumerate(make_images(folder / "images", 6))
    ]
    (folder / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"views": ["colours"], "settings": naming(folder), "workers": 0, "device": "cpu"}
    extract_features(folder / "images", folder / "features", **options)
    data = folder / "features", folder / "captions.jsonl"
    train_tiny(*data, folder / "run", "att2in", model__views="colours")
    return folder


def naming(folder):
    return {"colours.extractor": str(folder / "colours.py")}


@pytest.fixture(scope="module")
def captioner(folder):
    return Captioner.load(folder / "run", settings=naming(folder), device="cpu")


@pytest.mark.parametrize("place", range(7))
def test_a_bad_image_fails_in_its_turn(captioner, folder, place):
    images = sorted((folder / "images").iterdir())
    expected = [caption.logprob for caption in captioner.caption_all(images)]
    assert len(set(expected)) == 6
    images.insert(place, folder / "colours.py")
    captions = captioner.caption_all(images)
    assert [next(captions).logprob for _ in range(place)] == expected[:place]
    with pytest.raises(ImageError, match=r"colours\.py: not an image"):
        next(captions)
    errors = []
    results = list(captioner.caption_all(images, on_error=errors.append))
    assert results.pop(place) is None and len(errors) == 1
    assert [caption.logprob for caption in results] == expected


def test_open_pictures_and_bytes_fail_alone_too(captioner, folder):
    path = folder / "images/000.png"
    images = [Image.new("RGB", (600, 2)), path.read_bytes(), b"words", path, path]
    strip, content, words, *twice = captioner.caption_all(images, on_error=str)
    assert strip.startswith("image 1: is 600x2") and words.startswith("image 3: not an image")
    assert [content.logprob] * 2 == pytest.approx([caption.logprob for caption in twice])


def test_an_outside_extractor_runs_only_when_it_is_named(folder, tmp_path):
    with pytest.raises(ExtractError, match=r"colours\.extractor"):
        Captioner.load(folder / "run")
    command = ["caption", folder / "images", "--run", folder / "run", "--attention", tmp_path]
    assert "--set colours.extractor=FILE.py" in error_of(*command)
    run_command(*command, *as_options(naming(folder)))
    assert len(list(tmp_path.glob("*.png"))) == 6


def test_an_outside_model_runs_only_when_it_is_named(folder, tmp_path):
    (model := tmp_path / "mine.py").write_text(inspect.getsource(att2in))
    data, run = (folder / "features", folder / "captions.jsonl"), tmp_path / "run"
    train_tiny(*data, run, str(model), model__views="colours")
    for command in [
        ["caption", folder / "images/000.png", "--run", run, *as_options(naming(folder))],
        ["report", "--run", run, "--out", tmp_path / "report.html"],
    ]:
        assert "--model" in error_of(*command)
        run_command(*command, "--model", model)


def test_the_api_the_server_and_the_report_place_an_oblong_grid_alike(captioner, folder, tmp_path):
    image = folder / "images/005.png"  # 80x48
    attention = captioner.caption(image, attention=True).attention
    assert (attention.view, attention.shape) == ("colours", (2, 3))
    np.testing.assert_allclose(attention.boxes[4], [80 / 3, 24, 160 / 3, 48], rtol=1e-6)
    (reply,) = caption_uploads(captioner, [(image.read_bytes(), Extras(attention=True))])
    cards = report_data(write_report(folder / "run", tmp_path / "report.html").path)["cards"]
    (card,) = (card for card in cards if card["name"] == image.name)
    for shown in (reply.attention.model_dump(mode="json"), card["runs"][0]["attention"]):
        assert (shown["view"], shown["shape"]) == ("colours", [2, 3])
        np.testing.assert_allclose(shown["boxes"], attention.boxes, atol=0.06)
        np.testing.assert_allclose(shown["weights"], attention.weights, atol=2e-4)
