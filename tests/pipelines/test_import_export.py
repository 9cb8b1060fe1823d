import json

import pytest
from click.testing import CliRunner

from extract.base.errors import StoreError
from extract.formats.exporting import export_features
from extract.formats.importing import import_features
from extract.store import FeatureStore
from pipelines.commands import main
from tests.support.processes import CLI, Process, small_disk
from tests.support.published_features import made_up_image, tsv_text, write_tsv

IMAGES = {number: made_up_image(number) for number in range(1, 8)}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_import_and_export(tmp_path):
    source, store, out = (
        write_tsv(tmp_path / "a.tsv", IMAGES),
        tmp_path / "store",
        tmp_path / "b.tsv",
    )
    imported = run("import", source, "--out", store, "--set", "store.dtype=float32")
    assert "7 imported, 0 unchanged, 0 skipped (regions from bottom-up-tsv)" in imported.stdout
    exported = run("export", store, "--format", "tsv", "--out", out, "--json")
    assert json.loads(exported.stdout)["images"] == 7
    assert out.read_bytes() == source.read_bytes()


def test_a_truncated_file_ends_with_status_3(tmp_path):
    (tmp_path / "a.tsv").write_bytes(tsv_text(IMAGES)[:-21].encode())
    result = run("import", tmp_path / "a.tsv", "--out", tmp_path / "store", "--json")
    assert (result.exit_code, json.loads(result.stdout)["imported"]) == (3, 6)
    assert f"{tmp_path / 'a.tsv'}, line 7: features is not valid base64" in result.stderr


def test_failures_are_one_line(tmp_path):
    missing = run("import", tmp_path / "a.tsv", "--out", tmp_path / "store")
    assert missing.stderr == f"Error: {tmp_path / 'a.tsv'}: no such file or folder\n"
    assert missing.exit_code == 1
    misspelt = run("import", tmp_path, "--set", "dtype=float32")
    assert misspelt.exit_code == 2
    assert "store.dtype" in misspelt.stderr


@pytest.mark.parametrize("format", ["tsv", "npz", "hdf5"])
def test_a_second_export_to_the_same_path_is_refused(tmp_path, monkeypatch, format):
    run("import", write_tsv(tmp_path / "a.tsv", IMAGES), "--out", tmp_path / "store")
    out, read_view = tmp_path / "export", FeatureStore.read_view

    def overtaken(store, key, view):
        if key == "4":
            monkeypatch.undo()
            with pytest.raises(StoreError, match=f"{out}: another process is writing"):
                export_features(tmp_path / "store", out, format)
        return read_view(store, key, view)

    monkeypatch.setattr(FeatureStore, "read_view", overtaken)
    export_features(tmp_path / "store", out, format)
    assert FeatureStore.read_view is read_view
    assert import_features(out, tmp_path / "back").imported == len(IMAGES)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tsv", "npz", "hdf5"])
def test_a_full_disk_is_named_and_leaves_no_export(tmp_path, format):
    images = {number: made_up_image(number, width=2048) for number in range(40)}
    run("import", write_tsv(tmp_path / "a.tsv", images), "--out", tmp_path / "store")
    with small_disk(disk := tmp_path / "disk", "200k"):
        command = [*CLI, "export", tmp_path / "store", "--format", format, "--out", disk / "out"]
        with Process(command, tmp_path) as process:
            last = process.finish(status=1).splitlines()[-1]
        assert last == f"Error: {disk / 'out'}: No space left on device"
        assert list(disk.iterdir()) == []
