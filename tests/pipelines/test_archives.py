"""Images inside tars and Parquet files, from `extract` to `caption`."""

import json
import os
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from captioner.data.caption_files import Columns
from captioner.data.caption_files.reader import read_captions, source_digest
from captioner.data.matching import find_features
from captioner.data.splits import Listing
from extract.archives import parquet
from extract.archives.members import ArchiveError
from extract.archives.reading import MemberReader, list_images
from extract.base.errors import CaptionerError
from extract.images.finding import find_images
from extract.jobs.shard_jobs import ShardWorker
from extract.store import FeatureStore
from pipelines.captioning.attention_figure import save_figure
from pipelines.extraction import extract_features
from pipelines.report.gallery import Pictures
from tests.support.caption_sources import write_parquet, write_tar
from tests.support.commands import run_command
from tests.support.tiny import GRID_SETTINGS, make_images, train_tiny

KINDS = ["tar", "tar.gz", "parquet"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("photos"), 8)


def pack(path, photos):
    """Numbered afresh, as shards are. Each caption names the photograph that it came with."""
    samples = [(f"{n}.png", p.read_bytes(), f"a photo {p.stem}") for n, p in enumerate(photos)]
    if path.suffix == ".parquet":
        rows = [{"image": {"bytes": b, "path": name}, "text": text} for name, b, text in samples]
        return write_parquet(path, rows, row_group_size=3)
    files = {}
    for name, data, text in samples:
        files |= {f"./{name}": data, f"./{name[:-4]}.txt": text, f"./._{name}": "macOS"}
    return write_tar(path, files, "w:gz" if path.suffix == ".gz" else "w")


def extract(paths, store):
    settings = GRID_SETTINGS | {"store.shard_size": 2}
    result = extract_features(
        paths, store, views="grid", workers=0, device="cpu", settings=settings
    )
    return result.extracted, result.unchanged, len(result.skipped)


@pytest.fixture(scope="module")
def plain(photos, tmp_path_factory):
    extract(photos, store := tmp_path_factory.mktemp("plain") / "store")
    return FeatureStore(store)


def assert_each_caption_finds_its_photo(images, store, plain):
    store = FeatureStore(store)
    found = find_features(images, store, ["grid"], store.path)
    assert len(found) == len(images)
    for key, image in found.items():
        name = f"{image.captions[0].split()[-1]}.png"
        assert store.digests([key])[key] == plain.digests([name])[name]
        np.testing.assert_allclose(store[key].grid, plain[name].grid, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_shards_are_extracted_resumed_and_moved_like_files(
    tmp_path, photos, plain, kind, monkeypatch
):
    data, store = tmp_path / "data", tmp_path / "store"
    pack(data / f"0.{kind}", photos[:4])
    pack(data / f"1.{kind}", photos[4:7])
    run = ShardWorker.run

    def interrupted(self, job):
        if job.images[0].key != f"0.{kind}/0.png":
            raise KeyboardInterrupt
        return run(self, job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWorker, "run", interrupted)
        extract(data, store)
    assert extract(data, store) == (5, 2, 0)
    assert_each_caption_finds_its_photo(read_captions(data).images, store, plain)

    moved = shutil.move(data, tmp_path / "moved")
    for source in (moved, moved / f"1.{kind}"):
        assert_each_caption_finds_its_photo(read_captions(source).images, store, plain)
    pack(moved / f"1.{kind}", [photos[4], photos[7], photos[6]])
    with pytest.raises(CaptionerError, match=r"1 of 7 images have no grid features .*/1\.png"):
        find_features(read_captions(moved).images, FeatureStore(store), ["grid"], moved)
    assert extract(moved, store) == (1, 6, 0)
    assert extract(moved / f"1.{kind}", store) == (0, 3, 0)
    assert_each_caption_finds_its_photo(read_captions(moved).images, store, plain)


@pytest.mark.parametrize("other", ["train/1.tar", "val/0.tar"])
def test_namesakes_in_another_shard_never_stand_in(tmp_path, photos, plain, other):
    train, val = pack(tmp_path / "train/0.tar", photos[:2]), pack(tmp_path / other, photos[2:4])
    extract(train, store := tmp_path / "store")
    with pytest.raises(CaptionerError, match="2 of 2 images have no grid features"):
        find_features(read_captions(val).images, FeatureStore(store), ["grid"], val)
    extract(val, store)
    listing = Listing({"captions": train, "val": val}, Columns())
    assert_each_caption_finds_its_photo(listing.images, store, plain)


def test_namesakes_in_two_folders_of_sidecars(tmp_path, photos, plain):
    files = {"captions": tmp_path / "a", "val": tmp_path / "b"}
    for folder, photo in zip(files.values(), photos, strict=False):
        folder.mkdir()
        shutil.copy(photo, folder / "0.png")
        (folder / "0.txt").write_text(f"a photo {photo.stem}")
        extract(folder, store := tmp_path / "store")
    assert_each_caption_finds_its_photo(Listing(files, Columns()).images, store, plain)


def test_a_bare_name_that_two_folders_have_is_ambiguous(tmp_path, photos):
    for name, photo in zip("ab", photos, strict=False):
        (tmp_path / name).mkdir()
        shutil.copy(photo, tmp_path / name / "0.png")
        extract(tmp_path / name, store := tmp_path / "store")

    def found(name):
        (path := tmp_path / "c.csv").write_text(f"image,caption\n{name},a photo")
        return [*find_features(read_captions(path).images, FeatureStore(store), ["grid"], path)]

    with pytest.raises(CaptionerError, match=r"0\.png could be .*a/0\.png or .*b/0\.png"):
        found("0.png")
    assert (found("a/0.png"), found("b/0.png")) == (["0.png"], ["b/0.png"])


def test_train_caption_score_and_report(tmp_path, photos):
    data, store, run = tmp_path / "data", tmp_path / "store", tmp_path / "run"
    shards = [pack(data / "train.tar", photos[:6]), pack(data / "val.parquet", photos[6:])]
    extract(shards, store)
    options = {"val_captions": shards[1]}
    train_tiny(store, shards[0], run, "updown", options=options, model__views="grid", xe__epochs=1)

    def caption(*paths):
        return run_command("caption", *paths, "--run", run, "--format", "jsonl").stdout

    inside, outside = (list(map(json.loads, caption(*p).splitlines())) for p in (shards, photos))
    assert [row.pop("image") for row in inside[5:7]] == [f"{shards[0]}/5.png", f"{shards[1]}/0.png"]
    assert [row["logprob"] for row in inside] == [row["logprob"] for row in outside]
    (tmp_path / "results").write_text(caption(shards[1]))
    scored = run_command("score", tmp_path / "results", "--captions", shards[1], "--json")
    assert json.loads(scored.stdout)["images"] == 2

    opened = FeatureStore(store)
    images = find_features(read_captions(shards[1]).images, opened, ["grid"], shards[1])
    for folder in (None, shards[1]):
        pictures = Pictures(folder)
        assert [pictures.read(opened, *item)[1][0] for item in images.items()] == [64, 80]
        assert not any(pictures.has_changed(k, opened.entries("grid")[k].origin) for k in images)


def test_a_bad_member_is_skipped_and_listed(tmp_path, photos):
    shard = write_tar(tmp_path / "0.tar", {"a.png": photos[0].read_bytes(), "b.png": "no pixels"})
    assert extract(shard, tmp_path / "store") == (1, 0, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_members_are_read_in_any_order_from_one_version(tmp_path, photos, kind):
    members = list_images(shard := pack(tmp_path / f"0.{kind}", photos))
    with closing(MemberReader()) as reader:
        for at in (7, 0, 2, 2, 1, 3, 5, 6):
            assert reader.read(members[at]) == photos[at].read_bytes()
        os.utime(shard, (0, 0))
        with pytest.raises(ArchiveError, match="has changed since it was listed"):
            reader.read(members[7])


def test_extraction_reads_each_row_group_once(tmp_path, photos, monkeypatch):
    groups, rows = [], parquet.rows

    def noted(file, columns, **options):
        groups.extend(options.get("row_groups", []))
        return rows(file, columns, **options)

    monkeypatch.setattr(parquet, "rows", noted)
    extract(pack(tmp_path / "0.parquet", photos), tmp_path / "store")
    assert groups == [0, 1, 2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0, 0.01, 0.4, 0.7])
def test_an_archive_that_is_cut_short(tmp_path, photos, kind, share):
    data = (shard := pack(tmp_path / f"0.{kind}", photos)).read_bytes()
    shard.write_bytes(data[: int(share * len(data))])
    with pytest.raises(ArchiveError, match=rf"^.*0\.{kind}: the .* is damaged \(.*\)\Z"):
        find_images([shard])


def test_tars_joined_end_to_end_lose_nothing_in_silence(tmp_path, photos):
    (shard := pack(tmp_path / "0.tar", photos)).write_bytes(shard.read_bytes() * 2)
    with pytest.raises(ArchiveError, match="data follows its end"):
        find_images([shard])


def test_links_in_a_tar(tmp_path, photos):
    os.link(shutil.copy(photos[0], tmp_path / "a.png"), tmp_path / "b.png")
    (tmp_path / "c.png").symlink_to("a.png")
    (tmp_path / "d.png").symlink_to(photos[1])
    for count in (3, 4):
        with tarfile.open(tmp_path / f"{count}.tar", "w") as archive:
            for name in "abcd"[:count]:
                archive.add(tmp_path / f"{name}.png", f"in/{name}.png")
    with closing(MemberReader()) as reader:
        contents = list(map(reader.read, list_images(tmp_path / "3.tar")))
    assert contents == [photos[0].read_bytes()] * 3
    with pytest.raises(ArchiveError, match=r"in/d\.png is a link to .*; pack it with tar -h"):
        list_images(tmp_path / "4.tar")


def test_all_shards_are_read_whatever_lies_beside_them(tmp_path, photos):
    pack(tmp_path / "0.tar", photos[:1])
    pack(tmp_path / "more.parquet", photos[:1])
    write_tar(tmp_path / "failed.tar", {})
    write_parquet(tmp_path / "0.parquet", [{"url": "a", "status": "success"}])
    inside = ["0.tar/0.png", "more.parquet/0.png"]
    found = find_images(tmp_path, left_out := {})
    assert [image.relative for image in found] == inside
    shutil.copy(photos[0], tmp_path / "preview.png")
    assert [i.relative for i in find_images(tmp_path, left_out)] == ["preview.png", *inside]
    assert not left_out


def test_an_archive_beside_its_own_pictures_is_left_out_and_counted(tmp_path, photos):
    pack(tmp_path / "backup.tar", photos[:1])
    (tmp_path / "broken.tar").write_text("half")
    shutil.copy(photos[0], tmp_path / "0.png")
    found = find_images(tmp_path, left_out := {})
    assert [image.relative for image in found] == ["0.png"]
    assert [path.name for path in left_out] == ["backup.tar", "broken.tar"]


def test_rows_and_members_that_are_no_use_are_counted_by_extract_and_caption(tmp_path, photos):
    data, picture = tmp_path / "data", photos[0].read_bytes()
    write_parquet(data / "0.parquet", [{"jpg": picture}, {"jpg": None}])
    pq.write_table(pa.table({"jpg": pa.array([None] * 2, pa.binary())}), data / "1.parquet")
    write_tar(data / "2.tar", {"s0.image.png": picture, "s0.image.nef": picture})
    (data / "b.dng").write_bytes(picture)
    save_figure(Image.open(photos[0]), data, photos[0])
    assert extract(data, tmp_path / "store") == (2, 0, 6)
    run = Path(__file__).parents[1] / "released/c25822f/fixtures/runs/photos"
    for options in ([], ["--out", tmp_path / "captions.csv"]):
        assert (
            run_command("caption", data, "--run", run, *options, status=3).stderr.count("Skipped")
            == 6
        )


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"jpg": b"1", "md5": b"2"}, "row-1-6b86b273ff34"),
        ({"Bild": {"bytes": b"1", "path": "/home/me/../a.jpg"}}, "home/me/a.jpg"),
        ({"images": [{"bytes": b"1", "path": "zip://a.jpg::/data/all.zip"}]}, "a.jpg"),
        ({"images": [[], [b"1"]]}, "row-1-6b86b273ff34"),
        ({"image": {"bytes": [b"1"], "path": ["a.jpg"]}}, "a.jpg"),
        ({"mask": {"bytes": b"2"}, "image": {"bytes": b"1", "path": "a.jpg"}}, "a.jpg"),
    ],
)
def test_a_pictures_name_is_the_same_for_extract_and_train(tmp_path, row, name):
    shard = write_parquet(tmp_path / "0.parquet", [row | {"caption": "A dog"}])
    [found], [image] = find_images([shard]), read_captions(shard).images
    assert (found.relative, image.name) == (f"0.parquet/{name}", name)
    assert image.location == (str(found.path), 1)


def test_two_columns_of_pictures(tmp_path):
    shard = write_parquet(tmp_path / "0.parquet", [{"a": {"bytes": b"1"}, "b": {"bytes": b"2"}}])
    with pytest.raises(ArchiveError, match="'a' and 'b' could be the pictures"):
        find_images([shard])


def test_a_tars_digest_follows_its_captions_alone(tmp_path):
    def digest(pixels, text):
        return source_digest(write_tar(tmp_path / "0.tar", {"a.jpg": pixels, "a.txt": text}))

    assert digest("1", "A dog") == digest("2", "A dog") != digest("1", "A cat")
