from dataclasses import replace

import numpy as np
import pytest

from extract.base.errors import ExtractError, SettingsError
from extract.formats.exporting import export_features
from extract.formats.importing import import_features
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord
from extract.store.upkeep import verify_store
from tests.support.commands import run_command
from tests.support.published_features import made_up_image

INFOS = {
    "siglip": ViewInfo(8, "float16", {}, kind="grid", shape=(2, 3), pooled=5),
    "resnet": ViewInfo(4, "float16", {}, kind="grid", shape=(1, 1)),
    "objects": ViewInfo(16, "float16", {}, kind="regions"),
}


@pytest.fixture
def store(tmp_path):
    random, size = np.random.default_rng(0).random, {"width": 64, "height": 48}
    with StoreWriter(tmp_path / "store") as writer:
        for view, info in INFOS.items():
            writer.ensure_view(view, info)
        writer.add_shard("siglip", [ViewRecord("7.jpg", random((6, 8)), pooled=random(5), **size)])
        writer.add_shard("resnet", [ViewRecord("7.jpg", random((1, 4)), **size)])
        writer.add_shard("objects", [ViewRecord("7.jpg", **made_up_image(0), **size)])
    return tmp_path / "store"


@pytest.mark.parametrize("format", ["npz", "hdf5"])
@pytest.mark.parametrize("view", ["siglip", "objects"])
def test_a_named_view_comes_back_under_another_name_beside_the_others(store, format, view):
    out = store.parent / "export"
    run_command("export", store, "--format", format, "--views", view, "--out", out)
    run_command("import", out, "--out", store, "--views", "copy")
    opened = FeatureStore(store)
    assert list(opened) == ["7.jpg"]
    assert opened.read_view("7.jpg", "copy") == opened.read_view("7.jpg", view)
    assert replace(opened.views["copy"], identity={}) == INFOS[view]
    assert opened.views["copy"].kind == INFOS[view].kind


def test_an_npz_grid_keeps_its_rows_and_columns(store):
    out = export_features(str(store), str(store.parent / "export"), "npz", "siglip").out
    with np.load(out / "features_att" / "7.npz") as archive:
        assert archive["feat"].shape == (2, 3, 8)


def test_a_choice_between_views_is_never_guessed(store):
    out = store.parent / "export"
    assert export_features(store, store.parent / "tsv", "tsv").views == ["objects"]
    with pytest.raises(ExtractError, match="siglip, resnet are all grid views"):
        export_features(store, out, "hdf5")
    with pytest.raises(ExtractError, match="one view of a kind"):
        export_features(store, out, "hdf5", "siglip,resnet")
    with pytest.raises(ExtractError, match="holds no clip to export; it has siglip, resnet"):
        export_features(store, out, "hdf5", "clip")
    export_features(store, out, "hdf5", "resnet,objects")
    with pytest.raises(SettingsError, match="pass --views mine=grid or mine=regions"):
        import_features(out, store, views="mine")
    with pytest.raises(SettingsError, match="hold regions, not grid"):
        import_features(store.parent / "tsv", store, views="mine=grid")
    import_features(str(out), str(store), {"store.dtype": "float32"}, views="a=regions,b=grid")
    views = FeatureStore(store).views
    assert [(views[v].width, views[v].dtype) for v in "ab"] == [(16, "float32"), (4, "float32")]


@pytest.mark.parametrize(
    ("features", "pooled", "cause"),
    [
        ((7, 7), 5, "features of shape [7, 7], not [6, 8]"),
        ((5, 8), 5, "features of shape [5, 8], not [6, 8]"),
        ((6, 8), 4, "a pooled vector of shape [4], not [5]"),
    ],
)
def test_verify_finds_a_record_that_does_not_fit_its_view(store, features, pooled, cause):
    fits = ViewRecord("8.jpg", np.ones((6, 8)), pooled=np.ones(5))
    misfit = ViewRecord("9.jpg", np.ones(features), pooled=np.ones(pooled))
    with StoreWriter(store) as writer:
        writer.add_shard("siglip", [fits, misfit])
    shard = "siglip/000002-000000.lmdb"
    damage = verify_store(store, repair=True).damage
    assert damage == {shard: f"the record of 9.jpg does not fit its view: {cause}"}
    assert list(FeatureStore(store)) == ["7.jpg", "8.jpg"]
