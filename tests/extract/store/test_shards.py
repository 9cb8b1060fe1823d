import os
import random
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import pytest

from extract.store import Origin, ViewRecord
from extract.store.records import encode
from extract.store.shards import DamagedShardError, read_entries, read_record, write_shard


def write(path, records):
    write_shard(path, [(record, encode(record, "float16")) for record in records])


def make_records(count, width):
    generator = np.random.default_rng(count)
    return [
        ViewRecord(
            f"{n}.jpg",
            generator.normal(size=(generator.integers(1, 40), width)).astype(np.float16),
            width=n + 1,
            height=7,
            origin=Origin(0, f"{n}.jpg", n, n, "digest"),
        )
        for n in range(count)
    ]


def read_all(folder):
    return [read_record(folder, entry)[0] for entry in read_entries(folder, "shard")]


@pytest.mark.parametrize(("count", "width"), [(1, 1), (3000, 1), (700, 60), (20, 2048)])
def test_we_read_what_lmdb_reads(tmp_path, count, width):
    """Values within a leaf, in overflow pages and on the border; trees of one level and more."""
    records = make_records(count, width)
    write(tmp_path / "shard", records)
    assert read_all(tmp_path) == records
    ours = [read_record(tmp_path, entry)[1] for entry in read_entries(tmp_path, "shard")]
    database = lmdb.open(str(tmp_path / "shard"), subdir=False, readonly=True, lock=False)
    with database, database.begin() as transaction:
        assert ours == [value for _, value in transaction.cursor()]


def test_a_slow_read_holds_up_no_other(tmp_path, monkeypatch):
    records = make_records(4, 8)
    write(tmp_path / "shard", records)
    entries = read_entries(tmp_path, "shard")
    read_record(tmp_path, entries[0])
    together, pread = threading.Barrier(len(entries), timeout=60), os.pread

    def only_with_all_the_others(*arguments):
        together.wait()
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", only_with_all_the_others)
    with ThreadPoolExecutor(len(entries)) as pool:
        assert list(pool.map(lambda entry: read_record(tmp_path, entry)[0], entries)) == records
    assert together.n_waiting == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit that is enforced")
def test_a_shard_is_written_and_read_under_a_limit_on_address_space(tmp_path):
    program = f"""if True:
        import pathlib, resource, numpy
        from extract.store import records, shards, ViewRecord
        resource.setrlimit({resource.RLIMIT_AS}, (32 << 30, 32 << 30))
        folder = pathlib.Path({str(tmp_path)!r})
        record = ViewRecord("a", numpy.ones((2, 3)))
        shards.write_shard(folder / "shard", [(record, records.encode(record, "float16"))])
        print(shards.read_record(folder, *shards.read_entries(folder, "shard"))[0].features.sum())
    """
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.stdout == "6.0\n", done.stderr


def test_a_damaged_trailer_gives_the_records_or_an_error(tmp_path):
    records = make_records(5, 8)
    write(path := tmp_path / "shard", records)
    original, generator = path.read_bytes(), random.Random(0)
    trailer = original.rindex(b'{"version"')
    noticed = 0
    for trial in range(2000):
        data = bytearray(original)
        start = generator.randrange(trailer if trial % 2 else len(data) - 32, len(data))
        length = generator.randint(1, 16)
        old = data[start : start + length]
        data[start : start + length] = generator.choice(
            [b"", bytes(len(old)), b"\xff" * len(old), generator.randbytes(len(old)), old * 2]
        )
        path.write_bytes(data)
        try:
            assert read_all(tmp_path) == records
        except DamagedShardError:
            noticed += 1
    assert noticed > 1900  # the rest wrote what was there already


def test_a_footer_of_zeros_is_damage(tmp_path):
    write(path := tmp_path / "shard", make_records(1, 8))
    path.write_bytes(path.read_bytes()[:-20] + bytes(12) + b"CAPSHARD")
    with pytest.raises(DamagedShardError, match="index fails its checksum"):
        read_all(tmp_path)
