import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from extract.base.errors import CaptionerError
from extract.base.paths import sha256_of
from extract.extractor import Extractor
from extract.store import FeatureStore, origins
from pipelines import extraction
from pipelines.cluster.resources import Allocation, allocate
from pipelines.extraction import extract_features
from tests.support.commands import error_of, run_command
from tests.support.processes import small_disk
from tests.support.tiny import GRID_SETTINGS, as_options, make_images

OPTIONS = ["--views", "grid", "--workers", "0", "--device", "cpu", *as_options(GRID_SETTINGS)]


def extract(paths, store, **changes):
    settings = GRID_SETTINGS | {key.replace("__", "."): value for key, value in changes.items()}
    result = extract_features(
        paths, store, views=["grid"], workers=0, device="cpu", settings=settings
    )
    return result.extracted, result.unchanged, len(result.skipped)


@pytest.fixture
def images(tmp_path):
    make_images(tmp_path / "images", 6)
    return tmp_path / "images"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def test_only_new_and_changed_images_are_extracted_again(images, store):
    assert extract(images, store) == (6, 0, 0)
    os.utime(images / "000.png", (0, 0))
    assert extract(images, store) == (0, 6, 0)
    shutil.copy(images / "002.png", images / "001.png")
    shutil.copy(images / "002.png", images / "new.png")
    assert extract(images, store) == (2, 5, 0)
    opened = FeatureStore(store)
    assert len(opened) == 7
    np.testing.assert_allclose(opened["001.png"].grid, opened["002.png"].grid, atol=2e-3)


def test_renumbered_frames_of_one_size_and_time_are_extracted_again(store, tmp_path):
    (frames := tmp_path / "frames").mkdir()
    for name, colour in (("1.bmp", "red"), ("2.bmp", "blue")):
        Image.new("RGB", (40, 40), colour).save(frames / name)
        os.utime(frames / name, (1e9, 1e9))
    extract(frames, store)
    blue = FeatureStore(store)["2.bmp"].grid
    (frames / "2.bmp").replace(frames / "1.bmp")
    assert extract(frames, store) == (1, 0, 0)
    np.testing.assert_allclose(FeatureStore(store)["1.bmp"].grid, blue, atol=2e-3)


def test_a_finished_job_reads_no_file_and_a_copy_is_read_in_one_run_only(
    images, store, tmp_path, monkeypatch
):
    extract(images, store)
    read = []
    monkeypatch.setattr(origins, "sha256_of", lambda path: read.append(path) or sha256_of(path))
    assert (extract(images, store), read) == ((0, 6, 0), [])
    copy = shutil.copytree(images, tmp_path / "copy")
    assert (extract(copy, store), len(read)) == ((0, 6, 0), 6)
    assert (extract(copy, store), len(read)) == ((0, 6, 0), 6)


def test_a_view_keeps_to_the_way_it_began_to_read_twelve_bits(images, store, tmp_path, caplog):
    grey = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint16)
    for name, pixels in (("plain", grey), ("dark", (16 * grey / 257).round())):
        Image.fromarray(pixels.astype(np.uint8)).save(images / f"{name}.png")
    extract(images, old := tmp_path / "old")
    manifest = (old / "store.json").read_text()
    (old / "store.json").write_text(manifest.replace('"brightens": true', '"brightens": false'))
    extract(images, store)
    trained_on = FeatureStore(old).views["grid"]
    assert not FeatureStore(store).views["grid"].differences(trained_on)
    Image.fromarray(16 * grey).save(images / "twelve.png")
    for path, twin in ((store, "plain.png"), (old, "dark.png")):
        extract(images, path)
        opened = FeatureStore(path)
        np.testing.assert_allclose(opened["twelve.png"].grid, opened[twin].grid, atol=2e-3)
        assert ("twelve.png: uses few of its 16 bits" in caplog.text) == (path == old)
    [difference] = FeatureStore(store).views["grid"].differences(trained_on)
    assert "16-bit pictures is on, not off" in difference


def test_a_moved_folder_is_recognised_even_with_a_changed_image(images, store, tmp_path):
    extract(images, store)
    moved = shutil.move(images, tmp_path / "moved")
    shutil.copy(moved / "002.png", moved / "001.png")
    assert extract(moved, store) == (1, 5, 0)
    assert len(FeatureStore(store)) == 6
    assert FeatureStore(store).image_path("000.png") == moved / "000.png"


def test_moving_one_image_does_not_move_its_folder(images, store, tmp_path):
    extract(images, store)
    (tmp_path / "val").mkdir()
    shutil.move(images / "000.png", tmp_path / "val")
    shutil.copy(images / "001.png", images / "new.png")
    assert extract(tmp_path / "val", store) == (0, 1, 0)
    assert extract([images, tmp_path / "val"], store) == (1, 6, 0)
    assert FeatureStore(store).image_path("001.png") == images / "001.png"


@pytest.mark.parametrize("damage", ["remove", "alter"])
def test_repair_does_not_bring_an_images_old_features_back(images, store, damage):
    extract(images, store)
    shutil.copy(images / "002.png", images / "001.png")
    extract(images, store)
    shard, features = max(store.glob("grid/*.lmdb")), FeatureStore(store)["001.png"].grid.tobytes()
    data = shard.read_bytes()
    shard.unlink()
    if damage == "alter":
        shard.write_bytes(data.replace(features, features[::-1]))
    run_command("verify", store, "--repair")
    assert sorted(FeatureStore(store)) == [f"00{n}.png" for n in (0, 2, 3, 4, 5)]


def test_a_copy_and_a_lone_file_are_not_stored_twice(images, store, tmp_path):
    extract(images, store)
    assert extract(shutil.copytree(images, tmp_path / "copy"), store) == (0, 6, 0)
    assert extract(images / "003.png", store) == (0, 1, 0)


@pytest.mark.parametrize("calls", [1, 2])
def test_equal_names_in_different_folders_are_both_kept(images, store, tmp_path, calls):
    folders = [tmp_path / "train", tmp_path / "val"]
    for folder, source in zip(folders, ("000.png", "001.png"), strict=True):
        folder.mkdir()
        shutil.copy(images / source, folder / "x.png")
    for paths in [folders] if calls == 1 else [folders[:1], folders[1:]]:
        extract(paths, store)
    opened = FeatureStore(store)
    assert set(opened) == {"train/x.png" if calls == 1 else "x.png", "val/x.png"}
    assert sorted(record.width for record in opened.values()) == [64, 80]
    assert extract(folders, store) == (0, 2, 0)


def test_awkward_names(images, store):
    names = [unicodedata.normalize("NFD", "é.png"), os.fsdecode(b"\xff.png"), "UP.PNG", "png.jpg"]
    for path, name in zip(sorted(images.iterdir()), names, strict=False):
        path.rename(images / name)
    assert extract(images, store) == (6, 0, 0)
    assert {"é.png", "%FF.png", "UP.PNG", "png.jpg"} < set(FeatureStore(store))
    assert extract(images, store) == (0, 6, 0)


def test_features_do_not_depend_on_batch_mates(images, tmp_path):
    for size in (1, 4):
        extract(images, tmp_path / str(size), batch_size=size, store__dtype="float32")
    for key, record in FeatureStore(tmp_path / "1").items():
        np.testing.assert_allclose(record.grid, FeatureStore(tmp_path / "4")[key].grid, atol=1e-5)


def test_running_out_of_gpu_memory_halves_the_batch(images, store, monkeypatch):
    tried, real = [], Extractor.run

    def with_little_memory(self, view, batch):
        tried.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return real(self, view, batch)

    monkeypatch.setattr(Extractor, "run", with_little_memory)
    assert extract(images, store, batch_size=6) == (6, 0, 0)
    assert tried == [6, 3, 1, 1, 1, 1, 1, 1]


def test_a_corrupt_image_is_listed_and_the_status_is_3(images, store):
    (images / "003.png").write_bytes(b"not a picture")
    (images / "gone.png").symlink_to("nowhere")
    result = run_command("extract", images, "--out", store, *OPTIONS, "--json", status=3)
    assert json.loads(result.stdout)["extracted"] == 5
    assert "003.png: not an image" in result.stderr
    assert "gone.png: cannot be read" in result.stderr
    assert "MB of disk is needed" in result.stderr
    listed = run_command("inspect", store, "--list").stdout.splitlines()
    size = {"width": 64, "height": 48}
    assert json.loads(listed[0]) == {
        "image": "000.png",
        **size,
        "regions": None,
        "rows": {"grid": 49},
    }
    assert json.loads(run_command("inspect", store, "--json").stdout)["images"] == len(listed) == 5


def test_after_repair_just_the_damaged_images_are_redone(images, store):
    extract(images, store, store__shard_size=2)
    shard = min(store.glob("grid/*.lmdb"))
    os.truncate(shard, 5000)
    assert f"{shard.name}: the shard is truncated" in error_of(
        "extract", images, "--out", store, *OPTIONS
    )
    assert shard.name in run_command("verify", store, status=1).stdout
    run_command("verify", store, "--repair")
    assert extract(images, store) == (2, 4, 0)
    assert json.loads(run_command("verify", store, "--json").stdout)["records"] == 6


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--set", "grid.size=96"], 1, "another extractor (size is 64, not 96)"),
        (["--set", "grid.sise=96"], 2, "did you mean 'grid.size'"),
        (["--set", "grid.size=big"], 2, "must be a whole number"),
        (["--set", "grid.backbone=nonesuch"], 1, "no model called 'nonesuch'"),
        (["--set", "grid.weights=gone.pth"], 1, "gone.pth: no such weights file"),
        (["--views", "depth"], 2, "pass --set depth.backbone=NAME"),
        (["--device", "cuda:99"], 1, "torch sees"),
        (["--address", "127.0.0.1:1"], 2, "runs without Ray"),
        (["nowhere"], 1, "nowhere: no such file or folder"),
    ],
)
def test_bad_requests(images, store, arguments, status, message):
    extract(images, store)
    assert message in error_of(
        "extract", images, "--out", store, *OPTIONS, *arguments, status=status
    )
    assert len(FeatureStore(store)) == 6


def test_a_full_and_then_read_only_disk(tmp_path, monkeypatch):
    make_images(tmp_path / "images", 30)
    store = tmp_path / "disk" / "store"
    command = [
        "extract",
        tmp_path / "images",
        "--out",
        store,
        *OPTIONS,
        "--set",
        "store.shard_size=4",
    ]
    with small_disk(tmp_path / "disk", "200k") as remount:
        assert "of disk is needed" in error_of(*command)
        monkeypatch.setattr(extraction, "check_disk", lambda *_: None)  # as if it filled meanwhile
        message = error_of(*command)
        assert str(store) in message
        assert "No space left" in message or "full or read-only disk" in message
        assert not list(store.rglob("*.partial"))
        remount("ro")
        assert "Read-only file system" in error_of(*command)
        kept = json.loads(run_command("verify", store, "--json").stdout)["records"]
        assert 0 < kept < 30
        remount("rw,size=9m")
        assert extract(tmp_path / "images", store) == (30 - kept, kept, 0)


GPU_NODES = [{"CPU": 16, "GPU": 4}, {"CPU": 2, "GPU": 4}, {"CPU": 64}]


@pytest.mark.parametrize(
    ("nodes", "request_", "expected"),
    [
        ([{"CPU": 8}, {"CPU": 3}], ("auto",), Allocation(11, 1, 0)),
        ([{"CPU": 8}], ("cpu", 2), Allocation(2, 4, 0)),
        ([{"CPU": 32, "memory": 8 << 30}], ("cpu",), Allocation(4, 8, 0)),
        (GPU_NODES, ("auto",), Allocation(8, 0.5, 1)),
        (GPU_NODES, ("auto", None, 0.5), Allocation(16, 0.25, 0.5)),
        ([{"CPU": 12, "GPU": 1}], ("cuda", 3), Allocation(3, 4, 0.33)),
    ],
)
def test_allocation(nodes, request_, expected):
    assert allocate(nodes, *request_) == expected


@pytest.mark.parametrize(
    ("nodes", "request_"),
    [
        ([{"CPU": 2}], ("cpu", 3)),
        ([{"CPU": 2}], ("cuda",)),
        ([{}], ("auto",)),
        (GPU_NODES, ("cuda", 9, 1)),
    ],
)
def test_what_can_never_be_scheduled_is_an_error(nodes, request_):
    with pytest.raises(CaptionerError, match="Ray has"):
        allocate(nodes, *request_)
