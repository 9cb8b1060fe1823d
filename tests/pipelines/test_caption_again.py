"""A job that runs again passes off nothing old as new, and keeps what is the user's."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from captioner import CaptionerError, SettingsError, caption_images, read_captions
from pipelines.captioning.batch.journal import Journal
from tests.support.commands import run_command
from tests.support.engines import SAYINGS, Reader, paint

RED, BLUE, GREEN = SAYINGS[:3]
OUTPUTS = [("out.csv", None), ("out.tsv", None), ("out.jsonl", None), ("out.json", None)]
OTHER = {"settings": {"opening": "see "}}

_opened = []  # of lists that collect the files opened
sys.addaudithook(lambda event, given: event == "open" and [o.append(given[0]) for o in _opened])


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipelines.captioning.batch.job.open_engine", Reader)
    for number in range(3):
        paint(f"photos/{number}.bmp", number)


def captions(path):
    return {Path(i.name or i.id).stem: " / ".join(i.captions) for i in read_captions(path).images}


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.mark.parametrize(("out", "format"), [*OUTPUTS, ("out.json", "coco")])
def test_earlier_rows_and_corrections_stay_until_they_are_discarded(out, format):
    def job(path, **options):
        return caption_images(path, out, format=format, **options)

    def written():
        text = Path(out).read_text()
        return [word for word in ("red", "pink", "blue", "green", "see") if word in text]

    job("photos")
    edit(out, "red", "pink")
    paint("new.bmp", 1)
    assert job("new.bmp").kept == {"other-rows": 3}
    assert written() == ["pink", "blue", "green"] and Path(out).read_text().count(BLUE) == 2
    assert job("photos", overwrite=True, **OTHER).kept == {"corrections": 1, "other-rows": 1}
    assert written() == ["pink", "blue", "green", "see"]
    assert job("photos", discard="corrections", **OTHER).discarded == {"corrections": 1}
    assert written() == ["red", "blue", "green", "see"]
    assert job("photos/1.bmp", discard="other-rows", **OTHER).discarded == {"other-rows": 3}
    assert written() == ["blue", "see"]
    assert job("photos", **OTHER).captioned == 0
    assert written() == ["red", "blue", "green", "see"]
    assert job("new.bmp", **OTHER).captioned == 1


def test_a_file_that_a_spreadsheet_saved_keeps_its_order_notes_and_deletions():
    caption_images("photos", "out.csv")
    lines = ["Image;Caption;note;", "photos/1.bmp;a blue cat;sûr;", "photos/0.bmp;Rex, a dog;=A1;"]
    Path("out.csv").write_text("\r\n".join([*lines, ";;;", ""]), "cp1252")
    paint("photos/1.bmp", 0)
    paint("photos/3.bmp", 1)
    for _ in range(2):
        assert caption_images("photos", "out.csv").kept == {"corrections": 2}
        assert [*csv.reader(Path("out.csv").read_text().splitlines())] == [
            ["image", "caption", "note"],
            ["photos/1.bmp", RED, "sûr"],
            ["photos/0.bmp", "Rex, a dog", "=A1"],
            ["photos/3.bmp", BLUE, ""],
        ]


def test_rows_of_one_image_that_lie_apart_are_kept_or_discarded_together():
    caption_images("photos", "out.csv")
    ours = Path("out.csv").read_text()
    Path("out.csv").write_text(edited := ours + '"photos/0.bmp","Rex"\n')
    assert caption_images("photos", "out.csv").kept == {"corrections": 1}
    assert Path("out.csv").read_text() == edited
    caption_images("photos", "out.csv", discard="corrections")
    assert Path("out.csv").read_text() == ours


@pytest.mark.parametrize("typed", ["a pink, dog", '"a pink dog'])
def test_a_row_that_cannot_be_kept_stops_the_job(typed):
    caption_images("photos", "out.csv")
    edit("out.csv", f'"{RED}"', typed)
    before = Path("out.csv").read_text()
    with pytest.raises(CaptionerError, match=r"out\.csv, row \d: "):
        caption_images("photos", "out.csv")
    assert Path("out.csv").read_text() == before


def test_a_correction_made_while_the_job_runs_follows_its_image_to_another_name(monkeypatch):
    caption_images("photos", "out.csv")
    paint("photos/3.bmp", 1)
    save = Journal.save
    monkeypatch.setattr(Journal, "save", lambda *given: (save(*given), edit("out.csv", "red", "X")))
    assert caption_images(Path("photos").absolute(), "out.csv").unchanged == 3
    assert captions("out.csv") == {"0": "a X dog", "1": BLUE, "2": GREEN, "3": BLUE}


def test_a_caption_that_a_stopped_job_had_yet_to_replace_is_no_correction(monkeypatch):
    caption_images("photos", "out.csv", sidecar=True)
    paint("photos/0.bmp", 1)
    save = Journal.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Journal, "save", lambda *given: (save(*given), 1 / 0))
        caption_images("photos", "out.csv", sidecar=True)
    assert not caption_images("photos", "out.csv", sidecar=True).kept
    assert captions("out.csv") == captions("photos") == {"0": BLUE, "1": BLUE, "2": GREEN}


@pytest.mark.parametrize("out", [None, "out.csv"])
def test_renumbered_files_of_one_size_and_time_get_their_own_captions(out):
    for path in Path("photos").iterdir():
        os.utime(path, (1, 1))
    caption_images("photos", out, sidecar=True)
    for number in range(2):
        Path(f"photos/{number + 1}.bmp").replace(f"photos/{number}.bmp")
    Path("photos/2.txt").unlink()
    assert caption_images("photos", out, sidecar=True, discard="other-rows").captioned == 2
    assert captions(out or "photos") == captions("photos") == {"0": BLUE, "1": GREEN}


@pytest.mark.parametrize("out", [None, "out.csv"])
def test_our_sidecars_follow_their_images_and_the_users_stay(out, caplog):
    Path("photos/2.txt").write_text("\n")
    caption_images("photos", out, sidecar=True)
    assert captions("photos") == {"0": RED, "1": BLUE, "2": GREEN}
    edit("photos/1.txt", "cat", "cow")
    Path("photos/2.txt").write_text("")
    paint("photos/0.bmp", 2)
    paint("photos/1.bmp", 0)
    assert caption_images("photos", out, sidecar=True).sidecars_kept == 1
    assert "1 image(s) have changed since a person wrote" in caplog.text
    assert captions("photos") == {"0": GREEN, "1": "a blue cow", "2": GREEN}
    with pytest.raises(SettingsError, match=r"another .* --overwrite"):
        caption_images("photos", out, sidecar=True, **OTHER)
    Path("photos/2.bmp").write_text("no picture")
    assert caption_images("photos", out, sidecar=True, overwrite=True, **OTHER).sidecars_kept == 1
    assert captions("photos") == {"0": f"see {GREEN}", "1": "a blue cow"}


@pytest.mark.parametrize("out", [None, "out.csv"])
def test_a_finished_job_reads_no_image_or_sidecar_and_a_copy_only_once(out, monkeypatch):
    def files_read():
        _opened.append(files := [])
        assert caption_images("photos", out, sidecar=True).unchanged == 3
        _opened.clear()
        return sum(str(file).endswith((".bmp", ".txt")) for file in files)

    caption_images("photos", out, sidecar=True)
    monkeypatch.setattr(Reader, "load", None)
    assert files_read() == 0
    shutil.copytree(Path("photos").rename("old"), "photos")
    assert (files_read() >= 3, files_read()) == (True, 0)


def test_text_stays_text_in_tables_and_on_the_terminal():
    for number in range(3, 6):
        paint(f"photos/{number}.bmp", number)
    for out, delimiter in (("out.csv", ","), ("out.tsv", "\t")):
        caption_images("photos", out)
        with Path(out).open(newline="") as file:
            cells = [row[1] for row in csv.reader(file, delimiter=delimiter)]
        assert cells[-3:-1] == ["'=1+1", '"=2+2"']
        assert not caption_images("photos", out).kept
        assert [*captions(out).values()][:5] == SAYINGS[:5]
    for format in ("text", "csv"):
        printed = run_command("caption", "photos/5.bmp", "--format", format).stdout
        assert r"\x1b[2J" in printed
    assert run_command("caption", "photos/5.bmp").stdout.count("\t") == 1
    assert json.loads(run_command("caption", "photos", "--json").stdout)[5]["caption"] == SAYINGS[5]


def add_notes(path, heading="", cells=",note"):
    first, *lines = Path(path).read_text().splitlines()
    text = "".join(f"{line}\n" for line in [first + heading, *(line + cells for line in lines)])
    Path(path).write_text(text)


def test_added_columns_stay_whatever_their_names_and_while_a_picture_is_unreadable():
    caption_images("photos", "out.csv")
    add_notes("out.csv", ",Score,Direction,words", ',1,"north","two"')
    before = Path("out.csv").read_text()
    Path("photos/1.bmp").write_text("")
    assert len(caption_images("photos", "out.csv").skipped) == 1
    assert Path("out.csv").read_text() == before.replace(BLUE, "")
    paint("photos/1.bmp", 1)
    assert not caption_images("photos", "out.csv").kept
    assert Path("out.csv").read_text() == before


def test_a_column_added_to_a_tsv_is_no_part_of_the_caption():
    caption_images("photos", "out.tsv")
    edit("out.tsv", RED, f"{RED}\tsure\t2")
    paint("photos/0.bmp", 1)
    assert not caption_images("photos", "out.tsv").kept
    assert Path("out.tsv").read_text().startswith(f"photos/0.bmp\t{BLUE}\tsure\t2\n")


def test_a_namesake_in_another_folder_does_not_take_an_images_row(tmp_path, monkeypatch):
    paint("others/0.bmp", 1)
    monkeypatch.chdir("photos")
    caption_images(".", out := tmp_path / "out.csv")
    before = out.read_text()
    monkeypatch.chdir("../others")
    with pytest.raises(SettingsError, match=r"photos/0\.bmp under this name; .* whole path"):
        caption_images(".", out)
    assert out.read_text() == before
    assert caption_images(Path.cwd(), out).kept == {"other-rows": 3}


def test_rows_follow_their_images_to_another_folder_and_with_the_whole_project():
    Path("project").mkdir()
    caption_images("photos", "project/out.csv")
    edit("project/out.csv", "red", "pink")
    for old, new, photos, out in (
        ("photos", "project/p", "project/p", "project/out.csv"),
        ("project", "moved", "moved/p", "moved/out.csv"),
    ):
        Path(old).rename(new)
        job = caption_images(photos, out, discard="other-rows")
        assert (job.unchanged, job.kept, job.discarded) == (3, {"corrections": 1}, {})
        assert f'"{photos}/0.bmp","a pink dog"' in Path(out).read_text()


def test_a_correction_of_an_image_that_is_not_named_takes_both_flags_to_discard():
    caption_images("photos", "out.csv")
    edit("out.csv", "red", "pink")
    job = caption_images("photos/1.bmp", "out.csv", discard="other-rows")
    assert (job.kept, job.discarded) == ({"corrections": 1}, {"other-rows": 1})
    caption_images("photos/1.bmp", "out.csv", discard=["other-rows", "corrections"])
    assert captions("out.csv") == {"1": BLUE}


def test_a_link_to_the_results_leads_to_their_journal():
    caption_images("photos", "out.csv")
    Path("link.csv").symlink_to("out.csv")
    assert caption_images("photos", "link.csv").unchanged == 3
