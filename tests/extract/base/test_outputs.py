import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from extract.base.errors import StoreError
from extract.base.outputs import OutputError, claim_output
from tests.support.tiny import make_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    return make_run(folder, "updown", xe__epochs=1, scst__epochs=1, model__width=8)


def claim(*paths, **options):
    with claim_output(*paths, **options):
        pass


def test_an_input_is_refused_under_every_name(tmp_path):
    (given := tmp_path / "captions.json").touch()
    (tmp_path / "soft").symlink_to(given)
    (tmp_path / "hard").hardlink_to(given)
    (tmp_path / "here").symlink_to(tmp_path)
    for name in ("captions.json", "soft", "hard", "here/captions.json", "new/../captions.json"):
        with pytest.raises(OutputError, match="is an input"):
            claim(tmp_path / name, inputs=[None, tmp_path / "absent", tmp_path / "soft"])


def test_every_file_that_a_run_or_a_store_holds_is_refused(run, tmp_path):
    for owner, folder in {"run": run, "store": run.parent / "features"}.items():
        for number, path in enumerate(folder.rglob("*")):
            (link := tmp_path / f"{owner}{number}").symlink_to(path)
            for name in (path, link, path / "below"):
                with pytest.raises(OutputError, match=f"belongs to the {owner} {folder};"):
                    claim(name)


def test_the_users_own_files_may_lie_in_a_run_and_be_replaced(run):
    for path in (run / "results" / "val.json", run / "report.html", run.parent / "features/a.tsv"):
        before = {*run.parent.rglob("*"), path.parent}
        for _ in range(2):
            with claim_output(path, inputs=[run]):
                path.write_text("a result")
        path.unlink()
        assert {*run.parent.rglob("*"), path.parent} == before  # and no lock is left
    (run / "results").rmdir()


def test_another_programs_run_json_claims_nothing_but_a_damaged_one_does(tmp_path):
    (tmp_path / "run.json").write_text('{"steps": 3}')
    claim(tmp_path / "frequencies.json")
    (tmp_path / "run.json").write_text('{"format": "capt')
    with pytest.raises(OutputError, match="belongs to the run"):
        claim(tmp_path / "xe.safetensors")


def test_a_path_of_the_wrong_kind_is_refused(tmp_path):
    (file := tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for paths, kind, cause in [
        ([tmp_path], "file", "is a folder"),
        ([tmp_path / "pipe"], "file", "is a device"),
        ([file], "folder", "is a file"),
        ([file], "new", "already exists"),
        ([file, tmp_path / "." / "file"], "file", "two outputs"),
    ]:
        with pytest.raises(OutputError, match=cause):
            claim(*paths, kind=kind)


@pytest.mark.parametrize("kind", ["file", "folder", "new"])
def test_a_second_writer_is_refused_until_the_first_has_finished(tmp_path, kind):
    (tmp_path / "link").symlink_to(tmp_path)
    with claim_output(tmp_path / "out", kind=kind):
        for _ in range(2):  # A refusal must not take the first one's lock away.
            with pytest.raises(StoreError, match="another process is writing"):
                claim(tmp_path / "link" / "out", kind=kind)
    claim(tmp_path / "out", kind=kind)


def test_a_lock_that_was_removed_while_we_reached_for_it_is_taken_afresh(tmp_path, monkeypatch):
    flock = fcntl.flock

    def removed_first(*arguments):
        monkeypatch.undo()
        (tmp_path / ".lock").unlink()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", removed_first)
    with claim_output(tmp_path, kind="folder"), pytest.raises(StoreError, match="another process"):
        claim(tmp_path, kind="folder")


def test_without_flock_a_killed_job_bars_nobody_and_the_user_is_told(tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / ".lock").write_text("4242\nanother-node\n")
    claim(tmp_path, kind="folder")
    assert caplog.messages == [
        f"{tmp_path}: its file system has no locks; let nothing else write to it"
    ]


@pytest.mark.parametrize(
    "module", ["pipelines.commands", "extract.store", "captioner.metrics.scoring"]
)
def test_windows_is_refused_in_one_line(module):
    # These are loaded first, since the standard library too asks which platform it is on.
    program = (
        "import logging, os, pkgutil, sys, click, numpy;"
        "sys.platform, sys.modules['fcntl'] = 'win32', None; del os.register_at_fork;"
        f"import {module}"
    )
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "captioner does not run on Windows itself; install it under WSL\n"
