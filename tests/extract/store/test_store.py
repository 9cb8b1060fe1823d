import json
import multiprocessing
import os
import pickle
import random
import shutil

import numpy as np
import psutil
import pytest

from extract.base.errors import StoreError
from extract.store import FeatureStore, KeyMatcher, StoreWriter, ViewInfo, ViewRecord
from extract.store.upkeep import verify_store

INFO = ViewInfo(512, "float16", {"backbone": "one"})


def features_of(number):
    return np.random.default_rng(number).normal(size=(1 + number % 7, 512)).astype(np.float16)


def add(path, numbers, view="regions", shift=0):
    with StoreWriter(path) as writer:
        writer.ensure_view(view, INFO)
        writer.add_shard(view, (ViewRecord(f"{n}.jpg", features_of(n + shift)) for n in numbers))


@pytest.fixture
def store(tmp_path):
    add(tmp_path / "store", range(6))
    add(tmp_path / "store", range(6, 12))
    return tmp_path / "store"


def first_shard(store):
    return min(store.glob("regions/*.lmdb"))


def test_every_field_comes_back(tmp_path):
    side = {"boxes": np.arange(12.0).reshape(3, 4), "scores": np.array([0.5, 0.25, 1])}
    side |= {"class_ids": np.array([7, 8, 1599]), "attribute_ids": np.array([0, 1, 2])}
    key = "é/" + "long" * 300 + ".jpg"
    with StoreWriter(tmp_path) as writer:
        writer.ensure_view("regions", INFO)
        writer.add_shard("regions", [ViewRecord(key, features_of(2), **side, width=5, height=9)])
    record = FeatureStore(tmp_path)[key]
    np.testing.assert_array_equal(record.regions, features_of(2), strict=True)
    for name, array in side.items():
        np.testing.assert_array_equal(getattr(record, name), array)
    assert (record.grid, record.width, record.height) == (None, 5, 9)


def test_it_is_a_mapping_in_which_the_later_generation_wins(store):
    add(store, [3], shift=1)
    add(store, [3, 50], view="grid")
    opened = FeatureStore(store)
    assert len(opened) == 13
    assert opened.get("nothing") is None
    np.testing.assert_array_equal(opened["3.jpg"].regions, features_of(4))
    np.testing.assert_array_equal(opened["3.jpg"].grid, features_of(3))
    assert opened["50.jpg"].regions is None


@pytest.mark.parametrize(("value", "message"), [(7e4, "overflow float16"), (np.nan, "NaN")])
def test_what_float16_cannot_hold_is_refused_and_leaves_nothing(store, value, message):
    before = sorted(store.rglob("*"))
    with StoreWriter(store) as writer, pytest.raises(StoreError, match=f"bad.jpg: .*{message}"):
        records = [
            ViewRecord("ok.jpg", features_of(0)),
            ViewRecord("bad.jpg", np.full((1, 512), value)),
        ]
        writer.add_shard("regions", records)
    assert sorted(store.rglob("*")) == before


def test_another_extractor_is_refused_but_another_provenance_is_not(store):
    with StoreWriter(store) as writer:
        writer.ensure_view("regions", ViewInfo(512, "float16", INFO.identity, {"device": "cuda"}))
        with pytest.raises(StoreError, match="backbone is one, not two"):
            writer.ensure_view("regions", ViewInfo(512, "float16", {"backbone": "two"}))
        with pytest.raises(StoreError, match="dtype is float16, not float32"):
            writer.ensure_view("regions", ViewInfo(512, "float32", INFO.identity))


def test_an_images_size_is_the_frame_of_its_boxes(tmp_path):
    with StoreWriter(tmp_path) as writer:
        for view, sizes in {"grid": [(8, 6), (8, 6)], "regions": [(4, 3), (None, None)]}.items():
            writer.ensure_view(view, INFO)
            for key, (width, height) in zip("ab", sizes, strict=True):
                writer.add_shard(
                    view, [ViewRecord(key, features_of(0), width=width, height=height)]
                )
    assert list(map(FeatureStore(tmp_path).image_size, "ab")) == [(4, 3), (8, 6)]


def test_two_writers_are_refused_while_readers_go_on(store):
    with StoreWriter(store):
        with pytest.raises(StoreError, match="another process is writing"):
            add(store, [99])
        assert len(FeatureStore(store)) == 12


def test_somebodys_folder_is_not_taken_over(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(StoreError, match="not a feature store"):
        add(tmp_path, [0])
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_later_format_is_refused(store):
    manifest = json.loads((store / "store.json").read_text())
    (store / "store.json").write_text(json.dumps({**manifest, "version": 99}))
    with pytest.raises(StoreError, match="later release"):
        FeatureStore(store)


def _send_record(store, queue):
    queue.put(store["5.jpg"].regions)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_and_pickled_readers(store):
    opened = FeatureStore(store)
    expected = opened["5.jpg"].regions
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=_send_record, args=(opened, queue))
    child.start()
    np.testing.assert_array_equal(queue.get(timeout=60), expected)
    child.join()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(opened))["5.jpg"].regions, expected)


def test_a_reader_keeps_no_shard_open_or_mapped(store):
    opened, process = FeatureStore(store), psutil.Process()
    assert len(list(opened.values())) == 12
    held = [*process.open_files(), *process.memory_maps()]
    assert [file.path for file in held if file.path.startswith(str(store))] == []


def test_imported_features_are_known_again_under_another_key_and_precision(tmp_path):
    features = features_of(6)
    other = np.concatenate([features[:-1], features[:1]])
    for dtype, key in {"float16": "a", "float32": "a-longer-name"}.items():
        with StoreWriter(tmp_path / dtype) as writer:
            writer.ensure_view("regions", ViewInfo(512, dtype, {}))
            writer.add_shard("regions", [ViewRecord("b", other), ViewRecord(key, features)])
    half, full = FeatureStore(tmp_path / "float16"), FeatureStore(tmp_path / "float32")
    assert (
        half.digests(["a"])["a"]
        == full.digests(["a-longer-name"])["a-longer-name"]
        != half.digests(["b"])["b"]
        == full.digests(["b"])["b"]
    )


def test_no_damage_gives_wrong_features_or_a_crash(store, tmp_path):
    """Seeded cuts and overwrites, half of them aimed at LMDB's page headers."""
    generator, original = random.Random(0), first_shard(store).read_bytes()
    noticed = 0
    for trial in range(300):
        data = bytearray(original)
        at = generator.randrange(len(data))
        if trial % 2:
            at = min(at // 4096 * 4096 + generator.randrange(24), len(data) - 1)
        if trial % 10 == 0:
            del data[at : generator.choice([None, at + 4096])]
        else:
            data[at] ^= generator.randrange(1, 256)
        (tmp_path / "new").write_bytes(data)
        (tmp_path / "new").replace(first_shard(store))
        try:
            opened = FeatureStore(store)
            for number in range(12):
                np.testing.assert_array_equal(opened[f"{number}.jpg"].regions, features_of(number))
        except StoreError as error:
            assert first_shard(store).name in str(error)
            noticed += 1
    assert noticed > 150  # the rest fell on bytes that nothing reads


def test_a_shard_cut_or_removed_while_open_is_an_error(store):
    opened, shard = FeatureStore(store), first_shard(store)
    assert opened["5.jpg"].regions is not None
    os.truncate(shard, 9000)
    with pytest.raises(StoreError, match=f"{shard.name}: the shard is truncated"):
        opened["5.jpg"]
    shard.unlink()
    with pytest.raises(StoreError, match=f"{shard.name}: the shard is missing"):
        opened["5.jpg"]


@pytest.mark.parametrize(
    ("damage", "lost"), [("alter", [3]), ("cut", range(6)), ("remove", range(6))]
)
def test_repair_drops_only_what_is_damaged(store, damage, lost):
    shard = first_shard(store)
    data = shard.read_bytes()
    shard.unlink()
    if damage != "remove":
        altered = data.replace(features_of(3).tobytes()[:64], bytes(64))
        shard.write_bytes(altered if damage == "alter" else data[:-1])
    assert list(verify_store(store).damage) == [f"regions/{shard.name}"]
    assert verify_store(store, repair=True).repaired
    assert not verify_store(store).damage
    assert set(FeatureStore(store)) == {f"{n}.jpg" for n in range(12) if n not in lost}
    assert len(list(store.glob("damaged/*"))) == (damage != "remove")


def test_a_moved_store_opens_and_a_commit_needs_no_ledger_line(store, tmp_path):
    moved = shutil.move(store, tmp_path / "elsewhere")
    (moved / "regions" / "ledger.txt").write_text(first_shard(moved).name + "\n000002-00")
    assert len(FeatureStore(moved)) == 12


@pytest.mark.parametrize(
    ("name", "image_id", "keys"),
    [
        ("cat.jpg", None, ["cat.jpg"]),
        ("photos/cat.jpg", None, ["cat.jpg"]),
        ("dog.png", None, ["sub/dog.jpg"]),
        ("dog", None, ["sub/dog.jpg"]),
        ("42", 42, ["COCO_val2014_000000000042.jpg"]),
        ("000000000042.jpg", None, ["COCO_val2014_000000000042.jpg"]),
        ("val2014/COCO_val2014_000000000007.jpg", 7, ["7"]),
        ("data/val/x.jpg", None, ["val/x.jpg"]),
        ("train/x.jpg", None, ["x.jpg"]),
        ("other/x.jpg", None, ["x.jpg", "val/x.jpg"]),
        ("bird.jpg", None, []),
    ],
)
def test_matching(name, image_id, keys, tmp_path):
    paths = dict.fromkeys(["cat.jpg", "sub/dog.jpg", "COCO_val2014_000000000042.jpg", "7"])
    paths |= {"x.jpg": tmp_path / "train/x.jpg", "val/x.jpg": tmp_path / "val/x.jpg"}
    assert KeyMatcher(paths).match(name, image_id) == keys


def test_another_file_is_not_taken_for_a_missing_one(tmp_path):
    for folder in ("train", "val"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "001.jpg").touch()
    matcher = KeyMatcher({"001.jpg": tmp_path / "train" / "001.jpg"})
    assert matcher.match("val/001.jpg") == matcher.match("zebra.jpg", 1) == []
    assert matcher.match("elsewhere/001.jpg") == ["001.jpg"]
    assert KeyMatcher({"1": None}).match("zebra.jpg", 1) == ["1"]
