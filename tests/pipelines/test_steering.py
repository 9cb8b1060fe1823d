"""Steering in the command, in Python and over HTTP, on torch and in ONNX."""

import json
import math

import pytest
from fastapi.testclient import TestClient

from captioner import Captioner, evaluate, write_bundle
from pipelines.server import create_app
from pipelines.server.app import caption_uploads
from pipelines.server.schema import Extras
from tests.support.commands import error_of, run_command
from tests.support.tiny import ANIMALS, COLOURS, make_image_run

ASKED = {"prefix": "Ohwx,", "suffix": "!", "start_with": COLOURS[1], "require": ANIMALS[2]}
ASKED |= {"ban": f"runs, {ANIMALS[0]}"}
FLOOR = {"decode.min_words": 6}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("data"), xe__epochs=2)


@pytest.fixture(scope="module")
def photo(run):
    return min((run.parent / "images").iterdir())


@pytest.fixture(scope="module")
def model(run):
    return Captioner.load(run, device="cpu", settings=FLOOR)


def test_every_candidate_obeys(model, photo):
    caption = model.caption(photo, attention=True, **ASKED)
    assert caption.text == f"Ohwx, {' '.join(caption.words)}!"
    assert {candidate.direction for candidate in caption.candidates} == {"forward", "backward"}
    for candidate in caption.candidates:
        words = candidate.text.removeprefix("Ohwx, ").removesuffix("!").split()
        assert words[0] == COLOURS[1] and len(words) >= 6
        assert {*words} & {"runs", ANIMALS[0], ANIMALS[2]} == {ANIMALS[2]}
    assert model.caption(photo, suffix="at\nnight").text == f"{model.caption(photo)} at night"


def test_an_opening_that_the_user_chose_does_not_lower_the_confidence(run, photo):
    model = Captioner.load(run, device="cpu", settings={"decode.direction": "forward"})
    caption = model.caption(photo, start_with="runs runs")
    given = sum(map(math.log, caption.probabilities[:2]))
    own = (caption.logprob - given) / (len(caption.words) - 2 + 1)  # with the end token
    assert caption.confidence == pytest.approx(math.exp(own), rel=1e-3)


def test_a_job_is_steered_and_remembers_how(model, run, photo, tmp_path):
    flags = [part for key, text in ASKED.items() for part in (f"--{key.replace('_', '-')}", text)]
    out = tmp_path / "out.jsonl"
    line = ["caption", photo, "--run", run, "--out", out, "--set", "decode.min_words=6"]
    assert "lacks 'zebra'" in error_of(*line, "--require", "zebra", status=2)
    run_command(*line, *flags)
    assert json.loads(out.read_text())["caption"] == model.caption(photo, **ASKED).text
    assert "1 unchanged" in run_command(*line, *flags).stdout
    for at in range(0, len(flags), 2):
        assert f"another {flags[at]}" in error_of(*line, *flags[:at], *flags[at + 2 :], status=2)


def test_each_request_has_its_own_steering(model, photo):
    client, body = TestClient(create_app(model)), photo.read_bytes()
    steered, free = model.caption(photo, **ASKED).text, model.caption(photo).text
    assert client.post("/api/caption", content=body, params=ASKED).json()["caption"] == steered
    refused = client.post("/api/caption", content=body, params={"require": "zebra"})
    assert refused.status_code == 422 and "lacks 'zebra'" in refused.json()["detail"]
    uploads = [(body, Extras()), (body, Extras(prefix="x")), (body, Extras())]
    assert [reply.caption for reply in caption_uploads(model, uploads)] == [free, f"x {free}", free]


def test_evaluation_keeps_the_floor(run):
    assert min(len(text.split()) for text in evaluate(run, settings=FLOOR).captions.values()) >= 6


@pytest.mark.slow
def test_an_onnx_bundle_is_steered_as_its_run_is(model, run, photo, tmp_path):
    bundle = write_bundle(run, tmp_path / "bundle", format="onnx").path
    ours, theirs = (
        m.caption(photo, **ASKED) for m in (model, Captioner.load(bundle, settings=FLOOR))
    )
    assert theirs.text == ours.text
    assert theirs.logprob == pytest.approx(ours.logprob, abs=1e-2)
    assert theirs.confidence == pytest.approx(ours.confidence, abs=1e-3)
