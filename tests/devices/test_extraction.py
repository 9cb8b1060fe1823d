"""Every extractor, on the stand-ins and on any real device."""

import functools

import numpy as np
import pytest
import torch

from captioner import Captioner, SettingsError, extract_features
from extract.extractor import Extractor
from extract.images.decoding import decode_image
from extract.spec import ExtractorSpec
from tests.extract.test_backbones import saved
from tests.support.tiny import GRID_SETTINGS, make_image_run, make_images

SMALL = {"min_size": 64, "max_size": 96}
NETWORKS = {
    "resnet": ("grid", {"backbone": "test_resnet", "size": 64}),
    "vit": ("grid", {"backbone": "test_vit", "size": 160, "pooled": True}),
    "siglip": ("grid", {"side": 2}),
    "detr": ("regions", {"detector": "detr", "proposals": 100, **SMALL}),
    "visual-genome": ("regions", {"proposals": 10, **SMALL}),
}
EVERY = [
    name if view == "grid" else pytest.param(name, marks=pytest.mark.slow)
    for name, (view, _) in NETWORKS.items()
]


@pytest.fixture(scope="module")
def extract(tmp_path_factory):
    images = {p.name: decode_image(p) for p in make_images(tmp_path_factory.mktemp("images"), 2)}
    saved("siglip", siglip := tmp_path_factory.mktemp("siglip"))

    def records(name, device, precision="float32"):
        view, settings = NETWORKS[name]
        if name == "siglip":
            settings = settings | {"backbone": str(siglip)}
        changes = {view: {"weights": "random", **settings}, "precision": precision}
        return Extractor(ExtractorSpec.resolve([view], changes), device)(view, images)

    return records


@pytest.fixture(scope="module")
def on_cpu(extract):
    return functools.cache(lambda name: extract(name, torch.device("cpu")))


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("run"), xe__epochs=1, decode__max_words=3)


def error(found, expected):
    """Of the mean vector, which does not depend on the order of near-equal regions."""
    ours, theirs = (np.stack([r.features.mean(0) for r in side]) for side in (found, expected))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("name", EVERY)
def test_an_extractor_gives_the_features_of_the_cpu(name, device, extract, on_cpu):
    found = extract(name, device)
    assert [r.features.shape for r in found] == [r.features.shape for r in on_cpu(name)]
    assert error(found, on_cpu(name)) < 1e-3


def test_extract_uses_mps_itself_where_rays_workers_would_take_the_cpu(standin_mps, tmp_path):
    make_images(tmp_path / "images", 2)
    options = {"views": ["grid"], "settings": GRID_SETTINGS, "device": "mps"}
    assert extract_features(tmp_path / "images", tmp_path / "store", **options).extracted == 2
    assert standin_mps.launches["convolution"]
    with pytest.raises(SettingsError, match="without Ray"):
        extract_features(tmp_path / "images", tmp_path / "store", workers=2, **options)


def test_photographs_are_captioned_as_on_the_cpu(device, image_run):
    picture = image_run.parent / "images" / "000.png"
    found, expected = (
        Captioner.load(image_run, device=where).caption(picture, attention=True)
        for where in (device.type, "cpu")
    )
    assert found.text == expected.text
    np.testing.assert_allclose(found.attention.weights, expected.attention.weights, atol=1e-3)


@pytest.mark.parametrize("name", ["resnet", "vit", "siglip"])
def test_half_precision_stays_close(name, cuda, extract, on_cpu):
    assert 0 < error(extract(name, cuda, "float16"), on_cpu(name)) < 0.03
