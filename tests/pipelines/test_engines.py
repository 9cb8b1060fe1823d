"""What an engine cannot give is absent, or refused by name."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from captioner import Captioner, ImageError
from extract.base.progress import Task
from pipelines.server import create_app
from tests.support.commands import error_of, run_command
from tests.support.engines import SAYINGS, Reader, paint


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("batch.job", "captioner"):
        monkeypatch.setattr(f"pipelines.captioning.{module}.open_engine", Reader)
    paint("a.bmp", 0)


def test_every_output_has_only_what_the_engine_gives():
    described = {"caption": "a red dog", "words": ["a", "red", "dog"]}
    assert run_command("caption", "a.bmp").stdout == "a.bmp\ta red dog\n"
    printed = json.loads(run_command("caption", "a.bmp", "--json").stdout)
    assert printed == [{"image": "a.bmp", **described}]
    run_command("caption", "a.bmp", "--out=out.csv", "--sidecar")
    assert Path("out.csv").read_text() == 'image,caption\n"a.bmp","a red dog"\n'
    assert Path("a.txt").read_text() == "a red dog\n"
    client = TestClient(create_app(Captioner.load()))
    reply = client.post("/api/caption", content=Path("a.bmp").read_bytes()).json()
    assert reply == described | {"candidates": [{"caption": "a red dog"}], "width": 8, "height": 8}


@pytest.mark.parametrize("out", [[], ["--out=out.csv"]])
def test_what_it_cannot_give_is_refused_by_name(out):
    for option, cause in [
        ("--min-confidence=0.5", "--min-confidence needs scores"),
        ("--attention=figures", "reader has no attention"),
        ("--n-best=2", "--n-best 2 is above the 1"),
    ]:
        assert cause in error_of("caption", "a.bmp", option, *out, status=2)
    reply = TestClient(create_app(Captioner.load())).post("/api/caption?attention=true")
    assert (reply.status_code, reply.json()["detail"]) == (422, "attention: reader has none")


def test_an_array_is_read_as_rgb_even_if_its_owner_reuses_it():
    def frames():
        for frame[..., 0] in (0, 1, 2):
            yield frame

    captioner, frame = Captioner.load(), np.zeros((8, 8, 3), np.uint8)
    assert [*map(str, captioner.caption_all(frames()))] == SAYINGS[:3]
    assert [*map(str, captioner.caption_all(np.stack([frame, frame[..., ::-1]])))] == SAYINGS[2::-2]
    for one in (frame, frame[..., 0], np.dstack([frame, np.full((8, 8), 255, np.uint8)])):
        assert [*map(str, captioner.caption_all(one))] == [SAYINGS[2]]
    assert [*map(str, captioner.caption_all(np.array(["a.bmp"])))] == ["a red dog"]
    for wrong in (frame / 255, frame.transpose(2, 0, 1), frame[None], frame[0, 0]):
        with pytest.raises(ImageError, match=r"image 1: is \w+ \[.*\], not uint8 \[height"):
            captioner.caption(wrong)


def test_an_open_file_is_read_from_its_start_and_left_open():
    def opened():
        for mode in ("rb", "r"):
            with Path("a.bmp").open(mode) as file:
                yield file

    captioner, written = Captioner.load(), io.BytesIO()
    written.write(Path("a.bmp").read_bytes())
    assert [*map(str, captioner.caption_all(written))] == ["a red dog"] and not written.closed
    assert [*map(str, captioner.caption_all(opened()))] == ["a red dog"] * 2
    output, source = os.pipe()
    with os.fdopen(output, "rb") as stream:
        os.write(source, written.getvalue())
        os.close(source)
        assert captioner.caption(stream).text == "a red dog"
    with Path("b.bmp").open("wb") as unreadable:
        assert [*captioner.caption_all([unreadable, 7], on_error=type)] == [ImageError] * 2


def test_progress_counts_each_image_as_it_is_captioned(monkeypatch):
    events, captions = [], Reader.captions
    for number in range(3):
        paint(f"photos/{number}.bmp", 0)
    monkeypatch.setattr(Reader, "captions", lambda *given: events.append("c") or captions(*given))
    monkeypatch.setattr(Task, "advance", lambda task: events.append("+" * (task.name[0] == "C")))
    run_command("caption", "photos", "--out=out.csv")
    assert "".join(events) == "c+c+c+"
