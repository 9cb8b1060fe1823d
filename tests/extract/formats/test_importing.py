import base64
import tracemalloc

import h5py
import numpy as np
import pytest

from extract.base.errors import ExtractError
from extract.formats import importing
from extract.formats.importing import import_features
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord
from tests.support.published_features import (
    caffe_fields,
    encoded,
    lxmert_fields,
    made_up_image,
    tsv_text,
    write_tsv,
)

IMAGES = {str(image_id): made_up_image(image_id) for image_id in (9, 25, 30)}
GRID = np.arange(49 * 16, dtype=np.float32).reshape(49, 16)
EXACT = {"store.dtype": "float32"}


@pytest.fixture
def load(tmp_path):
    def load(*paths, **options):
        result = import_features(paths, tmp_path / "store", EXACT, **options)
        return result, FeatureStore(result.store)

    return load


def assert_holds(store, *names, images=IMAGES):
    assert set(store) == set(images)
    for key, image in images.items():
        np.testing.assert_array_equal(store[key].regions, image["features"])
        for name in names:
            np.testing.assert_array_equal(getattr(store[key], name), image[name])


def test_the_published_tsv(shared_data, tmp_path):
    (path,) = (shared_data / "features").glob("*.tsv")
    assert import_features([path], tmp_path).imported == 10
    store = FeatureStore(tmp_path)
    assert store.views["regions"] == ViewInfo(2048, "float16", {"imported": "bottom-up-tsv"})
    for line in path.read_text().splitlines():
        image_id, width, height, _, boxes, features = line.split("\t")
        record = store[image_id]
        assert (record.width, record.height) == (int(width), int(height))
        assert record.boxes.tobytes() == base64.b64decode(boxes)
        published = np.frombuffer(base64.b64decode(features), "<f4").reshape(36, 2048)
        np.testing.assert_array_equal(record.regions, published.astype(np.float16))


def test_lxmert_tsv(tmp_path, load):
    result, store = load(write_tsv(tmp_path / "a.tsv", IMAGES, lxmert_fields))
    assert result.layouts == {"regions": "lxmert-tsv"}
    assert_holds(store, "boxes", "scores", "class_ids", "attribute_ids", "attribute_scores")
    assert (store["9"].width, store["9"].height) == (640, 480)


def fields_changed(change):
    return tsv_text(IMAGES, lambda *image: change(caffe_fields(*image)))


CLEAN = tsv_text(IMAGES)
SAVED_FORMS = {
    "crlf": CLEAN,
    "lf": CLEAN.replace("\r", ""),
    "cr": CLEAN.replace("\n", ""),
    "doubled cr": CLEAN.replace("\r", "\r\r"),
    "bom": "\ufeff" + CLEAN,
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\t\t\t\t\t\n"),
    "trailing tab": CLEAN.replace("\r", "\t\r"),
    "quoted": fields_changed(lambda fields: [f'"{field}"' for field in fields]),
    "python 3 bytes": fields_changed(lambda f: [*f[:4], *(str(text.encode()) for text in f[4:])]),
    "header": "Features\tboxes\tnum_boxes\timage_h\timage_w\timage_id\n"
    + fields_changed(lambda fields: fields[::-1]),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_tsv_as_it_gets_saved(tmp_path, load, form):
    (tmp_path / "a.tsv").write_bytes(SAVED_FORMS[form].encode())
    result, store = load(tmp_path / "a.tsv")
    assert result.skipped == {}
    assert_holds(store, "boxes")
    assert (store["9"].width, store["9"].height) == (640, 480)


@pytest.mark.parametrize("line", [1, 2])
@pytest.mark.parametrize(
    "column, value, cause",
    [
        (0, "", "id is empty"),
        (0, '2"5', "stray character"),
        (1, "wide", "image_w is 'wide'"),
        (3, "0", "num_boxes is '0'"),
        (3, "7", "do not fit 7 boxes"),
        (4, "AAAA", "boxes has 3 bytes"),
        (5, "not base64!", "features is not valid base64"),
        (5, encoded(np.full((4, 16), np.nan, np.float32)), "NaN"),
        (5, encoded(np.ones((4, 8), np.float32)), "[4, 8], not [4, 16]"),
        (5, "AAAA\tAAAA", "7 fields"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_malformed_row_is_reported_by_line(tmp_path, load, line, column, value, cause):
    rows = [caffe_fields(*image) for image in IMAGES.items()]
    rows[line - 1][column] = value
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    result, store = load(tmp_path / "a.tsv")
    assert list(result.skipped) == [f"{tmp_path / 'a.tsv'}, line {line}"]
    assert cause in str(result.skipped)
    assert len(store) == 2


def test_a_cut_at_any_byte_is_noticed(tmp_path):
    *whole_rows, last_row = CLEAN.splitlines()
    cuts = [last_row[:length] for length in range(1, len(last_row))]
    path, out = tmp_path / "a.tsv", tmp_path / "store"
    path.write_text("\n".join(whole_rows + cuts))
    skipped = import_features([path], out).skipped
    assert list(skipped) == [f"{path}, line {3 + index}" for index in range(len(cuts))]
    path.write_bytes(CLEAN.encode())
    result = import_features([path], out)
    assert (result.imported, result.unchanged) == (1, 2)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty"),
        (b"image,caption\n1.jpg,a dog\n", "line 1: not a row"),
        (b"1\t2\t3\t4\t5\t6\n", "line 1: features is not valid"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"PK\x03\x04 cut", "not a readable npz"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "damaged or cut short"),
    ],
    ids=["empty", "captions", "numbers", "utf-16", "zip", "hdf5"],
)
def test_other_files_make_no_store(tmp_path, load, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ExtractError, match=f"{tmp_path / 'file'}.*{cause}"):
        load(tmp_path / "file")
    assert not (tmp_path / "store").exists()


def test_a_folder_of_parts_with_a_repeated_id(tmp_path, load):
    (folder := tmp_path / "trainval").mkdir()
    write_tsv(folder / "train.tsv.0", {key: IMAGES[key] for key in ("9", "25")})
    write_tsv(folder / "train.tsv.1", {**IMAGES, "9": made_up_image(1)})
    (folder / "._train.tsv.0").write_bytes(bytes(10))
    (folder / "README.txt").write_text("features")
    for counts in [(3, 0, 1), (0, 3, 1)]:
        result, store = load(folder)
        assert (result.imported, result.unchanged, result.repeated) == counts
        assert [*result.skipped.values()] == ["the id 9 came before, with other values"]
        assert_holds(store)


def test_changed_values_replace_stored_ones_only_on_request(tmp_path, load):
    load(write_tsv(tmp_path / "a.tsv", IMAGES))
    changed = {**IMAGES, "25": made_up_image(1)}
    with pytest.raises(ExtractError, match=r"line 2: .* other regions for 25; pass --replace"):
        load(write_tsv(tmp_path / "a.tsv", changed))
    assert_holds(FeatureStore(tmp_path / "store"))
    result, store = load(tmp_path / "a.tsv", replace=True)
    assert (result.imported, result.replaced, result.unchanged) == (1, 1, 2)
    assert_holds(store, images=changed)


def test_each_record_is_encoded_once(tmp_path, load, monkeypatch):
    encode, keys = importing.encode, []
    monkeypatch.setattr(
        importing, "encode", lambda r, dtype: keys.append(r.key) or encode(r, dtype)
    )
    for _ in range(2):
        load(write_tsv(tmp_path / "a.tsv", IMAGES))
    assert keys == 2 * list(IMAGES)


def test_a_first_row_that_is_too_wide_does_not_decide_the_width(tmp_path, load):
    result, store = load(write_tsv(tmp_path / "a.tsv", {"1": made_up_image(1, 32), **IMAGES}))
    assert list(result.skipped.values()) == [
        "has features of shape [4, 32], not [4, 16] like the others"
    ]
    assert_holds(store)


def test_layouts_are_not_mixed(tmp_path, load):
    caffe = write_tsv(tmp_path / "a.tsv", IMAGES)
    lxmert = write_tsv(tmp_path / "b.tsv", IMAGES, lxmert_fields)
    with pytest.raises(ExtractError, match="different layouts"):
        load(caffe, lxmert)
    load(caffe)
    with pytest.raises(ExtractError, match="another extractor"):
        load(lxmert)


def test_regions_join_a_grid_stored_under_file_names(tmp_path, load):
    names = {f"val2014/COCO_val2014_{int(key):012d}.jpg": image for key, image in IMAGES.items()}
    with StoreWriter(tmp_path / "store") as writer:
        writer.ensure_view("grid", ViewInfo(16, "float32", {}))
        writer.add_shard("grid", [ViewRecord(name, GRID) for name in names])
    for imported in (3, 0):
        result, store = load(write_tsv(tmp_path / "a.tsv", IMAGES))
        assert result.imported == imported
        assert_holds(store, images=names)


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        images = dict.fromkeys(range(rows), made_up_image(0, width=2048))
        path = write_tsv(tmp_path / f"{rows}.tsv", images)
        tracemalloc.start()
        try:
            import_features([path], tmp_path / f"store{rows}", {"store.shard_size": 25})
            return tracemalloc.get_traced_memory()[1], path.stat().st_size
        finally:
            tracemalloc.stop()

    (small_peak, _), (large_peak, size) = peak(50), peak(500)
    assert large_peak - small_peak < size / 20


@pytest.mark.parametrize(
    "given", [["bu_att"], ["bu"], ["bu_att", "bu_box", "bu_fc"], ["."]], ids=str
)
def test_image_captioning_pytorch_folders(tmp_path, load, given):
    for ending in ("att", "fc", "box"):
        (tmp_path / f"bu_{ending}").mkdir()
    for (key, image), name in zip(IMAGES.items(), ["feat", "feat", "z"], strict=True):
        np.savez_compressed(tmp_path / "bu_att" / key, **{name: image["features"]})
        np.save(tmp_path / "bu_fc" / key, image["features"].mean(axis=0))
        np.save(tmp_path / "bu_box" / key, image["boxes"])
    result, store = load(*(tmp_path / name for name in given))
    assert (result.layouts, result.repeated) == ({"regions": "att-npz"}, 0)
    assert_holds(store, "boxes")


def test_an_npz_map_is_a_grid(tmp_path, load):
    np.savez(tmp_path / "9.npz", feat=GRID.reshape(7, 7, 16))
    _, store = load(tmp_path / "9.npz")
    np.testing.assert_array_equal(store["9"].grid, GRID)


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)], ids=["captioning", "vqa"])
def test_milvlg_npz(tmp_path, load, axes):
    for key, image in IMAGES.items():
        arrays = {"x": image["features"].transpose(axes), "bbox": image["boxes"]}
        np.savez_compressed(tmp_path / key, **arrays, image_h=480, image_w=640, info=Tripwire())
    result, store = load(tmp_path)
    assert result.layouts == {"regions": "milvlg-npz"}
    assert_holds(store, "boxes")
    assert (store["9"].width, store["9"].height) == (640, 480)


def test_unreadable_npz_files_are_skipped(tmp_path, load):
    np.savez_compressed(tmp_path / "9.npz", feat=IMAGES["9"]["features"])
    (tmp_path / "1.npz").write_bytes((tmp_path / "9.npz").read_bytes()[:-30])
    (tmp_path / "2.npz").touch()
    np.savez(tmp_path / "3.npz", feat=Tripwire())
    np.savez(tmp_path / "4.npz", feat=np.ones(16))
    np.savez(tmp_path / "5.npz", feat=np.array([["text"]]))
    np.savez(tmp_path / "6.npz", other=GRID)
    np.savez(tmp_path / "7.npz", feat=np.ones((0, 16)))
    result, store = load(tmp_path)
    assert list(result.skipped) == [str(tmp_path / f"{number}.npz") for number in range(1, 8)]
    assert list(store) == ["9"]


@pytest.mark.parametrize(("suffix", "save"), [(".npy", np.save), (".npz", np.savez)])
@pytest.mark.parametrize("name", ["1", "99"], ids=["first", "last"])
def test_a_file_that_cannot_be_opened_is_skipped(tmp_path, load, suffix, save, name):
    save(tmp_path / "9", **{"arr" if save is np.save else "feat": IMAGES["9"]["features"]})
    (link := tmp_path / f"{name}{suffix}").symlink_to(tmp_path / "gone")
    result, store = load(tmp_path)
    assert (list(result.skipped), list(store)) == ([str(link)], ["9"])


def test_meshed_memory_hdf5(tmp_path, load):
    with h5py.File(tmp_path / "detections.hdf5", "w") as file:
        for key, image in IMAGES.items():
            probabilities = np.zeros((len(image["boxes"]), 1601), np.float32)
            probabilities[:, 0] = 1
            probabilities[range(len(probabilities)), image["class_ids"] + 1] = image["scores"]
            file[f"{key}_features"], file[f"{key}_boxes"] = image["features"], image["boxes"]
            file[f"{key}_cls_prob"] = probabilities
        file.create_group("1_features")
        file["2_features"], file["2_boxes"] = GRID, np.ones((3, 4))
    result, store = load(tmp_path / "detections.hdf5")
    assert [place.split(", ")[1] for place in result.skipped] == ["1_features", "2_features"]
    assert_holds(store, "boxes", "scores", "class_ids")


def test_rstnet_grids_complete_imported_regions(tmp_path, load):
    with h5py.File(tmp_path / "grids.hdf5", "w") as file:
        for key in IMAGES:
            file[f"{key}_grids"] = GRID + int(key)
    result, store = load(write_tsv(tmp_path / "a.tsv", IMAGES), tmp_path / "grids.hdf5")
    assert result.layouts == {"grid": "hdf5", "regions": "bottom-up-tsv"}
    assert_holds(store)
    np.testing.assert_array_equal(store["25"].grid, GRID + 25)


@pytest.mark.parametrize("size", [[[600, 800]], [600, 800]])
def test_dlct_hdf5(tmp_path, load, size):
    with h5py.File(tmp_path / "align.hdf5", "w") as file:
        for key, image in IMAGES.items():
            file[f"{key}_features"], file[f"{key}_boxes"] = image["features"], image["boxes"]
            file[f"{key}_grids"], file[f"{key}_size"] = GRID, size
            file[f"{key}_mask"] = np.ones((len(image["boxes"]), 49), bool)
    _, store = load(tmp_path / "align.hdf5")
    assert_holds(store, "boxes")
    np.testing.assert_array_equal(store["9"].grid, GRID)
    assert (store["9"].width, store["9"].height) == (800, 600)
