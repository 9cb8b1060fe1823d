"""A .npy file an image, Oscar's TSV, and stacked arrays with their ids."""

import json
import pickle

import h5py
import numpy as np
import pytest

from extract.base.errors import ExtractError, SettingsError
from extract.formats.ids import without_decimals
from extract.formats.importing import import_features
from extract.store import FeatureStore
from tests.support.commands import run_command
from tests.support.published_features import encoded

IDS = [30, 9, 25]
FEATURES = np.random.default_rng(0).random((3, 6, 16), np.float32)
BOXES = np.sort(np.random.default_rng(1).random((3, 6, 4), np.float32))
COUNTS = [6, 2, 4]


@pytest.fixture
def load(tmp_path):
    def load(*paths, skipped=0, **options):
        result = import_features(paths, tmp_path / "store", {"store.dtype": "float32"}, **options)
        assert len(result.skipped) == skipped, result.skipped
        return FeatureStore(result.store)

    return load


def assert_holds(store, view, features, boxes=None):
    assert (list(store.views), set(store)) == ([view], set(map(str, IDS)))
    for at, image_id in enumerate(IDS):
        record = store.read_view(str(image_id), view)
        np.testing.assert_array_equal(record.features, features[at])
        assert (record.boxes is None) == (boxes is None)
        if boxes is not None:
            np.testing.assert_allclose(record.boxes, boxes[at], rtol=1e-6)


def cut(arrays):
    return [array[:count] for array, count in zip(arrays, COUNTS, strict=True)]


def write_arrays(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for image_id, array in zip(IDS, arrays, strict=True):
        np.save(folder / f"{image_id}.npy", array)
    return folder


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


MAPS = FEATURES.reshape(3, 2, 3, 16)
SHAPES = {
    "rows": (FEATURES, "regions", FEATURES),
    "a batch of rows": (FEATURES[:, None], "regions", FEATURES),
    "a vector": (FEATURES[:, 0], "regions", FEATURES[:, :1]),
    "a map": (MAPS, "grid", FEATURES),
    "torch's map": (MAPS.transpose(0, 3, 1, 2)[:, None], "grid", FEATURES),
    "torch's pooled map": (FEATURES[:, 0, :, None, None], "grid", FEATURES[:, :1]),
    "big-endian doubles": (FEATURES.astype(">f8"), "regions", FEATURES),
}


@pytest.mark.parametrize("container", ["folder", "hdf5", "npy"])
@pytest.mark.parametrize("shape", SHAPES)
def test_bare_arrays(tmp_path, load, shape, container):
    arrays, view, expected = SHAPES[shape]
    if container == "folder":
        store = load(write_arrays(tmp_path / "arrays", arrays))
    elif container == "hdf5":
        store = load(write_hdf5(tmp_path / "a.h5", resnet=arrays, ids=IDS))
    else:
        np.save(tmp_path / "all.npy", arrays)
        np.save(tmp_path / "ids.npy", IDS)
        store = load(tmp_path / "all.npy", ids=tmp_path / "ids.npy")
    assert_holds(store, view, expected)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("channels", ["first", "last"])
def test_more_rows_than_columns_needs_to_be_told_which_way_round(tmp_path, load, stacked, channels):
    turned = FEATURES.transpose(0, 2, 1)
    if stacked:
        path = write_hdf5(tmp_path / "a.h5", resnet=turned, ids=IDS)
    else:
        path = write_arrays(tmp_path / "arrays", turned)
    with pytest.raises(SettingsError, match=r"\[16, 6\] could be either .* --set channels=first"):
        load(path)
    import_features(path, tmp_path / "store", {"channels": channels, "store.dtype": "float32"})
    expected = FEATURES if channels == "first" else turned
    assert_holds(FeatureStore(tmp_path / "store"), "regions", expected)


def test_npy_files_beside_other_features_are_listed_but_for_their_ids(tmp_path):
    write_hdf5(tmp_path / "train.h5", features=FEATURES)
    np.save(tmp_path / "train_ids.npy", IDS)
    np.save(tmp_path / "7.npy", FEATURES[0])
    result = import_features(tmp_path, tmp_path / "store")
    assert (result.imported, list(result.skipped)) == (3, [str(tmp_path / "7.npy")])


def test_rows_are_a_grid_on_request(tmp_path, load):
    files = write_arrays(tmp_path / "arrays", FEATURES).iterdir()
    assert_holds(load(*files, views="grid"), "grid", FEATURES)


def test_boxes_and_means_are_not_taken_for_features(tmp_path, load):
    for ending, arrays in {"att": cut(FEATURES), "box": cut(BOXES), "fc": FEATURES[:, 0]}.items():
        write_arrays(tmp_path / "data" / f"coco_{ending}", arrays)
    np.save(tmp_path / "data/coco_att/9_info.npy", {"objects": []})
    assert_holds(load(tmp_path / "data"), "regions", cut(FEATURES), cut(BOXES))


def test_bad_npy_files_are_listed(tmp_path):
    folder = write_arrays(tmp_path / "arrays", FEATURES)
    np.save(folder / "0.npy", {"features": FEATURES[0]})
    (folder / "1.npy").write_bytes((folder / "9.npy").read_bytes()[:-4])
    (folder / "2.npy").touch()
    for name, array in {"4": MAPS[0], "5": FEATURES[0] * np.nan, "6": ["a"], "7": []}.items():
        np.save(folder / name, array)
    result = import_features(folder, tmp_path / "store")
    causes = ["a pickle", "cut short", "cut short", "[2, 3, 16]", "NaN", "not numbers", "shape [0]"]
    assert result.imported == 3
    for cause, said in zip(causes, result.skipped.values(), strict=True):
        assert cause in said


def test_a_stack_is_not_taken_for_one_image(tmp_path, load):
    np.save(tmp_path / "all.npy", np.ones((500, 36, 2), np.float16).repeat(300, axis=2))
    with pytest.raises(ExtractError, match=r"all\.npy: .*name them with --ids"):
        load(tmp_path / "all.npy")


def test_a_stack_with_its_ids_beside_it_is_not_taken_for_one_images_map(tmp_path, load):
    np.save(tmp_path / "all.npy", FEATURES)
    (tmp_path / "all_ids.txt").write_text("30\n9\n25\n")
    assert_holds(load(tmp_path / "all.npy"), "regions", FEATURES)


ROWS = {image_id: row for row, image_id in enumerate(IDS)}
ID_LISTS = {
    "lines": b"30\n9\n25\n",
    "a spreadsheet's column": '"30"\r\n9,\r\n25 \r\n\r\n'.encode("utf-16"),
    "list": json.dumps(IDS).encode(),
    "mapping": json.dumps(ROWS, sort_keys=True).encode(),
    "python 2": b"(dp1\nI9\nI1\nsL30L\nI0\nsS'25'\np2\nI2\ns.",
    **{f"pickle {n}": pickle.dumps(dict(sorted(ROWS.items())), n) for n in (0, 2, 5)},
    "pandas' floats": b"30.0\n9.0\n25.00\n",
    "savetxt": b"3.000000000000000000e+01\n9.000000000000000000e+00\n2.500000000000000000e+01\n",
    "pickled numpy": pickle.dumps({np.int64(key): np.int64(row) for key, row in ROWS.items()}),
    "pickled list": pickle.dumps(list(map(str, IDS))),
}


@pytest.mark.parametrize("form", ID_LISTS)
def test_id_lists(tmp_path, load, form):
    path = write_hdf5(tmp_path / "a.h5", image_features=FEATURES, image_bb=BOXES)
    (tmp_path / "ids").write_bytes(ID_LISTS[form])
    assert_holds(load(path, ids=tmp_path / "ids"), "regions", FEATURES, BOXES)


@pytest.mark.parametrize(
    ("text", "meant"),
    [("391,000", "391000"), ("25,0", "25"), ("0042", "0042"), ("12e45", "12e45"), ("1.5", "1.5")],
)
def test_only_a_number_in_anothers_spelling_is_respelt(text, meant):
    assert without_decimals(text) == meant


class Runs:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id\n30\n9\n25\n", r"4 ids \(\['id', .* for 3 images"),
        (b'{"0": 30, "1": 9, "2": 25}', "the id 0 is given row 30"),
        (b'{"30": 0, "9": 0, "25": 1}', "the id 30 is given row 0; each needs its own"),
        (b"30\n1.00027E+09\n25", r"1\.00027E\+09 has lost digits"),
        (b"[30, null, 25]", "found None"),
        (pickle.dumps(set(IDS)), "expected a list"),
        (pickle.dumps([Runs()]), "refused, as this pickle asks"),
        (pickle.dumps(IDS)[:-3], "cut short"),
    ],
)
def test_bad_id_lists(tmp_path, load, content, message):
    (tmp_path / "ids").write_bytes(content)
    with pytest.raises(ExtractError, match=rf"ids: .*({message})"):
        load(write_hdf5(tmp_path / "a.h5", features=FEATURES), ids=tmp_path / "ids")
    assert not (tmp_path / "store").exists()


PADDED = FEATURES * (np.arange(6) < np.array(COUNTS)[:, None])[..., None]
STACKS = {
    "counted": {"features": FEATURES, "boxes": BOXES, "num_boxes": COUNTS},
    "padded": {"features": PADDED, "boxes": BOXES},
    "by column": {"features": PADDED.transpose(0, 2, 1), "boxes": BOXES.transpose(0, 2, 1)},
    "one table": {
        "image_features": np.concatenate(cut(FEATURES)),
        "image_bb": np.concatenate(cut(BOXES)),
        "spatial_features": np.ones((12, 6)),
        "pos_boxes": [[0, 6], [6, 8], [8, 12]],
    },
}


@pytest.mark.parametrize("form", STACKS)
def test_stacks_of_unequal_images(tmp_path, load, form):
    sizes = {"widths": [640] * 3, "heights": [480] * 3}
    write_hdf5(tmp_path / "train.hdf5", **STACKS[form], **sizes)
    (tmp_path / "train_imgid2idx.pkl").write_bytes(pickle.dumps(ROWS))
    store = load(tmp_path)
    assert_holds(store, "regions", cut(FEATURES), cut(BOXES))
    assert store.image_size("9") == (640, 480)


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"image_features": FEATURES}, "holds 3 images but not their ids; pass --ids"),
        ({"a": FEATURES, "b": FEATURES, "ids": IDS}, "no dataset called .* but a, b, ids"),
        ({"features": FEATURES, "boxes": BOXES[:2], "ids": IDS}, r"boxes has shape \[2, 6, 4\]"),
        ({"features": FEATURES, "ids": np.float32([1, 2, 1000268201])}, "has rounded the large"),
    ],
)
def test_unclear_stacks(tmp_path, load, datasets, message):
    with pytest.raises(ExtractError, match=rf"a\.h5: .*{message}"):
        load(write_hdf5(tmp_path / "a.h5", **datasets))


def test_an_image_called_image_is_no_stack(tmp_path, load):
    assert list(load(write_hdf5(tmp_path / "a.h5", image_features=FEATURES[0]))) == ["image"]


def test_the_ids_option(tmp_path, load):
    path = write_hdf5(tmp_path / "a.h5", features=FEATURES, names=["a", "b", "c"])
    (tmp_path / "ids").write_bytes(ID_LISTS["lines"])
    run_command("import", path, "--ids", tmp_path / "ids", "--out", tmp_path / "out")
    assert set(FeatureStore(tmp_path / "out")) == {"30", "9", "25"}
    assert set(load(path)) == {"a", "b", "c"}
    with pytest.raises(SettingsError, match="one stacked"):
        load(tmp_path, ids=tmp_path / "ids")


WITH_GEOMETRY = cut(np.concatenate([FEATURES, BOXES, BOXES[..., [3, 2]] - BOXES[..., [1, 0]]], 2))
OSCAR_FORMS = {
    "published": json.dumps,
    "printed": str,
    "quoted": lambda row: '"{}"'.format(json.dumps(row).replace('"', '""')),
    "three columns": lambda row: "{num_boxes}\t{features}".format(**row),
}


def write_oscar(path, form):
    rows = ({"features": encoded(array), "num_boxes": len(array)} for array in WITH_GEOMETRY)
    lines = (f"{i}\t{OSCAR_FORMS[form](row)}\n" for i, row in zip(IDS, rows, strict=True))
    path.write_text("".join(lines))
    return path


@pytest.mark.parametrize("form", OSCAR_FORMS)
def test_oscar(tmp_path, load, form):
    path = write_oscar(tmp_path / "a.tsv", form)
    path.write_text(f"image_id\tfeatures\n{path.read_text()}77{path.read_text()[2:200]}")
    assert_holds(load(path, skipped=1), "regions", WITH_GEOMETRY)


def test_oscars_folder(tmp_path, load):
    write_oscar(tmp_path / "val.feature.tsv", "published")
    for name, value in {"hw": {"height": 100, "width": 200}, "label": {"class": "dog"}}.items():
        lines = (f"{image_id}\t{json.dumps([value])}\n" for image_id in IDS)
        (tmp_path / f"val.{name}.tsv").write_text("".join(lines))
    assert_holds(load(tmp_path), "regions", WITH_GEOMETRY, cut(BOXES * [200, 100, 200, 100]))


def test_a_folder_of_oscars_features_alone_reports_no_other_files(tmp_path, load, caplog):
    caplog.set_level("INFO", "extract")
    write_oscar(tmp_path / "val.tsv", "published")
    assert_holds(load(tmp_path), "regions", WITH_GEOMETRY)
    assert "hold no features" not in caplog.text
