"""Captions in folders, tar files, Parquet and workbooks."""

import json
import shutil
import sys
import tracemalloc

import pytest

from captioner.data.caption_files.reader import read_captions, source_digest
from extract.base.errors import CaptionerError
from tests.support.caption_sources import write_folder, write_parquet, write_tar, write_workbook

DOG, CAT = "A big dog", "A cat, asleep"
SAMPLES = {"0.jpg": "pixels", "0.txt": DOG, "0.json": json.dumps({"alt": {"de": CAT}})}


def contents(path, **columns):
    return [(i.name, i.split, *i.captions) for i in read_captions(path, **columns).images]


def test_metadata_in_split_folders(tmp_path):
    files = {
        "data/train/metadata.jsonl": json.dumps({"file_name": "0.jpg", "text": DOG}),
        "data/validation/metadata.csv": f'file_name,text\n0.jpg,"{CAT}"\n',
    }
    assert contents(write_folder(tmp_path, files)) == [
        ("data/train/0.jpg", "train", DOG),
        ("data/validation/0.jpg", "val", CAT),
    ]


def test_metadata_above_split_folders(tmp_path):
    write_folder(tmp_path, {"metadata.csv": f"file_name,text\ntest/0.jpg,{DOG}\n"})
    assert contents(tmp_path) == [("test/0.jpg", "test", DOG)]


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "train", "eval": "test", "dev": "val"},
        {"training": "train", "evaluation": "test", "test1": "test", "holdout": "test"},
        {"partial-train": "train", "partial-test": "test", "extra": None},
        {"train_test_split/images_train": "train", "train_test_split/test 2": "test"},
        {"test_tube": None, "bullet_train": None, "dog": None, "contest": None},
    ],
)
@pytest.mark.parametrize("shape", ["sidecars", "parquet"])
def test_splits_are_named_as_the_hub_names_them(tmp_path, splits, shape):
    for number, folder in enumerate(splits):
        write_folder(tmp_path / folder, SAMPLES if shape == "sidecars" else {"a.md": ""})
        write_parquet(tmp_path / folder / "0000.parquet", [{"id": number, "text": DOG}])
    found = [split for _, split, _ in contents(tmp_path)]
    assert found == [splits[folder] for folder in sorted(splits)]


def test_sidecars(tmp_path, caplog):
    files = {"train/a.b.jpg": "", "train/a.b.txt": f"{DOG}\r\n{CAT}\n", "c.PNG": ""}
    files |= {"c.PNG.caption": CAT, "bare.jpg": "", "README.txt": "Hello", ".hidden/d.jpg": ""}
    write_folder(tmp_path, files)
    (tmp_path / "train" / "loop").symlink_to(tmp_path)
    assert contents(tmp_path) == [("c.PNG", None, CAT), ("train/a.b.jpg", "train", DOG, CAT)]
    for warning in ("1 image(s) with no caption", "such as README.txt", "each line for a caption"):
        assert warning in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.jpg", "a.png", "a.txt"], "a.txt could be for a.jpg or a.png"),
        (["a.jpg", "a.caption", "a.txt"], "both 'caption' and 'txt' could be the caption"),
        (["a.jpg", "a.jpg.txt", "a.txt"], "a.jpg has both"),
        (["metadata.csv", "metadata.jsonl"], "has both metadata.csv and metadata.jsonl"),
        (["a.jpg", "captions.txt"], r"name the file itself \(captions.txt\)"),
    ],
)
def test_unclear_folders(tmp_path, files, message):
    with pytest.raises(CaptionerError, match=message):
        read_captions(write_folder(tmp_path, dict.fromkeys(files, DOG)))


def test_a_folders_digest_follows_its_captions_alone(tmp_path):
    folder = write_folder(tmp_path / "a", SAMPLES)
    digest = source_digest(folder)
    copy = write_folder(shutil.copytree(folder, tmp_path / "b"), {"run/run.json": "{}"})
    assert source_digest(copy) == digest
    assert source_digest(write_folder(copy, {"0.txt": CAT})) != digest


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_webdataset(tmp_path, mode):
    shard = write_tar(tmp_path / "shard", SAMPLES, mode)
    assert contents(shard) == [("0.jpg", None, DOG)]
    assert contents(shard, caption_column="json.alt.de") == [("0.jpg", None, CAT)]


def test_shards_that_number_their_images_afresh(tmp_path):
    write_tar(tmp_path / "pets-test-0.tar", SAMPLES)
    write_tar(tmp_path / "train/0.tar", {"0.jpg": "", "0.json": json.dumps({"caption": CAT})})
    write_parquet(tmp_path / "train/0.parquet", [{"key": "0", "caption": CAT}])  # its index
    write_parquet(tmp_path / "more.parquet", [{"image": picture(b"1", "0.jpg"), "text": DOG}])
    assert contents(tmp_path) == [
        ("more.parquet/0.jpg", None, DOG),
        ("pets-test-0.tar/0.jpg", "test", DOG),
        ("train/0.tar/0.jpg", "train", CAT),
    ]


@pytest.mark.parametrize("length", [1600, 2048, 2100])
def test_a_tar_that_is_cut_short(tmp_path, length):
    shard = write_tar(tmp_path / "shard.tar", SAMPLES)
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(CaptionerError, match=r"shard\.tar: the archive is damaged"):
        read_captions(shard)


def picture(data, path=None):
    return {"bytes": data, "path": path}


def test_parquet(tmp_path):
    rows = [{"file_name": "a.jpg", "sentences": [{"raw": DOG}, {"raw": CAT}], "clip": [0.5]}]
    path = write_parquet(tmp_path / "a", rows)
    assert contents(path) == [("a.jpg", None, DOG, CAT)]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CaptionerError, match="Parquet file is damaged"):
        read_captions(path)


def test_parquet_shards_with_images_inside(tmp_path):
    for split, caption in {"test": CAT, "train": DOG}.items():
        row = {"image": picture(split.encode(), "0.jpg"), "text": caption}
        write_parquet(tmp_path / f"{split}-0.parquet", [row])
    assert contents(tmp_path) == [
        ("test-0.parquet/0.jpg", "test", CAT),
        ("train-0.parquet/0.jpg", "train", DOG),
    ]


def test_pictures_are_told_apart_by_their_bytes(tmp_path):
    rows = [(b"1", DOG), (b"2", DOG), (b"1", CAT)]
    path = write_parquet(tmp_path / "a", [{"image": picture(b), "text": t} for b, t in rows])
    assert [image.captions for image in read_captions(path).images] == [(DOG, CAT), (DOG,)]
    write_parquet(path, [{"image": picture(b, "image.jpg"), "text": t} for b, t in rows])
    assert contents(path) == [
        ("row-1-6b86b273ff34", None, DOG, CAT),
        ("row-2-d4735e3a265e", None, DOG),
    ]


def test_an_id_beside_the_pictures_is_kept_only_if_it_follows_them(tmp_path):
    for ids, expected in (([7, 8, 7], [7, 8]), ([7, 8, 9], ["1.jpg", "2.jpg"])):
        rows = [
            {"image": picture(name.encode(), f"{name}.jpg"), "image_id": image_id, "text": DOG}
            for name, image_id in zip("121", ids, strict=True)
        ]
        images = read_captions(write_parquet(tmp_path / "a", rows)).images
        assert [image.image_id for image in images] == expected


@pytest.mark.parametrize("path", ["a.jpg", None])
def test_one_pictures_rows_in_two_shards(tmp_path, path):
    for number, text in enumerate((DOG, CAT)):
        row = {"image": picture(b"1", path), "image_id": 7, "text": text}
        write_parquet(tmp_path / f"{number}.parquet", [row])
    assert contents(tmp_path) == [(f"0.parquet/{path or 'row-1-6b86b273ff34'}", None, DOG, CAT)]


def test_parquet_that_leaves_its_pictures_outside(tmp_path):
    write_parquet(tmp_path / "0.parquet", [{"image": picture(b"1", "a.jpg"), "text": DOG}])
    arrow = pytest.importorskip("pyarrow.parquet")
    schema = arrow.read_schema(tmp_path / "0.parquet")
    table = schema.empty_table().from_pylist(
        [{"image": picture(None, "a.jpg"), "text": DOG}], schema
    )
    arrow.write_table(table, tmp_path / "0.parquet")
    assert contents(tmp_path) == [("a.jpg", None, DOG)]


@pytest.mark.parametrize("shape", ["parquet", "tar"])
def test_images_are_not_kept_in_memory(tmp_path, shape):
    count, size = 320, 100_000
    if shape == "tar":
        kinds = {"jpg": "x" * size, "txt": DOG}
        write_tar(tmp_path / "a", {f"{n}.{k}": v for n in range(count) for k, v in kinds.items()})
    else:
        rows = [{"image": picture(bytes(size), f"{n}.jpg"), "text": DOG} for n in range(count)]
        write_parquet(tmp_path / "a", rows)
    tracemalloc.start()
    try:
        assert len(read_captions(tmp_path / "a").images) == count
        assert tracemalloc.get_traced_memory()[1] < count * size * 0.6
    finally:
        tracemalloc.stop()


def test_a_workbook_as_people_keep_one(tmp_path):
    rows = [[None, "Our photos"], [], [None, "Image ID", "Caption"], [None, 1000268201, '"A"\ndog']]
    rows += [[None, None, CAT]]
    path = write_workbook(tmp_path / "a", {"Photos": rows}, merged="B4:B5")
    assert contents(path) == [("1000268201", None, '"A" dog', CAT)]


def test_several_sheets(tmp_path):
    sheets = [[["image", "caption"], [f"{n}.jpg", text]] for n, text in enumerate((DOG, CAT))]
    path = write_workbook(tmp_path / "a", dict(zip(("Train", "Test"), sheets, strict=True)))
    assert contents(path) == [("0.jpg", "train", DOG), ("1.jpg", "test", CAT)]
    write_workbook(path, dict(zip(("Old", "New"), sheets, strict=True)))
    with pytest.raises(CaptionerError, match="the sheets 'Old', 'New' could all"):
        read_captions(path)
    assert contents(path, caption_column="New.caption") == [("1.jpg", None, CAT)]


def test_an_id_that_excel_has_rounded(tmp_path):
    path = write_workbook(tmp_path / "a", {"S": [["id", "caption"], [1234567890123456789, DOG]]})
    with pytest.raises(CaptionerError, match=r"sheet 'S', row 2: the id .* has lost digits"):
        read_captions(path)


@pytest.mark.parametrize(
    ("module", "extra"), [("pyarrow.parquet", "parquet"), ("python_calamine", "excel")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra):
    write_parquet(tmp_path / "parquet", [{"image": "a.jpg"}])
    write_workbook(tmp_path / "excel", {})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CaptionerError, match=f"'{extra}' extra, or: pip install py"):
        read_captions(tmp_path / extra)
