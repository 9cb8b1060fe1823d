"""What reaches `encode`, through standardising and grid dropout."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from captioner.data.features import load_batches, stack_features
from captioner.models import CaptionModel, Sizes
from captioner.models.bitmulv import Settings
from captioner.models.preprocessing import Standardiser, without_some_cells
from extract.store import FeatureStore, StoreWriter, ViewInfo, ViewRecord


class Echo(CaptionModel):
    def encode(self, features):
        return features


def test_boxes_ids_sizes_and_pooled_vectors_reach_encode(tmp_path):
    def record(key, rows, first):
        number = first + np.arange(rows)  # every array says which row it belongs to
        return ViewRecord(
            key,
            np.eye(16)[number],
            boxes=np.tile(number[:, None], 4),
            scores=number / 16,
            class_ids=number,
            attribute_ids=number + 1,
            attribute_scores=number / 32,
            pooled=np.full(3, first),
            width=100 + first,
            height=50,
        )

    with StoreWriter(tmp_path / "store") as writer:
        for name, kind, rows in [("objects", "regions", (2, 5)), ("siglip", "grid", (8, 8))]:
            writer.ensure_view(name, ViewInfo(16, "float32", {}, kind=kind, pooled=3))
            writer.add_shard(name, [record("a", rows[0], 0), record("b", rows[1], 8)])
    store = FeatureStore(tmp_path / "store")
    settings = Settings(views=("objects", "siglip"), standardise=True, grid_dropout=0.5)
    model = Echo(settings, Sizes(5, store.views))
    [features] = load_batches(store, [["a", "b"]], model.views, torch.device("cpu"))

    seen = model.train()(features)
    assert {name: len(view.rows) for name, view in seen.items()} == {"objects": 7, "siglip": 8}
    for view in seen.values():
        value, number = view.rows.max(1)
        assert value.unique().tolist() == [4]  # standardised
        assert_close(view.packing.group, number // 8)
        assert_close(view.boxes, number[:, None].float().expand(-1, 4))
        assert_close((view.class_ids, view.attribute_ids), (number, number + 1))
        assert_close((view.scores, view.attribute_scores), (number / 16, number / 32))
        assert view.pooled.tolist() == [[0] * 3, [8] * 3]
        assert view.image_sizes.tolist() == [[100, 50], [108, 50]]


@pytest.mark.parametrize("seed", range(5))
def test_grids_of_unequal_size_each_lose_their_share(seed):
    torch.manual_seed(seed)
    cells = np.split(np.arange(17, dtype=np.float32)[:, None], [10, 11])
    kept = without_some_cells(stack_features({"grid": cells})["grid"], 0.5)
    assert kept.packing.mask.sum(1).tolist() == [5, 1, 3]
    for image, own in enumerate(cells):
        left = kept.rows[kept.packing.group == image, 0].tolist()
        assert len(set(left)) == len(left) and set(left) <= set(own[:, 0].tolist())


def test_a_gradient_passes_through_standardising():
    layer = Standardiser(4).double()
    layer.mean += torch.arange(4)
    rows = torch.tensor([[1, -4, 9, 0.5], [0, 0, 3, -2]], dtype=torch.float64, requires_grad=True)
    assert_close(layer(rows), layer(rows.detach()))
    assert torch.autograd.gradcheck(layer, rows[:1])
    layer(rows).square().sum().backward()
    assert rows.grad.isfinite().all() and rows.grad[1, 2] != 0
