import json
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from extract.store import FeatureStore
from pipelines.commands import main
from tests.support.published_features import made_up_image, tsv_text, write_tsv

IMAGES = {number: made_up_image(number) for number in range(1, 8)}

# Runs a command, and kills its own process at the Nth step that writes or commits anything.
KILLED_COMMAND = """
import itertools, os, signal, sys
from extract.store import shards
from pipelines.commands import main

steps = itertools.count(1)

def lethal(function):
    def call(*arguments):
        if next(steps) == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return call

os.fsync, os.replace, shards.encode = map(lethal, (os.fsync, os.replace, shards.encode))
main(sys.argv[2:])
"""


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_until_killed(step, *arguments):
    """Whether the command was killed before it could finish."""
    command = [sys.executable, "-c", KILLED_COMMAND, str(step), *map(str, arguments)]
    status = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=300).returncode
    assert status in (0, -signal.SIGKILL)
    return status != 0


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


def shards_of(store):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in store.glob("*/*.lmdb")}


def records_of(store):
    return {key: asdict(record) for key, record in FeatureStore(store).items()}


@pytest.mark.slow
def test_import_survives_a_kill_at_every_step(tmp_path):
    images = {number: IMAGES[number] for number in (1, 2, 3)}
    command = ["import", write_tsv(tmp_path / "a.tsv", images), "--set", "store.shard_size=2"]
    run(*command, "--out", tmp_path / "undisturbed")
    step, committed_counts = 1, set()
    while run_until_killed(step, *command, "--out", store := tmp_path / f"store{step}"):
        committed = shards_of(store)
        committed_counts.add(len(committed))
        rerun = json.loads(run(*command, "--out", store, "--json").stdout)
        assert rerun["unchanged"] == min(2 * len(committed), 3)
        assert committed.items() <= shards_of(store).items()
        np.testing.assert_equal(records_of(store), records_of(tmp_path / "undisturbed"))
        others = {path.name for path in store.rglob("*") if path not in shards_of(store)}
        assert len(shards_of(store)) == 2
        assert others - {".lock"} == {"store.json", "regions", "ledger.txt"}
        step += 1
    assert committed_counts == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tsv", "npz", "hdf5"])
def test_a_killed_export_shows_nothing_and_is_cleared_by_the_next(tmp_path, format):
    run("import", write_tsv(tmp_path / "a.tsv", IMAGES), "--out", tmp_path / "store")
    out = tmp_path / "exports" / "features"
    command = ["export", tmp_path / "store", "--format", format, "--out", out]
    assert run_until_killed(1, *command)
    assert not out.exists()
    assert run(*command).exit_code == 0
    assert list(out.parent.iterdir()) == [out]
