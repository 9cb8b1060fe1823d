from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from captioner import extract_features
from captioner.data.features import load_batches
from extract.base.errors import SettingsError, StoreError
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord
from tests.support.tiny import GRID_SETTINGS, make_images

HERE = {"workers": 0, "device": "cpu"}
SMALL = {"small": {"backbone": "test_vit", "weights": "random", "side": 2}}
THINGS = ViewInfo(3, "float16", {}, kind="regions", pooled=2)


def things(key, rows):
    count = np.arange(rows)
    boxes, pooled = count[:, None] + np.arange(4.0), np.array([rows, 0.5])
    labels = {"scores": count / 8, "class_ids": count + 3, "attribute_ids": count + 7}
    return ViewRecord(key, np.ones((rows, 3)), boxes, **labels, width=9, height=rows, pooled=pooled)


def test_a_view_is_added_to_a_store_and_continued_as_recorded(tmp_path):
    images, store = make_images(tmp_path / "images", 3), tmp_path / "store"
    extract_features(images[:2], store, views="grid", settings=GRID_SETTINGS, **HERE)
    before = FeatureStore(store)["000.png"]
    extract_features(images[:2], store, views=["small"], settings=SMALL, **HERE)
    assert extract_features(images, store, views="small", **HERE).extracted == 1  # as recorded
    opened = FeatureStore(store)
    grid = before.views["grid"]
    assert opened["000.png"].views["grid"] == grid != opened["001.png"].views["grid"]
    small = opened["002.png"].views["small"]
    assert (small.features.shape, small.pooled.shape) == ((4, 64), (64,))
    shapes = {name: (info.kind, info.shape) for name, info in opened.views.items()}
    assert shapes == {"grid": ("grid", (7, 7)), "small": ("grid", (2, 2))}
    with pytest.raises(StoreError, match="side is 2, not 3"):
        extract_features(images, store, views="small", settings={"small.side": 3}, **HERE)


def test_boxes_labels_sizes_and_pooled_vectors_travel_with_a_batch(tmp_path):
    with StoreWriter(tmp_path) as writer:
        writer.ensure_view("things", THINGS)
        writer.add_shard("things", [things("a", 1), things("b", 2)])
    [batch] = load_batches(FeatureStore(tmp_path), [["b", "a"]], ["things"], torch.device("cpu"))
    view = batch["things"].with_rows(batch["things"].rows + 1)
    assert view.boxes.tolist() == [[0, 1, 2, 3], [1, 2, 3, 4], [0, 1, 2, 3]]
    assert view.scores.tolist() == [0, 0.125, 0]
    assert (view.class_ids.tolist(), view.attribute_ids.tolist()) == ([3, 4, 3], [7, 8, 7])
    assert view.pooled.tolist() == [[2, 0.5], [1, 0.5]]
    assert view.image_sizes.tolist() == [[9, 2], [9, 1]]
    assert (view.kind, view.attribute_scores) == ("regions", None)


def test_views_of_two_versions_of_an_image_are_never_joined(tmp_path, caplog):
    images, store = make_images(tmp_path / "images", 2), tmp_path / "store"
    options = {"settings": GRID_SETTINGS | SMALL, **HERE}
    extract_features(images, store, views="grid,small", **options)
    Image.new("RGB", (50, 60), "red").save(images[0])
    extract_features(images, store, views="grid", settings=GRID_SETTINGS, **HERE)
    assert "small view of 1 changed image(s) is stale (000.png)" in caplog.text
    opened = FeatureStore(store)
    assert opened.stale == {"small": ["000.png"]}
    assert [list(record.views) for record in opened.values()] == [["grid"], ["grid", "small"]]
    assert extract_features(images, store, views="grid,small", **options).extracted == 1
    assert FeatureStore(store).stale == {}


@pytest.mark.parametrize("name", ["../out", "a.b", "Grid", "both", "store", "class", ""])
def test_a_name_that_would_mean_something_else_is_refused(name, tmp_path):
    with StoreWriter(tmp_path) as writer, pytest.raises(SettingsError, match="cannot be called"):
        writer.ensure_view(name, THINGS)


def test_grid_and_regions_keep_their_kinds(tmp_path):
    with StoreWriter(tmp_path) as writer:
        with pytest.raises(SettingsError, match="'grid' must be of the kind grid"):
            writer.ensure_view("grid", THINGS)
        with pytest.raises(SettingsError, match="grid or regions"):
            writer.ensure_view("mine", replace(THINGS, kind=""))


def test_a_manifest_cannot_send_a_reader_out_of_the_store(tmp_path):
    with StoreWriter(tmp_path) as writer:
        writer.ensure_view("things", THINGS)
    manifest = tmp_path / "store.json"
    manifest.write_text(manifest.read_text().replace('"things"', '"../things"'))
    with pytest.raises(StoreError, match="damaged"):
        FeatureStore(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"small.sides": 2}, "did you mean 'small.side'"),
        ({"other.backbone": "test_vit"}, "add it to --views"),
        ({"regions.treshold": 1}, "did you mean 'regions.threshold'"),
        ({"small.side": -1}, "small.side must be"),
    ],
)
def test_a_views_settings_are_checked_under_its_name(changes, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        images = make_images(tmp_path / "images", 1)
        extract_features(images, tmp_path / "s", views="small", settings=SMALL | changes, **HERE)
