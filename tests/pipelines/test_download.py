import hashlib
import io
import json
import random
import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pipelines import download
from pipelines.commands import main
from tests.support.file_server import file_server

PHOTO = random.Random(0).randbytes(200_000)
FLICKR_LISTS = [f"Flickr_8k.{split}Images.txt" for split in ("train", "dev", "test")]
PUBLISHED = {
    "caption_datasets.zip": ["dataset_coco.json", "dataset_flickr8k.json"],
    "annotations_trainval2014.zip": [
        f"annotations/{kind}_{split}2014.json"
        for kind in ("captions", "instances")
        for split in ("train", "val")
    ],
    "image_info_test2014.zip": ["annotations/image_info_test2014.json"],
    **{f"{split}2014.zip": [f"{split}2014/1.jpg"] for split in ("train", "val", "test")},
    "Flickr8k_text.zip": ["Flickr8k.token.txt", *FLICKR_LISTS, "__MACOSX/._readme.txt"],
    "Flickr8k_Dataset.zip": ["Flicker8k_Dataset/1.jpg", "__MACOSX/Flicker8k_Dataset/._1.jpg"],
    "glove.6B.zip": ["glove.6B.50d.txt", "glove.6B.300d.txt"],
}


def zipped(names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), PHOTO if name.endswith(".jpg") else name)
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Small copies of the archives. Every address in the catalogue is turned to them."""
    with file_server() as server:
        server.files = {name: zipped(members) for name, members in PUBLISHED.items()}
        for name, archives in download.DATA_SETS.items():
            local = [
                replace(
                    archive,
                    folders=(f"{server.url}/moved", server.url)[-len(archive.folders) :],
                    digests={"md5": hashlib.md5(server.files[archive.name]).hexdigest()},
                )
                for archive in archives
            ]
            monkeypatch.setitem(download.DATA_SETS, name, local)
        yield server


def run(name, out, *options):
    arguments = ["download", name, "--out", str(out), *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def files_in(folder):
    paths = (
        path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock")
    )
    return {path.relative_to(folder).as_posix() for path in paths}


COCO_CAPTIONS = {
    "dataset_coco.json",
    *(f"annotations/captions_{s}2014.json" for s in ("train", "val")),
}


@pytest.mark.parametrize(
    "name, parts, expected",
    [
        ("coco", "", {*COCO_CAPTIONS, "images/train2014/1.jpg", "images/val2014/1.jpg"}),
        ("coco", "captions", COCO_CAPTIONS),
        (
            "coco",
            "test-images",
            {"annotations/image_info_test2014.json", "test-images/test2014/1.jpg"},
        ),
        ("flickr8k", "", {"Flickr8k.token.txt", *FLICKR_LISTS, "images/1.jpg"}),
        ("glove", "", {"glove.6B.300d.txt"}),
    ],
)
def test_unpacks_what_is_needed_once(server, tmp_path, name, parts, expected):
    first = json.loads(run(name, tmp_path, "--parts", parts, "--json").stdout)
    assert files_in(tmp_path) == expected
    server.requests.clear()
    second = json.loads(run(name, tmp_path, "--parts", parts, "--json").stdout)
    assert (second["added"], second["present"], server.requests) == ([], first["added"], [])


def test_says_when_it_turns_to_another_address(tmp_path):
    result = run("glove", tmp_path)
    assert result.exit_code == 0
    assert "moved/glove.6B.zip: download failed (HTTP 404" in result.stderr


def test_resumes(server, tmp_path):
    server.cuts = [1 << 16, 0]
    assert "run again to resume" in run("coco", tmp_path, "--parts", "images").stderr
    assert not (tmp_path / "images").exists()
    server.requests.clear()
    assert run("coco", tmp_path, "--parts", "images").exit_code == 0
    assert server.requests == [("val2014.zip", 1 << 16), ("train2014.zip", 0)]
    assert (tmp_path / "images/val2014/1.jpg").read_bytes() == PHOTO


def test_resumes_at_the_second_address_too(server, tmp_path):
    server.cuts = [1 << 16, 0]
    assert run("flickr8k", tmp_path, "--parts", "images").exit_code == 1
    assert run("flickr8k", tmp_path, "--parts", "images").exit_code == 0
    assert server.requests[-1] == ("Flickr8k_Dataset.zip", 1 << 16)


def test_a_full_disk_costs_no_download(server, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
        assert "make room" in run("glove", tmp_path).stderr
    server.requests.clear()
    assert run("glove", tmp_path).exit_code == 0
    assert (files_in(tmp_path), server.requests) == ({"glove.6B.300d.txt"}, [])


def test_a_users_own_zip_is_used_and_kept(server, tmp_path):
    (tmp_path / "glove.6B.zip").write_bytes(server.files["glove.6B.zip"])
    assert run("glove", tmp_path).exit_code == 0
    assert (files_in(tmp_path), server.requests) == ({"glove.6B.zip", "glove.6B.300d.txt"}, [])


def test_a_changed_archive_needs_consent(server, tmp_path):
    server.files["copy/glove.6B.zip"] = zipped(["glove.6B.300d.txt"])
    refused = run("glove", tmp_path, "--mirror", f"{server.url}/copy/")
    assert (refused.exit_code, files_in(tmp_path)) == (1, set())
    assert "its md5 is" in refused.stderr
    assert run("glove", tmp_path, "--mirror", f"{server.url}/copy/", "--no-verify").exit_code == 0


@pytest.mark.parametrize("entry", ["../out.txt", "a/../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_entries_that_leave_the_folder_are_refused(server, tmp_path, entry):
    server.files["glove.6B.zip"] = zipped(["glove.6B.300d.txt", entry.format(tmp_path)])
    result = run("glove", tmp_path / "a" / "b", "--no-verify")
    assert (result.exit_code, files_in(tmp_path)) == (1, set())
    assert "leaves the folder" in result.stderr


@pytest.mark.parametrize(
    "content, cause",
    [(b"<html>Sign in</html>", "not a readable zip"), (zipped(["other.txt"]), "holds no glove")],
    ids=["web page", "other zip"],
)
def test_a_wrong_archive_is_not_kept(server, tmp_path, content, cause):
    server.files["glove.6B.zip"] = content
    assert cause in run("glove", tmp_path, "--no-verify").stderr
    assert files_in(tmp_path) == set()


def test_an_unknown_part_is_a_wrong_call(tmp_path):
    result = run("coco", tmp_path, "--parts", "pictures")
    assert result.exit_code == 2
    assert "captions, images, test-images" in result.stderr
