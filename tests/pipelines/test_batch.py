"""`caption --out` and `--sidecar`."""

import csv
import json
import math
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from captioner import Captioner, caption_images, read_captions
from pipelines.captioning.batch.journal import journal_path
from tests.support.commands import error_of, run_command
from tests.support.tiny import make_image_run, make_images


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_image_run(tmp_path_factory.mktemp("batch"))


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_images(tmp_path / "photos", 5)


def job(run, *arguments, **options):
    result = run_command("caption", *arguments, "--run", run, "--device=cpu", "--json", **options)
    return json.loads(result.stdout)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_it_writes_what_it_would_print_and_then_does_only_what_is_new(run, photos, tmp_path):
    out = tmp_path / "out.jsonl"
    assert job(run, "photos", photos[0], "--out", out)["captioned"] == 5
    printed = run_command("caption", "photos", "--run", run, "--device=cpu", "--format=jsonl")
    assert out.read_text() == printed.stdout
    os.utime(photos[0], (1, 1))  # touched, and the same picture
    shutil.copy(photos[4], photos[1])
    shutil.copy(photos[4], "photos/0000.png")
    photos[2].unlink()
    again = run_command("caption", "photos", "--run", run, "--device=cpu", "--out", out)
    assert "2 captioned, 3 unchanged, 0 skipped" in again.stdout
    assert "kept 1 row(s) of images that were not named" in again.stdout
    found = {row["image"][7:-4]: row["logprob"] for row in rows(out)}
    assert [*found] == ["000", "001", "002", "003", "004", "0000"]
    assert found["001"] == pytest.approx(found["004"], abs=1e-4) != found["000"]


def test_a_bad_image_is_listed_and_tried_again(run, photos, tmp_path):
    good = photos[1].read_bytes()
    photos[1].write_bytes(b"no picture")
    assert [*job(run, "photos", "--out=out.csv", status=3)["skipped"]] == ["photos/001.png"]
    assert len(read_captions("out.csv").images) == 4
    photos[1].write_bytes(good)
    assert job(run, "photos", "--out=out.csv")["captioned"] == 1
    assert len(read_captions("out.csv").images) == 5


def test_neither_a_users_file_nor_another_models_work_is_overwritten(run, photos, tmp_path):
    line = "caption", "photos", "--run", run, "--device=cpu", "--out", (out := tmp_path / "out.txt")
    for mine, cause, status in (("mine", "row 1: has no", 1), ("a.jpg\tmine", "not written", 2)):
        out.write_text(mine)
        assert cause in error_of(*line, "--overwrite", status=status)
        assert out.read_text() == mine
    out.unlink()
    run_command(*line)
    assert "begun with another decode.beam" in error_of(*line, "--set=decode.beam=1", status=2)
    assert "5 captioned" in run_command(*line, "--set=decode.beam=1", "--overwrite").stdout
    assert "is an input" in error_of(
        "caption", photos[0], "--out", photos[0], "--format=csv", status=2
    )


@pytest.mark.parametrize("option", ["--model", "--relations"])
def test_no_file_that_the_job_reads_is_its_output(run, photos, tmp_path, option):
    (mine := tmp_path / "mine.py").write_text("")
    line = "caption", "photos", "--run", run, "--out", mine, "--format=csv", "--overwrite"
    assert "is an input" in error_of(*line, option, mine, status=2)


def test_a_typo_or_another_name_for_the_folder_costs_no_work(run, photos, tmp_path):
    job(run, "photos", "--out=out.csv")
    line = "caption", "photos", "--run", run, "--out=out.csv", "--overwrite", "--set=decode.bem=1"
    assert "unknown setting" in error_of(*line, status=2)
    assert job(run, tmp_path / "photos", "--out=out.csv")["unchanged"] == 5
    assert "is a folder" in error_of("caption", "photos", "--out=.", "--format=csv", status=2)


def test_a_csv_has_confidence_and_the_n_best_rows_that_the_user_left(run, photos, tmp_path):
    job(run, "photos", "--out=out.csv", "--n-best=2")
    heading, *lines = (out := tmp_path / "out.csv").read_text().splitlines(keepends=True)
    assert heading == "image,caption,logprob,confidence,needs_review\n"
    out.write_text(chosen := "".join([heading, lines[0], *lines[2:]]))
    assert job(run, "photos", "--out=out.csv", "--n-best=2")["kept"] == {"corrections": 1}
    assert out.read_text() == chosen


def test_a_mark_that_a_person_took_off_stays_off(run, photos, tmp_path):
    line = "photos", "--out=out.csv", "--min-confidence=1"
    job(run, *line)
    out = tmp_path / "out.csv"
    out.write_text(reviewed := out.read_text().replace(",1\n", ",0\n", 1))
    assert job(run, *line)["flagged"] == 4
    assert out.read_text() == reviewed


def test_a_persons_mark_outlives_a_call_without_a_least_confidence(run, photos, tmp_path):
    job(run, *(line := ("photos", "--out=out.csv", "--min-confidence=1")))
    out = tmp_path / "out.csv"
    out.write_text(reviewed := out.read_text().removesuffix("1\n") + "0\n")
    for arguments in (line[:2], line):
        assert job(run, *arguments)["kept"] == {"corrections": 1}
    assert out.read_text() == reviewed
    assert job(run, *line[:2], "--discard=corrections")["discarded"] == {"corrections": 1}
    assert job(run, *line)["flagged"] == 5


def test_capitalised_headings_are_neither_corrections_nor_new_columns(run, photos, tmp_path):
    job(run, *(line := ("photos", "--out=out.csv", "--min-confidence=1")))
    heading, body = (ours := (out := tmp_path / "out.csv").read_text()).split("\n", 1)
    out.write_text(f"{heading.title()}\n{body}")
    assert not job(run, *line)["kept"]
    assert out.read_text() == ours


def test_an_edited_vocabulary_is_another_model(run, photos):
    job(mine := shutil.copytree(run, "mine"), "photos", "--out=out.csv")
    words = Path(mine, "vocabulary.json")
    words.write_text(words.read_text().replace("dog", "wolf"))
    refusal = error_of("caption", "photos", "--run", mine, "--out=out.csv", status=2)
    assert "another record, vocabulary or extractor" in refusal


def test_a_released_jobs_rows_and_sidecars_are_known_as_ours(tmp_path, monkeypatch):
    fixtures = Path(__file__).parents[1] / "released/43e17a9/fixtures"
    for folder in ("albums/finished", "jobs"):
        shutil.copytree(fixtures / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    album, out = Path("albums/finished"), Path("jobs/finished.csv")
    out.write_text(out.read_text().replace("horse", "pony", 1))
    shutil.copy(album / "03.png", album / "00.png")
    found = job(fixtures / "bundles/torch", album, "--out", out, "--sidecar")
    assert (found["captioned"], found["kept"]) == (1, {"corrections": 1, "sidecars": 1})
    written = [image.captions[0] for image in read_captions(out).images]
    assert written[:2] == ["a red horse runs", "a red pony runs"]
    assert (album / "00.txt").read_text() == "a red horse runs\n"


def test_figures_that_are_asked_for_later_are_drawn(run, photos, tmp_path):
    job(run, "photos", "--out=out.csv")
    for expected in (5, 0):
        assert job(run, "photos", "--out=out.csv", "--attention=figures")["captioned"] == expected
    assert len([*tmp_path.glob("figures/*.png")]) == 5


def test_a_name_that_a_spreadsheet_would_run_is_read_back(run, photos):
    photos[0].rename("@a.png")
    job(run, "@a.png", "--out=out.csv")
    assert [image.name for image in read_captions("out.csv").images] == ["@a.png"]


@pytest.mark.parametrize("name", ["000.png.txt", "000.caption", "000.json"])
def test_a_caption_of_any_form_beside_an_image_is_kept(run, photos, name):
    photos[0].with_name(name).write_text('{"caption": "mine"}')
    photos[1].with_suffix(".json").write_text('{"width": 80}')
    assert job(run, "photos", "--sidecar")["captioned"] == 4
    assert not photos[0].with_suffix(".txt").exists()


def test_a_journal_that_is_damaged_or_from_a_later_release_is_named(run, photos, tmp_path):
    line = "caption", "photos", "--run", run, "--out", (out := tmp_path / "out.txt")
    with closing(sqlite3.connect(journal_path(out))) as database:
        database.execute("PRAGMA user_version = 99")
    assert "later release" in error_of(*line)
    journal_path(out).write_bytes(b"not a database" * 100)
    assert ".out.txt.journal: file is not a database; remove it" in error_of(*line)


@pytest.mark.parametrize("out", [[], ["--out=out.json"]])
def test_a_sidecar_is_overwritten_only_if_told(run, photos, out):
    (mine := photos[0].with_suffix(".txt")).write_text("mine")
    assert job(run, "photos", "--sidecar", *out)["sidecars_kept"] == 1
    assert mine.read_text() == "mine"
    assert job(run, "photos", "--sidecar", *out)["captioned"] == 0
    job(run, "photos", "--sidecar", "--overwrite", *out)
    assert mine.read_text() == "mine"
    assert job(run, "photos", "--sidecar", "--discard=sidecars", *out)["discarded"] == {
        "sidecars": 1
    }
    expected = [[caption.text] for caption in Captioner.load(run, device="cpu").caption_all(photos)]
    assert [[*image.captions] for image in read_captions("photos").images] == expected
    shutil.copy(photos[0], "photos/000.jpg")
    assert "would share a sidecar" in error_of(
        "caption", "photos", "--run", run, "--sidecar", *out, status=2
    )


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\0", "\n  \n", " \n", "\t\r\n "])
def test_the_list_may_come_on_standard_input(run, photos, ending):
    listed = "".join(f"{path}{ending}" for path in photos[::-2])
    assert [row["image"] for row in job(run, "-", input=listed)] == [*map(str, photos[::-2])]


def test_a_listed_name_keeps_a_space_that_is_its_own(run, photos):
    spaced = shutil.copy(photos[1], f"{photos[0]} ")
    assert [row["image"] for row in job(run, "-", input=f"{spaced}\n")] == [spaced]


def test_a_store_and_an_archive_get_the_captions_of_their_images(run, tmp_path):
    with tarfile.open(tmp_path / "0.tar.gz", "w:gz") as archive:
        archive.add(run.parent / "images", "")
    found = []
    for source in (run.parent / "images", run.parent / "features", tmp_path / "0.tar.gz"):
        out = tmp_path / f"{len(found)}.jsonl"
        assert caption_images(source, out, run=run, device="cpu").captioned == 12
        assert caption_images(source, out, run=run, device="cpu").unchanged == 12
        found.append({row["image"][-7:]: row["confidence"] for row in rows(out)})
    assert found[0] == pytest.approx(found[1], abs=1e-4) == found[2]
    assert "needs a plain image file" in error_of("caption", source, "--sidecar", status=2)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_confidence_is_the_geometric_mean_of_the_tokens_probabilities(run, photos, direction):
    captioner = Captioner.load(run, device="cpu", settings={"decode.direction": direction})
    for caption in captioner.caption_all(photos):
        tokens = len(caption.words) + 1
        assert caption.confidence == pytest.approx(math.exp(caption.logprob / tokens), rel=1e-4)
        assert len(caption.probabilities) == len(caption.words)
        assert math.prod(caption.probabilities) > math.exp(caption.logprob)  # by the end token's


def test_captions_under_the_least_confidence_are_flagged_and_kept(run, photos, tmp_path):
    known = sorted(row["confidence"] for row in job(run, "photos"))
    line = "photos", "--out=out.csv", f"--min-confidence={(known[1] + known[2]) / 2}"
    assert job(run, *line)["flagged"] == 2
    with (tmp_path / "out.csv").open() as file:
        by_confidence = sorted(csv.DictReader(file), key=lambda row: row["needs_review"])
    assert [row["needs_review"] for row in by_confidence] == [*"00011"]
    assert float(by_confidence[-1]["confidence"]) <= round(known[1], 4)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_killed_at_ten_random_moments_it_writes_the_same_file(run, tmp_path, workers):
    make_images(tmp_path / "photos", count := 750 if workers else 1500)
    (tmp_path / "photos/0100.png").write_bytes(b"no picture")
    chance, kills = random.Random(0), 2 if workers else 10  # Ray takes long to start.

    def start(name, workers):
        line = ["caption", "photos", "--run", run, "--out", name, f"--workers={workers}"]
        command = [sys.executable, "-c", "from pipelines.commands import main; main()", *line]
        command += ["--device=cpu", "--set=decode.method=sample"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)

    def saved():
        address = f"{journal_path(tmp_path / 'killed.jsonl').as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
            return database.execute("SELECT count(*) FROM outcomes").fetchone()[0]
        return 0

    assert start("whole.jsonl", 0).wait() == 3
    for moment in sorted(chance.sample(range(count * 3 // 4), kills)):
        process, moment = start("killed.jsonl", workers), max(moment, saved())
        while saved() <= moment and process.poll() is None:
            time.sleep(0.01)
        time.sleep(chance.random() / 20)
        assert process.poll() is None
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert start("killed.jsonl", workers).wait() == 3
    assert len(rows(tmp_path / "killed.jsonl")) == count
    assert (tmp_path / "killed.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_a_call_without_the_first_ones_options_takes_nothing_away(run, photos, out):
    job(run, "photos", "--out", out, "--n-best=2", "--min-confidence=1")
    before = Path(out).read_text()
    for _ in range(2):
        assert not job(run, "photos", "--out", out)["kept"]
        assert Path(out).read_text() == before


def test_sorted_rows_of_the_n_best_keep_their_places_and_are_still_ours(run, photos):
    job(run, *(line := ("photos", "--out=out.csv", "--n-best=2")))
    heading, *lines = Path("out.csv").read_text().splitlines(keepends=True)
    Path("out.csv").write_text(parted := "".join([heading, *lines[1::2], *lines[::2]]))
    assert not job(run, *line)["kept"]
    assert Path("out.csv").read_text() == parted
    assert not job(run, *line, "--overwrite", "--set=decode.max_words=1")["kept"]
    job(run, "photos", "--out=new.csv", "--n-best=2", "--set=decode.max_words=1")
    _, *lines = Path("new.csv").read_text().splitlines(keepends=True)
    assert Path("out.csv").read_text() == "".join([heading, *lines[1::2], *lines[::2]]) != parted


def test_a_mark_and_a_gap_in_a_released_jobs_file_stay(tmp_path, monkeypatch):
    fixtures = Path(__file__).parents[1] / "released/43e17a9/fixtures"
    for folder in ("albums/finished", "jobs"):
        shutil.copytree(fixtures / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    heading, first, _, *rest = (out := Path("jobs/finished.csv")).read_text().splitlines()
    lines = [f"{heading},needs_review", f"{first},0", *(f"{line},1" for line in rest)]
    out.write_text("\n".join(lines))
    line = fixtures / "bundles/torch", "albums/finished", "--out", out
    assert job(*line)["kept"] == {"corrections": 1}
    found = job(*line, "--min-confidence=1")
    assert (found["kept"], found["flagged"]) == ({"corrections": 2}, len(rest))


@pytest.mark.parametrize("kind", ["--out=out.csv", "--sidecar"])
def test_a_figure_follows_its_picture_unless_a_person_has_changed_it(run, photos, kind):
    job(run, *(line := (photos[0], kind, "--attention=figures")))
    [figure] = Path("figures").glob("*.png")
    before = figure.read_bytes()
    shutil.copy(photos[1], photos[0])
    job(run, *line[:2])
    assert [job(run, *line)["captioned"] for _ in range(2)] == [1, 0]
    assert figure.read_bytes() != before
    figure.write_bytes(mine := figure.read_bytes() + b"mine")
    for _ in range(2):
        job(run, photos[0], "--attention=figures")
    assert figure.read_bytes() == mine and len([*Path("figures").glob("*.png")]) == 2
