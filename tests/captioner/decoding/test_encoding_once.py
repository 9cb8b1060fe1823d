"""Captions, their probabilities and their attention all come from one pass of each encoder."""

import numpy as np
import pytest

from captioner import Captioner
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import attention_weights
from captioner.decoding.ranking import Hypothesis
from captioner.models import bitmulv
from pipelines.captioning.captioner import open_engine
from tests.support.models import build, random_features
from tests.support.tiny import make_image_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("run"), xe__epochs=1, decode__max_words=3)


@pytest.fixture
def encoded(run, monkeypatch):
    """The number of images in each call of an encoder."""
    calls, real = [], bitmulv.Model.encode

    def counting(model, features):
        calls.append(features["grid"].packing.groups)
        return real(model, features)

    monkeypatch.setattr(bitmulv.Model, "encode", counting)
    return calls


@pytest.mark.parametrize(("members", "attention"), [(1, False), (1, True), (2, True)])
def test_a_photograph_is_encoded_once_by_each_run(run, encoded, members, attention):
    captioner = Captioner.load([run] * members, device="cpu")
    caption = captioner.caption(run.parent / "images" / "000.png", attention=attention)
    assert encoded == [1] * members
    assert len(caption.probabilities) == len(caption.words)
    assert (caption.attention is not None) == attention


def test_a_batch_of_stored_images_is_encoded_once(run, encoded):
    (engine := open_engine(run, run.parent / "features")).load("cpu")
    captions = [*Captioner(engine).caption_all(f"00{n}.png" for n in range(3))]
    assert encoded == [3]
    assert all(caption.confidence for caption in captions)


@pytest.mark.parametrize("names", [("updown", "bitmulv"), ("bitmulv", "updown")], ids="+".join)
def test_an_ensembles_attention_is_its_first_models(names):
    models, features = [build(name, sharpen=2) for name in names], random_features(keep=[0, 1])
    captions = [Hypothesis((2, 3, 4), -1, "forward"), Hypothesis((5, 6), -1, "backward")]
    together = attention_weights(encode(models, features, (1, 3)), features, captions)
    np.testing.assert_equal(
        together, attention_weights(encode(models[:1], features), features, captions)
    )
