"""A result replaces only what we wrote, and the user has not changed."""

import pytest

from extract.base.outputs import OutputError, replacing


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


def test_our_own_and_empty_files_are_replaced_through_a_link(tmp_path):
    (file := tmp_path / "file").touch()
    (link := tmp_path / "link").symlink_to(file)
    write(file, "first")
    write(link, "second")
    write(file, "third")
    assert link.is_symlink() and link.read_text() == "third"


def test_an_edit_made_during_the_work_is_kept(tmp_path):
    write(file := tmp_path / "file", "ours")
    with pytest.raises(OutputError, match="would be overwritten"), replacing(file) as partial:
        partial.write_text("ours again")
        file.write_text("theirs")
    assert file.read_text() == "theirs" and not [*tmp_path.glob(".*.partial")]
