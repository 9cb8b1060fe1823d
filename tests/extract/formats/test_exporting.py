import base64
import csv
from dataclasses import replace

import h5py
import numpy as np
import pytest

from extract.base.errors import ExtractError, StoreError
from extract.formats.exporting import export_features
from extract.formats.ids import ids_for
from extract.formats.importing import import_features
from extract.store import FeatureStore, Origin, StoreWriter, ViewInfo, ViewRecord
from tests.support.published_features import made_up_image

FORMATS = ["tsv", "npz", "hdf5"]
COCO_KEYS = ["train2014/COCO_train2014_000000000009.jpg", "val2014/COCO_val2014_000000000042.jpg"]


def make_store(path, keys=COCO_KEYS, dtype="float16"):
    size = {"width": 640, "height": 480}
    grids = np.random.default_rng(0).random((len(keys), 49, 16))
    with StoreWriter(path) as writer:
        for view in ("grid", "regions"):
            writer.ensure_view(view, ViewInfo(16, dtype, {}))
        for seed, key in enumerate(keys):
            writer.add_shard("grid", [ViewRecord(key, grids[seed], **size)])
            writer.add_shard("regions", [ViewRecord(key, **made_up_image(seed), **size)])
    return FeatureStore(path)


def round_trip(store, folder, format, **options):
    export_features(store.path, folder / "export", format, **options)
    settings = {"store.dtype": store.views["regions"].dtype}
    assert import_features([folder / "export"], folder / "back", settings).skipped == {}
    return FeatureStore(folder / "back")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_is_exact(tmp_path, format, dtype):
    store = make_store(tmp_path / "store", dtype=dtype)
    back = round_trip(store, tmp_path, format)
    labels = ["scores", "class_ids", "attribute_ids", "attribute_scores"]
    lost = dict.fromkeys(labels if format == "tsv" else [])
    for key, image_id in zip(COCO_KEYS, ["9", "42"], strict=True):
        was, now = store[key], back[image_id]
        assert (now.width, now.height) == (was.width, was.height)
        assert now.views["regions"] == replace(was.views["regions"], key=image_id, **lost)
        np.testing.assert_equal(now.grid, was.grid if format == "hdf5" else None)


def test_a_stale_view_is_listed(tmp_path):
    for view, digests in {"regions": "aa", "grid": "ab"}.items():
        with StoreWriter(tmp_path / "store") as writer:
            writer.ensure_view(view, ViewInfo(4, "float32", {}))
            origins = {key: Origin(0, key, 1, 1, d) for key, d in zip("xy", digests, strict=True)}
            records = [ViewRecord(k, np.ones((2, 4)), origin=o) for k, o in origins.items()]
            writer.add_shard(view, records)
    result = export_features(tmp_path / "store", tmp_path / "out", "npz")
    assert result.images == 1
    assert result.skipped == {"y": "its image has changed; run `extract --views regions`"}


@pytest.mark.parametrize("format", ["npz", "hdf5"])
def test_the_grid_alone(tmp_path, format):
    store = make_store(tmp_path / "store")
    back = round_trip(store, tmp_path, format, views=["grid"])
    assert list(back.views) == ["grid"]
    np.testing.assert_array_equal(back["9"].grid, store[COCO_KEYS[0]].grid)


def test_the_published_tsv_comes_back_byte_for_byte(shared_data, tmp_path):
    (published,) = (shared_data / "features").glob("*.tsv")
    exact = {"store.dtype": "float32"}
    source = published
    for format in ("hdf5", "npz", "tsv"):
        import_features([source], tmp_path / f"before-{format}", exact)
        source = export_features(tmp_path / f"before-{format}", tmp_path / format, format).out
    lines = [sorted(path.read_bytes().splitlines(keepends=True)) for path in (source, published)]
    assert lines[0] == lines[1]


def test_other_projects_find_what_they_look_for(tmp_path):
    record = make_store(tmp_path / "store")[COCO_KEYS[1]]
    for format in FORMATS:
        export_features(tmp_path / "store", tmp_path / format, format)

    def check(found, expected):
        np.testing.assert_array_equal(found, expected.astype(np.float32), strict=True)

    with (tmp_path / "tsv").open(newline="") as file:
        *head, boxes, features = list(csv.reader(file, delimiter="\t"))[1]
    assert list(map(int, head)) == [42, 640, 480, 4]
    check(np.frombuffer(base64.b64decode(boxes), np.float32).reshape(4, -1), record.boxes)
    check(np.frombuffer(base64.b64decode(features), np.float32).reshape(4, -1), record.regions)

    with np.load(tmp_path / "npz/features_att/42.npz") as archive:
        check(archive["feat"], record.regions)
    check(np.load(tmp_path / "npz/features_fc/42.npy"), record.regions.astype("f4").mean(axis=0))
    check(np.load(tmp_path / "npz/features_box/42.npy"), record.boxes)

    with h5py.File(tmp_path / "hdf5") as file:
        check(file["42_features"][()], record.regions)
        check(file["42_grids"][()], record.grid)
        check(file["42_boxes"][()], record.boxes)
        assert file["42_size"][()].tolist() == [[480, 640]]


@pytest.mark.parametrize(
    "keys, ids",
    [
        (["000000000790.jpg", "COCO_val2014_000000000042"], ["790", "42"]),
        (
            ["images/1000268201_693b08cb0e.jpg", "007.png", "v1.2"],
            ["1000268201_693b08cb0e", "007", "v1.2"],
        ),
        (["000000000042.jpg", "42.jpg"], ["000000000042", "42"]),
        (["12.00.jpg", "1,234.jpg"], ["12.00.jpg", "1,234.jpg"]),
        (["train/1.jpg", "val/1.jpg"], ["train%2F1.jpg", "val%2F1.jpg"]),
    ],
)
def test_ids(keys, ids):
    assert list(ids_for(keys, keep_keys=False).values()) == ids


@pytest.mark.parametrize("format", FORMATS)
def test_any_key_stays_inside_the_export_and_comes_back(tmp_path, format):
    keys = ["../../up", f"{tmp_path}/absolute", "..", ".", "a\\b", "a\tb\nc", '"q"', "a%2Fb", " é "]
    store = make_store(tmp_path / "store", keys)
    folder = tmp_path / "a" / "b"
    assert set(round_trip(store, folder, format, keep_keys=True)) == set(keys)
    homes = [store.path, folder / "export", folder / "back"]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(any(path.is_relative_to(home) for home in homes) for path in files)


@pytest.mark.parametrize("format", FORMATS)
def test_a_failed_export_leaves_nothing(tmp_path, format):
    store = make_store(tmp_path / "store")
    record = store[COCO_KEYS[1]]
    shard = store.path / store.entries("regions")[COCO_KEYS[1]].shard
    shard.write_bytes(
        shard.read_bytes().replace(record.boxes.tobytes(), bytes(record.boxes.nbytes))
    )
    with pytest.raises(StoreError):
        export_features(store.path, tmp_path / "out" / "export", format)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_is_overwritten(tmp_path, format):
    store = make_store(tmp_path / "store")
    for out in (store.path, store.path / "store.json"):
        with pytest.raises(ExtractError, match=r"already exists|belongs to the store"):
            export_features(store.path, out, format)


@pytest.mark.parametrize(
    "format, views, cause",
    [
        ("tsv", [], "needs boxes and the image's size"),
        ("hdf5", ["grid", "regions"], "holds no grid"),
    ],
)
def test_what_cannot_be_exported(tmp_path, format, views, cause):
    np.savez(tmp_path / "9.npz", feat=np.ones((3, 16)))
    import_features([tmp_path / "9.npz"], tmp_path / "store")
    with pytest.raises(ExtractError, match=cause):
        export_features(tmp_path / "store", tmp_path / "export", format, views)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    "format, views, cause",
    [("tsv", "grid", "tsv holds regions, not grid"), ("npz", "grid,regions", "regions or grid")],
)
def test_what_a_format_cannot_hold(tmp_path, format, views, cause):
    with pytest.raises(ExtractError, match=cause):
        export_features(make_store(tmp_path / "store").path, tmp_path / "export", format, views)
