import json
import random

import numpy as np
import pytest

from extract.base.errors import StoreError
from extract.store import FeatureStore, Origin, StoreWriter, ViewInfo, ViewRecord, shards
from extract.store.upkeep import compact_store, verify_store
from tests.support.commands import error_of, run_command


def add(store, value, *shards, view="regions", digest=None):
    """Each shard is given as its one-letter keys."""
    origin = digest and Origin(0, "image", 1, 1, digest)
    with StoreWriter(store) as writer:
        writer.ensure_view(view, ViewInfo(2048, "float16", {}))
        for keys in shards:
            features = [np.full((2, 2048), value + ord(key) / 128) for key in keys]
            records = zip(keys, features, strict=True)
            writer.add_shard(view, [ViewRecord(*record, origin=origin) for record in records])


def values(store):
    return {key: int(record.regions[0, 0]) for key, record in store.items()}


def size(store):
    return sum(path.stat().st_size for path in store.glob("*/*.lmdb"))


@pytest.fixture
def store(tmp_path):
    add(tmp_path, 1, "ab", "cde", "f")
    add(tmp_path, 2, "abc")
    return tmp_path


LATEST = {"a": 2, "b": 2, "c": 2, "d": 1, "e": 1, "f": 1}


def test_the_command_frees_what_it_says_and_leaves_other_shards_alone(store):
    before, untouched = size(store), store / "regions" / "000001-000002.lmdb"
    inode = untouched.stat().st_ino
    result = json.loads(run_command("compact", store, "--json").stdout)
    assert (result["records"], result["shards"]) == (3, 2)
    assert result["bytes_freed"] == before - size(store) > 3 * 8192
    assert untouched.stat().st_ino == inode
    assert values(FeatureStore(store)) == LATEST
    assert vars(verify_store(store)) == {"shards": 3, "records": 6, "damage": {}, "repaired": False}
    assert "0 superseded record(s)" in run_command("compact", store).stdout


@pytest.mark.parametrize("seed", range(5))
def test_a_reader_that_opened_before_reads_the_same_after(tmp_path, seed):
    generator, expected = random.Random(seed), {}
    for value in range(5):
        shards = [generator.choices("abcdefghij", k=generator.randint(1, 4)) for _ in range(2)]
        add(tmp_path, value, *shards)
        expected |= {key: value for keys in shards for key in keys}
    opened = FeatureStore(tmp_path)
    assert values(opened) == expected
    assert compact_store(tmp_path).records
    assert values(opened) == values(FeatureStore(tmp_path)) == expected
    assert verify_store(tmp_path).records == len(expected)


def test_a_reader_older_than_a_replacement_is_told_and_never_given_another_record(tmp_path):
    add(tmp_path, 1, "ab", "cd")
    opened = FeatureStore(tmp_path)
    add(tmp_path, 2, "abc")
    compact_store(tmp_path)
    assert opened["d"] == FeatureStore(tmp_path)["d"]
    for key in "ac":  # Its shard is gone; its shard was rewritten.
        with pytest.raises(StoreError, match=f"{key} has changed since the store was opened"):
            opened[key]


@pytest.mark.parametrize("reading", [FeatureStore, verify_store])
def test_a_store_that_is_added_to_and_compacted_while_it_is_listed(store, monkeypatch, reading):
    read_entries = shards.read_entries

    def overtaken(*arguments):
        monkeypatch.undo()
        add(store, 3, "df")
        compact_store(store)
        return read_entries(*arguments)

    monkeypatch.setattr(shards, "read_entries", overtaken)
    if reading is FeatureStore:
        assert values(FeatureStore(store)) == LATEST | {"d": 3, "f": 3}
    else:
        assert verify_store(store).damage == {}


def test_a_view_of_an_images_earlier_version_is_dropped_too(tmp_path):
    add(tmp_path, 1, "ab", view="grid", digest="old")
    add(tmp_path, 1, "ab", digest="old")
    add(tmp_path, 2, "b", view="grid", digest="new")
    add(tmp_path, 2, "b", digest="new")
    add(tmp_path, 2, "a", view="grid", digest="new")
    before = dict(FeatureStore(tmp_path))
    assert before["a"].regions is None
    assert compact_store(tmp_path).records == 4
    assert dict(FeatureStore(tmp_path)) == before


def test_damage_is_not_copied_and_no_store_is_made(store):
    shard = store / "regions" / "000001-000001.lmdb"
    features = FeatureStore(store)["d"].regions.tobytes()
    shard.write_bytes(damaged := shard.read_bytes().replace(features, bytes(len(features))))
    assert "the record of d is damaged" in error_of("compact", store)
    assert shard.read_bytes() == damaged
    assert "not a feature store" in error_of("compact", store / "nothing")
    assert not (store / "nothing").exists()
    with StoreWriter(store):
        assert "another process is writing" in error_of("compact", store)
