"""`serve --review`: a finished job's captions and pictures, and corrections saved into its file."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from captioner import caption_images, read_captions
from extract.base.outputs import claim_output
from pipelines.server import create_review_app
from tests.support.commands import error_of, run_command
from tests.support.jobs import NAMES, paint_photos, use_guesser

OTHER = {"settings": {"opening": "see "}, "overwrite": True}
TYPED = '"=Rex", der Hund, schläft'


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    use_guesser(tmp_path, monkeypatch)
    paint_photos(3)


def opened(out="out.csv"):
    return TestClient(create_review_app(out), "http://localhost")


def save(client, number, text, seen=None):
    card = client.get("/api/captions").json()[number]
    corrections = {card["image"]: [seen or card["caption"], text]}
    return client.post("/api/corrections", json=corrections)


def captions(path):
    return [" / ".join(image.captions) for image in read_captions(path).images]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("out", "format"),
    [(f"out.{suffix}", None) for suffix in ("csv", "jsonl", "json")]
    + [("out.json", "coco"), ("metadata.jsonl", None)],
)
def test_what_is_corrected_or_accepted_outlasts_another_model_and_is_trained_on(out, format):
    caption_images("photos", out, format=format)
    before, client = files(), opened(out)
    first = client.get("/api/captions").json()[0]
    assert [found["caption"] for found in first["candidates"]][1:] == ["an item 0", "some object 0"]
    assert ([found["name"] for found in first["names"]], first["confidence"]) == (NAMES, 0.9)
    assert client.get("/api/picture", params={"image": first["image"]}).json()[1:] == [8, 6]
    assert save(client, 0, TYPED).json() == save(client, 1, "a thing 1").json() == {}
    assert [path for path, now in files().items() if now != before.get(path)] == [Path(out)]
    assert captions(out) == [TYPED, "a thing 1", "a thing 2"]

    assert caption_images("photos", out, format=format, **OTHER).kept == {"corrections": 2}
    assert [(c["caption"], c["reviewed"]) for c in client.get("/api/captions").json()] == [
        (TYPED, True),
        ("a thing 1", True),
        ("see a thing 2", False),
    ]
    caption_images("photos", out, format=format, discard="corrections", **OTHER)
    assert captions(out) == [f"see a thing {n}" for n in range(3)]
    assert not any(card["reviewed"] for card in client.get("/api/captions").json())


def test_accepting_clears_the_flag_and_the_other_sentences_but_no_cell_of_the_users():
    caption_images("photos/00.bmp", "out.csv", n_best=3, min_confidence=1)
    heading, *rows = Path("out.csv").read_text().splitlines()
    lines = [f"{heading},note", *rows[:2], f"{rows[2]},keep", "photos/00.bmp,my second caption"]
    Path("out.csv").write_text("\r\n".join(lines).replace(",", ";"))
    client = opened()
    assert client.get("/api/captions").json()[0]["needs_review"]
    save(client, 0, "an item 0")
    assert captions("out.csv") == ["an item 0 / my second caption"]
    assert Path("out.csv").read_text().count("keep") == 1
    assert not client.get("/api/captions").json()[0]["needs_review"]


def test_an_edit_made_elsewhere_is_kept_and_reported():
    caption_images("photos", out := Path("out.jsonl"))
    client = opened(out)
    first, second, _ = out.read_text().splitlines()
    out.write_text(f"{first.replace('a thing', 'their thing', 1)}\n{second}\n")
    sent = {f"photos/0{n}.bmp": [f"a thing {n}", "mine"] for n in range(3)}
    for _ in range(2):  # The page sends again what it got no answer to.
        refused = client.post("/api/corrections", json=sent).json()
        assert refused == {"photos/00.bmp": "their thing 0", "photos/02.bmp": None}
    assert captions(out) == ["their thing 0", "mine"]
    assert "words" not in json.loads(out.read_text().splitlines()[1])


def test_nothing_is_saved_while_a_job_has_the_file_or_from_another_site():
    caption_images("photos", "out.csv")
    before, client = files(), opened()
    with claim_output("out.csv"):
        reply = save(client, 0, "mine")
    assert reply.status_code == 409 and "another process is writing" in reply.json()["detail"]
    sent, foreign = {"photos/00.bmp": ["a thing 0", "mine"]}, {"Origin": "http://other.test"}
    assert client.post("/api/corrections", json=sent, headers=foreign).status_code == 403
    assert files() == before


def test_only_the_jobs_own_pictures_are_served():
    caption_images("photos", "out.csv")
    shutil.copy("photos/00.bmp", "private.bmp")
    with Path("out.csv").open("a") as file:
        file.write("private.bmp,a row added by hand\n")
    shutil.copy("photos/00.bmp", "photos/01.bmp")
    Path("photos/02.bmp").unlink()
    client = opened()
    for image, cause in {
        "private.bmp": "is not where",
        "photos/../private.bmp": "is not where",
        "photos/01.bmp": "has changed",
        "photos/02.bmp": "is not where",
    }.items():
        assert cause in client.get("/api/picture", params={"image": image}).json()["detail"]


def test_pictures_are_found_in_an_archive_and_after_the_project_has_moved(monkeypatch):
    Path("project").mkdir()
    with tarfile.open("project/0.tar", "w") as archive:
        archive.add("photos/01.bmp", "a.bmp")
    caption_images("project/0.tar", "project/out.csv")
    monkeypatch.chdir(Path("project").rename("moved"))
    reply = opened().get("/api/picture", params={"image": "project/0.tar/a.bmp"})
    assert reply.json()[0].startswith("data:image/jpeg")


def test_the_command_opens_a_file_as_a_spreadsheet_saved_it(monkeypatch):
    caption_images("photos", "out.csv")
    cells = ["1.0", "0.0", "FALSE"]
    rows = "".join(f"photos/0{n}.bmp;a thing {n};{cell}\r\n" for n, cell in enumerate(cells))
    Path("out.csv").write_text(f"Image;Caption;Reviewed\r\n{rows}", "utf-8-sig")
    apps = []
    monkeypatch.setattr("pipelines.server.serve", lambda app, _: apps.append(app))
    run_command("serve", "--port=0", "--review=out.csv")
    cards = TestClient(apps[0], "http://localhost").get("/api/captions").json()
    assert [card["reviewed"] for card in cards] == [True, False, False]


def test_what_is_no_finished_job_is_refused_by_name():
    Path("own.csv").write_text("image,caption\n")
    line = "serve", "--port=0", "--review"
    assert "own.csv: has no journal" in error_of(*line, "own.csv")
    assert "gone.csv: no such file" in error_of(*line, "gone.csv")
    caption_images("photos", "out.tsv")
    assert "out.tsv: has no column" in error_of(*line, "out.tsv")
    assert "loads no model" in error_of(*line, "own.csv", "--run=everyday", status=2)
