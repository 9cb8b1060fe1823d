import random
import stat

import pytest

from extract.base.errors import CaptionerError
from extract.base.files import atomic_folder, atomic_write
from extract.base.formats import Format
from extract.base.safe_text import from_spreadsheet, spreadsheet_text


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("permissions", [0o600, 0o664, 0o444])
def test_a_file_keeps_its_permissions_and_its_link(tmp_path, permissions):
    real, link = tmp_path / "elsewhere" / "real.csv", tmp_path / "link.csv"
    real.parent.mkdir()
    real.write_text("old")
    real.chmod(permissions)
    link.symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
        assert [mode(path) for path in real.parent.glob(".*")] == [0o600]
    assert link.is_symlink() and (real.read_text(), mode(real)) == ("new", permissions)


def test_a_linked_copy_of_a_run_leaves_the_original_alone(tmp_path):
    (original := tmp_path / "theirs.safetensors").write_text("theirs")
    (run := tmp_path / "run").mkdir()
    (run / "run.json").write_text('{"format": "captioner-run"}')
    (run / "xe.safetensors").symlink_to(original)
    with atomic_write(run / "xe.safetensors") as file:
        file.write(b"ours")
    assert (original.read_text(), (run / "xe.safetensors").read_text()) == ("theirs", "ours")


def test_a_folder_keeps_its_permissions_and_its_link(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.mkdir(0o700)
    link.symlink_to(real)
    with atomic_folder(link) as folder:
        (folder / "a").write_text("new")
    assert link.is_symlink() and ((real / "a").read_text(), mode(real)) == ("new", 0o700)


def test_any_text_comes_back_from_a_spreadsheet_and_none_is_a_formula():
    chance = random.Random(0)
    for _ in range(2000):
        text = "".join(chance.choices("'= +-@\ta", k=chance.randrange(5)))
        cell = spreadsheet_text(text)
        assert from_spreadsheet(cell) == text
        assert not cell.lstrip(" ").startswith(tuple("=+-@\t"))
    assert spreadsheet_text("'tis a dog") == from_spreadsheet("'tis a dog") == "'tis a dog"


THING = Format(
    "thing", [lambda old: old | {"n": old["n"] + 1}, lambda old: old | {"n": old["n"] * 10}]
)


@pytest.mark.parametrize(("version", "n"), [(1, 20), (2, 10), (3, 1)])
def test_a_format_takes_the_steps_from_a_files_version_on(tmp_path, version, n):
    Format("thing", THING.steps[: version - 1]).write(tmp_path / "a.json", {"n": 1})
    with THING.reading(tmp_path / "a.json") as fields:
        assert (fields["version"], fields["n"]) == (version, n)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "thing", "version": 4}', "thing version 4 is from a later release"),
        ('{"format": "other", "version": 1}', "not a thing file"),
        ('{"format": "thing", "version": 0}', "damaged"),
        ('{"format": "thing", "version": "1"}', "damaged"),
        ('{"format": "thing", "version": 3}', "damaged .it lacks 'n'"),
        ("[]", "damaged"),
        ("[" * 100_000, "damaged"),
    ],
    ids=lambda value: value[:40],
)
def test_a_format_refuses_by_name_what_it_cannot_read(tmp_path, text, message):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(CaptionerError, match=f"a.json: {message}"), THING.reading(path) as fields:
        fields["n"]


@pytest.mark.parametrize("stem", ["a" * 251, "猫" * 83])
def test_the_longest_name_can_be_written(tmp_path, stem):
    with atomic_write(path := tmp_path / f"{stem}.txt") as file:
        file.write(b"a cat")
    with atomic_folder(tmp_path / stem):
        pass
    assert path.read_text() == "a cat" and len([*tmp_path.iterdir()]) == 2
